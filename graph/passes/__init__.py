"""Passes that make a graph smaller or plainer and keep its meaning. Each is a function from a graph to a graph."""

from __future__ import annotations

import importlib
import pkgutil

from mil_lower.graph.function import Graph
from mil_lower.graph.passes.algebra import simplify_algebra
from mil_lower.graph.passes.folding import fold_constants
from mil_lower.graph.passes.patterns import recognize_patterns
from mil_lower.graph.rewrite import Pass

for _module in pkgutil.iter_modules(__path__):  # A module may add rules to the passes' tables.
    importlib.import_module(f"{__name__}.{_module.name}")

# Every pass also drops dead code and merges common subexpressions.
SIMPLIFY: list[Pass] = [simplify_algebra, fold_constants, recognize_patterns, fold_constants]


def simplify(graph: Graph) -> Graph:
    for step in SIMPLIFY:
        graph = step(graph)
    return graph
