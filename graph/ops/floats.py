"""Float building blocks, and the functions that MIL lacks, built on them without a bit cast.

Errors are relative and for fp32, given a `log`, `exp` and `arctan` that round correctly. "Exact" covers subnormal
numbers only where the hardware keeps them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.elementwise import (
    arctan,
    cast,
    clip,
    exp,
    floor,
    log,
    real_abs,
    rint,
    sign,
    sqrt,
    truncate,
    where,
)
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.scaling import scales
from mil_lower.graph.traits import LINEAR, OPAQUE, Role, Traits
from mil_lower.graph.types import FLOAT16, FLOAT32, FLOATS, INT32, INTEGERS, Array, require_kind

_FP16_OCTAVES = 14
_LOWEST, _HIGHEST = -126, 127  # The exponents of normal fp32 numbers.
_INT32 = np.iinfo(np.int32)


@composite(FLOATS, meaning=np.isnan, elementwise=True, traits=Traits(scaling=scales("a -> 1")))
def isnan(x: Value) -> Value:
    return x != x


@composite(FLOATS, meaning=np.isinf, elementwise=True, needs_fp32=True, traits=Traits(scaling=scales("a -> 1")))
def isinf(x: Value) -> Value:
    return real_abs(x) == math.inf


def isfinite(x: Value) -> Value:
    return ~(isinf(x) | isnan(x))


def map_nonfinite(x: Value, finite: Operand, *, nan: Operand, posinf: Operand, neginf: Operand) -> Value:
    """`finite` where `x` is finite, and elsewhere what is given for that kind of `x`."""
    return where(isnan(x), nan, where(isinf(x), where(x > 0, posinf, neginf), finite))


def signbit(x: Value) -> Value:
    """The sign bit of anything but NaN. Only its reciprocal tells -0 from 0."""
    return (x < 0) | (1 / x < 0)


@composite(FLOATS, elementwise=True, traits=OPAQUE)
def polyval(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, highest power first. Degree n is off by at most 2n roundings of the sum of |terms|."""
    if not coefficients:
        raise InvalidError("polyval needs at least one coefficient")
    first, *rest = coefficients
    if not rest:
        return where(isnan(x), x, first)
    return reduce(lambda total, coefficient: total * x + coefficient, rest[1:], first * x + rest[0])


@composite(FLOATS, elementwise=True, needs_fp32=True, traits=Traits(Role.STEPS | Role.ROUNDS))
def round_away(x: Value) -> Value:
    """The nearest integer, ties away from zero. Exact everywhere, which floor(x + 0.5) is not."""
    whole = truncate(x)
    return where(real_abs(x - whole) >= 0.5, whole + sign(x), whole)


def _two_to_the(n: Value) -> Value:
    """2ⁿ for the exponent of a normal number. From a table, because nothing says that MIL's exp2 is exact."""
    return take(constant(np.ldexp(1.0, np.arange(_LOWEST, _HIGHEST + 1))), n - _LOWEST, wraps=False)


def _ldexp(x: Array, exponent: Array) -> Array:
    return np.asarray(np.ldexp(x, np.clip(exponent.astype(float), -4096, 4096).astype(INT32)))


def shifted(x: Array, exponent: int) -> Array:
    """`np.ldexp`, as a product where the dtype holds the factor, which is ten times quicker."""
    limits = np.finfo(x.dtype)
    return np.asarray(x * 2.0**exponent if limits.minexp <= exponent < limits.maxexp else np.ldexp(x, exponent))


@composite(FLOATS, meaning=shifted, elementwise=True, traits=LINEAR)
def shift_exponent(x: Value, exponent: int) -> Value:
    """x·2^exponent, by factors that fp16 holds. It is no plain product so that passes leave it where it was put."""
    while exponent:
        step = max(min(exponent, _FP16_OCTAVES), -_FP16_OCTAVES)
        x, exponent = x * 2.0**step, exponent - step
    return x


@composite(meaning=_ldexp, elementwise=True, needs_fp32=True, traits=LINEAR)
def ldexp(x: Value, exponent: Value) -> Value:
    """x·2^exponent, for any integer exponent. Exact if the result is normal, and ±inf if it is too large."""
    require_kind(x.dtype, FLOATS, "x")
    require_kind(exponent.dtype, INTEGERS, "the exponent")
    # Three factors on one side of 1 span every pair of floats, and no step goes past the result.
    scaled, rest = cast(x, FLOAT32), cast(exponent, INT32)
    for _ in range(3):
        step = clip(rest, _LOWEST, _HIGHEST)
        scaled, rest = scaled * _two_to_the(step), rest - step
    return cast(scaled, x.dtype)


def pow2(exponent: Value) -> Value:
    """2^exponent as fp32, for integers. Exact from -126 to 127."""
    return ldexp(constant(1.0), exponent)


def _exponent(x: Value) -> Value:
    """⌊log₂|x|⌋. It is some integer in range where x is zero or not finite."""
    size = real_abs(cast(x, FLOAT32))
    subnormal = size < 2.0**_LOWEST
    size = where((size > 0) & (size < math.inf), where(subnormal, size * 2.0**24, size), 1)
    # The logarithm can be wrong by one near a power of two, which two comparisons put right.
    guess = cast(floor(clip(log(size) * math.log2(math.e), _LOWEST, _HIGHEST)), INT32)
    power = _two_to_the(guess)
    return guess + cast(size >= 2 * power, INT32) - cast(size < power, INT32) - 24 * cast(subnormal, INT32)


def _ilogb(x: Array) -> Array:
    return np.select([np.isinf(x), np.isnan(x) | (x == 0)], [_INT32.max, _INT32.min], np.frexp(x)[1] - 1)


@composite(FLOATS, meaning=_ilogb, elementwise=True, needs_fp32=True, traits=OPAQUE)
def ilogb(x: Value) -> Value:
    """⌊log₂|x|⌋ as int32, exactly. As in C, 0 and NaN give the least int32, and ±inf the greatest."""
    finite = where(x == 0, _INT32.min, _exponent(x))
    return map_nonfinite(x, finite, nan=_INT32.min, posinf=_INT32.max, neginf=_INT32.max)


def _frexp(x: Array) -> tuple[Array, Array]:
    mantissa, exponent = np.frexp(x)
    return mantissa, np.where(np.isfinite(x), exponent, 0)


@composite(FLOATS, meaning=_frexp, elementwise=True, needs_fp32=True, traits=OPAQUE)
def frexp(x: Value) -> tuple[Value, Value]:
    """(m, e) with x = m·2^e and 0.5 ≤ |m| < 1, exactly. Zero, ±inf and NaN give (x, 0)."""
    exponent = where(isfinite(x) & (x != 0), _exponent(x) + 1, 0)
    return ldexp(x, -exponent), exponent


@composite(FLOATS, elementwise=True, needs_fp32=True, traits=OPAQUE)
def round_to_format(x: Value, *, fraction_bits: int, lowest_exponent: int) -> Value:
    """The nearest number of a narrower float format, such as bfloat16, ties to even. Its top end is left open."""
    unit = _two_to_the(clip(_exponent(x), lowest_exponent, _HIGHEST))
    steps = rint(cast(x, FLOAT32) / unit * 2.0**fraction_bits)
    return cast(steps * 2.0**-fraction_bits * unit, x.dtype)


def _log_ratio(s: Value) -> Value:
    """log((1 + s)/(1 - s)) for |s| ≤ 1/3, by its series."""
    terms = 3 if s.dtype == FLOAT16 else 7
    return s * polyval(s * s, [2 / (2 * k + 1) for k in reversed(range(terms))])


def log1p_of_fraction(x: Value) -> Value:
    """log(1 + x) for -0.5 ≤ x ≤ 1, without forming 1 + x. Error under 3e-7."""
    return _log_ratio(x / (2 + x))


@composite(FLOATS, meaning=np.log1p, elementwise=True, traits=OPAQUE)
def log1p(x: Value) -> Value:
    """log(1 + x) for x ≥ -1, and NaN below. Error under 3e-7."""
    return where(real_abs(x) < 0.5, log1p_of_fraction(x), log(1 + x))


@composite(FLOATS, meaning=np.expm1, elementwise=True, traits=OPAQUE)
def expm1(x: Value) -> Value:
    """exp(x) - 1 for any x. Error under 3e-7."""
    terms = 4 if x.dtype == FLOAT16 else 8
    series = x * polyval(x, [1 / math.factorial(k) for k in range(terms, 0, -1)])
    return where(real_abs(x) < 0.5, series, exp(x) - 1)


def _or_log_of_twice(x: Value, moderate: Value) -> Value:
    """Once x² ± 1 rounds to x², arcsinh and arccosh are both log(2x), and their formulas are about to overflow."""
    return where(x > float(np.finfo(x.dtype).eps) ** -0.5, log(x) + math.log(2), moderate)


@composite(FLOATS, meaning=np.arcsinh, elementwise=True, traits=OPAQUE)
def arcsinh(x: Value) -> Value:
    """For any x. Error under 5e-7."""
    size = real_abs(x)
    square = size * size
    return sign(x) * _or_log_of_twice(size, log1p(size + square / (1 + sqrt(1 + square))))


@composite(FLOATS, meaning=np.arccosh, elementwise=True, traits=OPAQUE)
def arccosh(x: Value) -> Value:
    """For x ≥ 1, and NaN below. Error under 5e-7."""
    excess = x - 1
    return _or_log_of_twice(x, log1p(excess + sqrt(excess) * sqrt(x + 1)))


@composite(FLOATS, meaning=np.arctan2, elementwise=True, traits=Traits(Role.ANGLE, scales("a -> 1")))
def arctan2(y: Value, x: Value) -> Value:
    """The angle of (x, y) in [-π, π], with C's results for signed zeros and infinities. Error under 3e-7."""
    rise, run = real_abs(y), real_abs(x)
    steep = rise > run
    # The ratio is at most 1. Equal sides need no division, which spares 0/0 and inf/inf.
    ratio = where(rise == run, sign(run), where(steep, run, rise) / where(steep, rise, run))
    angle = arctan(ratio)
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(signbit(x), math.pi - angle, angle)
    return where(signbit(y), -angle, angle)
