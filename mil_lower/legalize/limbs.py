"""Exact 64-bit arithmetic on *limbs*: a number's bytes in two's complement, lowest first, each an int32 tensor.

Every step stays below 2²⁴ (rule B33), but for reading or giving a number that large, and dividing by one above 2²³.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from mil_lower.graph import ops
from mil_lower.graph.constants import constant, known, scalar
from mil_lower.graph.core import Value
from mil_lower.graph.ops.elementwise import truncate
from mil_lower.graph.types import FLOAT32, INT32, Array

Limbs: TypeAlias = list[Value]


def of_array(array: Array) -> Limbs:
    parts = [array >> 8 * index & 255 for index in range(array.dtype.itemsize)]
    return [constant(part if part.any() else 0, INT32) for part in parts]


def split(x: Value) -> Limbs:
    """The limbs of a constant, or of a value that fits in int32."""
    if x.is_constant and (array := known(x)) is not None:
        return of_array(array)
    rest, found = ops.cast(x, INT32), []
    for _ in range(4):
        found.append(rest % 256)
        rest = rest // 256
    return resize(found, x.dtype.itemsize, signed=True)


def of_float(x: Value, count: int) -> Limbs:
    """The limbs of a float's whole part. Dividing by a power of two does not round."""
    rest, found = truncate(x), []
    for _ in range(count):
        above = ops.floor(rest / 256)
        found.append(ops.cast(rest - above * 256, INT32) % 256)  # The remainder only shows its bounds.
        rest = above
    return found


def join(x: Limbs) -> Value:
    """The low 32 bits, as an int32."""
    return reduce(lambda high, limb: high * 256 + limb, x[2::-1], ops.where(x[3] >= 128, x[3] - 256, x[3]))


def to_float(x: Limbs, signed: bool) -> Value:
    negative = is_negative(x, signed)
    parts = [ops.cast(limb, FLOAT32) for limb in reversed(_invert_where(negative, x))]
    size = reduce(lambda high, limb: high * 256 + limb, parts)
    return ops.where(negative, -1 - size, size)


def is_negative(x: Limbs, signed: bool) -> Value:
    return x[-1] >= 128 if signed else constant(False)


def resize(x: Limbs, count: int, signed: bool) -> Limbs:
    return (x + [ops.cast(is_negative(x, signed), INT32) * 255] * count)[:count]


def carry(columns: Sequence[Value]) -> Limbs:
    """Limbs from column sums of any size and sign. What leaves the last limb is lost, as in the source."""
    found, above = [], constant(0, INT32)
    for column in columns:
        total = column + above
        found.append(total % 256)
        above = total // 256
    return found


def add(x: Limbs, y: Limbs) -> Limbs:
    return carry([a + b for a, b in zip(x, y, strict=True)])


def subtract(x: Limbs, y: Limbs) -> Limbs:
    return carry([a - b for a, b in zip(x, y, strict=True)])


def negative(x: Limbs) -> Limbs:
    return carry([-limb for limb in x])


def invert(x: Limbs) -> Limbs:
    return [255 - limb for limb in x]


def multiply(x: Limbs, y: Limbs) -> Limbs:
    columns = [[(x[i], y[place - i]) for i in range(place + 1)] for place in range(len(x))]
    zero = constant(0, INT32)
    return carry([sum((a * b for a, b in pairs if 0 not in (scalar(a), scalar(b))), zero) for pairs in columns])


def power(x: Limbs, exponent: int) -> Limbs:
    if exponent == 1:
        return x
    square = power(multiply(x, x), exponent // 2)
    return multiply(square, x) if exponent % 2 else square


def select(condition: Value, x: Limbs, y: Limbs) -> Limbs:
    return [ops.where(condition, a, b) for a, b in zip(x, y, strict=True)]


def equal(x: Limbs, y: Limbs) -> Value:
    return reduce(ops.logical_and, map(ops.equal, x, y))


def less(x: Limbs, y: Limbs, signed: bool) -> Value:
    found = constant(False)
    for a, b in zip(x, y, strict=True):
        found = (a < b) | (ops.equal(a, b) & found)
    return found ^ is_negative(x, signed) ^ is_negative(y, signed)


def shift_right(x: Limbs, count: int, signed: bool) -> Limbs:
    whole, bits = divmod(min(count, 8 * len(x)), 8)
    moved = resize(x, 2 * len(x) + 1, signed)[whole:]
    if not bits:
        return moved[: len(x)]
    return [(moved[i] + moved[i + 1] * 256) // (1 << bits) % 256 for i in range(len(x))]


def divide(x: Limbs, divisor: Value, most: int, signed: bool) -> tuple[Limbs, Value]:
    """The floor of the quotient, and the remainder, for an int32 divisor in 1..most. It is long division."""
    bits = next((bits for bits in (8, 4, 2) if most << bits <= 2**24), 1)
    below_zero = is_negative(x, signed)  # Then ~x is not negative, and x // d = ~(~x // d).
    rest, quotient = constant(0, INT32), []
    for limb in reversed(_invert_where(below_zero, x)):
        digits = constant(0, INT32)
        for place in range(8 - bits, -1, -bits):
            digit, rest = _divide_digit(rest, limb // (1 << place) % (1 << bits) if bits < 8 else limb, divisor, bits)
            digits = digits * (1 << bits) + digit
        quotient.append(digits)
    return _invert_where(below_zero, quotient[::-1]), ops.where(below_zero, divisor - 1 - rest, rest)


def _divide_digit(rest: Value, digit: Value, divisor: Value, bits: int) -> tuple[Value, Value]:
    if bits > 1:
        total = rest * (1 << bits) + digit
        return total // divisor, total % divisor
    over = rest - (divisor - rest) + digit  # Twice the rest may not fit.
    return ops.cast(over >= 0, INT32), over + divisor * ops.cast(over < 0, INT32)


def _invert_where(condition: Value, x: Limbs) -> Limbs:
    return x if scalar(condition) is False else select(condition, invert(x), x)
