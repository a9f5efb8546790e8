"""Checking that a graph is well formed."""

from __future__ import annotations

from collections.abc import Sequence

from mil_lower.graph import dims, limits
from mil_lower.graph.core import Node, Value, located
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph


def verify(graph: Graph, needs_outputs: bool = True) -> None:
    """Every value is in scope where it is read, every dim has a source, and every type follows from its rule."""
    if needs_outputs and not graph.outputs:
        raise InvalidError(f"graph '{graph.name}' has no outputs: name one with .output(name, value)")
    limits.check_structure(top := graph.nodes)
    sizes = {line[0] for value in graph.inputs.values() for line in map(dims.affine, value.shape) if line}

    def check_dims(symbols: Sequence[dims.Symbol]) -> None:
        if loose := [symbol for symbol in symbols if symbol.source is None and symbol not in sizes]:
            raise InvalidError(f"dim '{loose[0]}' is not the size of an axis of any input of graph '{graph.name}'")

    def check_scope(values: Sequence[Value], scope: set[Value]) -> None:
        if strays := [value for value in values if not value.is_constant and value not in scope]:
            raise InvalidError(f"{strays[0]} belongs to another graph, or to the inside of a loop")

    def check(nodes: Sequence[Node], results: Sequence[Value], scope: set[Value]) -> None:
        for node in nodes:
            with located(node.origin):
                check_scope(node.needs, scope)
                check_dims(node.symbols)
                for region in node.regions:
                    check(region.nodes, region.results, {*region.captures, *region.parameters})
                expected = node.op.types(node.operands, node.attrs)
                assert list(expected) == [value.type for value in node.outputs], f"{node.op.name} has a stale type"
            scope.update(node.outputs)
        check_scope(results, scope)

    check_dims(dims.symbols(tuple(value.shape for value in graph.inputs.values())))
    check(top, graph.results, {*graph.inputs.values(), *graph.states.values()})
