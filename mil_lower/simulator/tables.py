"""Slow functions of one fp16 tensor, looked up in a table of their results on every fp16 number."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from mil_lower.simulator.tensors import CHUNK, Array, round_to_fp16

TABULATED = frozenset({"elu", "erf", "gelu", "sigmoid", "silu", "softplus", "tanh"})
WORTH_A_TABLE = 1 << 14  # Elements.
_ZERO_BITS = 13  # An fp16 number that is held as float32 ends in this many. The other 19 are its place in a table.


def look_up(function: Callable[..., Any], /, x: Array, **settings: Any) -> Array:
    """`function(x, **settings)` rounded to fp16, bit for bit."""
    if x.size < WORTH_A_TABLE:
        return round_to_fp16(np.asarray(function(x, **settings), np.float32))
    table, bits = _table(function, **settings), np.ascontiguousarray(x).reshape(-1).view(np.uint32)
    result = np.empty(x.shape, np.float32)
    for start in range(0, x.size, CHUNK):
        part = slice(start, start + CHUNK)
        table.take(bits[part] >> _ZERO_BITS, out=result.reshape(-1)[part], mode="wrap")
    return result


@lru_cache(maxsize=8)
def _table(function: Callable[..., Any], /, **settings: Any) -> Array:
    numbers = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    table = np.full(1 << (32 - _ZERO_BITS), np.nan, np.float32)
    table[numbers.view(np.uint32) >> _ZERO_BITS] = round_to_fp16(function(numbers, **settings))
    return table
