"""Arithmetic, comparisons and logic, element by element, with NumPy's broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import sympy

from mil_lower.graph import dims, intervals
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value, common_dtype, constant, scalar
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.intervals import Interval
from mil_lower.graph.op import Op, contents, primitive
from mil_lower.graph.phrases import counted
from mil_lower.graph.scaling import Scaling, scales
from mil_lower.graph.traits import COPYING, OPAQUE, Role, Traits
from mil_lower.graph.types import (
    ANY,
    BOOL,
    BOOLS,
    FLOAT32,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    Array,
    DType,
    Type,
    as_dtype,
    require_kind,
)


def _cast_type(x: Type, *, dtype: DType) -> Type:
    if x.dtype.kind == "c" and dtype.kind != "c":
        raise InvalidError(f"a cast to {dtype} would drop the imaginary part: use real() or abs()")
    return Type(dtype, x.shape)


def _cast_dims(x: Array, *, dtype: DType) -> Array | None:
    return x if dtype.kind == "i" and dtype.itemsize >= 4 else None


def _between_floats(node: Node) -> bool:
    return node.operands[0].dtype.kind == node.output.dtype.kind == "f"


def _cast_bounds(node: Node, x: Interval) -> Interval:
    return intervals.rising(np.trunc, x) if node.output.dtype.kind in "iu" else x


@primitive(
    _cast_type,
    lambda x, *, dtype: x.astype(dtype),
    on_dims=_cast_dims,
    elementwise=True,
    traits=Traits(scaling=scales("a -> a", when=_between_floats), bounds=_cast_bounds),
)
def cast(x: Operand, dtype: Any) -> Value:
    """Floats become integers by truncation, and integers wrap."""
    value: Value = as_value(x)
    return value if value.dtype == as_dtype(dtype) else cast.bind(value, dtype=as_dtype(dtype))


def unify(*operands: Operand, kinds: str = ANY) -> list[Value]:
    """The operands as values of one dtype. Integers become floats if `kinds` admits no integers."""
    dtype = common_dtype(*operands)
    if dtype.kind not in kinds and dtype.kind in INTEGERS and "f" in kinds:
        dtype = FLOAT32
    return [cast(x, dtype) if isinstance(x, Value | sympy.Expr) else constant(x, dtype) for x in operands]


def same_dtype(*types: Type) -> DType:
    if any(type.dtype != types[0].dtype for type in types):
        raise InvalidError("the operands must have one dtype")
    return types[0].dtype


def _elementwise(
    name: str,
    kinds: str,
    meaning: Callable[..., Any],
    traits: Traits,
    on_dims: Callable[..., Dim] | None = None,
    result: DType | None = None,
) -> Op[..., Value]:
    """Define an op whose operands share a dtype. `on_dims` works on single dims and returns None if it cannot tell."""

    def infer(*types: Type) -> Type:
        require_kind(same_dtype(*types), kinds)
        shapes = [type.shape for type in types]
        return Type(types[0].dtype if result is None else result, dims.broadcast(*shapes))

    def on_arrays(*arrays: Array) -> Array | None:
        found = np.array(np.frompyfunc(on_dims, len(arrays), 1)(*arrays), object) if on_dims else None
        return None if found is None or any(size is None for size in found.flat) else found

    count = meaning.nin if isinstance(meaning, np.ufunc) else meaning.__code__.co_argcount

    def build(*operands: Operand) -> Value:
        if len(operands) != count:  # NumPy would write the result into the extra one.
            raise InvalidError(f"{name} takes {counted(count, 'operand')}, not {len(operands)}")
        return op.bind(*unify(*operands, kinds=kinds))

    op: Op[..., Value] = Op(name, build, infer, meaning, on_dims=on_arrays, traits=traits, elementwise=True)
    return op


def _decide(yes: bool, no: bool) -> bool | None:
    return True if yes else False if no else None


def _erf(x: Array) -> Array:
    """erf in float64, from its Taylor series around the nearest multiple of 1/256. NumPy has no erf."""
    if x.size < 4096:  # Quicker than making the table.
        return np.fromiter(map(math.erf, x.ravel().tolist()), float, x.size).reshape(x.shape)
    centres = np.arange(6 * 256 + 1) / 256  # From 6 on, erf is 1 in float64.
    slope = 2 / math.sqrt(math.pi) * np.exp(-(centres**2))
    terms = [_erf(centres), slope, -centres * slope]
    # erf'' = -2x erf', so each Taylor coefficient follows from the two before it.
    for n in range(3, 6 if x.dtype == np.float64 else 4):
        terms.append(-2 * (centres * terms[-1] + (n - 2) / (n - 1) * terms[-2]) / n)
    flat, result, chunk = x.ravel(), np.empty(x.size), 16384  # A chunk's temporary arrays stay in the CPU's cache.
    for start in range(0, x.size, chunk):
        part = flat[start : start + chunk].astype(float)
        size = np.minimum(np.abs(part), 6)
        nearest = np.rint(np.fmin(size, 6) * 256)  # fmin gives a NaN an index, and `offset` keeps it a NaN.
        index, offset = nearest.astype(np.intp), size - nearest / 256
        total = terms[-1][index]
        for term in terms[-2::-1]:
            total = total * offset + term[index]
        result[start : start + chunk] = np.copysign(total, part)
    return result.reshape(x.shape)


def _power(x: Array, y: Array) -> Any:
    return np.trunc(np.power(x.astype(float), y)) if x.dtype.kind == "i" and (y < 0).any() else np.power(x, y)


def _arithmetic(role: Role, scaling: str, exact: Callable[..., Interval]) -> Traits:
    """For an op whose bounds are `exact` on integers. On floats they leave room for rounding, in fp16 too."""

    def bounds(node: Node, *operands: Interval) -> Interval:
        (low, high), slack = exact(*operands), 1e-3 if node.output.dtype.kind == "f" else 0
        return (
            (low * (1 - math.copysign(slack, low)), high * (1 + math.copysign(slack, high))) if slack else (low, high)
        )

    return Traits(role, scales(scaling), bounds)


def _exact(role: Role, bounds: Callable[..., Interval]) -> Traits:
    """For an op that never rounds, and whose result scales with its operands."""
    return Traits(role, scales("a -> a"), lambda node, *operands: bounds(*operands))


def _to_whole(name: str, function: np.ufunc) -> Op[..., Value]:
    return _elementwise(
        name, FLOATS, function, Traits(Role.STEPS | Role.ROUNDS, bounds=lambda node, x: intervals.rising(function, x))
    )


def _within_one(role: Role = Role.NONE, scaling: Scaling | None = None) -> Traits:
    return Traits(Role.BOUNDED | role, scaling, lambda node, x: (-1, 1))


def _exp_bounds(node: Node, x: Interval) -> Interval:
    return 0, 1 if x[1] <= 0 else math.inf


def _comparison(name: str, kinds: str, function: np.ufunc, on_dims: Callable[..., Dim]) -> Op[..., Value]:
    return _elementwise(name, kinds, function, Traits(Role.STEPS, scales("a -> 1")), on_dims, BOOL)


def division_undone(node: Node) -> tuple[Value, Value] | None:
    """x and y, if the node is y · (x // y) on integers."""
    if node.op is multiply and node.output.dtype.kind in "iu":
        for quotient, y in (node.operands, node.operands[::-1]):
            if (division := quotient.made_by(floor_divide)) and _same(division.operands[1], y):
                return division.operands[0], y
    return None


def remainder_operands(node: Node) -> tuple[Value, Value] | None:
    """x and y, if the node is x − y · (x // y) on integers, as `remainder` writes it."""
    product = node.operands[1].node if node.op is subtract else None
    pair = division_undone(product) if product else None
    return pair if pair and _same(pair[0], node.operands[0]) else None


def _same(x: Value, y: Value) -> bool:
    return x is y or (scalar(x) is not None and scalar(x) == scalar(y))


def _difference_bounds(node: Node, x: Interval, y: Interval) -> Interval:
    pair = remainder_operands(node)
    if pair and isinstance(divisors := pair[1].data, np.ndarray) and divisors.size and divisors.all():
        return intervals.remainder(x, (int(divisors.min()), int(divisors.max())))
    assert _DIFFERENCE.bounds is not None
    return _DIFFERENCE.bounds(node, x, y)


def _quotient_bounds(node: Node, x: Interval, y: Interval) -> Interval:
    return intervals.floor_divide(x, y) if node.output.dtype.kind in "iu" else intervals.ANYTHING


_TERMS, _CLAMPS = Role.ADDS | Role.WRAPS, Role.ADDS | Role.PICKS
_DIFFERENCE = _arithmetic(_TERMS, "a -> a", intervals.subtract)

add = _elementwise("add", NUMBERS, np.add, _arithmetic(_TERMS, "a -> a", intervals.add), operator.add)
subtract = _elementwise("subtract", NUMBERS, np.subtract, replace(_DIFFERENCE, bounds=_difference_bounds), operator.sub)
multiply = _elementwise(
    "multiply", NUMBERS, np.multiply, _arithmetic(Role.WRAPS, "a, b -> a*b", intervals.multiply), operator.mul
)
divide = _elementwise("divide", INEXACT, np.divide, _arithmetic(Role.NONE, "a, b -> a/b", intervals.divide))
floor_divide = _elementwise(
    "floor_divide",
    REALS,
    np.floor_divide,
    Traits(Role.STEPS | Role.ROUNDS | Role.WRAPS, scales("a -> 1"), _quotient_bounds),
    dims.floor_div,
)
power = _elementwise("power", NUMBERS, _power, Traits(Role.STEEP))
maximum = _elementwise("maximum", REALS, np.maximum, _exact(_CLAMPS, intervals.maximum), dims.maximum)
minimum = _elementwise("minimum", REALS, np.minimum, _exact(_CLAMPS, intervals.minimum), dims.minimum)

negative = _elementwise("negative", NUMBERS, np.negative, _exact(_TERMS, intervals.negative), operator.neg)
real_abs = _elementwise(
    "real_abs", REALS, np.abs, _exact(Role.WRAPS, intervals.absolute), lambda a: dims.maximum(a, -a)
)
sign = _elementwise("sign", REALS, np.sign, _within_one(Role.SIGNS, scaling=scales("a -> 1")))
floor = _to_whole("floor", np.floor)
ceil = _to_whole("ceil", np.ceil)
rint = _to_whole("rint", np.rint)
sqrt = _elementwise("sqrt", INEXACT, np.sqrt, Traits(Role.STEEP, scales("a*a -> a")))
exp = _elementwise("exp", INEXACT, np.exp, Traits(Role.BOUNDED | Role.SATURATES, bounds=_exp_bounds))
log = _elementwise("log", INEXACT, np.log, Traits(Role.BOUNDED | Role.STEEP))
sin = _elementwise("sin", INEXACT, np.sin, _within_one(Role.PERIODIC))
cos = _elementwise("cos", INEXACT, np.cos, _within_one(Role.PERIODIC))
tan = _elementwise("tan", FLOATS, np.tan, Traits(Role.PERIODIC))
arcsin = _elementwise("arcsin", FLOATS, np.arcsin, OPAQUE)
arccos = _elementwise("arccos", FLOATS, np.arccos, OPAQUE)
arctan = _elementwise("arctan", FLOATS, np.arctan, Traits(Role.BOUNDED))
sinh = _elementwise("sinh", FLOATS, np.sinh, OPAQUE)
cosh = _elementwise("cosh", FLOATS, np.cosh, OPAQUE)
tanh = _elementwise("tanh", FLOATS, np.tanh, _within_one())
arctanh = _elementwise("arctanh", FLOATS, np.arctanh, OPAQUE)
erf = _elementwise("erf", FLOATS, _erf, _within_one())

equal = _comparison("equal", ANY, np.equal, lambda a, b: _decide(dims.same(a, b), not dims.may_equal(a, b)))
not_equal = _comparison("not_equal", ANY, np.not_equal, lambda a, b: _decide(not dims.may_equal(a, b), dims.same(a, b)))
less = _comparison("less", REALS, np.less, lambda a, b: _decide(dims.at_most(a + 1, b), dims.at_most(b, a)))
less_equal = _comparison(
    "less_equal", REALS, np.less_equal, lambda a, b: _decide(dims.at_most(a, b), dims.at_most(b + 1, a))
)
logical_not = _elementwise("logical_not", BOOLS, np.logical_not, OPAQUE)
logical_and = _elementwise("logical_and", BOOLS, np.logical_and, OPAQUE)
logical_or = _elementwise("logical_or", BOOLS, np.logical_or, OPAQUE)
logical_xor = _elementwise("logical_xor", BOOLS, np.logical_xor, OPAQUE)


def _where_type(condition: Type, x: Type, y: Type) -> Type:
    require_kind(condition.dtype, BOOLS, "the condition")
    return Type(same_dtype(x, y), dims.broadcast(condition.shape, x.shape, y.shape))


@primitive(_where_type, np.where, elementwise=True, moves=True, indices=0, traits=COPYING)
def where(condition: Operand, x: Operand, y: Operand) -> Value:
    """`x` where the condition holds, else `y`. What is not chosen has no effect, even a NaN."""
    return where.bind(as_value(condition), *unify(x, y))


def square(x: Value) -> Value:
    return x * x


def reciprocal(x: Value) -> Value:
    return 1 / x


@composite(INEXACT, elementwise=True, traits=Traits(Role.STEEP, scales("a*a -> 1/a")))
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def truncate(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x))


def truncate_divide(x: Operand, y: Operand) -> Value:
    """The quotient rounded toward zero, as in C."""
    x, y = unify(x, y, kinds=REALS)
    if x.dtype.kind == "f":
        return truncate(x / y)
    if x.dtype.kind == "u" or (is_non_negative(x) and is_non_negative(y)):
        return floor_divide(x, y)
    # Dividing the magnitudes would go wrong on the least integer, whose own does not fit.
    floored = x // y
    return add(floored, cast((floored * y != x) & ((x < 0) != (y < 0)), x.dtype))


def is_non_negative(x: Value) -> bool:
    """Whether an integer value is a small constant or a size with no element below zero."""
    held = contents(x)
    return held is not None and all(dims.bounds(size)[0] >= 0 for size in held.astype(object).flat)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two fp32 numbers of 12 bits each that sum to `x`, by Veltkamp's method."""
    spread = x * 4097
    high = spread - (spread - x)
    return high, x - high


def _float_remainder(x: Value, y: Value) -> Value:
    """For fp32 numbers that are not negative. Each round takes away a multiple of `y` without rounding, by Dekker's
    exact product, and with it 22 bits or more of the quotient."""
    shrink = where(x > 2.0**100, 2.0**-30, 1.0)  # So that splitting cannot overflow.
    rest, step = x * shrink, y * shrink
    step_high, step_low = _halves(step)
    for _ in range(3):
        count = floor(rest / step + 0.5)
        (high, low), product = _halves(count), count * step
        lost = high * step_high - product + high * step_low + low * step_high + low * step_low
        rest = rest - product - lost
    return where(real_abs(rest) < step, where(rest < 0, rest + step, rest), math.nan) / shrink


@composite(REALS, meaning=np.fmod, elementwise=True, needs_fp32=True, traits=Traits(Role.STEPS, scales("a -> a")))
def fmod(x: Value, y: Value) -> Value:
    """The remainder with the sign of `x`. On floats it is exact while |x/y| < 2⁶⁴, and exact or NaN beyond."""
    if x.dtype.kind != "f":
        return x - y * truncate_divide(x, y)
    top, bottom = (real_abs(cast(value, FLOAT32)) for value in (x, y))
    if (divisor := scalar(bottom)) and divisor >= 1 and math.frexp(divisor)[0] == 0.5:
        rest = top - bottom * floor(top / bottom)  # With a power of two, nothing rounds.
    else:
        rest = where(top < bottom, top, _float_remainder(top, bottom))
    return sign(x) * cast(rest, x.dtype)


def remainder(x: Operand, y: Operand) -> Value:
    """The remainder with the sign of `y`."""
    x, y = unify(x, y, kinds=REALS)
    if x.dtype.kind != "f":
        return subtract(x, y * (x // y))
    rest = fmod(x, y)
    return where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@composite(
    REALS,
    elementwise=True,
    traits=Traits(
        _CLAMPS, scales("a -> a"), lambda node, x, low, high: intervals.minimum(intervals.maximum(x, low), high)
    ),
)
def clip(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)
