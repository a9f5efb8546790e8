"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from mil_lower.converters.onnx_import.registry import Ints, imports
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError


def window_pads(
    x: Value, kernel: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None, auto_pad: str
) -> list[Sequence[Dim]]:
    """`pads` or `auto_pad` as a (before, after) pair for each axis of space."""
    rank = x.ndim - 2
    if auto_pad in ("NOTSET", "", "VALID"):
        flat = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        return list(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=False))
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
        raise InvalidError(f"auto_pad '{auto_pad}' is not defined")
    pairs: list[Sequence[Dim]] = []
    for size, taps, stride, dilation in zip(
        x.shape[2:], kernel, strides or [1] * rank, dilations or [1] * rank, strict=False
    ):
        total = dims.maximum((dims.ceil_div(size, stride) - 1) * stride + dilation * (taps - 1) + 1 - size, 0)
        less = dims.floor_div(total, 2)
        pairs.append((less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less))
    return pairs


@imports("Conv")
def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    pairs = window_pads(x, w.shape[2:], strides, dilations, pads, auto_pad)
    return ops.conv(x, w, b, strides=strides, pads=pairs, dilations=dilations, groups=group)
