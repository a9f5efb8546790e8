"""Bounds on the elements of a value, found from the ops that make it. They tell how long a tensor can get."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Value
from mil_lower.graph.op import contents

Interval: TypeAlias = tuple[float, float]
ANYTHING: Interval = (-math.inf, math.inf)
_DEEPEST = 24  # How many nodes back to look.
_SLACK = 1e-3  # Relative room for the rounding of float arithmetic, in fp16 too.


def interval(value: Value) -> Interval:
    """A lowest and a highest value. They hold for every element but a NaN."""
    found: dict[Value, Interval] = {}

    def visit(value: Value, depth: int) -> Interval:
        if value not in found:
            node = value.node
            if (held := contents(value)) is not None:
                found[value] = _of_array(held)
            elif node is None or depth == _DEEPEST or not (node.op.name in _RULES or _copies(node)):
                found[value] = _within_dtype(value, ANYTHING)
            else:
                data = [visit(v, depth + 1) for i, v in enumerate(node.operands) if i != node.op.indices]
                found[value] = _within_dtype(value, _of_node(node, data))
        return found[value]

    return visit(value, 0)


def _of_array(array: np.ndarray) -> Interval:
    if array.size == 0 or array.dtype.kind == "c":
        return ANYTHING
    pairs = [dims.bounds(n) if array.dtype == object else (n, n) for n in array.ravel().tolist()]
    return _hull(*pairs)


def _within_dtype(value: Value, bounds: Interval) -> Interval:
    if value.dtype.kind == "b":
        return 0, 1
    if value.dtype.kind == "u" or (value.dtype.kind == "i" and value.dtype.itemsize < 4):  # These wrap.
        limits = np.iinfo(value.dtype)
        return bounds if limits.min <= bounds[0] and bounds[1] <= limits.max else (limits.min, limits.max)
    return bounds


def _copies(node: Node) -> bool:
    return node.op.moves and node.op.name != "pad"


def _of_node(node: Node, data: list[Interval]) -> Interval:
    if _copies(node):
        return _hull(*data)
    low, high = _RULES[node.op.name](node, *data)
    if math.isnan(low) or math.isnan(high):
        return ANYTHING
    if node.output.dtype.kind == "f" and node.op.name in _ROUNDING:
        return low * (1 - math.copysign(_SLACK, low)), high * (1 + math.copysign(_SLACK, high))
    return low, high


def _hull(*parts: Interval) -> Interval:
    return ANYTHING if np.isnan(np.array(parts, float)).any() else (min(p[0] for p in parts), max(p[1] for p in parts))


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(node: Node, a: Interval, b: Interval) -> Interval:
    return _product(a, (1 / b[1], 1 / b[0])) if b[0] > 0 or b[1] < 0 else ANYTHING


def _rounded(function: Callable[[float], float], x: Interval) -> Interval:
    return float(function(x[0])), float(function(x[1]))


def _count(node: Node, axes: tuple[int, ...]) -> Interval:
    return dims.bounds(dims.product(node.operands[0].shape[axis] for axis in axes))


def _extreme(node: Node, x: Interval) -> Interval:
    return x if _count(node, node.attrs["axes"])[0] > 0 else ANYTHING


def _position(node: Node, x: Interval) -> Interval:
    return 0, _count(node, (node.attrs["axis"],))[1] - 1


# By name, since these ops' modules are free to use this one.
_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda node, a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda node, a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": lambda node, a, b: _product(a, b),
    "divide": _quotient,
    "negative": lambda node, x: (-x[1], -x[0]),
    "real_abs": lambda node, x: (max(x[0], -x[1], 0), max(-x[0], x[1])),
    "maximum": lambda node, a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "minimum": lambda node, a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "clip": lambda node, x, a, b: (min(max(x[0], a[0]), b[0]), min(max(x[1], a[1]), b[1])),
    "relu": lambda node, x: (max(x[0], 0), max(x[1], 0)),
    "floor": lambda node, x: _rounded(np.floor, x),
    "ceil": lambda node, x: _rounded(np.ceil, x),
    "rint": lambda node, x: _rounded(np.rint, x),
    "cast": lambda node, x: _rounded(np.trunc, x) if node.output.dtype.kind in "iu" else x,
    "exp": lambda node, x: (0, math.inf),
    "sigmoid": lambda node, x: (0, 1),
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "reduce_sum": lambda node, x: _product(x, _count(node, node.attrs["axes"])),
    "cumsum": lambda node, x: _product(x, (1, _count(node, (node.attrs["axis"],))[1])),
    "argmax": _position,
    "argmin": _position,
    "arange": lambda node: (0, dims.bounds(node.attrs["count"])[1] - 1),
}
_ROUNDING = {"add", "subtract", "multiply", "divide"}
