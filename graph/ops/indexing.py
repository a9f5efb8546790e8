"""Reading and writing elements by position.

Indices may be negative, as in NumPy. `wraps=False` promises that they are not, which saves the package a correction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.elementwise import same_dtype, unify, where
from mil_lower.graph.ops.shapes import arange, concatenate, expand_dims, narrow, reshape, squeeze, strided_slice, zeros
from mil_lower.graph.rows import Rows
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import ACROSS_AXES, Way, along
from mil_lower.graph.traits import COPYING, Layout, Role, Traits
from mil_lower.graph.types import ANY, INTEGERS, Array, Type, as_axis, require_kind, with_dim

COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

_SCATTER = Traits(Role.WRAPS, scales("a -> a", when=lambda node: node.attrs["combine"] != "mul"))


def _embedding(node: Node) -> dict[int, Layout]:
    return {0: Layout(node.attrs["axis"], 1 - node.attrs["axis"])} if node.operands[0].ndim == 2 else {}


def _take_timing(node: Node, operand: int, axis: int) -> Way:
    return Way.PICKS if (operand, axis) == (0, node.attrs["axis"]) else Way.STEPWISE


def _indexed_axes(node: Node, operand: int) -> range:
    """For `gather_nd` and `scatter_nd`. Only the axes that the indices leave alone can be time."""
    indices = node.operands[1]
    return range((indices.shape[-1], indices.ndim, indices.ndim - 1)[operand])


_LOOKUP = replace(COPYING, weights=_embedding, streams=_take_timing)


def _take_type(x: Type, indices: Type, *, axis: int, wraps: bool) -> Type:
    require_kind(indices.dtype, INTEGERS, "indices")
    return Type(x.dtype, with_dim(x.shape, axis, *indices.shape))


def _take_rows(x: Rows | Array, indices: Array, *, axis: int, wraps: bool) -> Array | None:
    return None if axis or not isinstance(x, Rows) else x.take(np.arange(len(x)).take(indices)).astype(np.float32)


@primitive(
    _take_type,
    lambda x, i, *, axis, wraps: np.take(x, i, axis),
    on_rows=_take_rows,
    moves=True,
    indices=1,
    traits=_LOOKUP,
)
def take(x: Operand, indices: Operand, axis: int = 0, *, wraps: bool = True) -> Value:
    table = as_value(x)
    return take.bind(table, as_value(indices), axis=as_axis(axis, table.ndim), wraps=wraps)


def _take_along_type(x: Type, indices: Type, *, axis: int, wraps: bool) -> Type:
    require_kind(indices.dtype, INTEGERS, "indices")
    ours, theirs = with_dim(x.shape, axis), with_dim(indices.shape, axis)
    if len(x.shape) != len(indices.shape) or not all(map(dims.may_equal, ours, theirs)):
        raise InvalidError(f"the shapes differ beyond axis {axis}")
    return Type(x.dtype, indices.shape)


@primitive(
    _take_along_type,
    lambda x, i, *, axis, wraps: np.take_along_axis(x, i, axis),
    moves=True,
    indices=1,
    traits=COPYING.streaming(ACROSS_AXES),
)
def take_along_axis(x: Value, indices: Operand, axis: int, *, wraps: bool = True) -> Value:
    return take_along_axis.bind(as_value(x), as_value(indices), axis=as_axis(axis, x.ndim), wraps=wraps)


def _gather_nd_type(x: Type, indices: Type, *, wraps: bool = True) -> Type:
    require_kind(indices.dtype, INTEGERS, "indices")
    if not indices.shape or indices.shape[-1] not in range(1, len(x.shape) + 1):
        raise InvalidError("the last axis of the indices must hold one position in the leading axes of the data")
    return Type(x.dtype, (*indices.shape[:-1], *x.shape[indices.shape[-1] :]))


@primitive(
    _gather_nd_type,
    lambda x, i, *, wraps: x[tuple(np.moveaxis(i, -1, 0))],
    moves=True,
    indices=1,
    traits=COPYING.streaming(along(_indexed_axes)),
)
def gather_nd(x: Value, indices: Operand, *, wraps: bool = True) -> Value:
    """Each row of `indices` picks `x[tuple(row)]`."""
    return gather_nd.bind(as_value(x), as_value(indices), wraps=wraps)


def _scatter_type(x: Type, picked: Type, updates: Type, combine: str) -> Type:
    if combine != "set" and combine not in COMBINERS:
        raise InvalidError(f"combine '{combine}' is not one of set, {', '.join(COMBINERS)}")
    if len(picked.shape) != len(updates.shape) or not all(map(dims.may_equal, picked.shape, updates.shape)):
        raise InvalidError(f"the updates must have shape {dims.show(picked.shape)}")
    return Type(same_dtype(x, updates), x.shape)


def _scatter(x: Array, places: Sequence[Array], updates: Array, combine: str) -> Array:
    result = x.copy()
    if combine == "set":
        result[tuple(places)] = updates
    else:
        COMBINERS[combine].at(result, tuple(places), updates)
    return result


@primitive(
    lambda x, i, updates, *, combine, wraps: _scatter_type(x, _gather_nd_type(x, i), updates, combine),
    lambda x, i, updates, *, combine, wraps: _scatter(x, list(np.moveaxis(i, -1, 0)), updates, combine),
    indices=1,
    traits=_SCATTER.streaming(along(_indexed_axes)),
)
def scatter_nd(x: Value, indices: Operand, updates: Operand, combine: str = "set", *, wraps: bool = True) -> Value:
    """A copy of `x` in which what `gather_nd` would pick is set to, or combined with, `updates`."""
    x, updates = unify(x, updates)
    return scatter_nd.bind(x, as_value(indices), updates, combine=combine, wraps=wraps)


def _scatter_along(x: Array, indices: Array, updates: Array, *, axis: int, combine: str, wraps: bool) -> Array:
    return _scatter(x, with_dim(np.indices(indices.shape, sparse=True), axis, indices), updates, combine)


@primitive(
    lambda x, i, updates, *, combine, **attrs: _scatter_type(x, _take_along_type(x, i, **attrs), updates, combine),
    _scatter_along,
    indices=1,
    traits=_SCATTER.streaming(ACROSS_AXES),
)
def scatter_along_axis(
    x: Value, indices: Operand, updates: Operand, axis: int, combine: str = "set", *, wraps: bool = True
) -> Value:
    """A copy of `x` in which what `take_along_axis` would pick is set to, or combined with, `updates`."""
    x, updates = unify(x, updates)
    axis = as_axis(axis, x.ndim)
    return scatter_along_axis.bind(x, as_value(indices), updates, axis=axis, combine=combine, wraps=wraps)


def _update_type(x: Type, update: Type, *, starts: Sequence[Dim]) -> Type:
    if not len(x.shape) == len(update.shape) == len(starts):
        raise InvalidError("the ranks and the number of starts differ")
    for start, size, length in zip(starts, update.shape, x.shape, strict=True):
        if dims.at_most(start, -1) or dims.at_most(length + 1, start + size):
            count, first, total = map(dims.describe, (size, start, length))
            raise InvalidError(f"{count} elements from {first} are not within an axis of {total}")
    return x


@composite(ANY, infer=_update_type, traits=COPYING, moves=True)
def update_slice(x: Value, update: Value, starts: Sequence[Dim]) -> Value:
    """A copy of `x` with `update` written at `starts`. It must fit: nothing is clamped."""
    axis = next((i for i in range(x.ndim) if not dims.same(x.shape[i], update.shape[i])), None)
    if axis is None:
        return update
    start, size = starts[axis], update.shape[axis]
    patch = update_slice(narrow(x, axis, start, size), update, with_dim(tuple(starts), axis, 0))
    if dims.is_static(start, size, x.shape[axis]):
        rest = narrow(x, axis, start + size, x.shape[axis] - start - size)
        return concatenate([narrow(x, axis, 0, start), patch, rest], axis)
    # The parts around the patch could be empty at run time (rule A6), so pick from x and the patch side by side.
    places = arange(x.shape[axis])
    inside = ((places >= start) & (places < start + size)).astype(places.dtype)
    return take(concatenate([x, patch], axis), places + inside * (x.shape[axis] - start), axis, wraps=False)


def positions(shape: Sequence[Dim], axis: int) -> Value:
    """Each element's index along `axis`, in a form that broadcasts to `shape`."""
    return reshape(arange(shape[axis]), with_dim((1,) * len(shape), axis, shape[axis]))


def cut_to(x: Value, indices: Value, axis: int) -> Value:
    """`x` cut to the shape of the indices on every axis but `axis`, as `take_along_axis` needs it."""
    if x.ndim != indices.ndim:
        raise InvalidError(f"the data {x.type} and the indices {indices.type} differ in rank")
    return strided_slice(x, [0] * x.ndim, with_dim(indices.shape, axis, x.shape[axis]))


def triangle(x: Value, offset: Operand, *, upper: bool) -> Value:
    """Matrices with zeros below, or else above, the diagonal that lies `offset` to the right of the main one."""
    diagonal = arange(x.shape[-1]) - arange(x.shape[-2])[:, None]
    # Multiplying by a mask would turn -inf into NaN (rule B29), so this selects.
    return where(diagonal >= offset if upper else diagonal <= offset, x, zeros((), x.dtype))


def from_end(position: Dim, length: Dim) -> Dim:
    """Add `length` to a position that is negative."""
    return dims.normalize(position + length * dims.minimum(dims.maximum(-position, 0), 1))


def slice_axis(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int | None = None) -> Value:
    """`x[start:stop:step]` on one axis, clamped as in Python."""
    length, step = x.shape[as_axis(axis, x.ndim)], 1 if step is None else dims.normalize(step)
    if not isinstance(step, int) or step == 0:
        raise InvalidError(f"the step of a slice must be a constant other than 0, not {step}")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamp(position: Dim | None, default: Dim) -> Dim:
        if position is None:
            return default
        position = dims.normalize(position)
        if isinstance(position, int) and abs(position) >= dims.UNBOUNDED:
            return high if position > 0 else low
        return dims.minimum(dims.maximum(from_end(position, length), low), high)

    first, last = (clamp(start, low), clamp(stop, high)) if step > 0 else (clamp(start, high), clamp(stop, low))
    count = dims.maximum(dims.ceil_div(last - first if step > 0 else first - last, abs(step)), 0)
    return narrow(x, axis, first, count, step)


def getitem(x: Value, index: Any) -> Value:
    """NumPy's indexing with ints, dims, slices, None, `...` and at most one integer tensor."""
    items = list(index) if isinstance(index, tuple) else [index]
    taken = sum(item is not None and item is not ... for item in items)
    if taken > x.ndim or sum(item is ... for item in items) > 1:
        raise InvalidError(f"too many indices for {x.type}")
    picks = [i for i, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    tensors = [i for i in picks if isinstance(items[i], Value | np.ndarray | list)]
    if len(tensors) > 1 or (tensors and picks[-1] - picks[0] >= len(picks)):
        raise UnsupportedError("an index may hold one tensor, with any ints right beside it: use take() in steps")
    axis, spare = 0, x.ndim - taken
    for i, item in enumerate(items):
        rank = x.ndim
        if item is ...:
            axis += spare - 1
        elif item is None:
            x, rank = expand_dims(x, axis), rank + 1
        elif isinstance(item, slice):
            x = slice_axis(x, axis, item.start, item.stop, item.step)
        elif i in tensors:
            x = take(x, item, axis)
        else:
            x = squeeze(narrow(x, axis, from_end(dims.normalize(item), x.shape[axis]), 1), axis)
        axis += 1 + x.ndim - rank
    return x
