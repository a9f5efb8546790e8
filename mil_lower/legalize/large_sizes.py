"""Numbers that follow from sizes and pass int32 within the declared ranges, such as samples times a sample rate.

A size that is small in the end is left to `lowering/long_division.py`. This pass is for a large one that an op reads.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value, located, nested
from mil_lower.graph.dim_flags import narrower_ranges
from mil_lower.graph.dims import UNBOUNDED, Dim
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.op import contents, sizes
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.tracing import COMPARISONS
from mil_lower.graph.types import FLOAT32, INT32, INT64

_HALF = 2**16


def avoid_large_sizes(graph: Graph) -> Graph:
    """A large number may be compared, or cast to a float. Any other use is refused, with the range that avoids it."""

    @cache
    def counts() -> set[Dim]:
        return {value.size for node in nested(graph.nodes) for value in (*node.operands, *node.outputs)}

    def large(value: Value) -> list[Dim]:
        """The dims in a value that may overflow int32. One that is at most some tensor's size always fits."""
        node = value.made_by(sizes) if value.dtype == INT64 else None
        found = [size for size in node.attrs["values"] if _may_overflow(size)] if node else []
        return [n for n in found if not any(dims.at_most(0, n) and dims.at_most(n, count) for count in counts())]

    def rule(node: Node, readers: Readers) -> Replacement:
        arrays: list[Any] = [contents(value) for value in node.operands]
        if not any(map(large, node.operands)) or any(array is None for array in arrays):
            return None
        if node.op in COMPARISONS:
            return sizes(np.frompyfunc(COMPARISONS[node.op], 2, 1)(*arrays), INT32) > 0
        if node.op is ops.cast and node.output.dtype.kind == "f":  # Below 2⁴⁰ only the sum rounds, as the cast does.
            high = np.frompyfunc(dims.floor_div, 2, 1)(arrays[0], _HALF)
            upper, lower = (ops.cast(sizes(part), FLOAT32) for part in (high, arrays[0] - _HALF * high))
            return ops.cast(upper * _HALF + lower, node.output.dtype)
        return None

    if not any(large(node.outputs[0]) for node in nested(graph.nodes)):
        return graph
    result = rewrite(graph, rule)
    faults = [(node, size) for node in nested(result.nodes) for size in large(node.outputs[0])]
    if faults:
        advice = narrower_ranges([size for _, size in faults], lambda size: abs(size) <= UNBOUNDED, lower_high=True)
        node, size = faults[0]
        with located(node.origin):
            most = max(map(abs, dims.bounds(size)))
            raise UnsupportedError(f"it gives up to {most:,}, and Core ML's integers are int32 (rule A2): {advice}")
    return result


def _may_overflow(size: Dim) -> bool:
    return dims.is_bounded(size) and not dims.depends_on_data(size) and max(map(abs, dims.bounds(size))) > UNBOUNDED
