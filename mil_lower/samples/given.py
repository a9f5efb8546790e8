"""The user's samples as predictions to make."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.package.packing import input_types
from mil_lower.package.signatures import clip_signature
from mil_lower.samples.audio import AUDIO_SUFFIXES
from mil_lower.samples.files import read_sample, read_text
from mil_lower.samples.indices import index_limits
from mil_lower.samples.pictures import PICTURE_SUFFIXES
from mil_lower.samples.probes import STATE_STEPS
from mil_lower.samples.recordings import encoded
from mil_lower.samples.speech_probes import has_speech_loop
from mil_lower.samples.spool import Spool, Spooled
from mil_lower.samples.stream_probes import StreamProber
from mil_lower.samples.token_samples import given_run, given_speech, is_picture, is_text
from mil_lower.workflow.rows import longest
from mil_lower.workflow.text import Text

_ARRAY_SUFFIXES = (".npz", ".npy")


class Given(NamedTuple):
    runs: Sequence[Sequence[Step]] = ()  # The calls to make. Each run starts from zeroed state.
    tokens: Sequence[
        Array
    ] = ()  # For a model that generates, all of each sample's. Of a text file, `runs` has only the start.
    notes: Sequence[str] = ()


def read_given(inputs: Any, source: Source, signatures: Mapping[str, Signature], fixed: Mapping[str, Any]) -> Given:
    """`inputs` is what `read_inputs` takes, or a list of mappings or a folder, whose samples share any state."""
    if inputs is None:
        return Given()
    inputs, spool, notes = source.as_samples(inputs), Spool(), list[str]()
    samples, several = list(inputs) if isinstance(inputs, list | tuple) else [inputs], True
    if len(samples) == 1 and isinstance(folder := samples[0], str | os.PathLike) and os.path.isdir(folder):
        samples, notes = _in_folder(Path(folder), source, signatures)
    elif not samples or not all(
        isinstance(one, Mapping) or is_text(one) or (source.workflow.generate and is_picture(one)) for one in samples
    ):
        samples, several = [inputs], False
    else:
        several = isinstance(inputs, list | tuple)
    if stage := source.workflow.generate:
        runs, tokens = list[Sequence[Step]](), spool.hold(list[Array]())
        for number, sample in enumerate(samples, 1):
            run, ids = given_run(sample, f"sample {number}", source, stage, signatures)
            runs.append(spool.hold(run))
            if ids.size:
                tokens.append(ids)
        return Given(runs, tokens, notes)
    if stream := source.workflow.stream:
        prober, signature = StreamProber(source, signatures), clip_signature(next(iter(signatures.values())), stream)
        clips = (read_sample(sample, signature, None, fixed, None, source.workflow).inputs for sample in samples)
        found = [prober.sample(f"sample {number}", clip) for number, clip in enumerate(clips, 1)]
        return Given([spool.hold(run) for run, _ in found], notes=notes + [note for _, own in found for note in own])
    if has_speech_loop(source):
        return Given([given_speech(one, f"sample {n}", source) for n, one in enumerate(samples, 1)], notes=notes)
    steps: Spooled[Step] = spool.hold()
    for number, (function, sample) in ((n, part) for n, one in enumerate(samples, 1) for part in _parts(one, source)):
        graph = source.functions[function]
        if is_text(sample) and source.workflow.media(Text):
            sample = _tokenized(Path(sample), source, signatures[function])
        if source.traced and isinstance(sample, Mapping):
            sample = _with_nearest_pictures(sample, signatures[function])
        states = {name: value.type for name, value in graph.states.items()}
        arrays, state = read_sample(sample, signatures[function], None, fixed, states, source.workflow)
        _check_indices(graph, arrays)
        if graph.states and not several:
            for n in range(1, STATE_STEPS + 1):
                steps.append(Step(f"step {n}", function, arrays, n > 1, state if n == 1 else {}))
        else:
            steps.append(Step(f"sample {number}", function, arrays, bool(graph.states) and number > 1, state))
    return Given([steps] if graph.states else [steps[n : n + 1] for n in range(len(steps))], notes=notes)


def _parts(sample: Any, source: Source) -> list[tuple[str, Any]]:
    """The functions that a sample is for, with the part of it that each reads. By default all goes to the first."""
    graphs = {call.function: source.functions[call.function] for call in source.workflow.calls if not call.takes}
    if len(graphs) > 1 and isinstance(sample, Mapping):
        parts = [(name, {key: sample[key] for key in sample if key in one.inputs}) for name, one in graphs.items()]
        if sample and set(sample) == {key for _, part in parts for key in part}:
            return [(name, part) for name, part in parts if part]
    texts = source.workflow.media(Text).keys() if is_text(sample) else set[str]()
    readers = [name for name, graph in graphs.items() if not texts.isdisjoint(graph.inputs)]
    return [([*readers, *source.functions][0], sample)]


def _in_folder(folder: Path, source: Source, signatures: Mapping[str, Signature]) -> tuple[list[Any], list[str]]:
    """The files that are samples, and a note on the others, such as those that phones and file browsers leave."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    pictures, audio = ([p for p in files if p.suffix.lower() in kind] for kind in (PICTURE_SUFFIXES, AUDIO_SUFFIXES))
    takes_pictures = any(port.image for signature in signatures.values() for port in signature.inputs)
    if source.workflow.media(Text):
        media = [*filter(is_text, files), *(pictures if takes_pictures else ())]
    else:
        media = pictures if takes_pictures or not audio else audio
    arrays = [path for path in files if path.suffix.lower() in _ARRAY_SUFFIXES]
    # Beside arrays, a picture for a model that takes none is a plot or a preview.
    is_unusable = media is pictures and not takes_pictures
    samples = sorted(arrays + ([] if arrays and is_unusable else media))
    if not samples:
        found = f"only files such as {files[0].name}" if files else "no files"
        usual = "a .txt" if source.workflow.media(Text) else "a picture"
        raise InvalidError(f"the folder {folder} has {found}: put one sample in each, such as {usual} or an .npz")
    if not (strays := sorted(set(files) - set(samples))):
        return samples, []
    count = (
        f"{len(strays):,} files that are not samples, such as" if len(strays) > 1 else "1 file that is not a sample:"
    )
    return samples, [f"Skipped {count} {strays[0].name}."]


def _tokenized(path: Path, source: Source, signature: Signature) -> dict[str, Array]:
    """The inputs for as much of a file's text as the model takes."""
    (name, medium), types = next(iter(source.workflow.media(Text).items())), input_types(signature)
    with about(path):
        text, most = read_text(path), longest(types[name])
        if not text.strip():
            raise InvalidError("it has no text")
        found = encoded(source.tokenizer, text, min(most, medium.limit or most)) if source.tokenizer else None
        if found is None:
            raise InvalidError("the checkpoint has no usable tokenizer.json: pass token ids, as input_ids in an .npz")
        return medium.tensors(name, {name: found.ids} | ({medium.types: found.type_ids} if medium.types else {}), types)


def _with_nearest_pictures(sample: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    found = dict(sample)
    for port in signature.inputs:
        tensor = found.get(port.name)
        if (
            port.image
            and isinstance(tensor, np.ndarray)
            and tensor.dtype.kind == "f"
            and tensor.ndim == len(port.shape)
        ):
            found[port.name] = port.image.tensor(port.image.nearest_planes(tensor), tensor.dtype)
    return found


def _check_indices(graph: Graph, arrays: Mapping[str, Array]) -> None:
    for name, count in index_limits(graph).items():
        if (outside := arrays[name][(arrays[name] >= count) | (arrays[name].astype(float) < -count)]).size:
            raise InvalidError(f"input '{name}' holds {outside[0]}, but indexes a table: expected 0..{count - 1}")
