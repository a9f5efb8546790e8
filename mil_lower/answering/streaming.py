"""The pipeline of a stream: a clip goes in whole, or in pieces of any size, and the outputs come out joined."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.answering.listening import as_floats, with_rate
from mil_lower.answering.options import refuse_url
from mil_lower.graph import dims
from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.feeds import convert_exactly
from mil_lower.graph.streaming.schedule import Series, Stream
from mil_lower.graph.types import Array, Type, with_dim
from mil_lower.package.packing import input_types
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import record_of, signature_of
from mil_lower.runtime.model import Model, State
from mil_lower.samples.audio import channels_of, read_blocks, resample, time_axis
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.streams import Streamer

Outputs = dict[str, Array]
_RECORDINGS = (str, os.PathLike, bytes, bytearray, memoryview, Mapping)  # A file, or samples with their rate.

_log = logging.getLogger("mil_lower")


def stream_of(package: SavedPackage, function: str | None = None) -> Stream | None:
    """How it was converted, or else what follows for a model that keeps state and takes one frame of audio.

    Such a model's outputs of a frame's length are audio, and the others get a first axis that runs over the frames.
    """
    workflow, signature = record_of(package, function).workflow, signature_of(package, function)
    if workflow.stream or not signature.states or workflow.memories or len(workflow.functions) > 1:
        return workflow.stream
    types = input_types(signature)
    axes = {name: axis for name, type in types.items() if (axis := time_axis(type)) is not None}
    ports = [*signature.inputs, *signature.outputs]
    if not axes or signature.classifier or any(port.image or not dims.is_static(*port.shape) for port in ports):
        return None
    chunk = max(int(types[name].shape[axis]) for name, axis in axes.items())
    inputs = {name: Series(axis, chunk) for name, axis in axes.items() if types[name].shape[axis] == chunk}

    def series(type: Type) -> Series:
        if (axis := time_axis(type)) is not None and type.shape[axis] == chunk:
            return Series(axis, chunk)
        return Series(0, 1, lengths=[0] + [1] * (chunk - 1), stacks=True)

    return Stream(chunk, inputs, {p.name: series(Type(np.dtype(p.dtype), (*p.shape,))) for p in signature.outputs})


class StreamPipeline:
    """Each answer maps the names of the outputs to their arrays."""

    def __init__(self, model: Model, schedule: Stream, function: str | None = None) -> None:
        self.model, self.schedule, self.function = model, schedule, function
        self.signature = signature_of(model.package, function)
        workflow = record_of(model.package, function).workflow
        self.rates = {name: audio.rate for name, audio in workflow.media(Audio).items()}
        own = (schedule.padding, *workflow.memories)
        self.types = {name: type for name, type in input_types(self.signature).items() if name not in own}
        self._has_state = bool(self.signature.states or workflow.memories)

    def __repr__(self) -> str:
        return f"<mil_lower stream of {str(self.model.package.path)!r}, runtime {self.model.runtime!r}>"

    def __call__(self, clip: Any) -> Outputs | list[Outputs]:
        """The outputs for a whole clip, or a list of them for a list of clips."""
        clips = clip if (are_several := isinstance(clip, list | tuple)) else [clip]
        found = [self.joined(self.stream(self._pieces(one))) for one in clips]
        return found if are_several else found[0]

    def stream(self, pieces: Iterable[Any], state: State | None = None) -> Iterator[Outputs]:
        """What each piece adds to the outputs, and lastly what the end of the clip adds. A whole clip will do too."""
        session = self.open(state)
        is_whole = isinstance(pieces, _RECORDINGS) or hasattr(pieces, "__array__")
        yield from map(session.push, self._pieces(pieces) if is_whole else pieces)
        yield session.flush()

    def open(self, state: State | None = None) -> Session:
        """A new clip, with memories of its own."""
        state = state or (self.model.make_state() if self._has_state else None)
        return Session(self, Streamer(self.schedule, partial(self.model.predict, state=state, function=self.function)))

    def joined(self, parts: Iterable[Outputs]) -> Outputs:
        held = list(parts)
        if not held:
            shapes = {port.name: (port, self.schedule.outputs[port.name]) for port in self._outputs}
            return {
                name: np.zeros((0, *p.shape) if one.stacks else with_dim((*p.shape,), one.axis, 0), p.dtype)
                for name, (p, one) in shapes.items()
            }
        return {name: np.concatenate([p[name] for p in held], one.axis) for name, one in self.schedule.outputs.items()}

    def _pieces(self, clip: Any) -> Iterator[Outputs]:
        """A whole clip as pieces. Files are read a block at a time, and side by side."""
        readers = {name: self._blocks(name, item) for name, item in self.by_input(clip).items()}
        counts = dict.fromkeys(readers, 0.0)
        while readers:
            name = min(readers, key=lambda name: (name in self.schedule.inputs, counts[name]))
            if (block := next(readers[name], None)) is None:
                del readers[name]
                continue
            if series := self.schedule.inputs.get(name):
                counts[name] += block.shape[series.axis] / series.steps
            yield {name: block}
        if empty := [name for name in self.schedule.inputs if not counts.get(name)]:
            raise InvalidError(f"input '{empty[0]}' {'has no steps' if empty[0] in counts else 'is missing'}")

    def by_input(self, given: Any) -> Mapping[str, Any]:
        is_audio = isinstance(given, Mapping) and "sampling_rate" in given.keys() - self.types.keys()
        if isinstance(given, Mapping) and not is_audio:
            if unknown := [name for name in given if name not in self.types]:
                raise InvalidError(f"there is no input {unknown[0]!r}: the inputs are {list(self.types)}")
            return given
        if len(self.schedule.inputs) > 1:
            raise InvalidError(f"give a mapping with each of the inputs {list(self.types)}")
        return dict.fromkeys(self.schedule.inputs, given)

    def array(self, name: str, given: Any) -> Array:
        """A piece in the input's shape and dtype. A waveform may also be given as plain samples."""
        type, series = self.types[name], self.schedule.inputs.get(name)
        if isinstance(given, _RECORDINGS):
            raise InvalidError(f"a piece of '{name}' must be an array, at the model's own sample rate")
        is_heard = series is not None and channels_of(type, series.axis) is not None
        given = given.detach().cpu() if hasattr(given, "detach") else given  # A PyTorch tensor.
        if is_heard and name not in self.rates and "int" in str(getattr(given, "dtype", "")):
            raise InvalidError(
                f"input '{name}' is given integers, which may be PCM audio or plain numbers: pass floats, or convert "
                "with --sample-rate if it is audio"
            )
        array = convert_exactly(as_floats(given) if is_heard else given, type.dtype, f"input '{name}'")
        if series and is_heard and array.ndim == 1:
            array = self._channels(name, array[:, None])
        axis = series.axis if series else len(type.shape)
        if array.ndim != len(type.shape) or with_dim(array.shape, axis) != with_dim(type.shape, axis):
            wanted = ", ".join("any" if index == axis else str(size) for index, size in enumerate(type.shape))
            raise InvalidError(f"input '{name}' has shape {list(array.shape)}, expected [{wanted}]")
        return array

    @property
    def _outputs(self) -> list[Any]:
        return [port for port in self.signature.outputs if port.name in self.schedule.outputs]

    def _blocks(self, name: str, given: Any) -> Iterator[Array]:
        refuse_url(given)
        if not isinstance(given, _RECORDINGS):
            yield self.array(name, given)
            return
        series = self.schedule.inputs.get(name)
        if series is None or channels_of(self.types[name], series.axis) is None:
            raise InvalidError(f"input '{name}' is {self.types[name]}, which is not a waveform: pass an array")
        if isinstance(given, Mapping):
            samples, rate = with_rate(given)
            if (samples := np.atleast_2d(as_floats(samples))).ndim > 2 or not samples.size:
                raise InvalidError(f"the audio has the shape {list(samples.shape)}, which is not samples by channels")
            samples = samples.T if len(samples) < samples.shape[1] else samples
            blocks, label = iter([(resample(samples, rate, self.rates.get(name, rate)), rate)]), None
        else:
            label = given if isinstance(given, str | os.PathLike) else None
            file = Path(os.path.expanduser(given)) if isinstance(given, str | os.PathLike) else bytes(given)
            blocks = read_blocks(file, self.rates.get(name))
        with about(label):
            for number, (block, rate) in enumerate(blocks):
                yield self._channels(name, block)
                if not number:
                    self._warn(name, label or "the audio", block.shape[1], rate)

    def _warn(self, name: str, label: object, channels: int, rate: int) -> None:
        if name not in self.rates:
            _log.warning(
                "%s: the model's rate is not known, so it stays at %s Hz. Convert with --sample-rate", label, rate
            )
        if channels > 1 == channels_of(self.types[name], self.schedule.inputs[name].axis):
            _log.warning("%s: its %d channels were averaged", label, channels)

    def _channels(self, name: str, samples: Array) -> Array:
        """[steps, channels] in the input's shape. Channels are averaged to one, or one is copied to all."""
        axis = self.schedule.inputs[name].axis
        others = with_dim(self.types[name].shape, axis)
        count = dims.product(others)
        if samples.ndim != 2 or (samples.shape[1] != count and 1 not in (count, samples.shape[1])):
            raise InvalidError(f"the audio has the shape {list(samples.shape)}, but '{name}' is {self.types[name]}")
        samples = samples if samples.shape[1] == count else samples.mean(1, keepdims=True).repeat(count, 1)
        return np.moveaxis(samples.reshape(len(samples), *others), 0, axis)


class Session:
    """One clip as it arrives."""

    def __init__(self, pipeline: StreamPipeline, streamer: Streamer) -> None:
        self._pipeline, self._streamer, self._has_ended = pipeline, streamer, False

    def push(self, piece: Any) -> Outputs:
        """The steps of the outputs that this piece completes, which may be none."""
        pipeline = self._open()
        arrays = {name: pipeline.array(name, item) for name, item in pipeline.by_input(piece).items()}
        return pipeline.joined(self._streamer.push(arrays))

    def flush(self) -> Outputs:
        """Ends the clip, and gives the rest of the outputs."""
        found = self._open().joined(self._streamer.flush())
        self._has_ended = True
        return found

    def _open(self) -> StreamPipeline:
        if self._has_ended:
            raise InvalidError("this clip has been flushed: call open() for another")
        return self._pipeline
