"""Matrix products and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mil_lower.simulator.ops.activation import softmax
from mil_lower.simulator.registry import Accumulator, KernelTable
from mil_lower.simulator.tensors import Array, round_to_fp16
from mil_lower.simulator.weights import Weight

_BLOCK = 1 << 20

KERNELS = KernelTable()
simulates = KERNELS.simulates


@simulates("matmul")
def matmul(
    x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False, accumulate: Accumulator | None = None
) -> Any:
    x = x.mT if transpose_x and x.ndim > 1 else x
    y = y.mT if transpose_y and y.ndim > 1 else y
    if accumulate:
        return _accumulated(accumulate, x, y)
    if x.ndim > 2 and y.ndim == 2:
        # One large product is faster than NumPy's loop over the batch.
        return (x.reshape(-1, x.shape[-1]) @ y).reshape(*x.shape[:-1], -1)
    return for_blas(x) @ for_blas(y)


def _accumulated(accumulate: Accumulator, x: Array, y: Array, bias: Array | None = None) -> Array:
    if y.ndim == 1:
        return _accumulated(accumulate, x, y[:, None])[..., 0]
    if y.ndim == 2:
        return accumulate(x.reshape(-1, x.shape[-1]), y, bias).reshape(*x.shape[:-1], -1)
    return accumulate(x[None], y, None)[..., 0, :] if x.ndim == 1 else accumulate(x, y, None)


def for_blas(x: Array) -> Array:
    """NumPy falls back on a slow loop unless a matrix has dense rows or columns that do not overlap."""
    if x.ndim < 2:
        return x
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    dense = (across == x.itemsize and down >= columns * across) or (down == x.itemsize and across >= rows * down)
    return x if dense else np.ascontiguousarray(x)


@simulates("linear")
def linear(x: Array, weight: Array | Weight, bias: Array | None = None, accumulate: Accumulator | None = None) -> Any:
    if isinstance(weight, Weight):
        return _linear_in_blocks(x, weight, bias, accumulate)
    if accumulate:
        return _accumulated(accumulate, x, weight.T, bias)
    product = matmul(x, weight.T)
    if bias is not None:
        product += bias
    return product


def _linear_in_blocks(x: Array, weight: Weight, bias: Array | None, accumulate: Accumulator | None) -> Array:
    """For a large weight in the frugal mode. A block stays in the CPU's cache, and BLAS is quicker with it first."""
    (count, width), vectors = weight.shape, x.reshape(-1, x.shape[-1])
    found, step = np.empty((len(vectors), count), x.dtype), 1 << max(_BLOCK // width, 1).bit_length() - 1
    for rows in (slice(start, min(start + step, count)) for start in range(0, count, step)):
        block, own = weight.decode(rows), None if bias is None else bias[rows]
        if accumulate:
            found[:, rows] = accumulate(vectors, block.T, own)
        else:
            found[:, rows] = (block @ vectors.T).T + (0 if own is None else own)
    return found.reshape(*x.shape[:-1], count)


@simulates("einsum")
def einsum(values: Sequence[Array], equation: str, accumulate: Accumulator | None = None) -> Any:
    if accumulate:
        # MIL has one equation, whatever its letters: a product of axes -3 and -1, with axis -2 as a batch.
        x, y = (value.swapaxes(-3, -2) for value in values)
        return accumulate(x, y, None).swapaxes(-3, -2)
    return np.einsum(equation, *values, optimize=True)


@simulates("scaled_dot_product_attention", since=18)
def scaled_dot_product_attention(
    query: Array, key: Array, value: Array, attn_mask: Array | None = None, accumulate: Accumulator | None = None
) -> Any:
    # A fully masked row is NaN (rule B17).
    scores = matmul(query, key, transpose_y=True, accumulate=accumulate) / math.sqrt(query.shape[-1])
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    weights = round_to_fp16(softmax(round_to_fp16(scores))) if accumulate else softmax(scores)
    return matmul(weights, value, accumulate=accumulate)
