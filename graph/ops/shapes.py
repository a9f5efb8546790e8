"""Ops that rearrange, repeat or join tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import sympy

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value, constant
from mil_lower.graph.core import Value
from mil_lower.graph.dim_flags import narrower_ranges
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.elementwise import cast, same_dtype, unify
from mil_lower.graph.timing import STEPWISE, Way, along, always, named_axes
from mil_lower.graph.traits import COPYING, Role, Traits
from mil_lower.graph.types import ANY, FLOAT32, INT32, Array, DType, Type, as_axes, as_axis, as_dtype, with_dim


def as_shape(shape: Iterable[Dim] | Dim) -> Shape:
    return tuple(map(dims.normalize, shape if isinstance(shape, Iterable) else [shape]))


def _require_sizes(shape: Shape) -> None:
    if any(dims.bounds(size)[1] < 0 for size in shape):
        raise InvalidError(f"shape {dims.show(shape)} has a negative dim")


def _reshape_type(x: Type, *, shape: Shape) -> Type:
    _require_sizes(shape)
    if not dims.may_equal(dims.product(x.shape), dims.product(shape)):
        raise InvalidError(f"shape {dims.show(shape)} holds another number of elements")
    return Type(x.dtype, shape)


@primitive(
    _reshape_type, lambda x, *, shape: x.reshape(shape), moves=True, traits=COPYING.streaming(always(Way.RESHAPES))
)
def reshape(x: Operand, shape: Iterable[Dim] | Dim) -> Value:
    """One dim may be -1: whatever is left."""
    value, sizes = as_value(x), as_shape(shape)
    if sizes.count(-1) == 1:
        axis = sizes.index(-1)
        sizes = with_dim(sizes, axis, dims.floor_div(value.size, dims.product(with_dim(sizes, axis))))
    return value if sizes == value.shape else reshape.bind(value, shape=sizes)


def expand_dims(x: Value, axis: int | Iterable[int]) -> Value:
    listed = list(axis) if isinstance(axis, Iterable) else [axis]
    axes, sizes = as_axes(listed, x.ndim + len(listed)), iter(x.shape)
    return reshape(x, [1 if i in axes else next(sizes) for i in range(x.ndim + len(axes))])


def squeeze(x: Value, axis: int | Iterable[int] | None = None) -> Value:
    """With no `axis`, a length that depends on data keeps its axis, even when it turns out to be 1."""
    flexible = [size for size in x.shape if size != 1 and not dims.depends_on_data(size)]
    if axis is None and (unsure := [size for size in flexible if dims.may_equal(size, 1)]):
        raise UnsupportedError(
            f"with no axes, a squeeze of {x.type} has another rank when {unsure[0]} is 1: "
            f"name the axes, or {narrower_ranges(unsure, lambda n: n > 1)}"
        )
    axes = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else as_axes(axis, x.ndim)
    if not all(dims.may_equal(x.shape[i], 1) for i in axes):
        raise InvalidError(f"axes {list(axes)} of {x.type} are not all of size 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in axes])


def flatten(x: Value, axis: int) -> Value:
    """A matrix: the axes before `axis` become the rows."""
    return reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


def with_rank(x: Value, rank: int) -> Value:
    """`x` with axes of size 1 in front."""
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


@primitive(
    lambda x, *, axes: Type(x.dtype, tuple(x.shape[axis] for axis in axes)),
    lambda x, *, axes: x.transpose(axes),
    moves=True,
    traits=COPYING.streaming(STEPWISE),
)
def transpose(x: Value, axes: Iterable[int] | None = None) -> Value:
    order = as_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise InvalidError(f"{list(order)} is not an order of the axes of {x.type}")
    return as_value(x) if order == tuple(range(x.ndim)) else transpose.bind(as_value(x), axes=order)


def swapaxes(x: Value, first: int, second: int) -> Value:
    order, first, second = list(range(x.ndim)), as_axis(first, x.ndim), as_axis(second, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


def moveaxis(x: Value, source: int | Iterable[int], destination: int | Iterable[int]) -> Value:
    moved, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(moved) != len(places):
        raise InvalidError(f"axes {list(moved)} need one destination each, not {list(places)}")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def _broadcast_type(x: Type, *, shape: Shape) -> Type:
    _require_sizes(shape)
    if not all(dims.may_equal(a, 1) or dims.may_equal(a, b) for a, b in zip(x.shape, shape, strict=True)):
        raise InvalidError(f"it does not broadcast to {dims.show(shape)}")
    return Type(x.dtype, shape)


@primitive(
    _broadcast_type, lambda x, *, shape: np.broadcast_to(x, shape), moves=True, traits=COPYING.streaming(STEPWISE)
)
def broadcast_to(x: Operand, shape: Iterable[Dim] | Dim) -> Value:
    value, sizes = as_value(x), as_shape(shape)
    if value.ndim > len(sizes):
        raise InvalidError(f"{value.type} does not broadcast to {dims.show(sizes)}")
    value = with_rank(value, len(sizes))
    return value if dims.same_shape(value.shape, sizes) else broadcast_to.bind(value, shape=sizes)


def full(shape: Iterable[Dim] | Dim, fill: Any, dtype: Any = FLOAT32) -> Value:
    return broadcast_to(cast(fill, dtype) if isinstance(fill, Value | sympy.Expr) else constant(fill, dtype), shape)


def zeros(shape: Iterable[Dim] | Dim, dtype: Any = FLOAT32) -> Value:
    return full(shape, 0, dtype)


@composite(moves=True, traits=COPYING)
def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    """`repeats` has one count for each axis."""
    if not isinstance(repeats, Sequence) or len(repeats) != x.ndim:
        raise InvalidError(f"the repeats {repeats} do not match the rank: give one count for each axis")
    for axis, count in enumerate(repeats):
        spread = broadcast_to(expand_dims(x, axis), with_dim(x.shape, axis, count, x.shape[axis]))
        x = reshape(spread, with_dim(x.shape, axis, count * x.shape[axis])) if count != 1 else x
    return x


@primitive(
    lambda *, count, dtype: Type(dtype, (count,)),
    lambda *, count, dtype: np.arange(count),
    traits=Traits(Role.COUNTS, bounds=lambda node: (0, dims.most(node.attrs["count"]) - 1), streams=always(Way.COUNTS)),
)
def arange(count: Dim, dtype: Any = INT32) -> Value:
    """0, 1, ..., count - 1."""
    return arange.bind(count=dims.maximum(dims.normalize(count), 0), dtype=as_dtype(dtype))


def _concatenate_type(*parts: Type, axis: int) -> Type:
    dtype: DType = same_dtype(*parts)
    others = [with_dim(part.shape, axis) for part in parts]
    if any(len(o) != len(others[0]) or not all(map(dims.may_equal, o, others[0])) for o in others):
        raise InvalidError(f"the shapes differ beyond axis {axis}")
    surest = tuple(map(dims.surest, zip(*(part.shape for part in parts), strict=True)))
    return Type(dtype, with_dim(surest, axis, dims.normalize(sum(part.shape[axis] for part in parts))))


@primitive(
    _concatenate_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    moves=True,
    traits=COPYING.streaming(along(named_axes, Way.JOINS)),
)
def concatenate(parts: Sequence[Operand], axis: int = 0) -> Value:
    if not parts:
        raise InvalidError("concatenate needs at least one value")
    values = unify(*parts)
    values = [value for value in values if value.size != 0 or value.ndim == max(v.ndim for v in values)]
    axis = as_axis(axis, values[0].ndim)
    if any(value.ndim != values[0].ndim for value in values):
        raise InvalidError(f"cannot concatenate values of different rank: {', '.join(str(v.type) for v in values)}")
    values = [value for value in values if value.shape[axis] != 0] or values[:1]
    return values[0] if len(values) == 1 else concatenate.bind(*values, axis=axis)


def stack(parts: Sequence[Operand], axis: int = 0) -> Value:
    return concatenate([expand_dims(part, axis) for part in unify(*parts)], axis)


@composite(ANY, moves=True, traits=COPYING)
def interleave(even: Value, odd: Value) -> Value:
    """even[0], odd[0], even[1], ... along the last axis."""
    return reshape(stack([even, odd], -1), (*even.shape[:-1], 2 * even.shape[-1]))


def _slice_type(x: Type, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Type:
    for start, size, step, length in zip(starts, sizes, steps, x.shape, strict=True):
        ends = (start, start + (size - 1) * step)
        if dims.bounds(size)[0] > 0 and any(dims.at_most(end, -1) or dims.at_most(length, end) for end in ends):
            first, last, total = map(dims.describe, (*ends, length))
            raise InvalidError(f"elements {first} to {last} are not within an axis of {total}")
    return Type(x.dtype, sizes)


def _slice(x: Array, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Array:
    found = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    found = found[tuple(map(slice, sizes))]
    if found.shape != sizes or (found.size and min(starts) < 0):
        raise InvalidError(f"a slice of {list(sizes)} from {list(starts)} is not within {list(x.shape)}")
    return found


@primitive(_slice_type, _slice, moves=True, traits=COPYING.streaming(always(Way.SLICES)))
def strided_slice(x: Value, starts: Iterable[Dim], sizes: Iterable[Dim], steps: Iterable[int] | None = None) -> Value:
    """On each axis, `size` elements from `start`, `step` apart. They must all exist: nothing is clamped."""
    first, counts, strides = as_shape(starts), as_shape(sizes), as_shape([1] * x.ndim if steps is None else steps)
    strides = tuple(1 if count == 1 else stride for count, stride in zip(counts, strides, strict=True))
    if set(first) <= {0} and set(strides) <= {1} and dims.same_shape(counts, x.shape):
        return x
    return strided_slice.bind(as_value(x), starts=first, sizes=counts, steps=strides)


def narrow(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """`strided_slice` on one axis."""
    axis = as_axis(axis, x.ndim)
    starts, steps = with_dim((0,) * x.ndim, axis, start), with_dim((1,) * x.ndim, axis, step)
    return strided_slice(x, starts, with_dim(x.shape, axis, size), steps)


def flip(x: Value, axis: int | Iterable[int] | None = None) -> Value:
    for i in as_axes(axis, x.ndim):
        x = narrow(x, i, x.shape[i] - 1, x.shape[i], -1)
    return x


def split(x: Value, sizes: int | Sequence[Dim], axis: int = 0) -> list[Value]:
    """Pieces of the given sizes, or that many equal ones."""
    length = x.shape[as_axis(axis, x.ndim)]
    counts = as_shape(sizes) if isinstance(sizes, Iterable) else (dims.floor_div(length, max(sizes, 1)),) * sizes
    if not dims.may_equal(sum(counts), length) or any(dims.at_most(count, -1) for count in counts):
        shown = dims.show(counts) if isinstance(sizes, Iterable) else sizes
        raise InvalidError(f"an axis of {dims.describe(length)} does not split into {shown}")
    return [narrow(x, axis, start, n) for start, n in zip(itertools.accumulate([0, *counts]), counts, strict=False)]
