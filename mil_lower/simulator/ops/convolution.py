"""Convolutions, as matrix products over unfolded windows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mil_lower.simulator.ops.activation import per_channel
from mil_lower.simulator.ops.linear import for_blas
from mil_lower.simulator.registry import Accumulator, KernelTable, choose
from mil_lower.simulator.tensors import Array

KERNELS = KernelTable()
simulates = KERNELS.simulates

_UNFOLDED_ELEMENTS = 1 << 20
_MIN_COLUMNS = 1024


def padding(
    pad_type: str, pad: list[int] | None, dims: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis, for windows that cover `spans` elements."""
    totals = [max(0, -dim % stride + span - stride) for dim, span, stride in zip(dims, spans, strides, strict=True)]
    none = [(0, 0)] * len(dims)
    options = {
        "valid": none,
        "custom": list(zip(pad[::2], pad[1::2], strict=True)) if pad else none,
        "same": [(total // 2, total - total // 2) for total in totals],
        "same_lower": [(total - total // 2, total // 2) for total in totals],
    }
    return choose("pad_type", pad_type, options)


def pad_spatial(x: Array, widths: Sequence[tuple[int, int]], value: float = 0) -> Array:
    if not any(map(any, widths)):
        return x
    if min(map(min, widths)) < 0:
        raise ValueError(f"the padding {list(widths)} is negative")
    axes = list(zip(x.shape[2:], widths, strict=True))
    padded = np.full((*x.shape[:2], *(dim + sum(pair) for dim, pair in axes)), value, x.dtype)
    _slice_last(padded, (slice(before, before + dim) for dim, (before, _) in axes))[...] = x
    return padded


def _slice_last(x: Array, slices: Iterable[slice]) -> Array:
    index: tuple[slice | EllipsisType, ...] = (..., *slices)
    return x[index]


def _spans(weight: Array, dilations: Sequence[int]) -> list[int]:
    """How many elements the kernel covers along each spatial axis, with the gaps of its dilation."""
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(weight.shape[2:], dilations, strict=True)]


def _row_bands(dims: Sequence[int], column_size: int) -> Iterator[slice]:
    """Cuts the output's first spatial axis into bands of rows, whose windows are unfolded one band at a time.

    A band is small enough for its windows to fit in the CPU's cache, and large enough to keep BLAS busy.
    """
    rows = max(1, max(_MIN_COLUMNS, _UNFOLDED_ELEMENTS // column_size) // math.prod(dims[1:]))
    return (slice(start, min(start + rows, dims[0])) for start in range(0, dims[0], rows))


@simulates("conv")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
    accumulate: Accumulator | None = None,
) -> Array:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if x.shape[1] != weight.shape[1] * groups:
        raise ValueError(f"the input has {x.shape[1]} channels, but the weight takes {weight.shape[1] * groups}")
    spans = _spans(weight, dilations)
    x = pad_spatial(x, padding(pad_type, pad, x.shape[2:], spans, strides))

    spatial = tuple(range(2, x.ndim))
    windows = sliding_window_view(x, spans, spatial)
    windows = _slice_last(windows, (slice(None, None, step) for step in strides + dilations))
    dims = windows.shape[2 : x.ndim]
    filters = weight.reshape(groups, weight.shape[0] // groups, -1)
    result = np.empty((len(x), len(weight), *dims), np.result_type(x, weight))
    places, row = result.reshape(len(x), groups, filters.shape[1], -1), math.prod(dims[1:])
    for band in _row_bands(dims, len(x) * groups * filters.shape[-1]):
        unfolded = np.moveaxis(windows[:, :, band], spatial, range(-rank, 0))
        columns = for_blas(unfolded.reshape(len(x), groups, filters.shape[-1], -1))
        out = places[..., band.start * row : band.stop * row]
        if accumulate:
            out[...] = accumulate(filters, columns, None if bias is None else bias.reshape(groups, -1, 1))
        else:
            np.matmul(filters, columns, out=out)
    if bias is not None and not accumulate:
        result += per_channel(bias, result)
    return result


@simulates("conv_transpose")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    pad: list[int] | None = None,
    output_shape: list[int] | None = None,
    pad_type: str = "valid",
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
    accumulate: Accumulator | None = None,
) -> Array:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if x.shape[1] != len(weight):
        raise ValueError(f"the input has {x.shape[1]} channels, but the weight takes {len(weight)}")
    spans = _spans(weight, dilations)
    uncropped = [(dim - 1) * stride + span for dim, stride, span in zip(x.shape[2:], strides, spans, strict=True)]

    same = choose("pad_type", pad_type, {"same": True, "valid": False, "custom": False})
    crops = padding("valid" if same else pad_type, pad, x.shape[2:], strides, strides)
    index = []
    for axis, (before, after) in enumerate(crops):
        full = uncropped[axis]
        size = x.shape[2 + axis] * strides[axis] if same else max(full - before - after, 0)
        size = output_shape[2 + axis] if output_shape else size
        start = max(full - size, 0) // 2 if same else before
        index.append(slice(start, start + size))
    dims = [max(full, kept.stop) for full, kept in zip(uncropped, index, strict=True)]
    if accumulate:
        return _slice_last(_transpose_by_phase(accumulate, x, weight, bias, strides, dilations, groups, dims), index)
    result = _slice_last(_uncropped_transpose(x, weight, strides, dilations, groups, dims), index)
    return result if bias is None else result + per_channel(bias, result)


def _uncropped_transpose(
    x: Array, weight: Array, strides: list[int], dilations: list[int], groups: int, full: list[int]
) -> Array:
    """The transposed convolution before any cropping, at the start of an array whose spatial dims are `full`."""
    (batch, channels, *dims), taps = x.shape, weight.shape[2:]
    result = np.zeros((batch, weight.shape[1] * groups, *full), np.result_type(x, weight))
    filters = weight.reshape(groups, channels // groups, -1).mT
    for band in _row_bands(dims, batch * groups * filters.shape[1]):
        part = x[:, :, band]
        columns = np.ascontiguousarray(part).reshape(batch, groups, channels // groups, -1)
        product = filters * columns if channels == groups else filters @ columns
        product = product.reshape(batch, -1, *taps, *part.shape[2:])
        target = result[:, :, band.start * strides[0] :]
        for tap in np.ndindex(taps):
            steps = zip(tap, dilations, part.shape[2:], strides, strict=True)
            index = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in steps)
            _slice_last(target, index)[...] += product[(slice(None), slice(None), *tap)]
    return result


def _transpose_by_phase(
    accumulate: Accumulator,
    x: Array,
    weight: Array,
    bias: Array | None,
    strides: list[int],
    dilations: list[int],
    groups: int,
    full: list[int],
) -> Array:
    """Like `_uncropped_transpose`, but all of a result's products meet in one accumulator.

    With a stride of 2, the even taps reach only the even positions, and the odd taps the odd ones. Each such phase is
    an ordinary convolution with its taps reversed.
    """
    channels, taps = weight.shape[1] * groups, weight.shape[2:]
    filters = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(channels, -1, *taps)
    result = np.zeros((len(x), channels, *full), np.float32)
    if bias is not None:  # For the positions that no tap reaches.
        zeros = np.zeros((channels, 1), np.float32)
        result += per_channel(accumulate(zeros[:1], zeros.T, bias)[0], result)
    tap_steps = [stride // math.gcd(stride, dilation) for stride, dilation in zip(strides, dilations, strict=True)]
    gaps = [dilation // math.gcd(stride, dilation) for stride, dilation in zip(strides, dilations, strict=True)]
    for first_taps in np.ndindex(*map(min, tap_steps, taps)):
        phase = _slice_last(filters, (slice(t, None, step) for t, step in zip(first_taps, tap_steps, strict=True)))
        padded = pad_spatial(x, [(span - 1, span - 1) for span in _spans(phase, gaps)])
        reversed_taps = np.flip(phase, tuple(range(2, x.ndim)))
        part = conv(padded, reversed_taps, bias, dilations=gaps, groups=groups, accumulate=accumulate)
        steps = zip(first_taps, dilations, part.shape[2:], strides, strict=True)
        _slice_last(result, (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in steps))[...] = part
    return result
