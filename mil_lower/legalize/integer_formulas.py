"""Finding, for each value of a graph, the formula of its bounds. package/integer_bounds.py says what a formula is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims, intervals, ops
from mil_lower.graph.constants import known
from mil_lower.graph.core import Node, Region, Value
from mil_lower.graph.function import Graph
from mil_lower.graph.intervals import ANYTHING, Interval
from mil_lower.graph.op import AnyOp, contents
from mil_lower.graph.ops import bitwise
from mil_lower.graph.ops.elementwise import division_undone, remainder_operands
from mil_lower.graph.traits import Role, terms_summed
from mil_lower.package.integer_bounds import LEAVES, MOST, Step

_ROUNDS = 8  # Of a loop, that are followed one by one.
_MODULAR = (
    *(ops.add, ops.subtract, ops.multiply, ops.negative, ops.power, ops.matmul),
    *(ops.reduce_sum, ops.reduce_prod, ops.cumsum, bitwise.left_shift),
)
_ANY_DTYPE: dict[AnyOp, str] = {
    ops.add: "add",
    ops.subtract: "subtract",
    ops.multiply: "multiply",
    ops.negative: "negative",
    ops.real_abs: "absolute",
    ops.maximum: "maximum",
    ops.minimum: "minimum",
}
_INTEGERS_ONLY: dict[AnyOp, str] = {
    ops.floor_divide: "floor_divide",
    ops.power: "power",
    bitwise.bitwise_and: "masked",
    bitwise.bitwise_or: "bits",
    bitwise.bitwise_xor: "bits",
}


def is_wide(value: Value) -> bool:
    return value.dtype.kind in "iu" and not np.can_cast(value.dtype, np.int32)


def operands_of(node: Node) -> Sequence[Value]:
    """A node's operands, without its indices. A remainder is written as three nodes, which count as one."""
    return remainder_operands(node) or [value for i, value in enumerate(node.operands) if i != node.op.indices]


def keeps_low_bits(node: Node) -> bool:
    """Whether the low bits of its result follow from the low bits of its operands."""
    if node.op is ops.cast:
        return node.output.dtype.kind in "iu"
    return node.op.moves or (node.op in _MODULAR and not remainder_operands(node))


class Formulas:
    """`steps[formulas[value]]` gives a value's bounds.

    An unsigned difference keeps its negative bounds until an op reads it as the large number that it is.
    """

    def __init__(self, graph: Graph) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._found = {value: self._step("input", name) for name, value in graph.inputs.items() if _is_real(value)}
        self._follow(graph.nodes)

    def __getitem__(self, value: Value) -> int:
        if value not in self._found:
            self._found[value] = self._of_constant(value)
        return self._found[value]

    def only(self, wanted: Iterable[int]) -> tuple[list[Step], dict[int, int]]:
        """The steps that the wanted ones need, and the new number of each."""
        needed, stack = set(), list(wanted)
        while stack:
            if (index := stack.pop()) not in needed:
                needed.add(index)
                name, *arguments = self.steps[index]
                stack += [] if name in LEAVES else arguments
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        kept = [self.steps[index] for index in numbers]
        return [step if step[0] in LEAVES else (step[0], *(numbers[i] for i in step[1:])) for step in kept], numbers

    def _step(self, *step: Any) -> int:
        key = (*step, type(step[1]))  # Or 2 would be taken for 2.0.
        if key not in self._numbers:
            self._numbers[key] = len(self.steps)
            self.steps.append(step)
        return self._numbers[key]

    def _hull(self, *parts: int) -> int:
        return parts[0] if len(set(parts)) == 1 else self._step("hull", *sorted(set(parts)))

    def _unknown(self, value: Value) -> int:
        if value.dtype.kind == "b":
            return self._step("between", 0, 1)
        if value.dtype.kind in "iu" and value.dtype.itemsize < 4:
            return self._step("between", int(np.iinfo(value.dtype).min), int(np.iinfo(value.dtype).max))
        return self._step("unknown", "i" if value.dtype.kind in "iu" else "f")

    def _wrap(self, step: int, value: Value, either_sign: bool = False) -> int:
        low, high = int(np.iinfo(value.dtype).min), int(np.iinfo(value.dtype).max)
        return self._step("wrap", step, self._step("between", -high - 1 if either_sign else low, high))

    def _of_constant(self, value: Value) -> int:
        is_read = value.dtype.kind in "iu" and value.dtype.itemsize >= 4  # Other large constants are weights.
        array = known(value) if value.is_constant and is_read else contents(value)
        if array is None or not array.size or not _is_real(value) or not np.isfinite(array).all():
            return self._unknown(value)
        return self._step("between", array.min().item(), array.max().item())

    def _follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            for value in node.operands:
                self[value]
            if node.op is ops.while_loop:
                found = self._of_loop(node)
            elif node.op is ops.cond:
                found = list(map(self._hull, *(self._of_region(region, []) for region in node.regions)))
            else:
                found = [self._of_result(node, value) for value in node.outputs]
            self._found.update(zip(node.outputs, found, strict=True))

    def _of_region(self, region: Region, arguments: Sequence[int]) -> list[int]:
        self._found.update(zip(region.parameters, arguments, strict=True))
        self._follow(region.nodes)
        return [self[value] for value in region.results]

    def _of_loop(self, node: Node) -> list[int]:
        """The formulas for a loop's results. The values inside it get bounds that hold over all iterations."""
        test, body = node.regions
        before = last = [self[value] if is_wide(value) else self._unknown(value) for value in node.operands]
        for _ in range(_ROUNDS if any(map(is_wide, node.operands)) else 0):
            rounds = zip(node.operands, last, self._of_region(body, last), strict=True)
            before, last = last, [self._hull(old, new) if is_wide(value) else old for value, old, new in rounds]
        found = [a if a == b else self._step("after_loop", a, b) for a, b in zip(before, last, strict=True)]
        self._of_region(test, found)
        self._of_region(body, found)
        return found

    def _of_result(self, node: Node, value: Value) -> int:
        if not _is_real(value):
            return self._unknown(value)
        is_integer, operands = value.dtype.kind in "iu", [self[operand] for operand in operands_of(node)]
        is_modular = keeps_low_bits(node) and node.op is not ops.cast
        if not is_modular:
            operands = [self._wrap(self[v], v) if v.dtype.kind == "u" else self[v] for v in operands_of(node)]
        if (grown := self._of_arithmetic(node, operands, is_integer)) is not None:
            return self._wrap(grown, value, either_sign=is_modular and is_wide(value)) if is_integer else grown
        bounds = node.op.traits.bounds if value is node.outputs[0] else None
        if bounds and node.op.moves:
            kept = [self[operand] for operand in operands_of(node) if not _is_sentinel(operand)]
            low, high = bounds(node, *[(0, 0)] * len(operands))
            fill = [self._between(value, (low, high))] if low or high or node.op is ops.pad else []
            return self._hull(*kept, *fill) if kept else self._unknown(value)
        if bounds and _is_modest(fixed := bounds(node, *[ANYTHING] * len(operands))):
            return self._between(value, fixed)
        alike = [self[operand] for operand in operands_of(node) if operand.dtype == value.dtype]
        if alike and node.has(Role.PICKS) and value is node.outputs[0]:
            return self._hull(*alike)
        return self._hull(self._unknown(value), *alike) if is_wide(value) else self._unknown(value)

    def _between(self, value: Value, bounds: Interval) -> int:
        if not _is_modest(bounds):
            return self._unknown(value)
        return self._step("between", *map(int if value.dtype.kind in "iu" else float, bounds))

    def _of_arithmetic(self, node: Node, operands: list[int], is_integer: bool) -> int | None:
        """The formula for an arithmetic node's result. None for any other op."""
        step, op = self._step, node.op
        if op is ops.cast:
            return step("whole", *operands) if is_integer and node.operands[0].dtype.kind == "f" else operands[0]
        if op is ops.clip:
            return step("minimum", step("maximum", *operands[:2]), operands[2])
        if not is_integer:
            if op is ops.divide and node.operands[1].is_constant:
                return step("divide", *operands)
            if node.has(Role.ROUNDS) and len(operands) == 1:
                return step("add", *operands, step("between", -1.0, 1.0))
            is_mask = node.has(Role.ADDS) and not node.has(Role.PICKS) and any(map(_is_sentinel, node.operands))
            return step(_ANY_DTYPE[op], *operands) if op in _ANY_DTYPE and not is_mask else None
        if remainder_operands(node):
            return step("remainder", *operands)
        if pair := division_undone(node):
            return step("subtract", self[pair[0]], step("remainder", *(self[value] for value in pair)))
        if name := _ANY_DTYPE.get(op) or _INTEGERS_ONLY.get(op):
            return step(name, *operands)
        if op is ops.fmod:
            rest = step("remainder", operands[0], step("absolute", operands[1]))
            return self._hull(rest, step("negative", rest)) if node.output.dtype.kind == "i" else rest
        if op is bitwise.bitwise_not:
            return step("subtract", step("between", -1, -1), *operands)
        if op in (bitwise.left_shift, bitwise.right_shift):
            factor = step("shift_factor", operands[1])
            return step("multiply" if op is bitwise.left_shift else "floor_divide", operands[0], factor)
        if op is ops.reduce_prod:
            return step("power", *operands, self._terms(dims.most(*_reduced(node))))
        if op is ops.matmul or node.has(Role.SUMS):
            term = step("multiply", *operands) if op is ops.matmul else operands[0]
            return step("multiply", term, self._terms(terms_summed(node)[1]))
        if (combine := node.attrs.get("combine")) in ("add", "mul"):
            count = self._terms(dims.most(*node.operands[2].shape))
            if combine == "add":
                return step("add", operands[0], step("multiply", self._hull(operands[1], step("between", 0, 0)), count))
            return step("multiply", operands[0], step("power", operands[1], count))
        return self._hull(*operands) if combine else None

    def _terms(self, most: float) -> int:
        return self._step("terms", 1, int(most) if most < dims.UNBOUNDED else 1)


def _reduced(node: Node) -> list[dims.Dim]:
    return [node.operands[0].shape[axis] for axis in node.attrs["axes"]]


def _is_real(value: Value) -> bool:
    return value.dtype.kind in "iuf"


def _is_modest(bounds: Interval) -> bool:
    """Whether the bounds lie well within int32. Larger ones mean an unbounded size, or are left to large_sizes.py."""
    return math.isfinite(sum(bounds)) and intervals.absolute(bounds)[1] <= MOST // 2


def _is_sentinel(value: Value) -> bool:
    """Whether it is a constant that stands for "none", such as the largest int32 under a minimum."""
    array = value.data
    return isinstance(array, np.ndarray) and array.size == 1 and not abs(array.item()) < MOST
