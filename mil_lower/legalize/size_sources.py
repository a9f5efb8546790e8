"""Making the dims that depend on data read the narrowed form of their sources."""

from __future__ import annotations

from collections.abc import Sequence

from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.rewrite import Rewriter, copy_graph
from mil_lower.graph.types import INT32
from mil_lower.legalize.narrowing import relabel


def narrow_size_sources(graph: Graph) -> Graph:
    """Narrowing changes operands. A dim is not one, so it still reads its source under the old dtype."""
    if not any(node.op is relabel for node in nested(graph.nodes)):
        return graph
    return copy_graph(graph, _WithoutLabels())


class _WithoutLabels(Rewriter):
    def _visit(self, node: Node) -> Sequence[Value]:
        if node.op is relabel and node.operands[0].dtype == INT32:
            return [self._value(node.operands[0])]
        return super()._visit(node)
