"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import onnx_ir as ir

from mil_lower.converters.onnx_import.registry import ImportRules
from mil_lower.converters.onnx_import.tensors import dtype_of, element_type_of, marked_as, widened_dtype
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.floats import round_to_format

RULES = ImportRules()

_UNARY: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute,
    "Acos": ops.arccos,
    "Asin": ops.arcsin,
    "Atan": ops.arctan,
    "Atanh": ops.arctanh,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Exp": ops.exp,
    "Log": ops.log,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": ops.reciprocal,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "Ceil": ops.ceil,
    "Floor": ops.floor,
    "Round": ops.rint,
    "Erf": lambda x: ops.cast(ops.erf(x), x.dtype),
}
_BINARY: dict[str, Callable[..., Value]] = {
    "Add": ops.add,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "Div": lambda a, b: ops.truncate_divide(a, b) if a.dtype.kind in "iu" else a / b,
    "And": ops.logical_and,
    "Or": ops.logical_or,
    "Xor": ops.logical_xor,
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
}
_VARIADIC = {"Sum": ops.add, "Max": ops.maximum, "Min": ops.minimum}


def _unary(op_type: str, function: Callable[..., Value]) -> None:
    @RULES.imports(op_type)
    def rule(x: Value) -> Value:
        return function(x)


def _binary(op_type: str, function: Callable[..., Value]) -> None:
    @RULES.imports(op_type)
    def rule(a: Value, b: Value) -> Value:
        return function(a, b)


def _variadic(op_type: str, function: Callable[..., Value]) -> None:
    @RULES.imports(op_type)
    def rule(first: Value, *rest: Value) -> Value:
        return reduce(function, rest, first)


for _register, _table in ((_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC)):
    for _op_type, _function in _table.items():
        _register(_op_type, _function)


@RULES.imports("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return reduce(ops.add, rest, first) / (1 + len(rest))


@RULES.imports("Pow")
def power(x: Value, y: Value) -> Value:
    if x.dtype.kind == "f" or y.dtype.kind != "f":
        return ops.cast(x**y, x.dtype) if y.dtype.kind == "f" else x ** ops.cast(y, x.dtype)
    # In floats, a whole power could come out just short and be truncated to the integer below.
    whole = (ops.floor(y) == y) & (abs(y) < 64)
    rest = ops.cast(ops.where(whole, 1, x) ** ops.cast(y, "float32"), x.dtype)
    return ops.where(whole, x ** ops.cast(ops.where(whole, y, 0), x.dtype), rest)


@RULES.imports("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    """On floats, exact while the quotient is below 2⁶⁴. Beyond that the result is exact or NaN."""
    if fmod not in (0, 1):
        raise InvalidError(f"fmod must be 0 or 1, not {fmod}")
    return ops.fmod(a, b) if fmod else a % b


@RULES.imports("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@RULES.imports("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    if min is not None and max is not None:
        return ops.clip(x, *(ops.reshape(b, ()) if isinstance(b, Value) else b for b in (min, max)))
    return ops.maximum(x, min) if min is not None else ops.minimum(x, max) if max is not None else x


@RULES.imports("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """bfloat16 and the 8-bit and 4-bit floats are rounded to, then held as float32. Not to strings, FLOAT8E8M0, or
    integers of fewer than 8 bits."""
    dtype, target = widened_dtype(to), ir.DataType(to)
    # `round_mode` concerns only FLOAT8E8M0, which has no fraction bits.
    if dtype == target.numpy() or not (target.is_floating_point() and target.mantissa_bitwidth):
        y = ops.cast(x, dtype_of(to))
        return y if element_type_of(y) == target else marked_as(y, target)
    lowest, most = int(math.log2(target.tiny)), float(target.max)
    near = round_to_format(ops.cast(x, dtype), fraction_bits=target.mantissa_bitwidth, lowest_exponent=lowest)
    if target == ir.DataType.BFLOAT16:  # bfloat16 has fp32's exponent range, so overflow needs no handling.
        return near
    if saturate or target.bitwidth < 8:
        return ops.clip(near, -most, most)
    return ops.where(abs(near) > most, near * math.inf if target == ir.DataType.FLOAT8E5M2 else math.nan, near)


@RULES.imports("CastLike")
def cast_like(x: Value, target_type: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """As Cast. A target computed at run time in bfloat16 counts as float32."""
    return cast(x, to=element_type_of(target_type), saturate=saturate)
