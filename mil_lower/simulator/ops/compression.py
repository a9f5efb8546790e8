"""Quantization, and the constexpr ops that expand compressed weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mil_lower.simulator.registry import KernelTable, choose
from mil_lower.simulator.tensors import CHUNK, Array, unpack_bits

KERNELS = KernelTable()
simulates = KERNELS.simulates


def _along_axis(vector: Array, axis: int | None, x: Array) -> Array:
    """`vector` as float32, shaped to broadcast along `axis` of `x`."""
    shape = [1] * x.ndim
    if axis is not None:
        shape[axis] = -1
    return vector.reshape(shape).astype(np.float32)


@simulates("quantize", since=17)
def quantize(
    input: Array, scale: Array, output_dtype: str, zero_point: Array | None = None, axis: int | None = None
) -> Any:
    low, high = choose("output_dtype", output_dtype, {"int8": (-128, 127), "uint8": (0, 255)})
    steps = np.rint(input / _along_axis(scale, axis, input))
    return np.clip(steps if zero_point is None else steps + _along_axis(zero_point, axis, input), low, high)


@simulates("dequantize", since=17)
def dequantize(input: Array, scale: Array, zero_point: Array | None = None, axis: int | None = None) -> Any:
    steps = input if zero_point is None else input - _along_axis(zero_point, axis, input)
    return steps * _along_axis(scale, axis, input)


@simulates("constexpr_affine_dequantize", since=16)
def constexpr_affine_dequantize(quantized_data: Array, zero_point: Array, scale: Array, axis: int) -> Any:
    return dequantize(quantized_data, scale, zero_point, axis)


@simulates("constexpr_cast", since=16)
def constexpr_cast(source_val: Array, output_dtype: str) -> Array:
    return source_val  # The driver converts it to the declared type.


def _in_blocks(data: Array, counts: tuple[int, ...]) -> Array:
    """Splits each axis in two: which of its `counts` blocks, and the position within that block."""
    return data.reshape([n for dim, count in zip(data.shape, counts, strict=True) for n in (count, dim // count)])


def _per_block(table: Array) -> Array:
    """Shapes a table with one entry per block so that it broadcasts against the result of `_in_blocks`."""
    return _in_blocks(table, table.shape)


@simulates("constexpr_blockwise_shift_scale", since=18)
def constexpr_blockwise_shift_scale(data: Array, scale: Array, offset: Array | None = None) -> Array:
    blocks = _in_blocks(data, scale.shape).astype(np.float32)
    if offset is not None:
        blocks -= _per_block(offset)
    blocks *= _per_block(scale)
    return blocks.reshape(data.shape)


@simulates("constexpr_lut_to_dense", since=16, exact=True)
def constexpr_packed_lut_to_dense(indices: Array, lut: Array, shape: list[int]) -> Any:
    return lut[unpack_bits(indices, lut.size.bit_length() - 1, math.prod(shape))].reshape(shape)


@simulates("constexpr_lut_to_dense", since=18, exact=True)
def constexpr_lut_to_dense(indices: Array, lut: Array, vector_axis: int | None = None) -> Any:
    counts, width = lut.shape[:-2], lut.shape[-1]
    if math.prod(counts) == counts[0]:  # Whole rows share a table, and `take` is much quicker than indexing.
        vectors = np.empty((*indices.shape, width), lut.dtype)
        groups = zip(lut.reshape(-1, *lut.shape[-2:]), indices.reshape(counts[0], -1), strict=True)
        for (table, group), out in zip(groups, vectors.reshape(counts[0], -1, width), strict=True):
            for at in range(0, len(group), CHUNK):
                table.take(group[at : at + CHUNK], 0, out[at : at + CHUNK], "clip")
    else:
        tables = _per_block(np.arange(math.prod(counts)).reshape(counts))
        vectors = lut.reshape(-1, *lut.shape[-2:])[tables, _in_blocks(indices, counts)].reshape(*indices.shape, width)
    axis = (vector_axis or 0) % indices.ndim
    shape = [dim * width if each == axis else dim for each, dim in enumerate(indices.shape)]
    return np.moveaxis(vectors, -1, axis + 1).reshape(shape)


@simulates("constexpr_sparse_to_dense", since=16, exact=True)
def constexpr_packed_sparse_to_dense(nonzero_data: Array, mask: Array, shape: list[int]) -> Array:
    return constexpr_sparse_to_dense(nonzero_data, unpack_bits(mask, 1, math.prod(shape)).reshape(shape))


@simulates("constexpr_sparse_to_dense", since=18, exact=True)
def constexpr_sparse_to_dense(nonzero_data: Array, mask: Array) -> Array:
    dense = np.zeros(mask.shape, nonzero_data.dtype)
    dense[mask != 0] = nonzero_data
    return dense


@simulates("constexpr_lut_to_sparse", since=18, exact=True, may_be_empty=True)
def constexpr_lut_to_sparse(
    indices_mask: Array, indices_nonzero_data: Array, lut: Array, vector_axis: int | None = None
) -> tuple[Array, Array]:
    dense = constexpr_lut_to_dense(constexpr_sparse_to_dense(indices_nonzero_data, indices_mask), lut, vector_axis)
    mask = indices_mask.repeat(lut.shape[-1], vector_axis or 0)
    return mask, dense[mask != 0]


@simulates("constexpr_sparse_blockwise_shift_scale", since=18, may_be_empty=True)
def constexpr_sparse_blockwise_shift_scale(
    data_mask: Array, nonzero_data: Array, scale: Array, offset: Array | None = None
) -> tuple[Array, Array]:
    dense = constexpr_blockwise_shift_scale(constexpr_sparse_to_dense(nonzero_data, data_mask), scale, offset)
    return data_mask, dense[data_mask != 0]
