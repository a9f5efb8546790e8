"""Which ops of a function compute as a chip was reported to, and not in fp32."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mil_lower.compute_units import simulated_arithmetic
from mil_lower.package.program import Function, Op
from mil_lower.placement.eligibility import PRODUCTS, find_obstacles
from mil_lower.simulator.activation_tables import ACTIVATION_TABLES
from mil_lower.simulator.fixed_point import fixed_point_product
from mil_lower.simulator.half_sums import half_product
from mil_lower.simulator.registry import Accumulator

_FROM_INT8 = ("dequantize", "constexpr_affine_dequantize", "constexpr_blockwise_shift_scale")


class Arithmetic(NamedTuple):
    accumulators: Mapping[Op, Accumulator]
    activations: Mapping[Op, Callable[..., Any]]


def arithmetic_of(function: Function, compute_units: str | None) -> Arithmetic:
    kind = simulated_arithmetic(compute_units)
    if kind == "fp32":
        return Arithmetic({}, {})
    halved = [op for op in function.ops if [value.dtype for value in op.outputs] == ["fp16"]]
    if kind == "fp16":
        return Arithmetic({op: half_product for op in halved if op.type in PRODUCTS}, {})
    obstacles = find_obstacles(function)
    eligible = [op for op in halved if op in obstacles and obstacles[op] is None]
    # Products of two int8 operands sum in int32 (rule N5).
    quantized = {value for op in function.ops if op.type in _FROM_INT8 for value in op.outputs}
    products = [op for op in eligible if op.type in PRODUCTS and not {op.arg("x"), op.arg("weight")} <= quantized]
    tabled = {op: ACTIVATION_TABLES[op.type] for op in eligible if op.type in ACTIVATION_TABLES}
    return Arithmetic(dict.fromkeys(products, fixed_point_product), tabled)
