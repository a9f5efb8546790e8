"""What calibration knows of a layer's inputs, and what follows from that for rounding its weights.

A row of weights w that is stored as q adds (w − q)·H·(w − q)ᵀ to the squared error of the layer's result, where H sums
the outer products of the vectors that the row meets. All arrays here have a first axis for the parts of the layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mil_lower.graph.types import FLOAT32, Array

_LOUDEST = 8  # A vector counts for at most this many loud ones. A decoder's first token would drown all others.
_DAMPING, _DAMPING_IF_FEW = 0.04, 0.1  # The second is for each column per vector.


class Feedback(NamedTuple):
    """H as L·D·Lᵀ, with a unit diagonal in the lower triangular L, once the columns are put in `order`."""

    order: Array
    lower: Array
    pivots: Array  # D, in the columns' own order: what an error costs after later columns have made up for it.


@dataclass
class Moments:
    second: Array  # H.
    count: int  # Of the vectors.

    @classmethod
    def of(cls, vectors: Array) -> Moments:
        """The moments of vectors given as [parts, count, columns]."""
        powers = np.vecdot(vectors, vectors).sum(0)
        limit = _LOUDEST * np.quantile(powers, 0.95)
        scaled = vectors * np.sqrt(limit / np.maximum(powers, limit))[:, None] if limit > 0 else vectors
        return cls(scaled.mT @ scaled, vectors.shape[1])

    def __add__(self, other: Moments) -> Moments:
        return Moments(self.second + other.second, self.count + other.count)

    @property
    def is_sound(self) -> bool:
        return bool(self.second.any() and np.isfinite(self.second).all())

    def feedback(self, steps: Array) -> Feedback:
        """H factored for GPTQ, given each column's grid step. The costliest columns come last, and round first."""
        # H is damped more if it comes from few vectors. A column whose input was always zero still counts a little.
        powers = np.einsum("pii->pi", self.second).astype(float)
        powers += (_DAMPING + _DAMPING_IF_FEW * powers.shape[-1] / self.count) * (
            powers + np.median(powers[powers > 0])
        )
        order = np.argsort(powers.sum(0) * steps**2, kind="stable")
        damped = self.second.take(order, 1).take(order, 2).astype(float)
        np.einsum("pii->pi", damped)[:] = powers[:, order]
        lower = np.linalg.cholesky(damped)
        roots = np.einsum("pii->pi", lower)
        return Feedback(order, (lower / roots[:, None]).astype(FLOAT32), np.square(roots)[:, np.argsort(order)])

    def power(self, weights: Array) -> float:
        """The sum of squares of the layer's result with these `weights`."""
        return float(np.vecdot(weights @ self.second, weights, dtype=float).sum())
