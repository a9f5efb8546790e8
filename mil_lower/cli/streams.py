"""`mil-lower run` on a stream. Audio is read and written a block at a time, so memory does not grow with its length."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mil_lower.answering.opening import stream_pipeline
from mil_lower.answering.streaming import StreamPipeline
from mil_lower.cli.briefs import Brief, Tally, listed
from mil_lower.cli.outputs import audio_saver, check_output_file, is_audio_file, save_arrays
from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.streaming.schedule import Series
from mil_lower.graph.types import Array, Type, with_dim
from mil_lower.package.destination import scratch_beside
from mil_lower.package.names import Namer
from mil_lower.package.packing import input_types
from mil_lower.package.signatures import clip_signature, record_of
from mil_lower.progress import progress
from mil_lower.runtime.model import Model, State
from mil_lower.samples.audio import AUDIO_SUFFIXES, channels_of, read_blocks
from mil_lower.samples.files import files_by_input, read_sample

_LEAST_RATE = 1000  # An output with fewer steps in a second is not taken for audio.


class _Sound(NamedTuple):
    file: Path
    rate: int
    channels: int


def stream_for(model: Model, function: str | None, inputs: Sequence[str]) -> StreamPipeline | None:
    """None unless the inputs are a clip. A model that keeps its own state is called once on arrays, as any other is."""
    is_heard = any(Path(file).suffix.lower() in AUDIO_SUFFIXES for file in inputs)
    return stream_pipeline(model, function) if is_heard or record_of(model.package, function).workflow.stream else None


def run_stream(
    pipeline: StreamPipeline, inputs: Sequence[str], output: str | None, wants_answer: bool
) -> tuple[dict[str, Brief], dict[str, Any] | None, list[str]]:
    """The outputs in brief, the same as nested lists if an answer is wanted, and the files that were written."""
    clip, state = _read(pipeline, inputs)
    outputs, path = pipeline.schedule.outputs, Path(output) if output else None
    if path and not is_audio_file(path) and path.suffix.lower() != ".npz":
        raise InvalidError(f"{path}: the outputs of a stream need a file whose name ends in .wav or .npz")
    sounds = _sounds(pipeline, clip, path) if path and is_audio_file(path) else {}
    for sound in sounds.values():
        check_output_file(sound.file, inputs)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_beside(path)) if path else None
        keeps = wants_answer or bool(path and not sounds)
        tracks = {name: _Track(empty, outputs[name]) for name, empty in pipeline.joined([]).items()}
        for track in tracks.values() if keeps else ():
            track.file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
        writers = {name: stack.enter_context(audio_saver(*sound)) for name, sound in sounds.items()}
        for part in progress(pipeline.stream(clip, state), "Running", "block"):
            for name, track in tracks.items():
                track.add(part[name])
            for name, write in writers.items():
                write(np.moveaxis(part[name], outputs[name].axis, 0).reshape(-1, sounds[name].channels))
        arrays = {name: track.whole() for name, track in tracks.items() if keeps}
        if path and not sounds:
            save_arrays(path, arrays)
        answer = {name: listed(array) for name, array in arrays.items()} if wants_answer else None
    written = [str(sound.file) for sound in sounds.values()] or ([output] if output else [])
    return {name: track.brief(name) for name, track in tracks.items()}, answer, written


def _read(pipeline: StreamPipeline, inputs: Sequence[str]) -> tuple[dict[str, Any], State | None]:
    """An array for each input, but a path for audio, and the state to start from if the files hold one."""
    model, signature = pipeline.model, clip_signature(pipeline.signature, pipeline.schedule)
    signature.inputs = [port for port in signature.inputs if port.name in pipeline.types]
    found = files_by_input(inputs, input_types(signature), {})
    heard = {
        name: found.pop(name)
        for name in pipeline.schedule.inputs
        if isinstance(found.get(name), Path) and found[name].suffix.lower() in AUDIO_SUFFIXES
    }
    rest = replace(signature, inputs=[port for port in signature.inputs if port.name not in heard])
    states = {port.name: Type(np.dtype(port.dtype), (*port.shape,)) for port in pipeline.signature.states}
    arrays, start = read_sample(found, rest, None, record_of(model.package, pipeline.function).reading.fix, states)
    if not start:
        return arrays | heard, None
    state = model.make_state()
    for name, array in start.items():
        state.write_state(name, array)
    return arrays | heard, state


def _sounds(pipeline: StreamPipeline, clip: Mapping[str, Any], path: Path) -> dict[str, _Sound]:
    """The outputs that are audio. Their rates follow from the input's, if it is audio too.

    The first goes to `path`, and the others to files like it that end in their names.
    """
    stream, record = pipeline.schedule, record_of(pipeline.model.package, pipeline.function)
    sounds, namer = dict[str, _Sound](), Namer()
    calls = None  # In a second.
    for name, series in stream.inputs.items():
        if name in pipeline.rates:
            calls = pipeline.rates[name] / series.steps
        elif isinstance(clip[name], Path):
            with about(clip[name]):
                calls = next(read_blocks(clip[name], None))[1] / series.steps
    for name, empty in pipeline.joined([]).items():
        series = stream.outputs[name]
        rate = calls * series.steps if calls else record.arguments.get("sample_rate")
        if (channels := channels_of(Type(empty.dtype, empty.shape), series.axis)) and not series.stacks:
            if rate is None:
                raise InvalidError(f"{path}: the rate of '{name}' is not known. Convert with --sample-rate")
            if rate >= _LEAST_RATE:
                file = path.with_stem(f"{path.stem}-{namer.claim(name)}") if sounds else path
                sounds[name] = _Sound(file, round(rate), channels)
    if not sounds:
        raise InvalidError(f"{path}: no output is audio. Save an .npz")
    return sounds


class _Track:
    """One output as it grows. With a `file`, all of it is kept there, step after step."""

    def __init__(self, empty: Array, series: Series) -> None:
        self._empty, self._axis, self._steps, self._tally = empty, series.axis, 0, Tally()
        self.file: Any = None

    def add(self, part: Array) -> None:
        self._steps += part.shape[self._axis]
        self._tally.add(part)
        if self.file:
            self.file.write(np.moveaxis(part, self._axis, 0).tobytes())

    def whole(self) -> Array:
        if not self._steps:
            return self._empty
        self.file.flush()
        shape = (self._steps, *with_dim(self._empty.shape, self._axis))
        return np.moveaxis(np.memmap(self.file, self._empty.dtype, "r", shape=shape), 0, self._axis)

    def brief(self, name: str) -> Brief:
        data, text = self._tally.described(self._empty.dtype, with_dim(self._empty.shape, self._axis, self._steps))
        return Brief(data, [f"{name}: {text}"])
