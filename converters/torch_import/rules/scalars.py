"""Python's arithmetic on sizes, and on numbers that are taken from tensors."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from mil_lower.converters.signatures import as_dims
from mil_lower.converters.torch_import.origins import op_name
from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.rules.operands import Scalar, typed
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, as_value, constant
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.tracing import trace_number
from mil_lower.graph.types import BOOL, FLOAT32, INT32

RULES = ImportRules()

_MOST_SIZES_TRIED = 2**20
_MOST_LOOKED_UP = 2**18


def _is_size(x: Scalar) -> bool:
    return isinstance(x, int | sympy.Expr) and not isinstance(x, bool)


def _arithmetic(name: str, on_dims: Callable[..., Dim], on_values: Callable[..., Value]) -> None:
    @RULES.imports(name, namespace="python")
    def rule(*numbers: Scalar) -> Scalar:
        return dims.normalize(on_dims(*numbers)) if all(map(_is_size, numbers)) else on_values(*ops.unify(*numbers))


def _on_values(name: str, function: Callable[..., Value]) -> None:
    RULES.imports(name, namespace="python")(lambda *numbers: function(*ops.unify(*numbers)))


_arithmetic("add", operator.add, ops.add)
_arithmetic("sub", operator.sub, ops.subtract)
_arithmetic("mul", operator.mul, ops.multiply)
_arithmetic("floordiv", dims.floor_div, ops.floor_divide)
_arithmetic("mod", lambda a, b: a - b * dims.floor_div(a, b), ops.remainder)
_arithmetic("neg", operator.neg, ops.negative)
_arithmetic("pos", operator.pos, as_value)
_arithmetic("abs", lambda a: dims.maximum(a, -a), ops.absolute)
_arithmetic("sym_max", dims.maximum, ops.maximum)
_arithmetic("sym_min", dims.minimum, ops.minimum)
for _name in ("truediv", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"):
    _on_values(_name, getattr(operator, _name))
_on_values("sym_not", ops.logical_not)
for _name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _on_values(f"_sym_{_name}", getattr(ops, _name))
_on_values("sqrt", ops.sqrt)


@RULES.imports("pow", namespace="python")
def power(base: Scalar, exponent: Scalar) -> Scalar:
    if _is_size(base) and isinstance(exponent, int) and exponent >= 0:
        return dims.normalize(base**exponent)
    return ops.power(base, exponent)


@RULES.imports("sym_sum", namespace="python")
def total(terms: Sequence[Dim]) -> Dim:
    return dims.normalize(sum(terms))


@RULES.imports("sym_ite", namespace="python")
def choose(condition: Scalar, a: Scalar, b: Scalar) -> Value:
    return ops.where(condition, a, b)


@RULES.imports("sym_float", namespace="python")
def to_float(x: Scalar) -> Value:
    return typed(x, FLOAT32)


def scaled_size(size: Dim, factor: float, rounding: Callable[..., Any] = np.floor) -> Dim:
    """size·factor rounded down or up, as a formula in integers that agrees with Python's floats."""
    if isinstance(size, int):
        return int(rounding(size * factor))
    ratio, sign = Fraction(factor).limit_denominator(2**12), -1 if rounding is np.ceil else 1
    low, high = dims.bounds(size)
    tried = np.arange(low, min(high, low + _MOST_SIZES_TRIED) + 1)
    if not np.array_equal(rounding(tried * factor), sign * (sign * tried * ratio.numerator // ratio.denominator)):
        raise UnsupportedError(
            f"{dims.describe(size)} times {factor} rounds unevenly in floats: compute the size with * and //"
        )
    return dims.normalize(sign * dims.floor_div(sign * size * ratio.numerator, ratio.denominator))


def _rounding(name: str, on_arrays: Callable[..., Any], on_values: Callable[[Value], Value]) -> None:
    @RULES.imports(name, namespace="python")
    def rule(x: Scalar, digits: int | None = None, *, node: Any, built: Mapping[Any, Any]) -> Scalar:
        if digits is not None:
            return on_values(x * 10.0**digits) / 10.0**digits
        if not isinstance(x, Value) or x.dtype.kind != "f":
            return x
        whole, sizes = ops.cast(on_values(x), INT32), _sizes_behind(node, built)
        if sizes is None:
            return whole
        if dims.is_static(*sizes.values()):
            return _in_python(node, sizes)
        source, product = node.args[0], x.made_by(ops.multiply)
        factor = next((item for item in source.args if isinstance(item, float)), None)
        if product and factor is not None and on_arrays is not np.rint:
            size = trace_number(next(value for value in product.operands if not value.is_constant))
            if size is not None and size.is_integer and dims.at_most(0, size) and factor > 0:
                with suppress(UnsupportedError):
                    return scaled_size(size, factor, np.ceil if on_arrays is np.ceil else np.floor)
        if any(map(dims.depends_on_data, sizes.values())) and _count(sizes) > _MOST_LOOKED_UP:
            return whole
        return _looked_up(node, sizes) if dims.depends_on_data(as_dims(whole, "the size")[0]) else whole


def _sizes_behind(node: Any, built: Mapping[Any, Any]) -> dict[Any, Dim] | None:
    """The integers that a float is computed from, by their nodes. None if it also comes from a tensor."""
    found: dict[Any, Dim] = {}
    for source in node.all_input_nodes:
        if _is_size(built[source]):
            found[source] = built[source]
        elif op_name(source.target).startswith("python.") and (inner := _sizes_behind(source, built)):
            found |= inner
        else:
            return None
    return found


def _in_python(node: Any, numbers: Mapping[Any, int]) -> Any:
    if node in numbers:
        return numbers[node]
    return node.target(*(_in_python(item, numbers) if isinstance(item, type(node)) else item for item in node.args))


def _count(sizes: Mapping[Any, Dim]) -> int:
    return math.prod(high - low + 1 for low, high in map(dims.bounds, sizes.values()))


def _looked_up(node: Any, sizes: Mapping[Any, Dim]) -> Dim:
    """A size that is rounded from floats might differ in fp32, so the package holds Python's answer for every case."""
    if _count(sizes) > _MOST_LOOKED_UP:
        raise UnsupportedError("a size that is rounded from floats may differ in fp32: compute it with * and //")

    def answer(numbers: Sequence[int]) -> int | None:
        with suppress(ArithmeticError, ValueError):
            return int(_in_python(node, dict(zip(sizes, numbers, strict=True))))
        return None

    ranges, index = [range(low, high + 1) for low, high in map(dims.bounds, sizes.values())], 0
    for size, allowed in zip(sizes.values(), ranges, strict=True):
        index = index * len(allowed) + size - allowed[0]
    answers = list(map(answer, itertools.product(*ranges)))
    found = [number for number in answers if number is not None] or [0]
    table = constant([found[0] if number is None else number for number in answers], INT32)
    return as_dim(ops.take(table, typed(dims.normalize(index), INT32), wraps=False), min(found), max(found))


_rounding("floor", np.floor, ops.floor)
_rounding("ceil", np.ceil, ops.ceil)
_rounding("trunc", np.trunc, as_value)
_rounding("sym_int", np.trunc, as_value)
_rounding("round", np.rint, ops.rint)


@RULES.imports("sym_size.int")
def sym_size(x: Value, dim: int) -> Dim:
    return x.shape[dim]


@RULES.imports("sym_numel")
def sym_numel(x: Value) -> Dim:
    return x.size


@RULES.imports("item", "_local_scalar_dense")
def item(x: Value) -> Value:
    return ops.reshape(x, ())


@RULES.imports("is_nonzero")
def is_nonzero(x: Value) -> Value:
    return typed(ops.reshape(x, ()), BOOL)
