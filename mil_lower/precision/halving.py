"""Rounding weights to fp16 as they are written."""

from __future__ import annotations

import numpy as np

from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import FLOAT16, Array
from mil_lower.graph.weights import Weight

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
VANISHING = 2.0**-17  # Below this, fp16 has fewer than 8 bits.


class WeightRangeError(UnsupportedError):
    """A weight that was taken to fit fp16 does not. Choosing precision again with `scan_weights` avoids it."""


def halved(weight: Weight, *, checked: bool, factor: int = 1) -> Weight:
    """The weight in fp16, still lazy. If `checked`, loading it raises if it vanishes, or overflows times `factor`."""

    def load() -> Array:
        half, at, largest = np.empty(weight.size, FLOAT16), 0, 0.0
        for piece in weight.pieces():
            top = _round_into(half[at : at + piece.size], piece)
            largest = max(largest, top) if checked else 0
            at += piece.size
        if largest * factor > LARGEST or 0 < largest < VANISHING:
            raise WeightRangeError(f"a weight of shape {list(weight.shape)} reaches {largest:.3g}, outside fp16")
        return half.reshape(weight.shape)

    return Weight(FLOAT16, weight.shape, ("halved", weight), load, weight.depth + 1)


def _round_into(half: Array, x: Array) -> float:
    """Does `half[:] = x` for vectors, in a third of the time. Returns the largest finite magnitude."""
    size = np.abs(x)
    if x.dtype != np.float32 or not (top := float(size.max())) <= LARGEST:
        with np.errstate(over="ignore"):
            half[:] = x
        return peak(x)
    # Adding 2^(e+13) to a number of exponent e rounds it to fp16's spacing, and leaves the count of those steps in the
    # sum's lowest bits. That count is fp16's fraction with its leading 1, which carries into the exponent.
    bits = size.view(np.uint32)
    exponents = (bits & 0x7F800000).clip(np.uint32(113 << 23), np.uint32(0x7F800000))
    exponents += 13 << 23
    size += exponents.view(np.float32)
    exponents >>= 13
    bits += exponents
    bits -= 126 << 10
    signs = np.right_shift(x.view(np.uint32), 16, out=exponents)
    signs &= 0x8000
    bits |= signs
    half.view(np.uint16)[:] = bits
    return top


def peak(array: Array) -> float:
    """The largest finite magnitude."""
    found = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return found if np.isfinite(found) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
