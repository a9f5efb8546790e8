"""Pooling."""

from __future__ import annotations

from mil_lower.converters.onnx_import.registry import Ints, imports
from mil_lower.converters.onnx_import.rules.convolution import window_pads
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError


@imports("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Value:
    if ceil_mode:
        raise UnsupportedError("ceil_mode is not supported")
    pairs = window_pads(x, kernel_shape, strides, dilations, pads, auto_pad)
    return ops.max_pool(x, kernel_shape, strides=strides, pads=pairs, dilations=dilations)


@imports("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.ndim), keepdims=True)
