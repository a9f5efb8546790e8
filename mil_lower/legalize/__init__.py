"""Passes that bring a graph within what MIL can say. Each is a function from a graph to a graph of the same meaning."""

from __future__ import annotations

from mil_lower.graph.function import Graph
from mil_lower.graph.passes.algebra import simplify_algebra
from mil_lower.graph.passes.folding import fold_constants
from mil_lower.graph.rewrite import Pass
from mil_lower.legalize.complex_numbers import remove_complex
from mil_lower.legalize.decompose import decompose
from mil_lower.legalize.empty import avoid_empty
from mil_lower.legalize.narrowing import narrow_dtypes
from mil_lower.legalize.size_sources import narrow_size_sources

# Precision is chosen between the two lists: on real values, and while composites are whole.
BEFORE_PRECISION: list[Pass] = [remove_complex, simplify_algebra]
AFTER_PRECISION: list[Pass] = [
    simplify_algebra,
    decompose,
    avoid_empty,
    narrow_dtypes,
    narrow_size_sources,
    decompose,
    fold_constants,
]


def run_passes(graph: Graph, passes: list[Pass]) -> Graph:
    for step in passes:
        graph = step(graph)
    return graph
