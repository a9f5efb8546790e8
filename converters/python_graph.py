"""The front end for a graph that was built in Python."""

from __future__ import annotations

from mil_lower.converters.recurrence import keep_as_state
from mil_lower.converters.reference import GraphReference
from mil_lower.converters.source import Request, Source
from mil_lower.graph.binding import bind, open_dims
from mil_lower.graph.core import Origin, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.verifier import verify
from mil_lower.workflow.data import SOLE_FUNCTION


def read_graph(model: Graph, request: Request) -> Source:
    verify(model)  # Binding would stumble over what this reports clearly.
    graph = bind(model, request.bindings)
    _name_nodes(graph)
    request.refuse_context()
    functions = {SOLE_FUNCTION: graph if open_dims(graph) else keep_as_state(graph, request.state)}
    return Source(functions, lambda: GraphReference(functions))


def _name_nodes(graph: Graph) -> None:
    """So that messages and the package can refer to them. The graph must be a copy that nothing else holds."""
    for index, node in enumerate(nested(graph.nodes)):
        node.origin = node.origin or Origin(node.op.name, f"{node.op.name}_{index}")
        for position, value in enumerate(node.outputs):
            value.name = value.name or f"{node.op.name}_{index}" + (f"_{position}" if position else "")
