"""Shifts and bitwise logic."""

from __future__ import annotations

from mil_lower.converters.onnx_import.registry import ImportRules
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops import bitwise

RULES = ImportRules()


@RULES.imports("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidError(f"direction '{direction}' is neither 'LEFT' nor 'RIGHT'")
    return bitwise.left_shift(x, y) if direction == "LEFT" else bitwise.right_shift(x, y)


@RULES.imports("BitwiseAnd")
def bitwise_and(a: Value, b: Value) -> Value:
    return bitwise.bitwise_and(a, b)


@RULES.imports("BitwiseOr")
def bitwise_or(a: Value, b: Value) -> Value:
    return bitwise.bitwise_or(a, b)


@RULES.imports("BitwiseXor")
def bitwise_xor(a: Value, b: Value) -> Value:
    return bitwise.bitwise_xor(a, b)


@RULES.imports("BitwiseNot")
def bitwise_not(x: Value) -> Value:
    """Not on uint32 or uint64 at run time, where the result would not fit in int32."""
    return bitwise.bitwise_not(x)
