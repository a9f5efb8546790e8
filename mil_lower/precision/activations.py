"""Activations whose values are too small for the Neural Engine's tables (rule N7)."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mil_lower.graph import dims, ops
from mil_lower.graph.composite import expand
from mil_lower.graph.core import Node, Value
from mil_lower.graph.function import Graph
from mil_lower.graph.rewrite import translate
from mil_lower.precision.ranges import Range

_TABLE_END = 4
_LEAST_ELEMENTS = 2**16  # Less would not be moved to the Neural Engine.


def is_faint(node: Node, ranges: Mapping[Value, Range]) -> bool:
    """Whether a `gelu` has no large values, beside which its table's error of 0.006 would not count."""
    if node.op is not ops.gelu or (seen := ranges.get(node.operands[0])) is None:
        return False
    return seen.peak < _TABLE_END and dims.most(*node.output.shape) >= _LEAST_ELEMENTS


def with_formulas(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    """In x·Φ(x), the error of the table for Φ shrinks with x."""

    def apply(node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        found = node.op.apply(*operands, **attrs)
        return expand(made) if is_chosen(node) and (made := found[0].node) else found

    return translate(graph, apply) if any(map(is_chosen, graph.nodes)) else graph
