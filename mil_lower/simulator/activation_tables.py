"""The Neural Engine's activations, as rule N7 reports them: straight lines between 33 evenly spaced fp16 points.

The source gives each table's range, and says that the points of `silu` and `gelu` are fitted and not sampled. How they
are fitted, and what happens beyond a table's ends, is our inference from the figures that it gives.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from mil_lower.simulator.error_function import erf
from mil_lower.simulator.ops import activation
from mil_lower.simulator.tensors import Array

_POINTS = 33


@dataclass(frozen=True)
class _Table:
    exact: Callable[[Array], Any]
    limit: Callable[[Array], Any]  # What the function tends to, far from 0.
    end: float  # The points span [-end, end], or [0, end] if the function is odd.
    reach: float  # One more line leads from the last point to the limit, and meets it here.
    is_odd: bool = False
    is_fitted: bool = False

    def __call__(self, x: Array) -> Array:
        return np.where(np.abs(x) > self.reach, self.limit(x), np.interp(x, *self._corners)).astype(np.float32)

    @cached_property
    def _corners(self) -> tuple[Array, Array]:
        places = np.linspace(-self.end, self.end, 2 * _POINTS - 1 if self.is_odd else _POINTS, dtype=np.float32)
        heights = (self._fit(places) if self.is_fitted else self.exact(places)).astype(np.float16)
        if self.reach == self.end:
            return places, heights
        first, last = self.limit(np.array([-self.reach, self.reach]))
        return np.r_[-self.reach, places, self.reach], np.r_[first, heights, last]

    def _fit(self, places: Array) -> Array:
        """Least squares over the normal fp16 numbers. They crowd around 0, so the error is least there."""
        bits = np.arange(np.float16(2**-14).view(np.uint16), np.float16(self.end).view(np.uint16) + 1, dtype=np.uint16)
        x = np.outer([-1, 1], bits.view(np.float16)).ravel()
        shares = np.maximum(1 - np.abs(x[:, None] - places) / (places[1] - places[0]), 0)
        return np.linalg.solve(shares.T @ shares, shares.T @ self.exact(x.astype(np.float32)))


_GELU = _Table(activation.gelu, activation.relu, 4, 4, is_fitted=True)


def _gelu(x: Array, mode: str = "EXACT") -> Any:
    """Two modes share a table. Nothing is reported of the third."""
    return _GELU(x) if mode.upper() in ("EXACT", "TANH_APPROXIMATION") else activation.gelu(x, mode)


ACTIVATION_TABLES: dict[str, Callable[..., Any]] = {
    "sigmoid": _Table(activation.sigmoid, partial(np.less, 0), 8, 9.9375),
    "silu": _Table(activation.silu, activation.relu, 8, 9.9375, is_fitted=True),
    "gelu": _gelu,
    "tanh": _Table(np.tanh, np.sign, 4, 4, is_odd=True),
    "erf": _Table(erf, np.sign, 2, 2.375, is_odd=True),
}
"""Kernels that take the place of these ops' own."""
