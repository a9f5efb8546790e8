"""What calibration knows of a layer's inputs, and what follows from that for rounding its weights.

A row of weights w that is stored as q adds (w − q)·H·(w − q)ᵀ to the squared error of the layer's result, where H sums
the outer products of the vectors that the row meets. All arrays here have a first axis for the parts of the layer.

A few thousand vectors show only the strongest directions of a wide layer's inputs. So its H is taken to be those and a
diagonal, which loses about 0.1 dB, and is far cheaper to factor and to apply.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mil_lower.graph.types import FLOAT32, Array

WIDE = 4096  # A layer with more inputs keeps its vectors in place of H.
_MOST_KEPT = 2**26  # Elements of those vectors.
_DIRECTIONS = 512
_LOUDEST = 8  # A vector counts for at most this many loud ones. A decoder's first token would drown the rest.
# What is added to a column's power, as shares of its own and of the median: of all the power, and for each column per
# vector, of what the strongest directions leave. Few vectors already show those well.
_DAMPING, _DAMPING_IF_FEW = 0.04, (0.6, 1.2)
_WIDE_SHARE = 0.4  # Of the second. Leaving out the weak directions does the rest.
_CERTAIN_DIRECTIONS = 64
_DAMPING_IF_STRESSED = 0.002
_JITTER = 0.01  # Beside a unit diagonal, for an H that has fewer directions.
_LARGEST = 1e32
_PANEL = 256  # Columns that are factored together.


class Panel(NamedTuple):
    """Some rows of U."""

    columns: slice
    corner: Array  # The square on the diagonal.
    beyond: Array  # What lies to its right, or for a wide layer, what gives that when multiplied by the basis.


class Feedback(NamedTuple):
    """H as Uᵀ·D·U, with a unit diagonal in the upper triangular U, once the columns are put in `order`."""

    order: Array
    panels: list[Panel]
    basis: Array | None  # For a wide layer, [parts, directions, columns].
    pivots: Array  # D, in the columns' own order: what an error costs after later columns have made up for it.


@dataclass
class Moments:
    sums: Array  # H, or for a wide layer the vectors.
    count: int  # Of the vectors.
    stressed: Array | None = None  # Further vectors, which are known to matter. They join H after its damping.

    @classmethod
    def of(cls, vectors: Array, stress: Array | None = None) -> Moments:
        """The moments of vectors given as [parts, count, columns]. Each row of `stress` mixes a further one."""
        powers = np.vecdot(vectors, vectors).sum(0)
        limit = _LOUDEST * np.quantile(powers, 0.95)
        scaled = vectors * np.sqrt(limit / np.maximum(powers, limit))[:, None] if limit > 0 else vectors
        stressed = None if stress is None else stress @ scaled
        return cls(scaled if vectors.shape[-1] > WIDE else scaled.mT @ scaled, vectors.shape[1], stressed)

    def __add__(self, other: Moments) -> Moments:
        if self._is_wide and self.sums.size >= _MOST_KEPT:
            return self
        sums = np.concatenate([self.sums, other.sums], 1) if self._is_wide else self.sums + other.sums
        stressed = [one.stressed for one in (self, other) if one.stressed is not None]
        return Moments(sums, self.count + other.count, np.concatenate(stressed, 1) if stressed else None)

    @property
    def _is_wide(self) -> bool:
        return bool(self.sums.shape[-1] > WIDE)

    @cached_property
    def _powers(self) -> Array:
        """The diagonal of H."""
        powers: Array = np.einsum("pni,pni->pi", *[self.sums] * 2) if self._is_wide else np.einsum("pii->pi", self.sums)
        return powers.astype(float)

    @property
    def is_sound(self) -> bool:
        """Whether there is a signal, which leaves float32 room for sums and stress."""
        return bool(0 < self._powers.max() < _LARGEST)

    def feedback(self, steps: Array) -> Feedback:
        """H factored for GPTQ, for columns in units of their `steps`. The costliest come last, and round first."""
        damped = self._damped_powers
        stressed = self.sums[:, :0] if self.stressed is None else self.stressed
        diagonal = damped + (1 + _DAMPING_IF_STRESSED) * np.square(stressed).sum(1)
        order = np.argsort(diagonal.sum(0) * steps**2, kind="stable")
        # It is factored with a unit diagonal, which keeps float32 safe.
        scales, sizes = (diagonal**-0.5).astype(FLOAT32), (np.sqrt(diagonal) * steps)[:, None, order].astype(FLOAT32)
        if self._is_wide:
            strongest = _strongest_directions(self.sums, (damped**-0.5).astype(FLOAT32))
            basis = (np.concatenate([strongest, stressed], 1) * scales[:, None])[..., order]
            factored = _factored_wide(basis)
        else:
            basis, second = None, self.sums + stressed.mT @ stressed if stressed.size else self.sums
            factored = _factored(second, order, scales)
        panels, roots = [], []
        for own, corner, beyond in factored:
            corner = corner * sizes[..., own]
            roots.append(root := np.einsum("pii->pi", corner)[..., None])
            beyond = beyond * sizes[..., own.stop :] if basis is None else beyond
            panels.append(Panel(own, corner / root, beyond / root))
        pivots = np.square(np.concatenate(roots, 1)[:, np.argsort(order), 0], dtype=float)
        return Feedback(order, panels, None if basis is None else basis * sizes, pivots)

    @cached_property
    def _damped_powers(self) -> Array:
        """More is added if H comes from few vectors. A column whose input was always zero still counts a little."""
        powers = self._powers
        columns, usual = powers.shape[-1], np.median(powers[powers > 0])
        rest = powers * self._unexplained(powers, min(_CERTAIN_DIRECTIONS, self.count // 2, columns // 4))
        few, (own, median) = columns / self.count * (_WIDE_SHARE if self._is_wide else 1), _DAMPING_IF_FEW
        damped: Array = powers + _DAMPING * (powers + usual) + few * (own * rest + median * np.median(rest[powers > 0]))
        return damped

    def _unexplained(self, powers: Array, count: int) -> Array:
        """The share of each column's power that lies outside about the `count` strongest directions."""
        scales = (np.where(powers > 0, powers, np.inf) ** -0.5).astype(FLOAT32)[..., None]

        def times_h(x: Array) -> Array:
            product = self.sums @ (x * scales)
            return np.asarray((self.sums.mT @ product if self._is_wide else product) * scales)

        axes = np.linalg.qr(times_h(np.random.default_rng(0).standard_normal((powers.shape[-1], count), FLOAT32)))[0]
        seen = times_h(axes).astype(float)
        explained = np.vecdot(seen @ np.linalg.inv(axes.mT @ seen + _JITTER * np.eye(count)), seen)
        return np.asarray(((1 - explained) / (1 - count / self.count)).clip(0, 1))

    def power(self, weights: Array) -> float:
        """The sum of squares of the layer's result with these `weights`."""
        pair = [weights @ self.sums.mT] * 2 if self._is_wide else [weights @ self.sums, weights]
        return float(np.vecdot(*pair, dtype=float).sum())


def _panels(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _PANEL, count)) for start in range(0, count, _PANEL))


def _factored(second: Array, order: Array, scales: Array) -> Iterator[Panel]:
    """The Cholesky factor of H in that order, with its rows and columns times `scales`, and ones on its diagonal."""
    upper, scales = np.zeros(second.shape, FLOAT32), scales[:, order]
    for own in _panels(len(order)):
        rows = second[:, order[own]].take(order[own.start :], 2) * scales[:, own, None] * scales[:, None, own.start :]
        count = own.stop - own.start
        np.einsum("pii->pi", rows[..., :count])[:] = 1
        rows -= upper[:, : own.start, own].mT @ upper[:, : own.start, own.start :]
        lower = np.linalg.cholesky(rows[..., :count])
        if own.stop < len(order):
            upper[:, own, own.stop :] = np.linalg.inv(lower) @ rows[..., count:]
        yield Panel(own, lower.mT, upper[:, own, own.stop :])


def _strongest_directions(vectors: Array, scales: Array) -> Array:
    """A few rows whose outer products hold most of those of `vectors`, judged times `scales` (Halko et al., 2011)."""
    mix = np.random.default_rng(0).standard_normal((min(_DIRECTIONS, vectors.shape[1]), vectors.shape[1]), FLOAT32)
    axes = np.linalg.qr(vectors @ (mix @ vectors * scales[:, None] * scales[:, None]).mT)[0]
    found: Array = axes.mT @ vectors
    return found


def _factored_wide(basis: Array) -> Iterator[Panel]:
    """The Cholesky factor of basisᵀ·basis with ones on its diagonal. What is left to factor keeps that form."""
    rest = 1 - np.square(basis).sum(1)
    middle = np.tile(np.eye(basis.shape[1], dtype=FLOAT32), (len(basis), 1, 1))
    for own in _panels(basis.shape[-1]):
        rows = basis[..., own].mT @ middle
        corner = rows @ basis[..., own]
        np.einsum("pii->pi", corner)[:] += rest[:, own]
        lower = np.linalg.cholesky(corner)
        beyond = np.linalg.inv(lower) @ rows
        middle -= beyond.mT @ beyond
        yield Panel(own, lower.mT, beyond)
