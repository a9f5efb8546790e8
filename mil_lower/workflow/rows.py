"""Fitting a row of tokens or samples to a size that an input takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type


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
