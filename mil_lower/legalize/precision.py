"""Choosing between fp16 and fp32 for each node."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.function import Graph
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.types import FLOAT16, FLOAT32, FLOAT64

MASK = 1e4  # What a mask constant such as -3.4e38 becomes (rule B5).


def to_fp16(graph: Graph, keep_fp32: Callable[[Node], bool] = lambda node: False) -> Graph:
    """Wrap each float node in casts. Those between two fp16 nodes cancel, and those on constants fold."""

    def rule(node: Node) -> Replacement:
        if node.op is ops.cast or node.regions or node.op.needs_fp32 or keep_fp32(node):
            return None
        if not any(value.dtype in (FLOAT32, FLOAT64) for value in node.operands):
            return None
        results = node.with_operands(*map(_halved, node.operands))
        for new, old in zip(results, node.outputs, strict=True):
            new.name = old.name
        return [ops.cast(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]

    return rewrite(graph, rule)


def _halved(value: Value) -> Value:
    if value.dtype not in (FLOAT32, FLOAT64):
        return value
    if isinstance(value.data, np.ndarray):
        value = ops.where((abs(value) > 1e30) & (abs(value) < np.inf), ops.sign(value) * MASK, value)
    return ops.cast(value, FLOAT16)
