"""Large constants, which are read or computed only when something needs their numbers."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mil_lower.graph.types import Array, DType

SMALL = 1024  # Constants of up to this many elements are held in memory and folded at once.
_PIECE = 2**18
_TILE = 512


@dataclass(frozen=True)
class Weight:
    """`load` is called each time and its result is not kept. Weights with equal keys hold equal numbers."""

    dtype: DType
    shape: tuple[int, ...]
    key: Hashable
    load: Callable[[], Array] = field(compare=False, repr=False)
    depth: int = field(default=0, compare=False)  # How many folded nodes lie between it and stored data.
    # Gives the elements from one flat index up to another, if they can be had without the rest.
    load_range: Callable[[int, int], Array] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, array: Array) -> Weight:
        array = np.ascontiguousarray(array)
        return cls(array.dtype, array.shape, hashlib.sha256(array.view(np.uint8).data).digest(), lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def mapped(self, function: Callable[[Array], Array], key: Hashable) -> Weight:
        """With a function applied to each element, which keeps its dtype. `key` tells that function from others."""
        read = self.load_range
        load_range = None if read is None else lambda start, stop: function(read(start, stop))
        return Weight(self.dtype, self.shape, (key, self), lambda: function(self.load()), self.depth + 1, load_range)

    def pieces(self) -> Iterator[Array]:
        """Its elements in order, as vectors. Where it can be read in parts, little of it is in memory at a time."""
        if self.load_range is None:
            flat = flattened(self.load())
            yield from (flat[at : at + _PIECE] for at in range(0, flat.size, _PIECE))
        else:
            yield from (self.load_range(at, min(at + _PIECE, self.size)) for at in range(0, self.size, _PIECE))


def flattened(array: Array) -> Array:
    """The elements as a contiguous vector.

    NumPy is slow to copy a transposed matrix, whose columns compete for the same lines of the CPU's cache. So each
    tile goes through a buffer whose rows are a little longer.
    """
    if array.ndim != 2 or array.flags.c_contiguous or not array.flags.f_contiguous:
        return np.ravel(array)
    copy, buffer = np.empty(array.shape, array.dtype), np.empty((_TILE, _TILE + 16), array.dtype)
    for top, left in itertools.product(*(range(0, size, _TILE) for size in array.shape)):
        tile = np.s_[top : top + _TILE, left : left + _TILE]
        staged = buffer.T[: len(array[tile]), : array[tile].shape[1]]
        staged[...] = array[tile]
        copy[tile] = staged
    return copy.reshape(-1)
