"""What a model's input stands for, and how a row of tokens or samples is padded to a size that the input takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type

SAMPLE_RATES = range(100, 1_000_001)


@dataclass(frozen=True)
class Text:
    """Token ids, as [batch, tokens]."""

    vocab_size: int | None = None
    pad: int = 0
    mask: str | None = None  # The input that has 1 for each real token.
    tokenizer: dict[str, str] | None = None  # Where it is, unless in the package: an "id" and "revision", or a "path".

    def check(self, ids: Any) -> None:
        if self.vocab_size:
            check_tokens(ids, self.vocab_size)

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Array]:
        """The inputs for the row of ids that is `given` under `name`."""
        ids, most = given[name], longest(types[name])
        if not len(ids):
            raise InvalidError("the prompt has no tokens")
        if len(ids) > most:
            raise InvalidError(
                f"the prompt has {len(ids)} tokens, but the package's encoder takes {most}: "
                "shorten it, or convert with a larger --dim sequence=N"
            )
        self.check(ids)
        found = {name: padded(ids, types[name], self.pad)}
        return found | ({self.mask: padded(np.ones(len(ids)), types[self.mask])} if self.mask else {})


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


@dataclass(frozen=True)
class Picture:
    """How a picture of any size is made to fit. The input's `Pixels` say how it then becomes a tensor."""

    stretched: bool = False  # Otherwise it is cut to its centre.

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Any]:
        return {name: given[name]}


Medium: TypeAlias = Text | Picture | Audio


def check_tokens(ids: Any, vocab_size: int) -> None:
    if outside := [token for token in np.ravel(ids) if not 0 <= token < vocab_size]:
        raise InvalidError(f"token id {outside[0]} is outside the vocabulary, 0 to {vocab_size - 1}")


def longest(type: Type) -> int:
    """The most tokens or samples that an input takes."""
    return int(dims.bounds(type.shape[-1])[1])


def shortest_fitting(size: Dim, count: int) -> int:
    low, high = dims.bounds(size)
    return int(min((n for n in getattr(size, "choices", ()) or [max(count, low)] if count <= n <= high), default=high))


def padded(row: Any, type: Type, fill: int = 0) -> Array:
    """At the shortest length that fits. An input that needs several rows gets the same in each."""
    *batch, length = type.shape
    array = np.full([*(dims.bounds(size)[0] for size in batch), shortest_fitting(length, len(row))], fill, type.dtype)
    array[..., : len(row)] = row
    return array
