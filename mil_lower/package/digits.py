"""How an int32 or a float32 is held exactly in Core ML's state, which is fp16 (rule A10).

Each number is a few whole numbers within ±2048, side by side. All zeros stand for zero.

    an integer   (a, b, c)      a + b·2¹¹ + c·2²²
    a float      (a, b, c, e)   (a + b/2¹¹ + c/2²²)·2^e, where `a` may also be infinite or NaN

`legalize/states.py` does the same arithmetic inside a package.
"""

from __future__ import annotations

import numpy as np

from mil_lower.graph.types import FLOAT16, FLOAT32, INT32, Array, DType

BASE = 2048
OF_INTEGER, OF_FLOAT = 3, 4
EXPONENTS = range(-126, 127)  # For each, 2^e and 2^-e are normal in fp32.
LEADING_BITS = 8  # Of a float, in `a`. That leaves room for an exponent that is off by 3 either way.


def digit_count(dtype: DType) -> int:
    """For a state of that dtype in a graph. 0 if it is stored as it is."""
    return {INT32: OF_INTEGER, FLOAT32: OF_FLOAT}.get(dtype, 0)


def to_digits(array: Array, count: int) -> Array:
    """With a new last axis."""
    if count == OF_INTEGER:
        return np.stack([array % BASE, array // BASE % BASE, array // BASE**2], -1).astype(FLOAT16)
    array, finite = array.astype(FLOAT32), np.isfinite(array)
    exponent = np.maximum(np.frexp(np.where(finite, array, 0))[1] - LEADING_BITS, EXPONENTS[0])
    scaled = np.ldexp(array, -exponent)
    middle, rest = np.divmod(np.where(finite, scaled, 0) % 1 * BASE, 1)
    return np.stack([np.floor(scaled), middle, np.floor(rest * BASE), exponent], -1).astype(FLOAT16)


def from_digits(array: Array, count: int) -> Array:
    """The numbers, in one row."""
    a, b, c, *exponent = array.reshape(-1, count).T.astype(INT32 if count == OF_INTEGER else FLOAT32)
    if count == OF_INTEGER:
        return np.asarray(a + (b + c * BASE) * BASE)
    return np.asarray(np.ldexp(a + (b + c / BASE) / BASE, exponent[0].astype(INT32)))
