"""A Mac's CPU's sum of fp16 products, as rule B39 reports it."""

from __future__ import annotations

import math

import numpy as np

from mil_lower.simulator.tensors import CHUNK, Array, round_to_fp16


def half_product(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b + bias` for stacks of matrices. From the bias on, each product is added and the sum rounded to fp16."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    result = np.full(shape, 0 if bias is None else bias, np.float32)
    width = max(1, CHUNK // math.prod(shape[:-1]))
    for start in range(0, shape[-1], width):  # So many columns at a time stay in the CPU's cache.
        sums, columns = result[..., start : start + width].copy(), np.ascontiguousarray(b[..., start : start + width])
        for k in range(a.shape[-1]):
            sums += a[..., k, None] * columns[..., k, None, :]  # float32 holds the product exactly.
            sums = round_to_fp16(sums, overwrite=True)
        result[..., start : start + width] = sums
    return result
