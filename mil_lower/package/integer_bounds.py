"""Bounds on a model's 64-bit integers, as formulas over the bounds of its inputs.

A package computes such integers in int32. Its manifest holds the formulas of those that may not fit, so that a call
which would overflow is refused. The formulas are a list of steps, each a name and its arguments. This is 1000·x:

    [("input", "x"), ("between", 1000, 1000), ("multiply", 0, 1)]

The arguments of "input", "between", "terms" and "unknown" are plain data, and all others are earlier steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph import intervals
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.intervals import Interval
from mil_lower.graph.types import Array

Step: TypeAlias = Sequence[Any]

MOST = 2**31 - 1
LEAVES = ("input", "between", "terms", "unknown")
UNIT: Interval = (-1, 1)
_BEYOND = 2**65  # Any dtype.
_MORE_ROUNDS = 512  # How much longer than the rounds that were followed a loop is taken to run.


def _size(x: Interval) -> float:
    return intervals.absolute(x)[1]


def _power(x: Interval, y: Interval) -> Interval:
    most = min(max(_size(x), 1) ** min(max(y[1], 0), 65), _BEYOND)
    return 0 if x[0] >= 0 else -most, most


def _shift_factor(count: Interval) -> Interval:
    low, high = (2 ** min(max(end, 0), 64) for end in count)
    return low if count[0] >= 0 and count[1] < 32 else 0, high


def _whole(x: Interval) -> Interval:
    """A float with no bound is taken to fit."""
    low, high = (math.trunc(end) if math.isfinite(end) else 0 for end in x)
    return min(low, high), max(low, high)


def _after_loop(before: Interval, last: Interval) -> Interval:
    """From the bounds before and after the last round that was followed. What still doubles has no bound."""
    if last == before:
        return last
    return intervals.multiply(last, (1, _BEYOND if _size(last) >= 1.9 * _size(before) else _MORE_ROUNDS))


_FORMULAS: dict[str, Callable[..., Interval]] = {
    "add": intervals.add,
    "subtract": intervals.subtract,
    "multiply": intervals.multiply,
    "divide": intervals.divide,
    "floor_divide": intervals.floor_divide,
    "remainder": intervals.remainder,
    "negative": intervals.negative,
    "absolute": intervals.absolute,
    "maximum": intervals.maximum,
    "minimum": intervals.minimum,
    "hull": intervals.hull,
    "power": _power,
    "shift_factor": _shift_factor,
    "bits": intervals.bitwise_or,
    "masked": intervals.bitwise_and,
    "whole": _whole,
    "wrap": lambda x, dtype: x if dtype[0] <= x[0] and x[1] <= dtype[1] else dtype,
    "after_loop": _after_loop,
}


def evaluate(
    steps: Sequence[Step],
    inputs: Mapping[str, Interval],
    unknown: Callable[[str], Interval] = lambda kind: UNIT,
    most_terms: float = math.inf,
) -> list[Interval]:
    """The bounds at each step. `unknown` gives those of an integer ("i") or a float ("f") that has no formula."""
    found: list[Interval] = []
    for name, *arguments in steps:
        if name == "input":
            low, high = inputs[arguments[0]]
        elif name == "unknown":
            low, high = unknown(arguments[0])
        elif name == "terms":
            low, high = (min(count, most_terms) for count in arguments)
        else:
            low, high = arguments if name == "between" else _FORMULAS[name](*(found[index] for index in arguments))
        found.append((low, high) if low <= high else intervals.ANYTHING)
    return found


def excess(bounds: Interval, least: int) -> float | None:
    """An end that lies outside least..MOST, if there is one."""
    return bounds[1] if bounds[1] > MOST else bounds[0] if bounds[0] < least else None


@dataclass
class IntegerBounds:
    steps: list[Step]
    checks: list[tuple[int, int, str]]  # A step that must fit in int32, the least that it may be, and its node.
    # For an app: a range of each input within which every check holds. It is given where ordinary values may leave it.
    safe: dict[str, tuple[int, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        found = evaluate(self.steps, dict.fromkeys(self.inputs, UNIT))  # So that damage shows when it is read.
        self.checks = [(range(len(found))[step], int(least), str(node)) for step, least, node in self.checks]
        self.safe = {name: (int(low), int(high)) for name, (low, high) in self.safe.items()}

    @property
    def inputs(self) -> list[str]:
        return [step[1] for step in self.steps if step[0] == "input"]

    def check(self, arrays: Mapping[str, Array]) -> None:
        finite = {name: arrays[name][np.isfinite(arrays[name])] for name in self.inputs}
        given = {name: (a.min().item(), a.max().item()) if a.size else (0, 0) for name, a in finite.items()}
        found = evaluate(self.steps, given)
        for step, least, node in self.checks:
            if (end := excess(found[step], least)) is not None:
                held = ", ".join(f"'{name}' in {low:,}..{high:,}" for name, (low, high) in given.items())
                raise InvalidError(
                    f"with input {held}, {node} may reach {end:,}, and Core ML's integers are int32 (rule A2): "
                    "pass smaller numbers, or compute that step in floats or outside the model"
                )

    def notes(self) -> list[str]:
        return [
            f"input '{name}' is safe in {low:,}..{high:,}. Beyond that, an integer may overflow int32 (rule A2): "
            "`predict` checks it, and an app must."
            for name, (low, high) in self.safe.items()
        ]
