"""Computing without empty tensors, on which Core ML fails (rule A6).

A tensor that is or may be empty is held with every dim at least 1. That is the tensor itself when it has elements, and
otherwise stand-in numbers, which only the ops that can make something from nothing have to keep out of their results.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.composite import composite, expand
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.function import Graph
from mil_lower.graph.op import AnyOp, sizes
from mil_lower.graph.ops import resizing
from mil_lower.graph.passes.table import RuleTable
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.traits import OPAQUE
from mil_lower.graph.types import INT32, Type, with_dim
from mil_lower.legalize.carrying import carry_as

FILLED = RuleTable()  # Its rules return the filled form of each result.


def may_be_empty(shape: Shape) -> bool:
    return any(dims.bounds(size)[0] < 1 for size in shape)


def filled_shape(shape: Shape) -> Shape:
    return tuple(dims.maximum(size, 1) for size in shape)


@composite(
    infer=lambda x: Type(x.dtype, filled_shape(x.shape)),
    meaning=lambda x: np.resize(x, filled_shape(x.shape)),
    traits=OPAQUE,
)
def fill(x: Value) -> Value:
    """The filled form of `x`. It stays in the graph only after an op with no rule here, which must not be empty."""
    return ops.reshape(x, filled_shape(x.shape))


@composite(infer=lambda x, *, shape: Type(x.dtype, shape), traits=OPAQUE)
def trim(x: Value, shape: Shape) -> Value:
    """The tensor whose filled form is `x`."""
    return ops.strided_slice(x, [0] * x.ndim, shape)


def filled(x: Value) -> Value:
    if not may_be_empty(x.shape):
        return x
    return node.operands[0] if (node := x.made_by(trim)) else fill(x)


def avoid_empty(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(node: Node, readers: Readers) -> Replacement:
    if node.op is fill:
        (x,) = node.operands
        return filled(x) if x.made_by(trim) or not may_be_empty(x.shape) else None
    if node.op is trim or not any(may_be_empty(value.shape) for value in (*node.operands, *node.outputs)):
        return None
    if node.regions:
        return carry_as(node, lambda value: [filled(value)], lambda parts, old: _trimmed(parts[0], old.shape))
    if node.op is ops.pad and node.attrs["mode"] == "constant":
        return _pad_by_joining(node.operands[0], node.attrs["widths"], node.attrs["fill"])
    if (found := FILLED(node, readers)) is None and (found := _row_by_row(node)) is None:
        plain = node.op in (ops.reduce_mean, ops.tile, ops.interleave, ops.update_slice, ops.linear)
        return expand(node) if plain or (node.op.body and any(0 in v.shape for v in node.operands)) else None
    results = [found] if isinstance(found, Value) else found
    return [_trimmed(new, old.shape) for new, old in zip(results, node.outputs, strict=True)]


def _trimmed(x: Value, shape: Shape) -> Value:
    return trim(x, shape) if may_be_empty(shape) else x


def _row_by_row(node: Node) -> Sequence[Value] | None:
    """The same op on filled operands, which is right if its results are empty whenever an operand is. Else None."""
    doubtful = [size for value in node.operands for size in value.shape if may_be_empty((size,))]
    kept = all(any(dims.same(a, b) for b in result.shape) for result in node.outputs for a in doubtful)
    if not doubtful or not (kept or node.op.elementwise):
        return None
    results = node.with_operands(*map(filled, node.operands))
    return None if any(may_be_empty(result.shape) for result in results) else results


def _presence(shape: Shape) -> Dim:
    """1 if a tensor of this shape has elements, else 0."""
    return reduce(dims.minimum, shape, 1)


def _unless_empty(shape: Shape, result: Value, otherwise: Any) -> Value:
    return ops.where(sizes(_presence(shape), INT32) > 0, result, otherwise) if may_be_empty(shape) else result


def _pad_by_joining(x: Value, widths: ops.Widths, number: float) -> Value:
    for axis, pair in enumerate(widths):
        before, after = (ops.full(with_dim(x.shape, axis, width), number, x.dtype) for width in pair)
        x = ops.concatenate([before, x, after], axis)
    return x


@FILLED.on(ops.arange)
def arange(*, count: Dim, dtype: Any) -> Replacement:
    return ops.arange(dims.maximum(count, 1), dtype)


@FILLED.on(ops.broadcast_to)
def broadcast_to(x: Value, *, shape: Shape) -> Replacement:
    return ops.broadcast_to(filled(x), filled_shape(shape))


@FILLED.on(resizing.resize)
def resize(x: Value, *, shape: Shape, **attrs: Any) -> Replacement:
    return resizing.resize(filled(x), filled_shape(shape), **attrs)


@FILLED.on(ops.reshape)
def reshape(x: Value, *, shape: Shape) -> Replacement:
    x, shape = filled(x), filled_shape(shape)
    if not dims.same(count := dims.product(shape), x.size):
        flat = ops.reshape(x, (x.size,))
        if dims.at_most(count, x.size):
            x = ops.narrow(flat, 0, 0, count)
        else:
            x = ops.take(flat, ops.minimum(ops.arange(count), x.size - 1), wraps=False)
    return ops.reshape(x, shape)


@FILLED.on(ops.strided_slice)
def strided_slice(x: Value, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Replacement:
    firsts = [start * _presence((size,)) for start, size in zip(starts, sizes, strict=True)]
    return ops.strided_slice(filled(x), firsts, filled_shape(sizes), steps)


@FILLED.on(ops.concatenate)
def concatenate(*parts: Value, axis: int) -> Replacement:
    joined, lengths = ops.concatenate([filled(part) for part in parts], axis), [part.shape[axis] for part in parts]
    if not may_be_empty(tuple(lengths)):
        return joined
    total = dims.maximum(dims.normalize(sum(lengths)), 1)
    if not may_be_empty(tuple(lengths[:-1])):
        return ops.narrow(joined, axis, 0, total)
    places = indices = ops.arange(total)
    for start, length in zip(itertools.accumulate([0, *lengths]), lengths, strict=False):
        if may_be_empty((length,)):  # Step over its stand-in.
            indices = indices + ops.cast(places >= start, INT32) * (1 - _presence((length,)))
    return ops.take(joined, ops.minimum(indices, joined.shape[axis] - 1), axis, wraps=False)


def _safe(indices: Value) -> Value:
    """The indices in filled form. Those that only stand in become 0, which every filled axis has."""
    return filled(indices) * sizes(_presence(indices.shape), indices.dtype) if may_be_empty(indices.shape) else indices


def _indexing(op: AnyOp) -> None:
    @FILLED.on(op)
    def rule(x: Value, indices: Value, *updates: Value, **attrs: Any) -> Replacement:
        result = op.bind(filled(x), _safe(indices), *map(filled, updates), **attrs)
        return _unless_empty(indices.shape, result, filled(x)) if updates else result


def _reduction(op: AnyOp) -> None:
    @FILLED.on(op)
    def rule(x: Value, *, axes: tuple[int, ...], keepdims: bool) -> Replacement:
        of_nothing = op(ops.zeros((0,), INT32 if x.dtype.kind in "iu" and x.dtype.itemsize > 2 else x.dtype))
        result = op.bind(filled(x), axes=axes, keepdims=keepdims)
        return _unless_empty(tuple(x.shape[axis] for axis in axes), result, ops.cast(of_nothing, x.dtype))


for _op in (ops.take, ops.take_along_axis, ops.gather_nd, ops.scatter_nd, ops.scatter_along_axis):
    _indexing(_op)
for _op in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min):
    _reduction(_op)


@FILLED.on(ops.matmul)
def matmul(x: Value, y: Value, **flags: bool) -> Replacement:
    depth = x.shape[-2 if flags["transpose_x"] else -1]
    return _unless_empty((depth,), ops.matmul(filled(x), filled(y), **flags), 0)


@FILLED.on(ops.top_k)
def top_k(x: Value, *, k: Dim, **attrs: Any) -> Replacement:
    return ops.top_k(filled(x), dims.maximum(k, 1), **attrs)
