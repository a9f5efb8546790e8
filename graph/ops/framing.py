"""Cutting a signal into overlapping frames, and adding frames back into a signal."""

from __future__ import annotations

import math

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dim_flags import narrower_ranges
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.fourier import awaits_bounds, with_length
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.padding import pad_axis
from mil_lower.graph.ops.reductions import reduce_sum
from mil_lower.graph.ops.shapes import arange, concatenate, narrow, reshape, swapaxes
from mil_lower.graph.timing import Spread, Way, Window
from mil_lower.graph.traits import COPYING, LINEAR
from mil_lower.graph.types import ANY, NUMBERS, Array, Type

_MOST_SLICES = 8  # Frames that span more hops than this are gathered.


def frame_count(samples: Dim, length: int, hop: int) -> Dim:
    if min(length, hop) < 1:
        raise InvalidError(f"the frame length {length} and the hop {hop} must be positive")
    low, high = dims.bounds(samples)
    if high < length:
        raise InvalidError(f"a frame of {length} samples is longer than the signal of {dims.describe(samples)}")
    declared = all(symbol.source is None for symbol in dims.symbols(samples)) and not awaits_bounds(samples)
    if low < length and declared:
        raise InvalidError(
            f"a frame of {length} samples is longer than the signal, which may be as short as {low}: "
            + narrower_ranges([samples], lambda size: size >= length)
        )
    return dims.normalize(dims.floor_div(samples - length, hop) + 1)


def _frame_type(x: Type, *, length: int, hop: int) -> Type:
    return Type(x.dtype, (*x.shape[:-1], frame_count(x.shape[-1], length, hop), length))


def framed(x: Array, *, length: int, hop: int) -> Array:
    frame_count(x.shape[-1], length, hop)
    return np.lib.stride_tricks.sliding_window_view(x, length, -1)[..., ::hop, :]


def _frame_timing(node: Node, operand: int, axis: int) -> Window | Way:
    return Window(node.attrs["length"], node.attrs["hop"]) if axis == node.operands[0].ndim - 1 else Way.STEPWISE


@composite(ANY, infer=_frame_type, meaning=framed, moves=True, traits=COPYING.streaming(_frame_timing))
def frame(x: Value, length: int, hop: int) -> Value:
    """[..., samples] as [..., frames, length]. Samples after the last whole frame are dropped."""
    count, spans = frame_count(x.shape[-1], length, hop), math.ceil(length / hop)
    if spans > _MOST_SLICES:
        return take(x, reshape(arange(count) * hop, (count, 1)) + arange(length), -1, wraps=False)
    x = narrow(pad_axis(x, -1, 0, spans * hop - length), -1, 0, (count + spans - 1) * hop)
    blocks = reshape(x, (*x.shape[:-1], count + spans - 1, hop))
    pieces = [narrow(narrow(blocks, -2, i, count), -1, 0, min(hop, length - i * hop)) for i in range(spans)]
    return concatenate(pieces, -1)


def _overlap_add_type(frames: Type, *, hop: int) -> Type:
    *leading, count, length = frames.shape
    return Type(frames.dtype, (*leading, dims.normalize((count - 1) * hop + length)))


def overlapped(frames: Array, *, hop: int) -> Array:
    *leading, count, length = frames.shape
    total = np.zeros((*leading, (count - 1) * hop + length), frames.dtype)
    for index in range(count):
        total[..., index * hop : index * hop + length] += frames[..., index, :]
    return total


def _overlap_timing(node: Node, operand: int, axis: int) -> Spread | Way:
    *leading, _, length = node.operands[0].shape
    if axis == len(leading):
        return Spread(length, node.attrs["hop"])
    return Way.STEPWISE if axis < len(leading) else Way.WHOLE


@composite(NUMBERS, infer=_overlap_add_type, meaning=overlapped, traits=LINEAR.streaming(_overlap_timing))
def overlap_add(frames: Value, hop: int) -> Value:
    """The sum of [..., frames, length], each `hop` samples after the one before."""
    *leading, count, length = frames.shape
    rows, spans = dims.product(leading), math.ceil(length / hop)
    blocks = count + spans - 1
    pieces = reshape(with_length(frames, spans * hop), (rows, count, spans, hop))
    if spans > 1:
        # Line i holds piece i of every frame. Read back with lines one block shorter, it lies i blocks later.
        lines = reshape(pad_axis(swapaxes(pieces, 1, 2), 2, 0, spans), (rows, spans * (blocks + 1), hop))
        pieces = reduce_sum(reshape(narrow(lines, 1, 0, spans * blocks), (rows, spans, blocks, hop)), 1)
    return narrow(reshape(pieces, (*leading, blocks * hop)), -1, 0, (count - 1) * hop + length)
