"""A recording as an input, and the outputs that only a recording has."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.meanings import JudgedAs
from mil_lower.workflow.rows import longest, padded
from mil_lower.workflow.voice import Speech

SAMPLE_RATES = range(100, 1_000_001)
_FAINTEST = 2.0**-24  # The smallest number that is not 0 in fp16.


def time_last(type: Type) -> Type:
    """Without the axis of one channel that some models have after the samples."""
    return Type(type.dtype, type.shape[:-1]) if len(type.shape) > 1 and type.shape[-1] == 1 else type


@dataclass(frozen=True)
class Audio:
    """Samples in -1..1."""

    rate: int
    least: int = 1  # The fewest samples that give one frame of output.
    zeros_are_padding: bool = False  # The package ignores those at the end, unless there is nothing else.

    def __post_init__(self) -> None:
        if self.rate not in SAMPLE_RATES:
            raise ValueError(f"the sample rate is {self.rate}")

    def check(self, samples: Sized) -> None:
        if not len(samples):
            raise InvalidError("the audio has no samples")
        if len(samples) < self.least:
            needed = f"{self.least} ({1000 * self.least / self.rate:.3g} ms)"
            raise InvalidError(f"the audio has {len(samples)} samples, but the model needs at least {needed}")

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Array]:
        samples, type = given[name], time_last(types[name])
        self.check(samples)
        if len(samples) > (most := longest(type)):
            raise InvalidError(f"the audio has {len(samples)} samples, but a window holds {most}")
        rows = padded(samples, type)
        if self.zeros_are_padding and abs(samples[-1]) < _FAINTEST:
            rows[..., len(samples) - 1] = _FAINTEST  # So that silence at the end is not taken for padding.
        return {name: rows.reshape(rows.shape + types[name].shape[rows.ndim :])}


@dataclass(frozen=True)
class Letters:
    """CTC's scores, as [batch, frames, classes]. A run of frames with the same best class writes its letter once."""

    judged_as: ClassVar[JudgedAs] = "classes"
    letters: list[str] = field(default_factory=list)  # By class, with "" for the blank. Empty if they are not known.
    space: str = " "  # The letter between two words.
    separator: str = ""  # What the text has between two letters.
    lower: bool = False  # The text is put in lower case.
    tidies: bool = False  # The text loses its spaces before punctuation and English contractions.


@dataclass(frozen=True)
class Subwords:
    """The scores of a tokenizer's tokens, as [batch, frames, classes]: a transducer's, or else CTC's."""

    judged_as: ClassVar[JudgedAs] = "classes"
    blank: int


@dataclass(frozen=True)
class FrameFeatures:
    """A vector for each frame, as [batch, frames, width]."""

    judged_as: ClassVar[JudgedAs] = "embedding"


AudioMeaning: TypeAlias = Letters | Subwords | FrameFeatures | Speech
