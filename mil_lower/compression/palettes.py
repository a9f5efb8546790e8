"""Tables of numbers found by weighted k-means, many at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mil_lower.graph.types import Array

_ROUNDS = 24


class Nearest:
    """Finds the nearest entry in each of several sorted tables, by a binary search of all numbers in step."""

    def __init__(self, tables: Array, table_of: Array) -> None:
        """`table_of` says which table a number belongs to, and broadcasts against the numbers."""
        self.entries, self._table_of = tables.reshape(-1), table_of
        middles, entries = tables[:, 1:] / 2 + tables[:, :-1] / 2, tables.shape[1]
        spans = [entries >> level for level in range(entries.bit_length() - 1)]
        self._first, *self._levels = (middles[:, span // 2 - 1 :: span].ravel() for span in spans)
        self._first = self._first[table_of]

    def __call__(self, numbers: Array) -> Array:
        """Positions in `entries`."""
        places: Array = (numbers > self._first) + 2 * self._table_of
        for edges in self._levels:
            is_above = numbers > edges.take(places, mode="clip")
            places += places
            places += is_above
        return places


class Histogram:
    """Stands in for the numbers that a table is fitted to. The bins are narrowest near 0, where most numbers lie."""

    def __init__(self, peak: float, bins: int) -> None:
        """`peak` is the largest magnitude."""
        self._scale = np.float32((bins / 2 - 1) / np.sqrt(peak or 1))
        self.mass, self.moment = np.zeros((2, bins))

    def add(self, points: Array, importance: Array) -> None:
        """`importance` weighs each point's squared error."""
        places = np.copysign(np.sqrt(np.abs(points)), points)
        places *= self._scale
        places += len(self.mass) / 2
        flat, importance = places.astype(np.intp).ravel(), importance.astype(float)
        self.mass += np.bincount(flat, importance.ravel(), len(self.mass))
        self.moment += np.bincount(flat, (importance * points).ravel(), len(self.mass))


def k_means(histograms: Sequence[Histogram], k: int) -> Array:
    """A sorted table of `k` numbers for each histogram.

    This is Lloyd's algorithm on the bins' means, where a cluster is a run and its mean comes from two running sums.
    """
    mass, moment = np.array([one.mass for one in histograms]), np.array([one.moment for one in histograms])
    rows, length = np.arange(len(mass))[:, None], mass.shape[1]
    points = np.divide(moment, mass, out=np.full_like(mass, -np.inf), where=mass > 0)
    points[:, :1] = np.nan_to_num(points[rows, (mass > 0).argmax(1)[:, None]], neginf=0)
    np.maximum.accumulate(points, 1, out=points)  # An empty bin repeats the one before.
    centres = np.array([_first_centres(own[n > 0], n[n > 0], k) for own, n in zip(points, mass, strict=True)])
    offsets = rows * 4 * (np.abs(points[:, [0, -1]]).max() or 1)
    line = (points + offsets).reshape(-1)
    mass, moment = (np.pad(terms.cumsum(-1), [(0, 0), (1, 0)]) for terms in (mass, moment))
    edges = np.full((len(points), k + 1), length)
    edges[:, 0] = 0
    for _ in range(_ROUNDS):
        edges[:, 1:-1] = line.searchsorted((centres[:, 1:] + centres[:, :-1]) / 2 + offsets) - rows * length
        sizes, sums = np.diff(mass[rows, edges]), np.diff(moment[rows, edges])
        centres = np.divide(sums, sizes, out=centres, where=sizes > 1e-9 * mass[:, -1:])
    return np.sort(centres)


def _first_centres(points: Array, mass: Array, k: int) -> Array:
    """The best centres lie about as densely as the cube root of the data's density (Panter and Dite, 1951)."""
    if len(points) <= k:
        return np.pad(points, (0, k - len(points)), mode="edge") if len(points) else np.zeros(k)
    around = np.concatenate([points[:1], points, points[-1:]])
    worth = np.cbrt(mass * np.square(around[2:] - around[:-2]))
    for _ in range(8):  # An outlier has no use for more than one.
        if worth.max() <= (most := worth.sum() / k):
            break
        worth = np.minimum(worth, most)
    share = worth.cumsum()
    centres: Array = points[share.searchsorted((np.arange(k) + 0.5) / k * share[-1])]
    return centres
