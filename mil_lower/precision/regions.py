"""The ops of a finished graph that compute in fp32, grouped for people to read."""

from __future__ import annotations

from collections.abc import Mapping

from mil_lower.graph import ops
from mil_lower.graph.core import Node, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.traits import multiply_accumulates
from mil_lower.graph.types import FLOAT32
from mil_lower.package.manifest import Fp32Region
from mil_lower.precision.groups import groups_of
from mil_lower.precision.plan import MEMORY, is_weight

_CARRIED = "it computes positions (rule B22), limits a mask (rule B5), or passes fp32 values on"


def fp32_regions(graph: Graph, reasons: Mapping[Node, str]) -> list[Fp32Region]:
    """The connected groups of fp32 nodes. `reasons` is keyed by an earlier graph's nodes, and matched by origin."""
    by_origin = {node.origin: reason for node, reason in reversed(list(reasons.items()))}
    wide = dict.fromkeys(node for node in nested(graph.nodes) if _is_fp32(node))
    by_origin |= {node.origin: MEMORY for node in wide if node.origin and node.origin.op_type == "state"}
    ties = [(node, v.node) for node in wide for v in node.operands if v.dtype == FLOAT32 and v.node in wide]
    groups = [[node for node in group if node.op is not ops.cast] for group in groups_of(wide, ties)]
    return [
        Fp32Region(
            tuple(dict.fromkeys(str(node.origin or node.op.name) for node in group)),
            tuple(dict.fromkeys(by_origin[node.origin] for node in group if node.origin in by_origin)) or (_CARRIED,),
            sum(map(multiply_accumulates, group)),
        )
        for group in groups
        if group
    ]


def _is_fp32(node: Node) -> bool:
    values = (*node.operands, *node.outputs)
    return not node.regions and not is_weight(node.outputs[0]) and any(value.dtype == FLOAT32 for value in values)
