"""int64, uint32 and uint64 arithmetic that may leave int32, in which a package computes it.

1. Where a number is too large for ordinary inputs and is then reduced, as in a hash, a division, a comparison or a cast
   to a float, it is computed exactly, in limbs.
2. What is left and overflows for the smallest inputs, or multiplies an integer by 2¹⁹ or more, is refused.
3. What is left and can overflow at all gets a check, which `predict` makes on the inputs of each call.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import intervals, ops
from mil_lower.graph.constants import known, scalar
from mil_lower.graph.core import Node, Value, located, nested
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.intervals import Interval
from mil_lower.graph.op import AnyOp
from mil_lower.graph.ops import bitwise
from mil_lower.graph.ops.elementwise import remainder_operands
from mil_lower.graph.passes import simplify_algebra
from mil_lower.graph.rewrite import translate
from mil_lower.graph.traits import Role, terms_summed
from mil_lower.graph.types import BOOL, FLOAT32, INT32
from mil_lower.legalize import limbs
from mil_lower.legalize.integer_formulas import Formulas, is_wide, keeps_low_bits, operands_of
from mil_lower.legalize.limbs import Limbs
from mil_lower.legalize.tables import fold_tables
from mil_lower.package.integer_bounds import MOST, UNIT, IntegerBounds, Step, evaluate, excess

# The size of ordinary inputs. It only chooses between limbs and a check. A length times a hop of 512 needs no limbs.
_ORDINARY = {"i": 4_000_000, "u": 4_000_000, "f": 1024}
_LEAST = -MOST - 1
_MOST_GAIN = 2**19
_LONGEST_SUM = 2**22  # Of limbs.

_RING: dict[AnyOp, Callable[..., Limbs]] = {
    ops.add: limbs.add,
    ops.subtract: limbs.subtract,
    ops.multiply: limbs.multiply,
    ops.negative: limbs.negative,
    bitwise.bitwise_not: limbs.invert,
}
_BY_BITS = (bitwise.bitwise_and, bitwise.bitwise_or, bitwise.bitwise_xor)
_ORDERED: dict[AnyOp, Callable[..., Value | Limbs]] = {
    ops.equal: lambda x, y, signed: limbs.equal(x, y),
    ops.not_equal: lambda x, y, signed: ~limbs.equal(x, y),
    ops.less: limbs.less,
    ops.less_equal: lambda x, y, signed: ~limbs.less(y, x, signed),
    ops.maximum: lambda x, y, signed: limbs.select(limbs.less(x, y, signed), y, x),
    ops.minimum: lambda x, y, signed: limbs.select(limbs.less(x, y, signed), x, y),
    ops.clip: lambda x, low, high, signed: _ORDERED[ops.minimum](_ORDERED[ops.maximum](x, low, signed), high, signed),
    ops.real_abs: lambda x, signed: limbs.select(limbs.is_negative(x, signed), limbs.negative(x), x),
}


def fit_wide_integers(graph: Graph) -> tuple[Graph, IntegerBounds | None]:
    """The graph with limbs where it needs them, and the checks that its inputs must pass."""
    if not any(is_wide(value) for node in nested(graph.nodes) for value in node.outputs):
        return graph, None
    plan = _Plan(graph)
    if plan.has_large_tables():  # Those that can be stored are computed now, in their own dtype.
        plan = _Plan(graph := fold_tables(graph))
    bounds = _checks(graph, plan.formulas, plan.must_fit(graph))
    return simplify_algebra(translate(graph, _InLimbs(plan))) if plan.in_limbs else graph, bounds


def _within(value: Value, size: float) -> Interval:
    """The interval ±size, cut to what a package can take for this input."""
    if value.dtype.kind == "f":
        return -float(most := min(size, float(np.finfo(value.dtype).max))), float(most)
    limits = np.iinfo(value.dtype)
    return max(-size, int(limits.min), _LEAST), min(size, int(limits.max), MOST)


def _ranges(graph: Graph, size: Callable[[str, Value], float]) -> dict[str, Interval]:
    return {name: _within(v, size(name, v)) for name, v in graph.inputs.items() if v.dtype.kind in "iuf"}


def _ordinary_size(name: str, value: Value) -> int:
    return 1 if "mask" in name.lower() else _ORDINARY[value.dtype.kind]


def _least(value: Value) -> int:
    return 0 if value.dtype.kind == "u" else _LEAST


class _Plan:
    """Which nodes are computed in limbs, and which values must then still fit in int32."""

    def __init__(self, graph: Graph) -> None:
        self.formulas, self._nodes = Formulas(graph), list(nested(graph.nodes))
        steps, widest = self.formulas.steps, _ranges(graph, lambda name, value: np.inf)
        self._ordinary = evaluate(steps, _ranges(graph, _ordinary_size), lambda k: (-_ORDINARY[k], _ORDINARY[k]))
        self._widest = evaluate(steps, widest, lambda kind: (_LEAST, MOST) if kind == "i" else intervals.ANYTHING)
        self.in_limbs: set[Node] = set()
        wanted: set[Value] = set()
        for node in reversed(self._nodes):
            is_wanted = node.outputs[0] in wanted and self._may_overflow(node.outputs[0], self._widest)
            if (is_wanted or self._reduces_a_large_number(node)) and self._has_limbs(node):
                self.in_limbs.add(node)
                wanted.update(operands_of(node))

    def has_large_tables(self) -> bool:
        return any(node.is_known and self._may_overflow(node.outputs[0], self._ordinary) for node in self._nodes)

    def most_divisor(self, value: Value) -> int | None:
        """The upper bound of a divisor. None unless it is sure to lie in 1..MOST."""
        low, high = self._widest[self.formulas[value]]
        return int(high) if low >= 1 and high <= MOST else None

    def must_fit(self, graph: Graph) -> dict[Value, int]:
        """The values that must fit in int32, each with its lower limit. An index needs no check: the source has one."""
        wanted, read = set(graph.results), set[Value]()
        for node in reversed(self._nodes):
            wanted.update(symbol.source for symbol in node.symbols if symbol.source is not None)
            wanted.update(value for region in node.regions for value in region.results)
            if node in self.in_limbs:
                read.update(value for value in operands_of(node) if value.node not in self.in_limbs)
            elif not keeps_low_bits(node):
                read.update(operands_of(node))
            elif (node.outputs[0] in wanted or node.outputs[0] in read) and not _narrows(node):
                (read if node.op is ops.cast else wanted).update(operands_of(node))
        wanted |= read
        values = [value for node in self._nodes for value in node.outputs if value in wanted]
        return {value: _least(value) if value in read else _LEAST for value in values if is_wide(value)}

    def _may_overflow(self, value: Value, bounds: Sequence[Interval]) -> bool:
        return is_wide(value) and excess(bounds[self.formulas[value]], _least(value)) is not None

    def _reduces_a_large_number(self, node: Node) -> bool:
        if keeps_low_bits(node) and not _narrows(node):
            return False
        # Narrowing sees to a constant that is only compared with.
        operands = [value for value in operands_of(node) if not (node.op in _ORDERED and value.is_constant)]
        return any(self._may_overflow(value, self._ordinary) for value in operands)

    def _has_limbs(self, node: Node) -> bool:
        op, operands = node.op, operands_of(node)
        if op is ops.cast and operands[0].dtype == FLOAT32:
            return True
        if not operands or not all(map(is_wide, operands)):
            return False
        if op in (ops.floor_divide, ops.fmod) or remainder_operands(node):
            return bool(self.most_divisor(operands[1])) or (op is not ops.fmod and _exponent(operands[1]) is not None)
        if op is bitwise.left_shift:
            return operands[1].is_known
        if op in (bitwise.right_shift, ops.power):
            return (scalar(operands[1]) or 0) > 0
        if op in (ops.reduce_sum, ops.cumsum):
            return terms_summed(node)[1] <= _LONGEST_SUM
        if op.moves:
            return op.traits.bounds is not None and op.traits.bounds(node, *[(0, 0)] * len(operands)) == (0, 0)
        return op in (*_RING, *_BY_BITS, *_ORDERED) or (op is ops.cast and node.output.dtype.kind != "c")


def _narrows(node: Node) -> bool:
    """Whether it is a cast that keeps no more than the low 32 bits."""
    return node.op is ops.cast and node.output.dtype.kind in "iu" and not is_wide(node.output)


def _exponent(divisor: Value) -> int | None:
    """log2 of a divisor that is a constant power of two. Otherwise None."""
    number = scalar(divisor) or 0
    return number.bit_length() - 1 if number > 0 and number & (number - 1) == 0 else None


class _InLimbs:
    """Builds each node for `translate`. One that is computed in limbs gives its low 32 bits to the other nodes."""

    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._limbs: dict[Value, Limbs] = {}
        self._copies: dict[Value, Value] = {}

    def __call__(self, node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        self._copies.update(zip(node.operands, operands, strict=True))
        plain = node.op.apply(*operands, **attrs)
        if node not in self._plan.in_limbs:
            return plain
        found = self._compute(node, operands, attrs)
        if isinstance(found, Value) and is_wide(node.output):  # A remainder.
            self._limbs[node.output] = limbs.resize(limbs.split(found), node.output.dtype.itemsize, signed=True)
        elif not isinstance(found, Value):
            self._limbs[node.output], found = found, limbs.join(found)
        return [ops.broadcast_to(ops.cast(found, node.output.dtype), plain[0].shape)]

    def _of(self, value: Value) -> Limbs:
        return self._limbs.get(value) or limbs.split(self._copies[value])

    def _compute(self, node: Node, operands: list[Value], attrs: dict[str, Any]) -> Value | Limbs:
        op, old = node.op, operands_of(node)
        if old[0].dtype == FLOAT32:
            return limbs.of_float(operands[0], node.output.dtype.itemsize)
        given, signed = list(map(self._of, old)), old[0].dtype.kind == "i"
        if op in (ops.floor_divide, ops.fmod) or remainder_operands(node):
            return self._divide(op, given[0], old[1], signed)
        if op in _RING:
            return _RING[op](*given)
        if op in _BY_BITS:
            return list(map(op, *given))
        if op in _ORDERED:
            return _ORDERED[op](*given, signed)
        if op is bitwise.left_shift:
            factors = known(bitwise.left_shift(np.ones((), node.output.dtype), operands[1]))
            assert factors is not None
            return limbs.multiply(given[0], limbs.of_array(factors))
        if op is bitwise.right_shift:
            return limbs.shift_right(given[0], scalar(old[1]), signed)
        if op is ops.power:
            return limbs.power(given[0], scalar(old[1]))
        if op is ops.cast:
            return _cast(given[0], node.output, signed)
        by_value = dict(zip(old, given, strict=True))

        def on_limb(index: int) -> Value:
            pairs = enumerate(zip(node.operands, operands, strict=True))
            parts = [b if i == op.indices else ops.broadcast_to(by_value[a][index], b.shape) for i, (a, b) in pairs]
            return op.bind(*parts, **attrs)

        found = list(map(on_limb, range(len(given[0]))))
        return limbs.carry(found) if node.has(Role.SUMS) else found

    def _divide(self, op: AnyOp, x: Limbs, divisor: Value, signed: bool) -> Value | Limbs:
        if op is not ops.fmod and (exponent := _exponent(divisor)) is not None:
            if op is ops.floor_divide:
                return limbs.shift_right(x, exponent, signed)
            return [limb % (1 << min(max(exponent - 8 * index, 0), 8)) for index, limb in enumerate(x)]
        narrow = ops.cast(self._copies[divisor], INT32)
        quotient, rest = limbs.divide(x, narrow, self._plan.most_divisor(divisor) or MOST, signed)
        if op is ops.fmod:
            return ops.where(limbs.is_negative(x, signed) & (rest != 0), rest - narrow, rest)
        return quotient if op is ops.floor_divide else rest


def _cast(x: Limbs, result: Value, signed: bool) -> Value | Limbs:
    if result.dtype == BOOL:
        return ~limbs.equal(x, limbs.of_array(np.zeros((), f"u{len(x)}")))
    if result.dtype.kind == "f":
        return limbs.to_float(x, signed)
    return limbs.resize(x, result.dtype.itemsize, signed) if is_wide(result) else limbs.join(x)


def _checks(graph: Graph, formulas: Formulas, least: Mapping[Value, int]) -> IntegerBounds | None:
    """Refuses a value that no useful inputs keep within int32."""
    small = (MOST + 1) // _MOST_GAIN  # For what has no formula, so that too large a gain shows.
    widest = evaluate(formulas.steps, _ranges(graph, lambda name, value: np.inf), lambda kind: (-small, small))
    risky: dict[int, Value] = {}
    for value in sorted(least, key=lambda value: -least[value]):
        if excess(widest[formulas[value]], least[value]) is not None:
            risky.setdefault(formulas[value], value)
    if not risky:
        return None
    steps, numbers = formulas.only(risky)
    checked = {numbers[step]: value for step, value in risky.items()}
    _refuse_hopeless(graph, steps, checked)
    bounds = IntegerBounds(steps, [(step, least[value], _name(value)) for step, value in checked.items()])
    ordinary = evaluate(steps, _ranges(graph, _ordinary_size))
    for step in risky:
        if excess(ordinary[numbers[step]], _LEAST) is not None:
            for name, (low, high) in _safe_ranges(graph, formulas.only([step])[0]).items():
                known_low, known_high = bounds.safe.get(name, (low, high))
                bounds.safe[name] = int(max(low, known_low)), int(min(high, known_high))
    return bounds


def _refuse_hopeless(graph: Graph, steps: list[Step], checked: Mapping[int, Value]) -> None:
    def one_term(size: int) -> list[Interval]:
        inputs = _ranges(graph, lambda name, value: 1 if value.dtype.kind == "f" else size)
        return evaluate(steps, inputs, lambda kind: UNIT if kind == "f" else (-size, size), most_terms=1)

    smallest, once, twice = evaluate(steps, _ranges(graph, lambda name, value: 1)), one_term(1), one_term(2)
    for step, value in checked.items():
        gain = intervals.absolute(twice[step])[1] - intervals.absolute(once[step])[1]
        if (end := excess(smallest[step], _LEAST)) is not None:
            fault = f"even with no input beyond ±1 it may reach {end:,}"
        elif gain >= _MOST_GAIN:
            first = MOST // gain + 1
            fault = f"it multiplies an integer by {gain:,}, so {first:,} gives {first * gain:,}"
        else:
            continue
        with located(value.node.origin if value.node else None):
            raise UnsupportedError(
                f"{fault}, which does not fit in Core ML's int32 (rule A2): compute it in floats or outside the model, "
                "take its remainder by a constant, or clip its operands if they are in fact small"
            )


def _safe_ranges(graph: Graph, steps: list[Step]) -> dict[str, Interval]:
    """The widest range, the same for each input, within which the last step fits."""

    def ranges(size: int) -> dict[str, Interval]:
        return {step[1]: _within(graph.inputs[step[1]], size) for step in steps if step[0] == "input"}

    def overflows(size: int) -> bool:
        return excess(evaluate(steps, ranges(size))[-1], _LEAST) is not None

    return ranges(bisect.bisect_left(range(MOST), True, key=overflows) - 1)


def _name(value: Value) -> str:
    assert value.node is not None
    return str(value.node.origin or value.node.op.name)
