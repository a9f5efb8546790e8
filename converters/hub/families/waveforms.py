"""Models that read a waveform: wav2vec 2.0 and its relatives."""

from __future__ import annotations

from typing import Any

import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.families.pictures import PROCESSOR
from mil_lower.converters.hub.heads import TaskModule, list_labels
from mil_lower.converters.hub.loading import load_processor, refuse_own_code
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow

_EXTRACTOR = "Wav2Vec2FeatureExtractor"
_EPSILON = 1e-7  # That class adds it to the variance.
_DEFAULT_SECONDS = 10


class SpeechModule(TaskModule):
    def __init__(self, model: Any, task: Task, normalizes: bool) -> None:
        super().__init__(model, task)
        self.normalizes = normalizes

    def forward(self, audio: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.normalizes:
            centred = audio - audio.mean(-1, keepdim=True)
            audio = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + _EPSILON)
        return self.outputs(input_values=audio)


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    refuse_own_code(files, PROCESSOR)
    extractor = load_processor("AutoFeatureExtractor", files.folder, "feature extractor")
    if (name := type(extractor).__name__) != _EXTRACTOR:
        raise UnsupportedError(f"its {name} is not supported: only {_EXTRACTOR} is, which passes on the waveform")
    rate = int(extractor.sampling_rate)
    length = Size(_DEFAULT_SECONDS * rate, _samples_of_one_frame(model.config), unit=f"({_DEFAULT_SECONDS} seconds)")
    found = Recipe(
        SpeechModule(model, task, bool(extractor.do_normalize)),
        {"audio": (FLOAT32, ("batch", "samples"))},
        {"batch": Size(1), "samples": length},
        Workflow(inputs={"audio": Audio(rate)}),
    )
    normalised = " The package normalises it over its whole length, padding included." * bool(extractor.do_normalize)
    found.presets.notes.append(f"audio is one channel, in -1..1.{normalised}")
    if task is tasks.LETTERS and (files.folder / "vocab.json").is_file():
        refuse_own_code(files, "tokenizer_config.json")
        tokenizer = load_processor("AutoTokenizer", files.folder, "tokenizer")
        list_labels(found.presets, tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size))))
        found.presets.notes.append(f"Class {model.config.pad_token_id} is CTC's blank.")
    return found


def _samples_of_one_frame(config: Any) -> int:
    layers = zip(getattr(config, "conv_kernel", ()), getattr(config, "conv_stride", ()), strict=True)
    samples = 1
    for kernel, stride in reversed(list(layers)):
        samples = (samples - 1) * stride + kernel
    return samples
