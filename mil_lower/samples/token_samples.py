"""The user's samples for a model that generates: what its encoder reads, if it has one, and a sequence of tokens."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.converters.recording import Recorder, probe_length
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.package.pixels import flatten
from mil_lower.samples.audio import AUDIO_SUFFIXES, read_recording
from mil_lower.samples.files import read_inputs, read_text, require_file
from mil_lower.samples.generating import Style
from mil_lower.samples.picture_prompts import picture_tensor, prompt_steps
from mil_lower.samples.pictures import PICTURE_SUFFIXES, open_picture
from mil_lower.samples.recordings import encoded
from mil_lower.samples.speech_probes import recorded
from mil_lower.samples.token_probes import sequence_of
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Medium
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.rows import check_tokens, longest
from mil_lower.workflow.sight import PIXELS
from mil_lower.workflow.stages import Generate
from mil_lower.workflow.text import Text
from mil_lower.workflow.voice import Speech

_ANSWER, _TEXT_SUFFIXES = "decoder_input_ids", (".txt", ".md")


def is_text(sample: Any) -> bool:
    return isinstance(sample, str | os.PathLike) and Path(sample).suffix.lower() in _TEXT_SUFFIXES


def given_run(
    sample: Any, label: str, source: Source, stage: Generate, signatures: Mapping[str, Signature]
) -> tuple[list[Step], Array]:
    """The calls for a sample, and all its tokens. Of a text file, the calls read only the start."""
    workflow, given, count = source.workflow, dict[str, Array](), probe_length(stage)
    name, medium = next(iter(workflow.inputs.items()))
    if workflow.media(Picture) and (image := _picture(sample)) is not None:
        text, no_text = sequence_of(source, stage, Style(), count).tolist(), np.zeros(0, int)
        if stage.sight:
            return prompt_steps(image, text, label, source, signatures), no_text
        given[name] = picture_tensor(image, source, signatures)
        return Recorder(workflow, source.functions, label, given).sequence(text), no_text
    if isinstance(medium, Picture):
        raise InvalidError("a sample of this model is a picture: a file, or a PIL image")
    mask = medium.mask if isinstance(medium, Text) else None
    optional = [other for other in (mask, _ANSWER) if other and workflow.calls]
    arrays = _read(sample, name, medium, source)
    if name not in arrays or arrays.keys() - {name, *optional}:
        may = f", and may have {' and '.join(optional)}" if optional else ""
        raise InvalidError(f"a sample of this model has {name}{may}. It has {', '.join(arrays) or 'nothing'}")
    row = _row(name, arrays[name], "f" if isinstance(medium, Audio) else "iu")
    if mask and mask in arrays:
        if (real := _row(mask, arrays[mask], "iub")).shape != row.shape:
            raise InvalidError(f"{mask} has {real.size} entries, and {name} {row.size}")
        row = row[real != 0]
    if workflow.calls:
        most = longest(source.functions[workflow.calls[0].function].inputs[name].type)
        given[name] = row[:most] if isinstance(medium, Audio) or is_text(sample) else row
        row = _row(_ANSWER, arrays[_ANSWER], "iu") if _ANSWER in arrays else sequence_of(source, stage, Style(), count)
    check_tokens(row, stage.vocab_size)
    ids = (np.resize(row, count) if workflow.calls else row[:count] if is_text(sample) else row).tolist()
    stage.check_prompt(ids)
    return Recorder(workflow, source.functions, label, given).sequence(ids), row


def given_speech(sample: Any, label: str, source: Source) -> list[Step]:
    """The calls for a recording that is to be heard, or a text that is to be spoken."""
    ((name, medium),), meaning = source.workflow.inputs.items(), next(iter(source.workflow.outputs.values()))
    if isinstance(meaning, Speech) and meaning.letters and is_text(sample):
        with about(sample):
            sample = {name: np.array(meaning.spelled(read_text(Path(sample))), int)}
    if name not in (arrays := _read(sample, name, medium, source)):
        raise InvalidError(f"a sample of this model has {name}. It has {', '.join(arrays) or 'nothing'}")
    return recorded(source, label, _row(name, arrays[name], "f" if isinstance(medium, Audio) else "iu"))


def is_picture(sample: Any) -> bool:
    is_path = isinstance(sample, str | os.PathLike)
    return Path(sample).suffix.lower() in PICTURE_SUFFIXES if is_path else isinstance(sample, Image.Image)


def _picture(sample: Any) -> Image.Image | None:
    sample = sample[0] if isinstance(sample, list | tuple) and len(sample) == 1 else sample
    if not is_picture(sample := sample.get(PIXELS) if isinstance(sample, Mapping) else sample):
        return None
    if isinstance(sample, Image.Image):
        return flatten(sample)
    with about(path := Path(os.fspath(sample).removeprefix(f"{PIXELS}=")).expanduser()):
        require_file(path)
        return open_picture(path)


def _read(sample: Any, name: str, medium: Medium, source: Source) -> dict[str, Array]:
    if isinstance(sample, list | tuple) and len(sample) == 1:
        (sample,) = sample
    file = sample.get(name) if isinstance(sample, Mapping) else sample
    if (
        isinstance(medium, Audio)
        and isinstance(file, str | os.PathLike)
        and Path(file).suffix.lower() in AUDIO_SUFFIXES
    ):
        path = Path(os.fspath(file).removeprefix(f"{name}=")).expanduser()
        with about(path):
            sample = {**(sample if isinstance(sample, Mapping) else {}), name: read_recording(path, medium.rate)}
    if not isinstance(medium, Text) or not is_text(sample):
        return read_inputs(sample)
    with about(sample):
        text, tokenizer = read_text(Path(sample)), source.tokenizer
        if (found := encoded(tokenizer, text) if tokenizer else None) is None:
            raise InvalidError("the checkpoint has no usable tokenizer.json: pass token ids, as input_ids in an .npz")
        if not text.strip() or not found.ids:
            raise InvalidError("it has no text")
        if medium.vocab_size and (largest := max(found.ids)) >= medium.vocab_size:
            raise InvalidError(f"the checkpoint's tokenizer gives the token {largest}, which the model lacks")
    return {name: np.array(found.ids)}


def _row(name: str, array: Array, kinds: str) -> Array:
    if array.dtype.kind not in kinds or not array.ndim or not 0 < array.size == array.shape[-1]:
        what = "floats" if kinds == "f" else "integers"
        raise InvalidError(f"{name} is {array.dtype}{list(array.shape)}, but must be one row of {what}")
    return array.ravel()
