"""Looking through sums and products, whatever order an exporter wrote them in."""

from __future__ import annotations

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.constants import scalar
from mil_lower.graph.core import Value
from mil_lower.graph.types import DType


def terms(value: Value) -> list[tuple[Value, Value]]:
    """Both orders of the terms of a sum. None if it is not one."""
    node = value.made_by(ops.add)
    return [(node.operands[0], node.operands[1]), (node.operands[1], node.operands[0])] if node else []


def other_term(value: Value, number: float) -> Value | None:
    """x, if the value is x + number."""
    return next((x for x, term in terms(value) if scalar(term) == number), None)


def factors(*values: Value, depth: int = 3) -> tuple[float, list[Value]]:
    """A product as one number and its other factors."""
    scale, parts = 1.0, []
    for value in values:
        found: tuple[float, list[Value]] = (1.0, [value])
        if (number := scalar(value)) is not None:
            found = (number, [])
        elif depth and (node := value.made_by(ops.multiply)):
            found = factors(*node.operands, depth=depth - 1)
        scale *= found[0]
        parts += found[1]
    return scale, parts


def scaled(value: Value) -> tuple[float, Value]:
    """(c, x) if the value is c·x or x / (1/c) for a number c, else (1, value)."""
    if (node := value.made_by(ops.divide)) and (number := scalar(node.operands[1])):
        return 1 / number, node.operands[0]
    if node := value.made_by(ops.multiply):
        for x, factor in (node.operands, node.operands[::-1]):
            if (number := scalar(factor)) is not None:
                return number, x
    return 1.0, value


def is_near(number: float, exact: float, dtype: DType) -> bool:
    """Whether `number` is `exact` but for the rounding of a constant."""
    return abs(number - exact) <= 2 * float(np.finfo(dtype).eps) * abs(exact)
