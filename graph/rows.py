"""Matrices that are too large to hold, such as a language model's embedding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mil_lower.graph.types import Array, DType
from mil_lower.graph.weights import Weight

MOST_HELD = 2**25  # Elements. A larger matrix is read in blocks.
_BLOCK = 2**20


@dataclass(frozen=True, eq=False)
class Rows:
    """Stands in for an array. A slice reads only those rows, and NumPy's functions read them all."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[int, int], Array]

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: DType, load_range: Callable[[int, int], Array]) -> Rows:
        width = shape[1]
        return cls(shape, dtype, lambda start, stop: load_range(start * width, stop * width).reshape(-1, width))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, step = rows.indices(len(self))
        return self.read(start, stop) if step == 1 else self.take(np.arange(start, stop, step))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        whole = np.empty(self.shape, dtype or self.dtype)
        for rows in blocks(self, _BLOCK):
            whole[rows] = self[rows]
        return whole

    def astype(self, dtype: DType, copy: bool = True) -> Array:
        return np.asarray(self, dtype)

    def mapped(self, function: Callable[[Array], Array], dtype: DType) -> Rows:
        """With a function applied to each element."""
        return Rows(self.shape, dtype, lambda start, stop: function(self.read(start, stop)))

    def take(self, indices: Array) -> Array:
        wanted, places = np.unique(indices, return_inverse=True)
        found = np.empty((len(wanted), *self.shape[1:]), self.dtype)
        for row, index in zip(found, wanted.tolist(), strict=True):
            row[...] = self.read(index, index + 1)[0]
        return found[places.reshape(indices.shape)]

    def product(self, x: Array) -> Array:
        """x @ self.T"""
        vectors = x.reshape(-1, x.shape[-1])
        found = np.empty((len(vectors), len(self)), np.result_type(x, self.dtype, np.float32))
        for rows in blocks(self, _BLOCK):
            found[:, rows] = (self[rows] @ vectors.T).T
        return found.reshape(*x.shape[:-1], -1)


def rows_or_array(weight: Weight) -> Any:
    """The weight's numbers: as `Rows` if it is a large matrix that can be read in parts."""
    if (read := weight.load_range) is None or len(weight.shape) != 2 or weight.size <= MOST_HELD:
        return weight.load()
    return Rows.of(weight.shape, weight.dtype, read)


def blocks(matrix: Array | Rows, size: int, multiple: int = 1) -> Iterator[slice]:
    """Runs of rows that have about `size` elements each, and a `multiple` of rows."""
    count = max(size // (matrix.shape[1] * multiple), 1) * multiple
    return (slice(start, min(start + count, len(matrix))) for start in range(0, len(matrix), count))
