"""Models that read a waveform: wav2vec 2.0 and its relatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.filter_banks import is_close
from mil_lower.converters.hub.heads import TaskModule, list_labels
from mil_lower.converters.hub.loading import blaming, load_processor, refuse_own_code
from mil_lower.converters.hub.processor import PROCESSOR
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.silence import Masks, blanked, frames_after, is_real, real_lengths, strided_convolutions
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.audio import Audio, FrameFeatures, Letters
from mil_lower.workflow.data import SOLE_FUNCTION, Meaning, Workflow
from mil_lower.workflow.stages import Call, Frames, Windows

_EXTRACTOR = "Wav2Vec2FeatureExtractor"
_EPSILON = 1e-7  # That class adds it to the variance.
# Beyond 20 seconds, the first convolution's result is too long for the Neural Engine (rule N3).
_USUAL_SECONDS, _OTHER_SECONDS = 10, (2, 5, 20)
OVERLAP = 1 / 6  # As in transformers' pipeline.
_TRIED_FRAMES = (13, 18, 40)  # Two clips, and what they are padded to.

MASKED = (
    "audio is one channel, in -1..1. Zeros at its end are padding, and change no result. If a clip's own last sample "
    "is 0, make it 6e-8."
)
_LEAKS = (
    "audio is one channel, in -1..1. Padding could not be hidden from this model, so it changes the results. With a "
    "range for 'samples' a clip needs none, but Core ML then keeps the model off the Neural Engine (rule C2)."
)


class SpeechModule(TaskModule):
    """As transformers computes it, so every sample counts."""

    def __init__(self, model: Any, task: Task, normalizes: bool) -> None:
        super().__init__(model, task)
        self.normalizes = normalizes

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        if self.normalizes:
            centred = audio - audio.mean(-1, keepdim=True)
            audio = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + _EPSILON)
        return self.outputs(input_values=audio)


class MaskedModule(SpeechModule):
    """Zeros at the end of a row are padding. Its frames come out as the blank, or else as zeros."""

    def __init__(self, plain: SpeechModule, least: int, blank: int | None) -> None:
        super().__init__(plain.model, plain.task, plain.normalizes)
        self.least, self.blank = least, blank

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        masks = Masks(self.model, real_lengths(audio, self.least))
        if self.normalizes:
            # Plain ops stay in fp32 here (rule B15), where a fused norm would not. The model amplifies their noise.
            count = masks.lengths.float()
            centred = torch.where(is_real(masks.lengths, audio.shape[1]), audio - audio.sum(1, True) / count, 0)
            audio = centred / (centred.square().sum(1, True) / count + _EPSILON).sqrt()
        with masks.applied():
            outputs = self.outputs(input_values=audio)
        if self.task is tasks.AUDIO_CLASSES:
            return outputs
        return {name: blanked(frames, masks.lengths, self.blank) for name, frames in outputs.items()}


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    extractor = load_extractor(files)
    if (name := type(extractor).__name__) != _EXTRACTOR:
        raise UnsupportedError(f"its {name} is not supported: of those that pass on the waveform, only {_EXTRACTOR} is")
    rate, frames = int(extractor.sampling_rate), frames_after(strided_convolutions(model))
    least = max(frames.span + (int(getattr(model.config, "squeeze_factor", 1)) - 1) * frames.step, 1)
    tokenizer = load_tokenizer(files) if task is tasks.LETTERS else None
    blank = getattr(tokenizer or model.config, "pad_token_id", None) if task is tasks.LETTERS else None
    plain = SpeechModule(model, task, bool(extractor.do_normalize))
    masked = MaskedModule(plain, least, blank)
    hides = _hides_padding(masked, plain, frames)
    others = [seconds * rate for seconds in _OTHER_SECONDS] if hides else range(least, _OTHER_SECONDS[-1] * rate + 1)
    unit = f"({rate} to a second)"

    calls: list[Any] = [Call(SOLE_FUNCTION)]
    windows, outputs = Windows(calls, frames=frames, overlap=OVERLAP), dict[str, Meaning]()
    if task is tasks.AUDIO_CLASSES:
        windows = Windows(calls)
    elif task is tasks.LETTERS:
        outputs["logits"] = letters_of(tokenizer, model.config.vocab_size)
    else:
        outputs["last_hidden_state"] = FrameFeatures()
    found = Recipe(
        masked if hides else plain,
        {"audio": (FLOAT32, ("batch", "samples"))},
        {"batch": Size(1), "samples": Size(_USUAL_SECONDS * rate, least, unit=unit, others=others)},
        Workflow([windows], {"audio": Audio(rate, least, zeros_are_padding=hides)}, outputs=outputs),
        unrepaired=plain if hides else None,
    )
    found.presets.notes.append(MASKED if hides else _LEAKS)
    if tokenizer:
        list_labels(found.presets, tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size))))
        found.presets.notes.append(f"Class {blank} is CTC's blank.")
    return found


def load_extractor(files: Files) -> Any:
    refuse_own_code(files, PROCESSOR)
    return load_processor("AutoFeatureExtractor", files.folder, "feature extractor")


def _hides_padding(masked: MaskedModule, plain: SpeechModule, frames: Frames) -> bool:
    """Whether padded clips get the results that transformers' own model gives each clip alone."""
    *lengths, total = (frames.span + (count - 1) * frames.step + frames.step // 3 for count in _TRIED_FRAMES)
    noise = torch.randn(len(lengths), total, generator=torch.Generator().manual_seed(0)) / 10 + 0.02
    clips = noise * is_real(torch.tensor(lengths)[:, None], total)

    def first_output(module: Callable[[Tensor], dict[str, Tensor]], audio: Tensor) -> Tensor:
        return next(iter(module(audio).values()))

    with blaming("transformers cannot run it"):
        wanted = [first_output(plain, clip[None, :length])[0] for clip, length in zip(clips, lengths, strict=True)]
    try:
        got = first_output(masked, clips)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # It is not built as the masks assume.
        return False
    return all(is_close(row[: len(want)], want) for row, want in zip(got, wanted, strict=True))


def load_tokenizer(files: Files) -> Any:
    if not (files.folder / "vocab.json").is_file():
        return None
    refuse_own_code(files, "tokenizer_config.json")
    auto: Any = transformers.AutoTokenizer
    with blaming("transformers cannot load its tokenizer"):  # Only encoding phonemes needs another library.
        return auto.from_pretrained(files.folder, trust_remote_code=False, local_files_only=True, do_phonemize=False)


def letters_of(tokenizer: Any, classes: int) -> Letters:
    """Empty unless the tokenizer is one of the two that are made for CTC."""
    if (kind := type(tokenizer).__name__) not in ("Wav2Vec2CTCTokenizer", "Wav2Vec2PhonemeCTCTokenizer"):
        return Letters()
    spells = kind == "Wav2Vec2CTCTokenizer"
    space = tokenizer.replace_word_delimiter_char if spells else ""
    written = {tokenizer.word_delimiter_token: space, tokenizer.pad_token: ""}
    return Letters(
        [written.get(token, token) for token in tokenizer.convert_ids_to_tokens(list(range(classes)))],
        space=space,
        separator="" if spells else " ",
        lower=spells and bool(tokenizer.do_lower_case),
        tidies=bool(tokenizer.clean_up_tokenization_spaces),
    )
