"""Rewriting each node until a lowering rule takes it."""

from __future__ import annotations

import mil_lower.lowering.rules  # noqa: F401
from mil_lower.graph.composite import expand
from mil_lower.graph.core import Node
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.algebra import ALGEBRA, broadcast_last
from mil_lower.graph.passes.folding import fold
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.legalize.rank import limit_rank
from mil_lower.lowering.registry import DECOMPOSITIONS, rule_for


def decompose(graph: Graph) -> Graph:
    return rewrite(graph, ALGEBRA, broadcast_last, fold, DECOMPOSITIONS, _expand, limit_rank)


def _expand(node: Node) -> Replacement:
    return expand(node) if node.op.body is not None and rule_for(node) is None else None
