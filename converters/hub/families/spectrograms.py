"""Models that read a spectrogram in one call: AST and other classifiers, and CTC as Parakeet's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.families import waveforms
from mil_lower.converters.hub.filter_banks import EXACT, FEATURES, MASK, FilterBank, filter_bank, is_close, trial_clip
from mil_lower.converters.hub.heads import TaskModule
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.silence import blanked, real_lengths
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Presets, Request
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.audio import Audio, Subwords
from mil_lower.workflow.data import SOLE_FUNCTION, Meaning, Workflow
from mil_lower.workflow.stages import Call, Frames, Inner, Windows

_SECONDS = 30


class SpectrogramModule(TaskModule):
    """If the output has `frames`, those of padding come out as the blank, or else as zeros."""

    def __init__(self, model: Any, task: Task, bank: FilterBank, frames: Frames | None = None) -> None:
        super().__init__(model, task)
        self.bank, self.frames = bank, frames
        self.blank: int | None = None

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        made = self.bank(audio)
        mask = {"attention_mask": made[MASK]} if MASK in made else {}
        return self._padded(self.outputs(**{self.model.main_input_name: made[FEATURES]}, **mask), audio)

    def reference(self, audio: Tensor) -> dict[str, Tensor]:
        """The checkpoint's own extractor and model, on the clip alone."""
        outputs = self.outputs(**self.bank.wanted(audio))
        if self.frames:
            total = int(frame_counts(self.model, self.bank, torch.tensor([audio.shape[1] + self.bank.surplus])))
            outputs = {name: torch.nn.functional.pad(x, (0, 0, 0, total - x.shape[1])) for name, x in outputs.items()}
        return self._padded(outputs, audio)

    def _padded(self, outputs: dict[str, Tensor], audio: Tensor) -> dict[str, Tensor]:
        if self.frames is None:
            return outputs
        counts = (real_lengths(audio, self.bank.least) - self.frames.span) // self.frames.step + 1
        return {name: blanked(rows, counts, self.blank) for name, rows in outputs.items()}


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    extractor = waveforms.load_extractor(files)
    if not any(hasattr(extractor, name) for name in ("mel_filters", "num_mel_bins")):
        return waveforms.recipe(model, task, files, request)
    bank, calls = filter_bank(extractor), list[Inner]([Call(SOLE_FUNCTION)])
    if task is tasks.AUDIO_CLASSES:
        return windowed(SpectrogramModule(model, task, bank), calls, {})
    if task is not tasks.LETTERS:
        raise UnsupportedError(f"a model that reads a spectrogram is not supported for {task.name}")
    module = SpectrogramModule(model, task, bank, frames_of(model, bank))
    tokenizer = waveforms.load_tokenizer(files)
    module.blank = (tokenizer or model.config).pad_token_id
    letters = waveforms.letters_of(tokenizer, model.config.vocab_size)
    found = windowed(module, calls, {"logits": letters if letters.letters else Subwords(int(module.blank or 0))})
    found.tokenizer = None if letters.letters else files
    found.presets.notes.append(f"Class {module.blank} is CTC's blank.")
    return found


def windowed(module: SpectrogramModule, calls: list[Inner], outputs: Mapping[str, Meaning]) -> Recipe:
    """For a module that takes a window of `audio`."""
    bank = module.bank
    if bank.length is None:
        clip = trial_clip(bank.rate * 2 // 3, bank.rate)
        with blaming("transformers cannot run it"):
            got, want = module(clip), module.reference(clip)
        if not all(is_close(got[name], want[name]) for name in want):
            raise UnsupportedError(
                f"padding changes the results of {type(module.model).__name__}, despite its mask. "
                "Load the model yourself and give the module to mil_lower.convert"
            )
    windows = Windows(calls, frames=module.frames, overlap=waveforms.OVERLAP if module.frames else 0.0)
    size = Size(_SECONDS * bank.rate, bank.least, unit=f"({bank.rate} to a second)")
    return Recipe(
        module,
        {"audio": (FLOAT32, (1, bank.length or "samples"))},
        {} if bank.length else {"samples": size},
        Workflow([windows], {"audio": Audio(bank.rate, bank.least, not bank.pads)}, outputs=dict(outputs)),
        Presets(exact=EXACT, notes=[] if bank.pads else [waveforms.MASKED]),
        reference=module.reference,
    )


def frame_counts(model: Any, bank: FilterBank, samples: Tensor) -> Tensor:
    shorten = getattr(model, "_get_subsampling_output_length", None) or model._get_feat_extract_output_lengths
    return torch.as_tensor(shorten(bank.count(samples)))


def frames_of(model: Any, bank: FilterBank) -> Frames:
    """From the lengths at which the model gives one frame more."""
    with blaming("transformers cannot tell how many frames it gives"):
        counts = frame_counts(model, bank, torch.arange(2 * bank.rate))
        *_, before, last = (counts.diff().nonzero()[:, 0] + 1).tolist()
    return Frames(last - (int(counts[last]) - 1) * (last - before), last - before)
