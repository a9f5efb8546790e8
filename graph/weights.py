"""Large constants, which are read or computed only when something needs their numbers."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from mil_lower.graph.types import Array, DType

SMALL = 1024  # Constants of up to this many elements are held in memory and folded at once.


@dataclass(frozen=True)
class Weight:
    """`load` is called each time and its result is not kept. Weights with equal keys hold equal numbers."""

    dtype: DType
    shape: tuple[int, ...]
    key: Hashable
    load: Callable[[], Array] = field(compare=False, repr=False)
    depth: int = field(default=0, compare=False)  # How many folded nodes lie between it and stored data.

    @classmethod
    def of(cls, array: Array) -> Weight:
        array = np.ascontiguousarray(array)
        return cls(array.dtype, array.shape, hashlib.sha256(array.view(np.uint8).data).digest(), lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)
