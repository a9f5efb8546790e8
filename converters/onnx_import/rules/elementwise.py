"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from mil_lower.converters.onnx_import.registry import imports
from mil_lower.converters.onnx_import.tensors import dtype_of
from mil_lower.graph import ops
from mil_lower.graph.core import Value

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
    @imports(op_type)
    def rule(x: Value) -> Value:
        return function(x)


def _binary(op_type: str, function: Callable[..., Value]) -> None:
    @imports(op_type)
    def rule(a: Value, b: Value) -> Value:
        return function(a, b)


def _variadic(op_type: str, function: Callable[..., Value]) -> None:
    @imports(op_type)
    def rule(first: Value, *rest: Value) -> Value:
        return reduce(function, rest, first)


for _register, _table in ((_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC)):
    for _op_type, _function in _table.items():
        _register(_op_type, _function)


@imports("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return reduce(ops.add, rest, first) / (1 + len(rest))


@imports("Pow")
def power(x: Value, y: Value) -> Value:
    return ops.cast(x**y, x.dtype) if x.dtype.kind != "f" and y.dtype.kind == "f" else x ** ops.cast(y, x.dtype)


@imports("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return ops.fmod(a, b) if fmod else a % b


@imports("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@imports("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    if min is not None and max is not None:
        return ops.clip(x, *(ops.reshape(b, ()) if isinstance(b, Value) else b for b in (min, max)))
    return ops.maximum(x, min) if min is not None else ops.minimum(x, max) if max is not None else x


# `saturate` and `round_mode` concern only 8-bit floats, which `dtype_of` refuses.
@imports("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, dtype_of(to))


@imports("CastLike")
def cast_like(x: Value, target_type: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, target_type.dtype)
