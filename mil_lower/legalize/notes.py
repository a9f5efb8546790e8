"""Notes for the summary, on forms that a package cannot avoid although a device may get them wrong."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mil_lower.graph import dims, intervals, ops
from mil_lower.graph.core import Node, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.ops import bitwise
from mil_lower.graph.phrases import first_few
from mil_lower.graph.ranges import interval
from mil_lower.graph.traits import Role, terms_summed
from mil_lower.legalize.narrowing import is_exact
from mil_lower.lowering.target import is_stored

_BIT_BY_BIT = (bitwise.bitwise_and, bitwise.bitwise_or, bitwise.bitwise_xor, bitwise.right_shift)


def device_notes(graphs: Iterable[Graph]) -> list[str]:
    """Notes on what may go wrong on a device. The graphs must still have the source's integer types."""
    nodes = [node for graph in graphs for node in nested(graph.nodes)]
    risks = {
        "integers here may pass 2^24, beyond which a device is reported to round them (rule B33).": _may_round,
        "a conv whose weight is computed at run time is reported to fail off the CPU (rule B35).": _has_run_time_weight,
    }
    notes = []
    for text, applies in risks.items():
        if places := list(dict.fromkeys(str(node.origin or node.op.name) for node in nodes if applies(node))):
            notes.append(f"{first_few(places)}: {text}")
    return notes


def _has_run_time_weight(node: Node) -> bool:
    # At higher ranks such a conv becomes a matmul.
    return node.op in (ops.conv, ops.conv_transpose) and node.output.ndim < 5 and not is_stored(node.operands[1])


def _may_round(node: Node) -> bool:
    """Whether a device may round the node's integers. Unbounded ones count as small, except in bit ops and products."""
    if node.op is ops.gather_nd:  # Its indices become one flat index.
        x, indices = node.operands
        return not indices.is_constant and 2**24 < dims.most(*x.shape[: indices.shape[-1]]) < dims.UNBOUNDED
    dtype = node.outputs[0].dtype
    if dtype.kind not in "iu" or node.is_known:
        return False
    if node.op is ops.matmul:
        products = intervals.multiply(*map(interval, node.operands))
        return not is_exact(intervals.multiply(products, terms_summed(node)))
    if dtype.itemsize < 4:
        return False
    if node.op in _BIT_BY_BIT:
        return not all(low >= 0 and is_exact((low, high)) for low, high in map(interval, node.operands))
    if node.op in (bitwise.left_shift, ops.power, ops.reduce_prod):
        return True
    if not node.has(Role.WRAPS) or not node.op.elementwise:
        return False
    bounds = [interval(value) for value in (*node.operands, node.output)]
    ends = [end for pair in bounds for end in pair if math.isfinite(end)]
    if ends and not is_exact((min(ends), max(ends))):
        return True
    return node.op is ops.multiply and not any(value.is_known for value in node.operands) and not is_exact(bounds[-1])
