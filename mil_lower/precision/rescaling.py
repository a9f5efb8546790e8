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


def apply_exponents(
    graph: Graph, wanted: Mapping[Value, int], pinned: Collection[Node] = (), others: Collection[Graph] = ()
) -> Graph:
    """The graph with each `wanted` value times 2^exponent, and the same results. `pinned` nodes stay unscaled.

    `others` are the functions of the package's other models, which may share its weights.
    """
    scaler = _Scaler(Readers(graph.results), wanted, pinned, others)
    return after_pass("apply_exponents", simplify_algebra(translate(graph, scaler, lambda new, old: scaler.at(new, 0))))


class _Scaler:
    def __init__(
        self, readers: Readers, wanted: Mapping[Value, int], pinned: Collection[Node], others: Collection[Graph]
    ) -> None:
        self._readers, self._wanted, self._pinned = readers, wanted, pinned
        self._held: dict[Value, int] = {}  # The exponent of each new value that has one.
        read = (value.data for other in others for node in other.nodes for value in node.operands)
        self._read_elsewhere = {data for data in read if isinstance(data, Weight)}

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
        may_scale = touched and node not in self._pinned
        if not (may_scale and scaling and scaling.holds(node) and scaling.attrs.keys() <= attrs.keys()):
            return node.op.apply(*(self.at(value, 0) for value in operands), **attrs)
        factors = scaling.of_operands(node)
        solved = self._solve_rule(node, operands, scaling, factors)
        operands = [self.at(value, _total(factors.get(index, {}), solved)) for index, value in enumerate(operands)]
        changed = {name: math.ldexp(attrs[name], _total(factor, solved)) for name, factor in scaling.attrs.items()}
        results = node.op.apply(*operands, **attrs | changed)
        if not (exponent := _total(scaling.result, solved)):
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

    def _solve_rule(
        self, node: Node, operands: Sequence[Value], scaling: Scaling, factors: Mapping[int, Factor]
    ) -> dict[str, int]:
        """The exponent for each unknown in the op's scaling rule. Where constraints conflict, the earlier wins."""
        stored = [index for index in factors if is_weight(node.operands[index])]
        have = {i: self._wanted.get(node.operands[i], self._held.get(operands[i], 0)) for i in factors}
        computed = [(factors[index], have[index]) for index in factors if index not in stored]
        if node.op.moves:
            constraints = sorted(computed, key=lambda pair: pair[1])
        else:
            constraints = [(scaling.result, self._wanted.get(node.outputs[0], 0)), *computed]
        constraints += [(factors[index], 0) for index in stored] + [(factor, 0) for factor in scaling.attrs.values()]
        anchored = {unknown for factor, _ in constraints[0 if node.op.moves else 1 :] for unknown in factor}
        limits: list[tuple[Factor, int]] = [({unknown: 1}, 0) for unknown in scaling.result if unknown not in anchored]
        if node.op is attend:  # Probabilities are at most 1, and are too small as it is.
            gain = self._wanted.get(node.output, 0) - have[2]
            limits.append((scaling.attrs["gain"], min(max(gain, 0), _MOST_GAIN)))
        for index in stored:
            asked = _total(factors[index], _solve([*limits, *constraints]))
            if asked and (fits := self._storable_exponent(node.operands[index], asked, is_factor=index < 2)) != asked:
                limits.append((factors[index], fits))
        return _solve([*limits, *constraints])

    def _storable_exponent(self, value: Value, exponent: int, is_factor: bool) -> int:
        """As much of the exponent as fits in a constant. A shared weight is not scaled: it would be stored twice."""
        is_shared = isinstance(value.data, Weight) and (
            self._readers.count(value) > 1 or value.data in self._read_elsewhere
        )
        if value.data is None or is_shared:
            return 0 if is_factor else exponent
        seen = range_of(value.data.load() if isinstance(value.data, Weight) else value.data)
        if not seen.peak:
            return exponent
        if exponent > 0:
            return min(exponent, max(math.floor(math.log2(LARGEST_SUM / 2 / seen.peak)), 0))
        return max(exponent, min(math.ceil(math.log2(SMALLEST_NORMAL / seen.typical)), 0)) if is_factor else exponent


def _total(factor: Factor, solved: Mapping[str, int]) -> int:
    return sum(power * solved.get(unknown, 0) for unknown, power in factor.items())


def _solve(constraints: Sequence[tuple[Factor, int]]) -> dict[str, int]:
    """Repeatedly solves the first constraint that has one unknown exponent."""
    solved: dict[str, int] = {}
    while ready := [(f, e, left) for f, e in constraints if len(left := f.keys() - solved.keys()) == 1]:
        factor, exponent, (unknown,) = ready[0]
        solved[unknown] = (exponent - _total(factor, solved)) // factor[unknown]
    return solved
