"""Convolutions and padding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mil_lower.converters.signatures import Dims, Ints
from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.rules.operands import Scalar, typed
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.ops.fourier import with_length
from mil_lower.graph.ops.framing import overlap_add

RULES = ImportRules()

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def per_axis(sizes: Dims, rank: int) -> tuple[Dim, ...]:
    """One number stands for every axis."""
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


def batched(function: Callable[[Value], Value], x: Value, rank: int) -> Value:
    """A function of [batch, channels, *space] with `rank` axes of space, on an input that may lack the batch."""
    return function(x) if x.ndim == rank + 2 else ops.squeeze(function(x[None]), 0)


@RULES.imports("conv1d", "conv2d", "conv3d")
def conv(
    x: Value, weight: Value, bias: Value | None, stride: Dims, padding: Dims | str, dilation: Dims, groups: int
) -> Value:
    rank = weight.ndim - 2
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    if isinstance(padding, str):
        totals = [
            step * (taps - 1) if padding == "same" else 0
            for step, taps in zip(dilations, weight.shape[2:], strict=True)
        ]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [(width, width) for width in per_axis(padding, rank)]
    convolve = partial(ops.conv, strides=strides, pads=pads, dilations=dilations, groups=groups)
    return batched(lambda x: _with_parts(convolve, x, weight, bias), x, rank)


@RULES.imports("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Dims,
    padding: Dims,
    output_padding: Dims,
    groups: int,
    dilation: Dims,
) -> Value:
    rank = weight.ndim - 2
    widths = zip(per_axis(padding, rank), per_axis(output_padding, rank), strict=True)
    convolve = partial(
        ops.conv_transpose_cut,
        cuts=[(width, width - extra) for width, extra in widths],
        strides=per_axis(stride, rank),
        dilations=per_axis(dilation, rank),
        groups=groups,
    )
    return batched(lambda x: _with_parts(convolve, x, weight, bias), x, rank)


def _with_parts(convolve: Callable[..., Value], x: Value, weight: Value, bias: Value | None) -> Value:
    """A complex convolution is four real ones."""
    if x.dtype.kind != "c":
        return convolve(x, weight, bias)
    re, im = (None, None) if bias is None else (bias.real, bias.imag)
    return ops.make_complex(
        convolve(x.real, weight.real, re) - convolve(x.imag, weight.imag, None),
        convolve(x.real, weight.imag, im) + convolve(x.imag, weight.real, None),
    )


@RULES.imports("convolution", "_convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Dims,
    padding: Dims,
    dilation: Dims,
    transposed: bool,
    output_padding: Dims,
    groups: int,
    *backend_flags: bool,
) -> Value:
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@RULES.imports("im2col")
def im2col(x: Value, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    def columns(x: Value) -> Value:
        window = ops.window_attrs(x, per_axis(stride, 2), [(n, n) for n in per_axis(padding, 2)], per_axis(dilation, 2))
        kernel, (batch, channels) = per_axis(kernel_size, 2), x.shape[:2]
        counts = ops.window_counts(x.shape[2:], kernel, **window)
        found = ops.pad(x.reshape(batch * channels, *x.shape[2:]), [(0, 0), *window["pads"]])
        for axis in (1, 0):  # Each by itself, so that either can be time in a stream.
            taps = ops.arange(kernel[axis])[:, None] * window["dilations"][axis]
            if kernel[axis] == window["strides"][axis] == 1:
                found = ops.expand_dims(found, axis + 1)
            else:
                found = ops.take(
                    found, taps + ops.arange(counts[axis]) * window["strides"][axis], axis + 1, wraps=False
                )
        return ops.swapaxes(found, 2, 3).reshape(batch, channels * dims.product(kernel), dims.product(counts))

    return batched(columns, x, 2)


@RULES.imports("col2im")
def col2im(x: Value, output_size: Dims, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    """Along one axis it is how a signal is made from overlapping frames. The rest is left to PyTorch's formula."""
    sizes, kernel, pads = (per_axis(pair, 2) for pair in (output_size, kernel_size, padding))
    flat = [axis for axis in (0, 1) if (sizes[axis], kernel[axis], pads[axis]) == (1, 1, 0)]
    if not flat or per_axis(dilation, 2)[axis := 1 - flat[0]] != 1:
        return NotImplemented
    frames = x.reshape(*x.shape[:-2], x.shape[-2] // kernel[axis], kernel[axis], x.shape[-1]).mT
    signal = overlap_add(frames, per_axis(stride, 2)[axis])
    signal = ops.narrow(with_length(signal, sizes[axis] + pads[axis]), -1, pads[axis], sizes[axis])
    return signal.reshape(*signal.shape[:-1], *sizes)


@RULES.imports("pad")
def pad(x: Value, widths: Dims, mode: str, value: Scalar | None = None) -> Value:
    """The widths come in pairs, from the last axis backward."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    if mode in ("reflect", "replicate"):  # These read from the input as it is before anything is cut off.
        x = ops.pad(x, [[dims.maximum(width, 0) for width in pair] for pair in pairs], _PAD_MODES[mode])
        return ops.pad_or_crop(x, [[dims.minimum(width, 0) for width in pair] for pair in pairs])
    return ops.pad_or_crop(x, pairs, _PAD_MODES[mode], typed(0 if value is None else value, x.dtype))


RULES.imports("constant_pad_nd")(lambda x, widths, value: pad(x, widths, "constant", value))
for _rank in (1, 2, 3):
    RULES.imports(f"reflection_pad{_rank}d")(lambda x, padding: pad(x, padding, "reflect"))
    RULES.imports(f"replication_pad{_rank}d")(lambda x, padding: pad(x, padding, "replicate"))
