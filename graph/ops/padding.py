"""Padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.shapes import as_shape
from mil_lower.graph.types import Array, Type

Widths = tuple[tuple[Dim, Dim], ...]
PAD_MODES = ("constant", "reflect", "edge", "wrap")


def _pad_type(x: Type, *, widths: Widths, mode: str, fill: float) -> Type:
    if mode not in PAD_MODES:
        raise InvalidError(f"mode '{mode}' is not one of {', '.join(PAD_MODES)}")
    if len(widths) != len(x.shape) or any(len(pair) != 2 or dims.at_most(dims.minimum(*pair), -1) for pair in widths):
        raise InvalidError(f"the widths {widths} must be one pair of sizes for each axis")
    return Type(x.dtype, as_shape(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)))


def _pad(x: Array, *, widths: Widths, mode: Any, fill: float) -> Array:
    padded: Array = np.pad(x, widths, constant_values=fill) if mode == "constant" else np.pad(x, widths, mode)
    return padded


@primitive(_pad_type, _pad, moves=True)
def pad(x: Value, widths: Iterable[Sequence[Dim]], mode: str = "constant", fill: float = 0) -> Value:
    """As `numpy.pad`, with a (before, after) pair for each axis."""
    pairs = tuple(map(as_shape, widths))
    return x if pairs == ((0, 0),) * x.ndim else pad.bind(x, widths=pairs, mode=mode, fill=fill)


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, mode: str = "constant", fill: float = 0) -> Value:
    return pad(x, [(before, after) if i == axis % x.ndim else (0, 0) for i in range(x.ndim)], mode, fill)
