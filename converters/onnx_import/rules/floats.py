"""Functions of floats that MIL lacks, and the float building blocks of the domain `mil_lower`."""

from __future__ import annotations

import math

from mil_lower.converters.graph_file import DOMAIN
from mil_lower.converters.onnx_import.registry import Floats, imports
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.ops import floats


@imports("IsNaN")
def isnan(x: Value) -> Value:
    return floats.isnan(x)


@imports("IsInf")
def isinf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return floats.isinf(x)
    if detect_negative or detect_positive:
        return floats.isinf(x) & (x == (math.inf if detect_positive else -math.inf))
    return ops.broadcast_to(False, x.shape)


@imports("Asinh")
def arcsinh(x: Value) -> Value:
    return floats.arcsinh(x)


@imports("Acosh")
def arccosh(x: Value) -> Value:
    return floats.arccosh(x)


@imports("Log1p")
@imports("Log1p", domain=DOMAIN)
def log1p(x: Value) -> Value:
    return floats.log1p(x)


@imports("Expm1")
@imports("Expm1", domain=DOMAIN)
def expm1(x: Value) -> Value:
    return floats.expm1(x)


@imports("Atan2", domain=DOMAIN)
def arctan2(y: Value, x: Value) -> Value:
    return floats.arctan2(y, x)


@imports("Polyval", domain=DOMAIN)
def polyval(x: Value, *, coefficients: Floats) -> Value:
    return floats.polyval(x, coefficients)


@imports("RoundAway", domain=DOMAIN)
def round_away(x: Value) -> Value:
    return floats.round_away(x)


@imports("Ldexp", domain=DOMAIN)
def ldexp(x: Value, e: Value) -> Value:
    return floats.ldexp(x, e)


@imports("Frexp", domain=DOMAIN)
def frexp(x: Value) -> tuple[Value, Value]:
    return floats.frexp(x)


@imports("Ilogb", domain=DOMAIN)
def ilogb(x: Value) -> Value:
    return floats.ilogb(x)
