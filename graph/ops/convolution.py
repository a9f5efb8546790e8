"""Convolutions over [batch, channels, *space]."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.elementwise import same_dtype, unify, where
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.normalization import per_channel
from mil_lower.graph.ops.padding import Widths, pad, pad_axis, pad_or_crop
from mil_lower.graph.ops.shapes import arange, as_shape, broadcast_to
from mil_lower.graph.timing import Spread, Way, Window
from mil_lower.graph.traits import (
    LAYER_SCALING,
    Layout,
    Role,
    Traits,
)
from mil_lower.graph.types import FLOATS, Array, Type, require_kind, with_dim

Steps = tuple[int, ...]
_MOST_UNFOLDED = 2**22  # Up to this many elements, a conv is evaluated as one product with all of its windows.


def window_attrs(
    x: Value, strides: Sequence[int] | None, pads: Sequence[Sequence[Dim]] | None, dilations: Sequence[int] | None
) -> dict[str, Any]:
    """The attributes that convolutions and pools share, with defaults filled in."""
    rank = x.ndim - 2
    attrs = {
        "strides": as_shape(strides or [1] * rank),
        "pads": tuple(map(as_shape, pads or [(0, 0)] * rank)),
        "dilations": as_shape(dilations or [1] * rank),
    }
    if rank < 1 or any(len(attr) != rank for attr in attrs.values()):
        raise InvalidError(f"{x.type} must be [batch, channels, *space], with one of each of {attrs} per axis of space")
    if any(len(pair) != 2 for pair in attrs["pads"]):
        raise InvalidError(f"the pads {pads} must be one (before, after) pair for each axis of space")
    if min(attrs["strides"] + attrs["dilations"]) < 1 or any(dims.at_most(n, -1) for p in attrs["pads"] for n in p):
        raise InvalidError(f"strides and dilations must be positive, and pads not negative: {attrs}")
    if max(attrs["strides"] + attrs["dilations"]) > dims.UNBOUNDED:
        raise InvalidError(f"strides and dilations must fit in int32: {attrs}")
    return attrs


def window_counts(space: Shape, kernel: Shape, strides: Steps, pads: Widths, dilations: Steps) -> Shape:
    """How many windows fit along each axis."""
    counts = tuple(
        dims.normalize(dims.floor_div(size + sum(pair) - dilation * (taps - 1) - 1, stride) + 1)
        for size, taps, stride, pair, dilation in zip(space, kernel, strides, pads, dilations, strict=True)
    )
    if any(dims.at_most(count, 0) for count in counts):
        raise InvalidError(f"a kernel of {dims.show(kernel)} does not fit in {dims.show(space)}")
    return counts


def same_pads(
    space: Shape, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], *, lower: bool
) -> Widths:
    """The pads that give ceil(size / stride) windows. An odd one goes at the end, or with `lower` at the start."""
    pairs = []
    for size, taps, stride, dilation in zip(space, kernel, strides, dilations, strict=False):
        span = dilation * (taps - 1) + 1
        total = dims.normalize((dims.ceil_div(size, stride) - 1) * stride + span - size)
        # A clamp that never acts would keep `size` from cancelling, and each layer would triple the next one's formula.
        total = total if span >= stride else 0 if span == 1 else dims.maximum(total, 0)
        less = dims.floor_div(total, 2)
        pairs.append((total - less, less) if lower else (less, total - less))
    return tuple(pairs)


def taps(kernel: Shape, counts: Shape, strides: Steps, dilations: Steps) -> Iterator[tuple[Any, Any]]:
    """The index of each position in a kernel, with the index of the elements that it meets."""
    for tap in np.ndindex(*kernel):
        spans = zip(tap, counts, strides, dilations, strict=True)
        yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in spans))


def sliding(node: Node, operand: int, axis: int, fill: float = 0) -> Window | Way:
    """`streams` for a convolution or a pool."""
    is_pool = "kernel" in node.attrs
    if operand or axis < 2:
        return Way.STEPWISE if not operand and (is_pool or axis == 0) else Way.WHOLE
    kernel, pads = node.attrs["kernel"] if is_pool else node.operands[1].shape[2:], node.attrs["pads"]
    span = node.attrs["dilations"][axis - 2] * (kernel[axis - 2] - 1) + 1
    unpadded = {"pads": with_dim(pads, axis - 2, (0, 0))}
    return Window(span, node.attrs["strides"][axis - 2], pads[axis - 2], fill, unpadded)


def _spreading(node: Node, operand: int, axis: int) -> Spread | Way:
    window = sliding(node, operand, axis)
    return window if isinstance(window, Way) else Spread(window.span, window.stride, window.pads[0], window.unpadded)


def _check(x: Type, weight: Type, bias: Type | None, inputs: Dim, outputs: Dim, groups: int) -> None:
    require_kind(same_dtype(x, weight, bias or x), FLOATS)
    if not dims.may_equal(x.shape[1], inputs) or weight.shape[0] % groups:
        raise InvalidError(f"the channels do not match the weight in {groups} groups")
    if bias is not None and bias.shape != (outputs,):
        raise InvalidError(f"the bias must have shape [{outputs}]")


def _conv_type(x: Type, weight: Type, bias: Type | None = None, *, groups: int, **window: Any) -> Type:
    _check(x, weight, bias, weight.shape[1] * groups, weight.shape[0], groups)
    return Type(x.dtype, (x.shape[0], weight.shape[0], *window_counts(x.shape[2:], weight.shape[2:], **window)))


def _add_bias(y: Array, bias: Array | None) -> Array:
    """Changes `y`."""
    if bias is not None:
        y += bias.reshape(-1, *[1] * (y.ndim - 2))
    return y


def _conv(
    x: Array, weight: Array, bias: Array | None = None, *, groups: int, strides: Steps, pads: Widths, dilations: Steps
) -> Array:
    counts = window_counts(x.shape[2:], weight.shape[2:], strides, pads, dilations)
    x = np.pad(x, ((0, 0), (0, 0), *pads)) if any(map(any, pads)) else x
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    places = list(taps(weight.shape[2:], counts, strides, dilations))
    total: Any = 0
    if len(places) > 1 and len(places) * dims.product((*x.shape[:2], *counts)) <= _MOST_UNFOLDED:
        columns = np.stack([x[index] for _, index in places], 2).reshape(
            len(x), groups, weight[0].size, math.prod(counts)
        )
        total = grouped.reshape(groups, -1, weight[0].size) @ columns
    else:
        for number, (tap, index) in enumerate(places):
            term = np.ascontiguousarray(grouped[tap]) @ x[index].reshape(
                len(x), groups, weight.shape[1], math.prod(counts)
            )
            total = np.add(total, term, out=term) if number else term
    return _add_bias(total.reshape(len(x), len(weight), *counts), bias)


def _operands(x: Value, weight: Value, bias: Value | None, groups: int) -> list[Value]:
    operands = unify(x, weight, *([] if bias is None else [bias]))
    if not dims.is_static(*operands[1].shape):
        raise UnsupportedError(
            f"a weight must have a fixed shape, not {operands[1].type}: pin it with --shape or --dim"
        )
    if operands[1].ndim != x.ndim or groups < 1:
        raise InvalidError(f"a weight of {operands[1].type} in {groups} groups does not suit {x.type}")
    return operands


@primitive(
    _conv_type,
    _conv,
    traits=Traits(
        Role.CONTRACTS,
        LAYER_SCALING,
        contracts=lambda node: node.operands[1].shape[1:],
        weights=lambda node: {1: Layout(0, 1)},
        streams=sliding,
    ),
)
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[Sequence[Dim]] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Value:
    """Cross-correlation with a weight of [out, in / groups, *kernel]. `pads` has a (before, after) pair per axis."""
    window = window_attrs(x, strides, pads, dilations)
    if dims.symbols(window["pads"]):
        x, window = pad(x, [(0, 0), (0, 0), *window["pads"]]), window_attrs(x, strides, None, dilations)
    return conv.bind(*_operands(x, weight, bias, groups), groups=groups, **window)


def _spread(space: Shape, kernel: Shape, strides: Steps, pads: Widths, dilations: Steps) -> Shape:
    axes = zip(space, kernel, strides, pads, dilations, strict=True)
    return as_shape(
        (size - 1) * stride + dilation * (n - 1) + 1 - sum(pair) for size, n, stride, pair, dilation in axes
    )


def _conv_transpose_type(x: Type, weight: Type, bias: Type | None = None, *, groups: int, **window: Any) -> Type:
    _check(x, weight, bias, weight.shape[0], weight.shape[1] * groups, groups)
    space = _spread(x.shape[2:], weight.shape[2:], **window)
    if any(dims.at_most(size, 0) for size in space):
        raise InvalidError(f"the pads {window['pads']} leave nothing")
    return Type(x.dtype, (x.shape[0], weight.shape[1] * groups, *space))


def _conv_transpose(
    x: Array, weight: Array, bias: Array | None = None, *, groups: int, strides: Steps, pads: Widths, dilations: Steps
) -> Array:
    whole = _spread(x.shape[2:], weight.shape[2:], strides, ((0, 0),) * len(pads), dilations)
    total = np.zeros((len(x), weight.shape[1] * groups, *whole), x.dtype)
    grouped, columns = (
        weight.reshape(groups, -1, *weight.shape[1:]),
        x.reshape(len(x), groups, len(weight) // groups, math.prod(x.shape[2:])),
    )
    for tap, index in taps(weight.shape[2:], x.shape[2:], strides, dilations):
        total[index] += (np.ascontiguousarray(grouped[tap].mT) @ columns).reshape(*total.shape[:2], *x.shape[2:])
    kept: Any = (..., *(slice(a, n - b) for n, (a, b) in zip(whole, pads, strict=True)))
    return _add_bias(total[kept], bias)


_TRANSPOSED = Traits(
    Role.CONTRACTS,
    LAYER_SCALING,
    contracts=lambda node: (node.operands[1].shape[0] // node.attrs["groups"], *node.operands[1].shape[2:]),
    weights=lambda node: {1: Layout(1, 0)},
    cost=lambda node: (*node.operands[0].shape, *node.operands[1].shape[1:]),
    streams=_spreading,
)


@primitive(_conv_transpose_type, _conv_transpose, traits=_TRANSPOSED)
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[Sequence[int]] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Value:
    """The transpose of `conv`, with a weight of [in, out / groups, *kernel]. `pads` are cut off the result."""
    window = window_attrs(x, strides, pads, dilations)
    return conv_transpose.bind(*_operands(x, weight, bias, groups), groups=groups, **window)


def conv_transpose_cut(
    x: Value, weight: Value, bias: Value | None, *, cuts: Sequence[Sequence[Dim]], **settings: Any
) -> Value:
    """`conv_transpose` with pads that may be flexible, or negative to make the result longer."""
    if all(isinstance(cut, int) and cut >= 0 for pair in cuts for cut in pair):
        return conv_transpose(x, weight, bias, pads=cuts, **settings)
    # The result reaches past the last window, where there is only the bias.
    y = conv_transpose(x, weight, **settings)
    y = pad_or_crop(y, [(0, 0), (0, 0), *[(-before, -after) for before, after in cuts]])
    return y if bias is None else y + per_channel(bias, y)


def window_positions(counts: Shape, kernel: Shape, strides: Steps, pads: Widths, dilations: Steps) -> list[Value]:
    """For each axis of space, where each tap of each window falls, as int32 [taps, windows]."""
    positions = []
    for axis, offsets in enumerate(np.indices(kernel, np.int32)):
        starts = arange(counts[axis]) * strides[axis] - pads[axis][0]
        starts = broadcast_to(starts.reshape(counts[axis], *[1] * (len(counts) - axis - 1)), counts)
        positions.append(starts.reshape(1, dims.product(counts)) + offsets.reshape(-1, 1) * dilations[axis])
    return positions


def window_places(space: Shape, kernel: Shape, **window: Any) -> Value:
    """The same as places in the flattened space. Padding is the place after the last."""
    positions = window_positions(window_counts(space, kernel, **window), kernel, **window)
    places, inside = positions[0], (positions[0] >= 0) & (positions[0] < space[0])
    for position, size in zip(positions[1:], space[1:], strict=True):
        places, inside = places * size + position, inside & (position >= 0) & (position < size)
    return where(inside, places, dims.product(space))


def unfold(x: Value, places: Value, fill: float = 0) -> Value:
    """The elements at `window_places`, as [batch, channels, taps, windows]."""
    flat = x.reshape(*x.shape[:2], dims.product(x.shape[2:]))
    return take(pad_axis(flat, 2, 0, 1, fill=fill), places, 2, wraps=False)


def conv_of_columns(columns: Value, weight: Value, groups: int, counts: Shape) -> Value:
    """A convolution, given what `unfold` makes of its input."""
    batch, depth = columns.shape[0], dims.product(weight.shape[1:])
    product = weight.reshape(groups, -1, depth) @ columns.reshape(batch, groups, depth, dims.product(counts))
    return product.reshape(batch, weight.shape[0], *counts)
