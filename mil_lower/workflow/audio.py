"""A recording as an input, and the outputs that only a recording has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.meanings import ClassScores
from mil_lower.workflow.rows import longest, padded

SAMPLE_RATES = range(100, 1_000_001)


@dataclass(frozen=True)
class Audio:
    """Samples in -1..1."""

    rate: int

    def __post_init__(self) -> None:
        if self.rate not in SAMPLE_RATES:
            raise ValueError(f"the sample rate is {self.rate}")

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Array]:
        samples, most = given[name], longest(types[name])
        if not len(samples):
            raise InvalidError("the audio has no samples")
        if len(samples) > most:
            raise InvalidError(f"the audio has {len(samples)} samples, but a window holds {most}")
        return {name: padded(samples, types[name])}


AudioMeaning: TypeAlias = ClassScores
