"""Constants that are decoded when they are needed, and how long the decoded arrays are kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from mil_lower.package.reading import SavedPackage
from mil_lower.simulator.tensors import Array

Rows: TypeAlias = Array | slice
FRUGAL_BYTES = 64 << 20


@dataclass(eq=False, slots=True)
class Weight:
    """A constant of the program, plain or compressed, that has not been decoded."""

    key: Hashable  # Equal for equal constants, also across functions.
    shape: tuple[int, ...]
    decode: Callable[..., Any]
    """Gives all of it, or with a vector of indices or a slice on axis 0, only those rows."""
    has_rows: bool = True  # Whether some rows can be had without the rest.


class WeightCache:
    """Keeps the first `room` bytes that are decoded. Past that, an array is shared only while someone holds it.

    Nothing is evicted: each call reads the weights in the same order, so the oldest is always the next one needed.
    """

    def __init__(self, room: float) -> None:
        self._room = room
        self._kept: dict[Hashable, Any] = {}
        self._in_use: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def load(self, weight: Weight) -> Any:
        found = self._kept.get(weight.key)
        if found is None and (found := self._in_use.get(weight.key)) is None:
            found = weight.decode()
            if not isinstance(found, np.ndarray):
                self._kept[weight.key] = found
                return found
            found.flags.writeable = False
            if found.nbytes <= self._room:
                self._room -= found.nbytes
                self._kept[weight.key] = found
            else:
                self._in_use[weight.key] = found
        return found


_CACHES: WeakKeyDictionary[SavedPackage, dict[bool, WeightCache]] = WeakKeyDictionary()


def cache_of(package: SavedPackage, keep_weights: bool) -> WeightCache:
    """The package's one cache of this kind, so that its functions hold each weight in memory only once."""
    caches = _CACHES.setdefault(package, {})
    if keep_weights not in caches:
        caches[keep_weights] = WeightCache(math.inf if keep_weights else _frugal_room(package))
    return caches[keep_weights]


def _frugal_room(package: SavedPackage) -> int:
    """The cache's size in bytes. A large package gets none: keeping a few of its weights would save little time."""
    stored = sum(extent.size for extent in package.check_weights().values())
    return FRUGAL_BYTES if stored <= 2 * FRUGAL_BYTES else 0
