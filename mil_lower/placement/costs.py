"""What an op costs on each unit, by a roofline: the greater of its arithmetic and its memory traffic.

A cost is counted in charges. One charge is what Core ML's planner adds for a change of unit (rule N1). The four rates
reproduce the planner's estimates for a 3x3 conv and for a softmax on an M4. They rank plans, and predict no latency.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from mil_lower.checks.interface import listed_shapes, size_ranges
from mil_lower.package.program import Function, Op, Type, Value
from mil_lower.placement.eligibility import PRODUCTS, inner_dim

_CPU_MACS_PER_CHARGE, _ENGINE_MACS_PER_CHARGE = 47e6, 1010e6
_CPU_BYTES_PER_CHARGE, _ENGINE_BYTES_PER_CHARGE = 7.6e6, 9.1e6

# What an op reads and writes, where that is not all of its operands and results. A cache is used in place.
_MOVED: dict[str, Callable[[Op], list[Value]]] = {
    **dict.fromkeys(("read_state", "write_state"), lambda op: []),
    **dict.fromkeys(("slice_by_index", "slice_by_size"), lambda op: op.outputs * 2),
    "slice_update": lambda op: [op.arg("update")] * 2,
}


class Cost(NamedTuple):
    macs: int  # Multiply-accumulates.
    cpu: float
    engine: float


class CostModel:
    """The costs of one function's ops. Every flexible dim counts as the largest size that a flexible input allows."""

    def __init__(self, function: Function) -> None:
        self._flexible_dim = _largest_flexible_dim(function)
        self._bytes: dict[Type, int] = {}

    def cost(self, op: Op) -> Cost:
        known, traffic = self._bytes, 0
        moved = _MOVED[op.type](op) if op.type in _MOVED else op.outputs + op.operands()
        for value in moved:
            traffic += known.get(value.type) or self._measure(value)
        macs = self._macs(op) if op.type in PRODUCTS or op.type in ("rnn", "gru", "lstm") else 0
        return Cost(
            macs,
            max(macs / _CPU_MACS_PER_CHARGE, traffic / _CPU_BYTES_PER_CHARGE),
            max(macs / _ENGINE_MACS_PER_CHARGE, traffic / _ENGINE_BYTES_PER_CHARGE),
        )

    def _measure(self, value: Value) -> int:
        size = self._bytes[value.type] = value.nbytes * self._flexible_dim ** value.shape.count(None)
        return int(size)

    def _count(self, dims: tuple[int | None, ...]) -> int:
        return math.prod(self._flexible_dim if dim is None else dim for dim in dims)

    def _macs(self, op: Op) -> int:
        count = self._count
        result, x, weight = op.outputs[0].shape if op.outputs else (), op.arg("x").shape, op.arg("weight").shape
        match op.type:
            case "matmul" | "linear":
                return count(result) * count((inner_dim(op),))
            case "conv":
                return count(result) * count(weight[1:])
            case "conv_transpose":
                return count(x) * count(weight[1:])
            case "einsum":
                return count(result) * count(op.arg("values").shape[-1:])
            case "scaled_dot_product_attention":
                return (count(op.arg("query").shape) + count(result)) * count(op.arg("key").shape[-2:-1])
            case _:  # A recurrent op reads each of its weights once for each step and row.
                return count(x[:2]) * sum(op.arg(name).size for name in op.inputs if name.startswith("weight"))


def _largest_flexible_dim(function: Function) -> int:
    sizes = [1]
    for feature in function.description.input:
        sizes += [high for low, high in size_ranges(feature) if low != high]
        sizes += [max(axis) for axis in zip(*listed_shapes(feature), strict=False) if len(set(axis)) > 1]
    return max(sizes)
