"""The Neural Engine's sum of products, as rule N5 reports it.

The accumulator counts steps of 2^-16 and starts from the bias. Each product is rounded to a whole step, with ties away
from zero, or vanishes if its operands' exponents add to -17 or less. A partial sum that reaches 2^31 steps stays
infinite. The result is rounded to fp16, again with ties away from zero.

Every result is that rule's, bit for bit. BLAS cannot round each product, but it gives bounds, which decide how much
work a result needs:

- If the exact sum, moved by the most that rounding can do, still gives one fp16 number, that number is the result.
- If no partial sum can overflow, the order does not matter, and the rounded products are summed many at a time.
- Otherwise they are added in order, and each partial sum is looked at.

Below, all sums are counted in steps. `rows` is `[batch, m, k]`, and `columns` is `[batch, k, n]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mil_lower.simulator.tensors import Array

_STEPS_IN_ONE = 2.0**16
_OVERFLOW = 2.0**31
_MOST_ERROR_OF_A_PRODUCT = 2  # One that vanishes is less than 2 * 2 * 2^-17.
_SMALLEST_EXPONENT, _SMALLEST_KEPT_EXPONENT_SUM = -14, -16

# These keep the arrays of the innermost loop in the CPU's cache.
_PANEL_COLUMNS, _TILE_SUMS, _SELECTED_SUMS, _CHUNK_BYTES = 2048, 2**12, 2**10, 2**18


def fixed_point_product(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b + bias` for stacks of matrices that hold fp16 numbers as float32."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    start = np.zeros(1) if bias is None else _round_away(_decode(bias).astype(np.float64) * _STEPS_IN_ONE)
    result = np.empty(shape, np.float32)

    def stack(matrices: Array) -> Array:
        return np.broadcast_to(matrices, batch + matrices.shape[-2:]).reshape(math.prod(batch), *matrices.shape[-2:])

    rows, columns, starts = stack(a), stack(b), stack(np.broadcast_to(start, shape))
    results = result.reshape(starts.shape)
    if shape[-2] > shape[-1]:  # NumPy is fastest with the longer axis last.
        rows, columns, starts, results = columns.mT, rows.mT, starts.mT, results.mT
    matrices = max(1, _TILE_SUMS // max(shape[-2] * shape[-1], 1))
    for group in _slices(len(rows), matrices):
        scaled = _decode(rows[group]) * np.float32(_STEPS_IN_ONE)
        for panel in _slices(columns.shape[-1], _PANEL_COLUMNS):
            sums = _sum_panel(scaled, _decode(columns[group, :, panel]), starts[group, :, panel])
            results[group, :, panel] = _to_fp16(sums)
    return result


def _sum_panel(rows: Array, columns: Array, start: Array) -> Array:
    """Sums that round to the same fp16 numbers as the accumulator's. `rows` is already multiplied by 2^16."""
    depth = rows.shape[-1]
    slack = depth * _MOST_ERROR_OF_A_PRODUCT
    # No partial sum exceeds `reach`. The factor covers float32's error in a sum of `depth` positive terms.
    reach = (np.abs(rows) @ np.abs(columns) + np.abs(start)) * (1 + depth * 2.0**-23) + slack

    # fp16 has 11 bits, so only a sum of thousands of times the slack can be settled without its products.
    if reach.mean() > slack * 2**13:
        exact = rows.astype(np.float64) @ columns.astype(np.float64) + start
        # Terms of one sign add up to at most half of the magnitudes plus the sum.
        may_overflow = (reach + np.abs(exact) + slack) / 2 >= _OVERFLOW
        unsettled = may_overflow | (_to_fp16(exact - slack) != _to_fp16(exact + slack))
        if unsettled.mean() < 0.15:  # A sum by itself costs several times as much as one in a tile.
            return _sum_selected(rows, columns, start, unsettled, exact)
    else:
        may_overflow = reach >= _OVERFLOW

    sums = np.empty(reach.shape)
    products = _Products(rows, columns)
    for tile in _slices(rows.shape[1], max(1, _TILE_SUMS // (len(rows) * columns.shape[-1]))):
        if may_overflow[:, tile].any():
            sums[:, tile] = products.add_in_order(tile, start[:, tile])
        else:
            sums[:, tile] = products.add(tile, reach[:, tile].max()) + start[:, tile]
    return sums


def _sum_selected(rows: Array, columns: Array, start: Array, selected: Array, sums: Array) -> Array:
    """Replaces the selected elements of `sums`, each as a product of one row and one column."""
    rows_by_k = np.ascontiguousarray(rows.transpose(2, 0, 1)).reshape(rows.shape[-1], -1)
    columns_by_k = np.ascontiguousarray(columns.transpose(1, 0, 2)).reshape(rows.shape[-1], -1)
    positions = np.nonzero(selected)
    for part in _slices(len(positions[0]), _SELECTED_SUMS):
        batch, row, column = (index[part] for index in positions)
        left = rows_by_k.take(batch * rows.shape[1] + row, axis=1)
        right = columns_by_k.take(batch * columns.shape[2] + column, axis=1)
        products = _Products(left.T[:, None, :], right.T[:, :, None])
        sums[batch, row, column] = products.add_in_order(slice(None), start[batch, row, column][:, None, None])[:, 0, 0]
    return sums


class _Products:
    """The rounded products of rows and columns. Its arrays are `[k, batch, m, n]`, so a chunk of k is contiguous."""

    def __init__(self, rows: Array, columns: Array) -> None:
        self._rows = np.ascontiguousarray(rows.transpose(2, 0, 1))[..., None]
        self._columns = np.ascontiguousarray(columns.transpose(1, 0, 2))[:, :, None]
        self._column_exponents = _exponents(self._columns)
        self._least_column_exponent = _SMALLEST_KEPT_EXPONENT_SUM - _exponents(self._rows / np.float32(_STEPS_IN_ONE))
        # Whether any product at each k is small enough to vanish. A zero has nothing to lose.
        least_needed = self._least_column_exponent.max(
            axis=(1, 2, 3), where=self._rows != 0, initial=_SMALLEST_EXPONENT
        )
        self._may_vanish = self._column_exponents.min(axis=(1, 2, 3)) < least_needed
        self._largest_columns = np.abs(self._columns).max(axis=-1, keepdims=True)

    def add(self, tile: slice, reach: float) -> Array:
        """The sums for a slice of the rows, given that none of their partial sums exceeds `reach` or overflows."""
        fits_float32 = reach < 2**24 and (np.abs(self._rows[:, :, tile]) * self._largest_columns).max() < 2**21
        sums = np.zeros(self._shape(tile), np.float32 if fits_float32 else np.float64)
        for chunk in self._chunks(tile, sums.dtype):
            sums += chunk.sum(axis=0)
        return sums

    def add_in_order(self, tile: slice, start: Array) -> Array:
        """The sums for a slice of the rows. One that overflows is infinite, with the sign of its first overflow."""
        sums = np.where(np.abs(start) >= _OVERFLOW, np.copysign(np.inf, start), start)
        for chunk in self._chunks(tile, sums.dtype):
            chunk[0] += sums
            for k in range(1, len(chunk)):  # np.cumsum is several times slower along an outer axis.
                chunk[k] += chunk[k - 1]
            sums = chunk[-1].copy()
            if chunk.max() >= _OVERFLOW or chunk.min() <= -_OVERFLOW:
                overflows = np.abs(chunk) >= _OVERFLOW
                first = np.take_along_axis(chunk, overflows.argmax(axis=0)[None], axis=0)[0]
                sums = np.where(overflows.any(axis=0), np.copysign(np.inf, first), sums)
        return sums

    def _shape(self, tile: slice) -> tuple[int, ...]:
        return (*self._rows[0, :, tile].shape[:2], self._columns.shape[-1])

    def _chunks(self, tile: slice, dtype: np.dtype[np.floating]) -> Iterator[Array]:
        # `rint` takes ties to even. A product has 22 bits, so raising one operand by the epsilon of `dtype` moves a
        # tie away from zero, and changes no other rounding. In float32 that holds for products below 2^21 steps.
        rows = self._rows[:, :, tile] * (1 + np.finfo(dtype).eps)
        least_exponents = self._least_column_exponent[:, :, tile]
        columns = self._columns if dtype == np.float32 else self._wide_columns
        shape = self._shape(tile)
        depth = max(1, _CHUNK_BYTES // (math.prod(shape) * dtype.itemsize))
        buffer = np.empty((depth, *shape), dtype)  # Each chunk overwrites the last.
        for k in _slices(len(rows), depth):
            products = np.multiply(rows[k], columns[k], out=buffer[: len(rows[k])])
            np.rint(products, out=products)
            if self._may_vanish[k].any():
                products *= self._column_exponents[k] >= least_exponents[k]
            yield products

    @cached_property
    def _wide_columns(self) -> Array:
        return self._columns.astype(np.float64)


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _decode(x: Array) -> Array:
    """`x` as the multiplier reads it: fp16's highest exponent is like any other, so nothing is infinite or NaN."""
    if np.isfinite(x).all():
        return x
    return np.nan_to_num(x, nan=1.5 * 2**16, posinf=2.0**16, neginf=-(2.0**16))


def _exponents(x: Array) -> Array:
    """The exponents that float32 `x` has as fp16, where subnormals share the smallest."""
    biased = (x.view(np.uint32) >> 23).astype(np.uint8)  # The cast drops the sign.
    exponents: Array = np.maximum((biased - np.uint8(127)).view(np.int8), np.int8(_SMALLEST_EXPONENT))
    return exponents


def _round_away(x: Array) -> Array:
    rounded: Array = np.trunc(x + np.copysign(0.5, x))
    return rounded


def _to_fp16(steps: Array) -> Array:
    """Rounds float64 to 11 bits, with ties away from zero, by adding half of the last bit and cutting the rest off."""
    dropped_bits = np.uint64(52 - 10)
    bits = (np.ascontiguousarray(steps).view(np.uint64) + (np.uint64(1) << dropped_bits - np.uint64(1))) >> dropped_bits
    numbers: Array = (bits << dropped_bits).view(np.float64) / _STEPS_IN_ONE + 0.0  # The accumulator has no -0.
    return numbers
