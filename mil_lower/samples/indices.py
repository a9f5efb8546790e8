"""Which inputs are indices, and into how long a table."""

from __future__ import annotations

from collections.abc import Mapping

from mil_lower.graph import dims, ops
from mil_lower.graph.core import nested
from mil_lower.graph.dims import Symbol
from mil_lower.graph.function import Graph
from mil_lower.graph.op import AnyOp

_CHOOSING = (ops.take_along_axis, ops.where, ops.maximum)  # They move ids, or put a pad id in the place of some.


def index_limits(graph: Graph, sizes: Mapping[Symbol, int] | None = None) -> dict[str, int]:
    """For each input that picks elements, how many there are to pick from.

    With `sizes` the limits are for making inputs, and also cover inputs of which only a part may be indices.
    """
    names = {value: name for name, value in graph.inputs.items() if value.dtype.kind in "iu"}
    passing: set[AnyOp] = {ops.reshape, ops.transpose, ops.cast, ops.broadcast_to}
    passing |= set() if sizes is None else {ops.strided_slice, ops.concatenate, *_CHOOSING}
    limits: dict[str, int] = {}
    for node in graph.nodes if sizes is None else nested(graph.nodes):
        if node.op.indices != 1:
            continue
        table, picks = node.operands[:2]
        axes = [table.shape[node.attrs["axis"]]] if "axis" in node.attrs else list(table.shape[: picks.shape[-1]])
        bounds = [dims.bounds(dims.substitute(size, sizes or {})) for size in axes]
        count = max(high for _, high in bounds) if sizes is None else min(low for low, _ in bounds)
        while picks.node is not None and picks.node.op in passing:
            operands = picks.node.operands
            picks = next((x for x in operands if x.dtype.kind in "iu" and not x.is_known), operands[0])
        if picks in names:
            limits[names[picks]] = min(count, limits.get(names[picks], count))
    return limits
