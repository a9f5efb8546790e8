"""Making a graph compute chosen values times a power of two. Its inputs and results stay what they were.

Each op's `scaling` trait says which factors it lets through. A factor is folded into a weight, a bias or an epsilon
where that is possible, and is otherwise an explicit `shift_exponent`. A power of two changes no digits.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Value
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.ops.floats import shift_exponent, shifted
from mil_lower.graph.passes import simplify_algebra
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import translate
from mil_lower.graph.scaling import Factor, Scaling
from mil_lower.graph.weights import Weight
from mil_lower.precision.halving import SMALLEST_NORMAL
from mil_lower.precision.plan import is_weight
from mil_lower.precision.ranges import LARGEST_SUM, range_of

SCALED = "_scaled"  # Ends the name of such a value, so that no one takes it for the source's tensor.
_MOST_GAIN = 12


def apply_exponents(graph: Graph, wanted: Mapping[Value, int], pinned: Collection[Node] = ()) -> Graph:
    """Keeps the graph's meaning whatever is `wanted`. The `pinned` nodes see their operands unscaled."""
    scaler = _Scaler(Readers(graph.results), wanted, pinned)
    return after_pass("apply_exponents", simplify_algebra(translate(graph, scaler, lambda new, old: scaler.at(new, 0))))


class _Scaler:
    def __init__(self, readers: Readers, wanted: Mapping[Value, int], pinned: Collection[Node]) -> None:
        self._readers, self._wanted, self._pinned = readers, wanted, pinned
        self._held: dict[Value, int] = {}  # The exponent of each new value that has one.

    def at(self, value: Value, exponent: int) -> Value:
        """The new value with another exponent."""
        if not (shift := exponent - self._held.get(value, 0)):
            return value
        if isinstance(data := value.data, Weight):
            return Value(value.type, data=data.mapped(partial(shifted, exponent=shift), ("rescaled", shift)))
        return shift_exponent(value, shift) if data is None else constant(np.ldexp(data, shift), value.dtype)

    def __call__(self, node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        scaling = node.op.traits.scaling
        touched = any(v in self._wanted for v in (*node.operands, *node.outputs)) or any(map(self._held.get, operands))
        if (
            not (touched and scaling and scaling.holds(node) and scaling.attrs.keys() <= attrs.keys())
            or node in self._pinned
        ):
            return node.op.apply(*(self.at(value, 0) for value in operands), **attrs)
        factors = scaling.of_operands(node)
        letters = self._letters(node, operands, scaling, factors)
        operands = [self.at(value, _sum(factors.get(index, {}), letters)) for index, value in enumerate(operands)]
        changed = {name: math.ldexp(attrs[name], _sum(factor, letters)) for name, factor in scaling.attrs.items()}
        results = node.op.apply(*operands, **attrs | changed)
        if not (exponent := _sum(scaling.result, letters)):
            return results
        return [self._marked(new, old, exponent) for new, old in zip(results, node.outputs, strict=True)]

    def _marked(self, new: Value, old: Value, exponent: int) -> Value:
        if new.dtype.kind != "f":
            return new
        if new.node is None or new.serial < old.serial or new in self._held:  # The op was folded away.
            new = shift_exponent.bind(new, exponent=0) if new.data is None else new
        self._held[new] = exponent
        new.name = old.name and f"{old.name}{SCALED}"
        return new

    def _letters(
        self, node: Node, operands: Sequence[Value], scaling: Scaling, factors: Mapping[int, Factor]
    ) -> dict[str, int]:
        """The exponent for each letter of the op's rule. Where wishes conflict, the earlier one wins."""
        stored = [index for index in factors if is_weight(node.operands[index])]
        have = {i: self._wanted.get(node.operands[i], self._held.get(operands[i], 0)) for i in factors}
        computed = [(factors[index], have[index]) for index in factors if index not in stored]
        if node.op.moves:
            wishes = sorted(computed, key=lambda wish: wish[1])
        else:
            wishes = [(scaling.result, self._wanted.get(node.outputs[0], 0)), *computed]
        wishes += [(factors[index], 0) for index in stored] + [(factor, 0) for factor in scaling.attrs.values()]
        anchored = {letter for factor, _ in wishes[not node.op.moves :] for letter in factor}
        limits: list[tuple[Factor, int]] = [({letter: 1}, 0) for letter in scaling.result if letter not in anchored]
        if node.op is attend:  # Probabilities are at most 1, and are too small as it is.
            gain = self._wanted.get(node.output, 0) - have[2]
            limits.append((scaling.attrs["gain"], min(max(gain, 0), _MOST_GAIN)))
        for index in stored:
            asked = _sum(factors[index], _solve([*limits, *wishes]))
            if asked and (borne := self._borne(node.operands[index], asked, is_factor=index < 2)) != asked:
                limits.append((factors[index], borne))
        return _solve([*limits, *wishes])

    def _borne(self, value: Value, exponent: int, is_factor: bool) -> int:
        """As much of the exponent as a stored value can take. One that others read too would be stored twice."""
        if value.data is None or (isinstance(value.data, Weight) and self._readers.count(value) > 1):
            return 0 if is_factor else exponent
        seen = range_of(value.data.load() if isinstance(value.data, Weight) else value.data)
        if not seen.peak:
            return exponent
        if exponent > 0:
            return min(exponent, max(math.floor(math.log2(LARGEST_SUM / 2 / seen.peak)), 0))
        return max(exponent, min(math.ceil(math.log2(SMALLEST_NORMAL / seen.typical)), 0)) if is_factor else exponent


def _sum(factor: Factor, letters: Mapping[str, int]) -> int:
    return sum(power * letters.get(letter, 0) for letter, power in factor.items())


def _solve(wishes: Sequence[tuple[Factor, int]]) -> dict[str, int]:
    """Again and again, grants the first wish that has just one letter left open."""
    letters: dict[str, int] = {}
    while solvable := [(f, e, left) for f, e in wishes if len(left := [x for x in f if x not in letters]) == 1]:
        factor, exponent, (letter,) = solvable[0]
        letters[letter] = (exponent - _sum(factor, letters)) // factor[letter]
    return letters
