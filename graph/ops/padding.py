"""Padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims, intervals
from mil_lower.graph.constants import Operand, as_value, known
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.intervals import Interval
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.elementwise import where
from mil_lower.graph.ops.shapes import as_shape, concatenate, expand_dims, full, narrow, reshape, strided_slice, zeros
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import Way, always
from mil_lower.graph.traits import Traits
from mil_lower.graph.types import Array, Type, with_dim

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


def _pad_bounds(node: Node, x: Interval) -> Interval:
    fill = node.attrs["fill"].real
    return intervals.hull(x, (fill, fill)) if node.attrs["mode"] == "constant" else x


@primitive(
    _pad_type,
    _pad,
    moves=True,
    traits=Traits(scaling=scales("a -> a", fill="a"), bounds=_pad_bounds, streams=always(Way.PADS)),
)
def pad(x: Value, widths: Iterable[Sequence[Dim]], mode: str = "constant", fill: float = 0) -> Value:
    """As `numpy.pad`, with a (before, after) pair for each axis."""
    if not isinstance(widths, Iterable):
        raise InvalidError(f"the widths {widths} must be one pair of sizes for each axis")
    if isinstance(fill, Value):
        raise InvalidError(f"the fill must be a number, not a value of {fill.type}: use where() or concatenate()")
    x, pairs = as_value(x), tuple(map(as_shape, widths))
    return x if pairs == ((0, 0),) * x.ndim else pad.bind(x, widths=pairs, mode=mode, fill=fill)


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, mode: str = "constant", fill: float = 0) -> Value:
    return pad(x, [(before, after) if i == axis % x.ndim else (0, 0) for i in range(x.ndim)], mode, fill)


def pad_to(x: Value, shape: Sequence[Dim]) -> Value:
    """`x` with zeros at the end of each axis that is shorter than in `shape`."""
    for axis, size in enumerate(shape):
        if not dims.same(x.shape[axis], size):
            # Joined and cut, since the width may be 0 at run time (rule A6).
            width = size - x.shape[axis] if dims.is_static(size, x.shape[axis]) else dims.maximum(size, 1)
            x = narrow(concatenate([x, zeros(with_dim(x.shape, axis, width), x.dtype)], axis), axis, 0, size)
    return x


def pad_or_crop(x: Value, widths: Sequence[Sequence[Dim]], mode: str = "constant", fill: Operand = 0) -> Value:
    """`pad`, where a negative width cuts elements off, and `fill` may be a value of one element."""
    if len(widths) != x.ndim:
        raise InvalidError(f"{len(widths)} pairs of widths do not match {x.type}")
    added = [[dims.maximum(width, 0) for width in pair] for pair in widths]
    cuts = [[dims.maximum(-width, 0) for width in pair] for pair in widths]
    sizes = as_shape(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    left = [size - sum(cut) for size, cut in zip(x.shape, cuts, strict=True)]
    if any(dims.at_most(size, -1) for size in (sizes if mode == "constant" else left)):
        raise InvalidError(
            f"the widths {', '.join(map(dims.show, map(tuple, widths)))} cut off more than {x.type} holds"
        )
    if mode == "constant":  # In this order a cut may reach into the other end's padding.
        return strided_slice(_fill(x, added, fill), [cut[0] for cut in cuts], sizes)
    return pad(strided_slice(x, [cut[0] for cut in cuts], left), added, mode)


def _fill(x: Value, widths: Sequence[Sequence[Dim]], fill: Operand) -> Value:
    if not isinstance(fill, Value):
        return pad(x, widths, fill=fill)
    if (number := known(fill)) is not None:
        return pad(x, widths, fill=number.item())
    ones = full([size if any(n != 0 for n in pair) else 1 for size, pair in zip(x.shape, widths, strict=True)], 1)
    return where(pad(ones, widths) > 0, pad(x, widths), reshape(fill, ()))


def spread(x: Value, axis: int, step: int) -> Value:
    """`x` with `step - 1` zeros between neighbours along an axis."""
    length = x.shape[axis]
    if step == 1 or length == 1:
        return x
    spaced = pad_axis(expand_dims(x, axis + 1), axis + 1, 0, step - 1)
    return narrow(reshape(spaced, with_dim(x.shape, axis, length * step)), axis, 0, (length - 1) * step + 1)
