"""Normalization."""

from __future__ import annotations

from mil_lower.converters.onnx_import.registry import imports
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.types import FLOAT32, as_axis


@imports("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, b: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, ...]:
    axes, wide = range(as_axis(axis, x.ndim), x.ndim), ops.cast(x, FLOAT32)
    mean = ops.mean(wide, axes, keepdims=True)
    inverse_deviation = ops.rsqrt(ops.mean(ops.square(wide - mean), axes, keepdims=True) + epsilon)
    return ops.layer_norm(x, scale, b, axis, epsilon), mean, inverse_deviation
