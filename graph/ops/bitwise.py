"""Shifts, masks and bitwise logic on two's complement integers, from integer arithmetic alone.

Each is exact wherever its operands and result fit in int32, which for 8-bit, 16-bit and int32 types is everywhere.
"""

from __future__ import annotations

import numpy as np

from mil_lower.graph import intervals
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import constant, scalar
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.elementwise import cast, clip, where
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.reductions import reduce_sum
from mil_lower.graph.ops.shapes import expand_dims
from mil_lower.graph.ranges import interval
from mil_lower.graph.traits import OPAQUE, Traits
from mil_lower.graph.types import INT32, INTEGERS, Array, require_kind

# What each bit of an int32 is worth. The last is the sign bit, -2³¹.
_PLACES = (1 << np.arange(32)).astype(np.int32)
_AND = Traits(bounds=lambda node, x, y: intervals.bitwise_and(x, y))
_OR = Traits(bounds=lambda node, x, y: intervals.bitwise_or(x, y))


def _width(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _in_range(count: Value) -> Value:
    return (count >= 0) & (count < _width(count))


def _place(count: Value, highest: int) -> Value:
    return take(constant(_PLACES), cast(clip(count, 0, min(highest, _width(count) - 1)), INT32), wraps=False)


def _left_shift(x: Array, count: Array) -> Array:
    return np.where((count >= 0) & (count < 8 * x.itemsize), x << count, 0)


def _right_shift(x: Array, count: Array) -> Array:
    return np.where((count >= 0) & (count < 8 * x.itemsize), x >> count, -(x < 0).astype(x.dtype))


@composite(INTEGERS, meaning=_left_shift, elementwise=True, traits=OPAQUE)
def left_shift(x: Value, count: Value) -> Value:
    """Bits that leave the type are lost. A count below 0, or of the type's width or more, gives 0."""
    return cast(cast(x, INT32) * where(_in_range(count), _place(count, 31), 0), x.dtype)


@composite(INTEGERS, meaning=_right_shift, elementwise=True, traits=OPAQUE)
def right_shift(x: Value, count: Value) -> Value:
    """The sign is kept. A count below 0, or of the type's width or more, leaves only that: 0 or -1."""
    wide = cast(x, INT32)
    return cast(where(_in_range(count) & (count < 31), wide // _place(count, 30), -cast(wide < 0, INT32)), x.dtype)


def bit_field(x: Value, start: int, count: int) -> Value:
    """The number in `count` bits of `x`, from bit `start` up. The field must lie below bit 31, and below the sign."""
    require_kind(x.dtype, INTEGERS)
    if not 0 <= start < start + count <= min(31, _width(x) - (x.dtype.kind == "i")):
        raise InvalidError(f"bits {start} to {start + count - 1} are not a field of {x.dtype}")
    shifted = cast(x, INT32) // (1 << start) if start else cast(x, INT32)
    if count == 31:
        return cast(shifted - where(shifted < 0, int(_PLACES[31]), 0), x.dtype)
    return cast(shifted % (1 << count), x.dtype)


@composite(INTEGERS, meaning=np.bitwise_and, elementwise=True, traits=_AND)
def bitwise_and(x: Value, y: Value) -> Value:
    for value, mask in ((x, y), (y, x)):
        if (ones := scalar(mask)) and 0 < ones < 2**31 and ones & (ones + 1) == 0 and mask.ndim <= value.ndim:
            return bit_field(value, 0, ones.bit_length())
    # The result has no more bits than an operand that is never negative, and fewer keep the terms small (rule B33).
    counts = [int(high).bit_length() for low, high in map(interval, (x, y)) if low >= 0 and high < 2**31]
    signed = x.dtype.kind == "i" and not counts
    places = _PLACES[: max(min(_width(x) - signed, 31, *counts), 1)]
    a, b = cast(x, INT32), cast(y, INT32)
    both = reduce_sum((expand_dims(a, -1) // places % 2) * (expand_dims(b, -1) // places % 2) * places, -1)
    return cast(both + where((a < 0) & (b < 0), -(1 << len(places)), 0) if signed else both, x.dtype)


# The terms of these two sums have no bit in common, so nothing carries or overflows.
@composite(INTEGERS, meaning=np.bitwise_or, elementwise=True, traits=_OR)
def bitwise_or(x: Value, y: Value) -> Value:
    return x + (y - bitwise_and(x, y))


@composite(INTEGERS, meaning=np.bitwise_xor, elementwise=True, traits=_OR)
def bitwise_xor(x: Value, y: Value) -> Value:
    both = bitwise_and(x, y)
    return (x - both) + (y - both)


@composite(INTEGERS, meaning=np.invert, elementwise=True, traits=OPAQUE)
def bitwise_not(x: Value) -> Value:
    return constant(~np.zeros((), x.dtype)) - x
