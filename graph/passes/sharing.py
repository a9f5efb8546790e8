"""Making equal weights one weight, so that later steps treat them alike and store them once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np

from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.weights import Weight


def share_weights(graphs: Mapping[str, Graph], earlier: Iterable[Graph]) -> dict[str, Graph]:
    """Where a layer of the same name has an equal weight in the `earlier` graphs, the graphs read that one."""
    known: dict[Hashable, dict[Weight, None]] = {}
    for place, weight in _weights(earlier):
        known.setdefault(place, {})[weight] = None
    replaced = {}
    for place, weight in _weights(graphs.values()):
        if weight not in replaced and (alike := known.get(place)) and weight not in alike:
            replaced[weight] = next((other for other in alike if np.array_equal(other.load(), weight.load())), weight)
    return with_weights_replaced(graphs, {old: new for old, new in replaced.items() if old != new})


def with_weights_replaced(graphs: Mapping[str, Graph], replaced: Mapping[Weight, Weight]) -> dict[str, Graph]:
    constants = {weight: constant(weight) for weight in replaced.values()}

    def rule(node: Node, readers: Readers) -> Replacement:
        found = [replaced.get(value.data) if isinstance(value.data, Weight) else None for value in node.operands]
        operands = [constants[new] if new else value for new, value in zip(found, node.operands, strict=True)]
        return node.with_operands(*operands) if any(found) else None

    return {name: rewrite(graph, rule) if replaced else graph for name, graph in graphs.items()}


def _weights(graphs: Iterable[Graph]) -> Iterator[tuple[Hashable, Weight]]:
    for node in (node for graph in graphs for node in nested(graph.nodes)):
        yield from (((node.origin, v.type), v.data) for v in node.operands if isinstance(v.data, Weight))
