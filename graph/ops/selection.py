"""Picking elements by their values, which gives lengths that depend on data."""

from __future__ import annotations

from mil_lower.graph import dims
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.ops.elementwise import cast, where
from mil_lower.graph.ops.indexing import scatter_along_axis, take_along_axis
from mil_lower.graph.ops.reductions import argmax, cumsum, reduce_sum, shifted, top_k
from mil_lower.graph.ops.shapes import arange, flatten, full, narrow, reshape, squeeze, stack, zeros
from mil_lower.graph.ranges import interval
from mil_lower.graph.types import BOOL, INT32


def _count(total: Value, low: int, length: Dim) -> Dim:
    return as_dim(total, low, min(dims.bounds(length)[1], dims.UNBOUNDED))


def flatnonzero(x: Value) -> Value:
    """The int32 positions, in the flattened `x`, of the elements that are not zero."""
    length, (low, high) = x.size, interval(x)
    if length == 0 or low > 0 or high < 0:
        return arange(length)
    chosen = cast(reshape(x, (length,)), BOOL)
    ones = cast(chosen, INT32)
    slots = where(chosen, cumsum(ones) - 1, length)  # The rest go to a spare slot at the end.
    padded = scatter_along_axis(zeros((length + 1,), INT32), slots, arange(length), 0, wraps=False)
    return narrow(padded, 0, 0, _count(reduce_sum(ones), 0, length))


def nonzero(x: Value) -> Value:
    """The int32 indices of the elements that are not zero, as [rank, count]."""
    flat = flatnonzero(x)
    if x.ndim == 0 or x.size == 0:
        return zeros((x.ndim, *flat.shape), INT32)
    indices = [flat // dims.product(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    return stack([index % x.shape[axis] if axis else index for axis, index in enumerate(indices)])


def unique_groups(keys: Value) -> tuple[Value, Value, Value]:
    """For a vector's distinct elements, in ascending order: where each first occurs, which one each element is, and
    how often each occurs. All are int32."""
    (length,) = keys.shape
    ordered, order = top_k(cast(keys, INT32) if keys.dtype == BOOL else keys, length, largest=False)
    starts = cast((ordered != shifted(ordered, 0, 1, 0)) | (arange(length) == 0), INT32)
    groups, count = cumsum(starts) - 1, _count(reduce_sum(starts), min(dims.bounds(length)[0], 1), length)
    empty = zeros((length,), INT32)
    first = scatter_along_axis(empty + length, groups, order, 0, "min", wraps=False)
    inverse = scatter_along_axis(empty, order, groups, 0, wraps=False)
    counts = scatter_along_axis(empty, groups, full((length,), 1, INT32), 0, "add", wraps=False)
    return narrow(first, 0, 0, count), inverse, narrow(counts, 0, 0, count)


def row_ranks(x: Value) -> Value:
    """For each slice along axis 0, how many others come before it in dictionary order. All pairs are compared."""
    rows = flatten(cast(x, INT32) if x.dtype == BOOL else x, 1)
    ours, theirs = rows[:, None], rows[None]
    decisive = argmax(cast(ours != theirs, INT32), 2, keepdims=True)
    before = take_along_axis(cast(theirs < ours, INT32), decisive, 2, wraps=False)
    return reduce_sum(squeeze(before, 2), 1)
