"""How the dims of a graph for whole clips grow with the clip, and what it computes from sizes alone."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Value, nested, walk
from mil_lower.graph.dims import Dim, Symbol
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.types import BOOL, Array, Type

_LONG = 2**36  # Steps. A clip so long that no clamp on a size acts any more.
_ON_ARRAYS = {"add": np.add, "mul": np.multiply, "floor_div": np.floor_divide, "maximum": np.maximum}
_Line = tuple[Fraction, int]  # A dim's slope, and its size in a long clip.


class Refusal(UnsupportedError):
    """A node cannot be streamed. The message is the reason alone, and the driver names the node."""


class Clip:
    def __init__(self, time: Symbol) -> None:
        self.time = time
        self.least_chunk = 1  # That all strides divide. The driver sets it.
        self._growth: dict[Dim, tuple[Fraction, int]] = {}
        self._tables: dict[tuple[Value, int], Array] = {}

    def slope(self, size: Dim) -> Fraction:
        """By how much the dim grows with each step of the clip."""
        return self._measure(size)[0]

    def period(self, size: Dim) -> int:
        """The fewest steps of the clip with which the dim always grows by the same."""
        return self._measure(size)[1]

    def axes(self, value: Value) -> list[int]:
        """Those that grow with the clip."""
        return [axis for axis, size in enumerate(value.shape) if self.slope(size)]

    def sizes(self, size: Dim, steps: Array) -> Array:
        """The dim for clips of these many steps, by the rule that holds for long clips. The steps may be negative."""
        start = _LONG - _LONG % self.period(size)
        found = dims.interpret(
            size,
            lambda leaf: np.full(steps.shape, leaf) if isinstance(leaf, int) else start + steps,
            lambda step, a, b: _ON_ARRAYS.get(step, np.minimum)(a, b),
        )
        return np.asarray(found - int(self.slope(size) * start))

    def bounds(self, size: Dim, what: str) -> tuple[int, int]:
        """The least and the most of a dim that does not grow."""
        if self.slope(size):
            raise Refusal(f"{what} depends on the length of the clip")
        found = self.sizes(size, np.arange(self.period(size)))
        return int(found.min()), int(found.max())

    def fixed(self, size: Dim, what: str) -> int:
        """A dim that is the same for all long clips."""
        low, high = self.bounds(size, what)
        if low != high:
            raise Refusal(f"{what} depends on the length of the clip")
        return low

    def is_table(self, value: Value) -> bool:
        """Whether the value follows from constants and the clip's length."""
        nodes = walk([value])
        leaves = [one for one in (value, *(need for node in nodes for need in node.needs)) if one.node is None]
        return all(leaf.is_constant for leaf in leaves) and all(node.op.pure for node in nested(nodes))

    def table(self, value: Value, steps: int) -> Array:
        """Such a value, for a clip of that many steps."""
        if (value, steps) not in self._tables:
            length = {Value(Type(BOOL, (self.time,))): np.zeros(steps, bool)}
            self._tables[value, steps] = Evaluator(length).run([value])[0]
        return self._tables[value, steps]

    def _measure(self, size: Dim) -> tuple[Fraction, int]:
        if isinstance(size, int):
            return Fraction(0), 1
        if size not in self._growth:
            if dims.symbols(size) != [self.time]:
                raise Refusal("its size depends on the data")
            periods = [1]

            def combine(step: str, a: _Line, b: _Line) -> _Line:
                if step in ("maximum", "minimum"):
                    return (max if step == "maximum" else min)(a, b, key=lambda line: line[1])
                if step == "add":
                    return a[0] + b[0], a[1] + b[1]
                if b[0] and (a[0] or step == "floor_div"):
                    raise Refusal("it relates every step to every other")
                if step == "mul":
                    return a[0] * b[1] + b[0] * a[1], a[1] * b[1]
                periods.append((a[0] / b[1]).denominator)
                return a[0] / b[1], a[1] // b[1]

            line = dims.interpret(size, _leaf, combine)
            self._growth[size] = line[0], math.lcm(*periods)
        return self._growth[size]


def _leaf(leaf: int | Symbol) -> _Line:
    return (Fraction(0), leaf) if isinstance(leaf, int) else (Fraction(1), _LONG)
