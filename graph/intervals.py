"""Arithmetic on intervals, with which ops declare the bounds of their results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

Interval: TypeAlias = tuple[float, float]  # The lowest and the highest value.
ANYTHING: Interval = (-math.inf, math.inf)


def hull(*parts: Interval) -> Interval:
    """The least interval that holds all the parts."""
    if any(math.isnan(end) for part in parts for end in part):
        return ANYTHING
    return min(low for low, _ in parts), max(high for _, high in parts)


def add(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def negative(x: Interval) -> Interval:
    return -x[1], -x[0]


def subtract(a: Interval, b: Interval) -> Interval:
    return add(a, negative(b))


def multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]  # An infinite end is a limit, so 0 times it is 0.
    return min(corners), max(corners)


def divide(a: Interval, b: Interval) -> Interval:
    return multiply(a, (1 / b[1], 1 / b[0])) if b[0] > 0 or b[1] < 0 else ANYTHING


def floor_divide(a: Interval, b: Interval) -> Interval:
    """Bounds of an integer quotient, which is never larger than the dividend."""
    if b[0] < 0:
        return -absolute(a)[1], absolute(a)[1]
    least, most = max(b[0], 1), max(b[1], 1)
    low, high = (hull(*[(n // d, n // d) for d in (least, most)]) if math.isfinite(n) else (n, n) for n in a)
    return hull(low, high) if b[0] else hull(low, high, (0, 0))


def remainder(a: Interval, b: Interval) -> Interval:
    """Bounds of an integer remainder, which has the sign of the divisor."""
    high = max(b[1] - 1, 0)
    return min(b[0] + 1, 0), min(high, a[1]) if a[0] >= 0 else high


def bitwise_or(a: Interval, b: Interval) -> Interval:
    """Bounds of a bitwise or, and of xor. Neither sets a bit above those of its operands."""
    low, high = hull(a, b)
    most = max(high, -low - 1)
    top = 1 << int(most).bit_length() if math.isfinite(most) else math.inf
    return 0 if low >= 0 else -top, top - 1


def bitwise_and(a: Interval, b: Interval) -> Interval:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else bitwise_or(a, b)


def absolute(x: Interval) -> Interval:
    return max(x[0], -x[1], 0), max(-x[0], x[1])


def maximum(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), max(a[1], b[1])


def minimum(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), min(a[1], b[1])


def rising(function: Callable[[float], float], x: Interval) -> Interval:
    """The rule for the bounds of a function that never falls."""
    return float(function(x[0])), float(function(x[1]))
