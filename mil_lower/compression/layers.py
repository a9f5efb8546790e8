"""A weight as a matrix with a row for each output channel, and the vectors that a node multiplies it with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.op import AnyOp
from mil_lower.graph.rows import Rows, rows_or_array
from mil_lower.graph.traits import Layout
from mil_lower.graph.types import Array
from mil_lower.graph.weights import Weight

_MOST_WINDOWS = 4096  # Of a convolution in one call. Neighbouring ones say much the same.


@dataclass(frozen=True)
class Use:
    """A node that has a weight as its operand at `index`. The axes of `layout` are not negative."""

    node: Node
    index: int
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.operands[self.index].shape

    @property
    def input(self) -> Value | None:
        """What the weight is multiplied with, if `vectors` can make sense of it."""
        return self.node.operands[1 - self.index] if self.node.op in _VECTORS else None

    @property
    def parts(self) -> tuple[int, int]:
        """Into how many runs of rows, or of columns, the matrix falls. Each run meets vectors of its own."""
        if self.node.op is ops.conv:
            return self.node.attrs["groups"], 1
        return 1, math.prod(self.shape[:-2]) if self.node.op is ops.matmul else self.node.attrs.get("groups", 1)

    def vectors(self, x: Array) -> Array | None:
        """[parts, count, columns of a part], from the input's array. If all parts meet the same ones, there is one."""
        return _VECTORS[self.node.op](self, x)

    @property
    def takes_scales(self) -> bool:
        """Whether `scaled` can apply."""
        node = self.node
        if node.op is ops.take:
            return self.layout.outputs == 0
        return node.op in (ops.linear, ops.matmul, ops.conv) or (node.op is ops.conv_transpose and self.parts == (1, 1))

    @property
    def takes_column_scales(self) -> bool:
        return self.takes_scales and self.node.attrs.get("groups", 1) == 1

    def scaled(self, operands: Sequence[Value], rows: Value | None, columns: Value | None) -> Value:
        """The node's result, had its weight been multiplied by a factor for each output and each input channel."""
        node, operands = self.node, list(operands)
        if node.op is ops.take:
            (y,) = node.with_operands(*operands)
            y = y if rows is None else y * ops.expand_dims(node.with_operands(rows, operands[1])[0], -1)
            return y if columns is None else y * columns
        if node.op is ops.matmul:
            is_turned = node.attrs["transpose_x" if self.index else "transpose_y"]
            x_axis, y_axis = (-2 if is_turned else -1, -1) if self.index else (-1 if is_turned else -2, -2)
        else:
            x_axis = y_axis = -1 if node.op is ops.linear else 1 - node.output.ndim

        def along(vector: Value, axis: int) -> Value:
            return ops.reshape(vector, (-1, *[1] * (-1 - axis)))

        if columns is not None:
            operands[1 - self.index] = operands[1 - self.index] * along(columns, x_axis)
        if rows is None:
            return node.with_operands(*operands)[0]
        y = node.with_operands(*operands[:2])[0] * along(rows, y_axis)
        return y + along(operands[2], y_axis) if operands[2:] else y


@dataclass(frozen=True)
class Layer:
    """A weight, and every node of every function that declares it as one."""

    weight: Weight
    name: str
    uses: Sequence[Use]
    has_other_readers: bool

    @property
    def layout(self) -> Layout:
        return self.uses[0].layout

    @property
    def channels(self) -> int:
        return self.weight.shape[self.layout.outputs]

    def matrix_of(self, weight: Weight) -> Array | Rows:
        """The numbers of the layer's weight, or of another of its shape."""
        found: Array | Rows = weight.load() if self.layout.outputs else rows_or_array(weight)
        if isinstance(found, Rows):
            return found
        return np.moveaxis(found, self.layout.outputs, 0).reshape(self.channels, -1)

    def from_matrix(self, matrix: Array) -> Array:
        rest = [size for axis, size in enumerate(self.weight.shape) if axis != self.layout.outputs]
        return np.moveaxis(matrix.reshape(self.channels, *rest), 0, self.layout.outputs)

    def all_uses(self, holds: Callable[[Use], bool]) -> bool:
        return not self.has_other_readers and all(use.layout == self.layout and holds(use) for use in self.uses)


def _of_linear(use: Use, x: Array) -> Array:
    return x.reshape(1, -1, x.shape[-1])


def _of_matmul(use: Use, x: Array) -> Array | None:
    attrs = use.node.attrs
    x = x.mT if (attrs["transpose_x"] if use.index else not attrs["transpose_y"]) else x
    stack = use.shape[:-2]
    x = x.reshape(*[1] * (len(stack) + 2 - x.ndim), *x.shape)
    own = [axis - len(stack) - 2 for axis, size in enumerate(stack) if size > 1]
    count = math.prod(x.shape[axis] for axis in own)
    if count not in (1, math.prod(stack)):
        return None
    return np.moveaxis(x, own, range(len(own))).reshape(count, -1, x.shape[-1])


def _of_conv(use: Use, x: Array) -> Array:
    attrs = use.node.attrs
    x = x.reshape(-1, *x.shape[1 - len(use.shape) :])
    return _windows(np.pad(x, [(0, 0), (0, 0), *attrs["pads"]]), use, attrs["strides"])


def _of_conv_transpose(use: Use, x: Array) -> Array:
    """A transposed convolution is a convolution, by the reversed kernel, of the input spread out with zeros."""
    attrs = use.node.attrs
    x = x.reshape(-1, *x.shape[1 - len(use.shape) :])
    margins = [step * (taps - 1) for step, taps in zip(attrs["dilations"], use.shape[2:], strict=True)]
    axes = list(zip(x.shape[2:], attrs["strides"], margins, strict=True))
    spread = np.zeros((*x.shape[:2], *((n - 1) * stride + 1 + 2 * margin for n, stride, margin in axes)), x.dtype)
    places = [slice(margin, margin + (n - 1) * stride + 1, stride) for n, stride, margin in axes]
    spread[(slice(None), slice(None), *places)] = x
    return _windows(spread, use, [1] * len(axes), direction=-1)


def _windows(x: Array, use: Use, strides: Sequence[int], direction: int = 1) -> Array:
    kernel, dilations, groups = use.shape[2:], use.node.attrs["dilations"], use.node.attrs["groups"]
    spans = [step * (taps - 1) + 1 for step, taps in zip(dilations, kernel, strict=True)]
    view: Any = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    view = view[(..., *(slice(None, None, step) for step in (*strides, *(direction * n for n in dilations))))]
    view = np.moveaxis(view, 1, x.ndim - 1)  # [batch, *places, channels, *kernel]
    places = view.shape[: x.ndim - 1]
    if (count := math.prod(places)) > _MOST_WINDOWS:
        view = view[np.unravel_index(np.sort(np.random.default_rng(0).choice(count, _MOST_WINDOWS, False)), places)]
    windows: Array = view.reshape(min(count, _MOST_WINDOWS), groups, -1).swapaxes(0, 1)
    return windows


_VECTORS: dict[AnyOp, Callable[[Use, Array], Array | None]] = {
    ops.linear: _of_linear,
    ops.matmul: _of_matmul,
    ops.conv: _of_conv,
    ops.conv_transpose: _of_conv_transpose,
}
