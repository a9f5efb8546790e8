"""Cutting fp16 products whose axes are too long for the Neural Engine, into as few parts as will do (rules N3, N19)."""

from __future__ import annotations

import math
from functools import partial, reduce

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.compressed import compressed_node, derived
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.types import FLOAT16, INT32, with_dim
from mil_lower.lowering.target import Target, is_stored

_MOST_PARTS = 16
_ALIGNMENT = 256  # Parts start at its multiples, if those hold whole blocks of a compressed weight.

Span = tuple[int, int]  # A start and a size.


def cut_long_axes(graph: Graph, target: Target) -> Graph:
    needed = any(_is_long(node, target) for node in nested(graph.nodes))
    return rewrite(graph, partial(_rule, target=target)) if needed else graph


def _is_long(node: Node, target: Target) -> bool:
    if node.op not in (ops.linear, ops.matmul, ops.take) or node.output.dtype != FLOAT16:
        return False
    return any(isinstance(n, int) and n > target.max_inner_dim for value in node.operands for n in value.shape)


def _rule(node: Node, readers: Readers, target: Target) -> Replacement:
    if not _is_long(node, target):
        return None
    if node.op is ops.take:
        return _cut_lookup(node, target)
    x, y, *bias = node.operands
    # For each operand, its axis that is summed away and its other axis of the matrix.
    x_inner, x_outer = (-2, -1) if node.attrs.get("transpose_x") else (-1, -2)
    y_inner, y_outer = (-1, -2) if node.op is ops.linear or node.attrs["transpose_y"] else (-2, -1)
    if spans := _spans(y, y_outer, target.max_dim):
        parts = [node.with_operands(x, _part(y, y_outer, s), *[_part(b, 0, s) for b in bias])[0] for s in spans]
        return ops.concatenate(parts, -1)
    if x.ndim > 1 and (spans := _spans(x, x_outer, target.max_dim)):
        return ops.concatenate([node.with_operands(_part(x, x_outer, s), y, *bias)[0] for s in spans], -2)
    if (spans := _spans(y, y_inner, target.max_inner_dim)) and _spans(x, x_inner, target.max_inner_dim):
        pairs = [(_part(x, x_inner, s), _part(y, y_inner, s)) for s in spans]
        return reduce(ops.add, [node.with_operands(*pair, *([] if i else bias))[0] for i, pair in enumerate(pairs)])
    return None


def _cut_lookup(node: Node, target: Target) -> Replacement:
    """Splits a lookup in a long table. It is cut as the last layer's weight is, so a tied one is still stored once."""
    table, indices = node.operands
    if table.ndim != 2 or node.attrs["axis"] != 0 or not is_stored(table):
        return None
    result, rows = None, ops.cast(indices, INT32)
    rows = ops.where(rows < 0, rows + table.shape[0], rows) if node.attrs["wraps"] else rows
    for start, size in _spans(table, 0, target.max_dim):
        # Only the sides that face another part are clamped, so an index beyond the table stays an error.
        own = ops.maximum(rows - start, 0) if start else rows
        own = ops.minimum(own, size - 1) if start + size < table.shape[0] else own
        found = ops.take(_part(table, 0, (start, size)), own, wraps=False)
        result = found if result is None else ops.where(ops.expand_dims(rows >= start, -1), found, result)
    return result


def _spans(value: Value, axis: int, longest: int) -> list[Span]:
    """Nearly equal parts of an axis. The list is empty if the axis fits, or cannot be cut."""
    length = value.shape[axis]
    if not dims.is_static(length) or not longest < length <= longest * _MOST_PARTS:
        return []
    parts = node.operands if (node := compressed_node(value)) else ()
    counts = [part.shape[axis % value.ndim] for part in parts if part.ndim >= value.ndim]
    block = math.lcm(*(length // count for count in counts if count > 1))  # What shares a scale or a palette.
    if (step := block if _ALIGNMENT % block else _ALIGNMENT) > longest:
        return []
    size = dims.ceil_div(length, dims.ceil_div(length, longest // step * step) * step) * step
    return [(start, min(size, length - start)) for start in range(0, length, size)]


def _part(value: Value, axis: int, span: Span) -> Value:
    """A part of a weight is a weight, and stays lazy and compressed."""
    axis, (start, size) = axis % value.ndim, span
    if value.is_constant:
        index = (*[slice(None)] * axis, slice(start, start + size))
        shape = with_dim(value.shape, axis, size)
        return derived(value, lambda array: array[index].copy(), ("part", axis, span), value.dtype, shape)
    if (node := compressed_node(value)) is None:
        return ops.narrow(value, axis, start, size)
    codes, *rest = node.operands
    if rest[0].ndim >= value.ndim and (count := rest[0].shape[axis]) > 1:
        block = value.shape[axis] // count
        rest = [_part(each, axis, (start // block, size // block)) for each in rest]
    return node.with_operands(_part(codes, axis, span), *rest)[0]
