"""Normalization over the trailing axes."""

from __future__ import annotations

from mil_lower.graph.composite import composite
from mil_lower.graph.core import Value
from mil_lower.graph.ops.elementwise import rsqrt
from mil_lower.graph.ops.reductions import mean
from mil_lower.graph.types import FLOATS


@composite(FLOATS)
def layer_norm(
    x: Value, scale: Value | None = None, bias: Value | None = None, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    """Zero mean and unit variance over the axes from `axis` on. `scale` and `bias` broadcast."""
    y = rms_norm(x - mean(x, range(axis, x.ndim), keepdims=True), axis, epsilon)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


@composite(FLOATS)
def rms_norm(x: Value, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """Unit mean square over the axes from `axis` on."""
    return x * rsqrt(mean(x * x, range(axis, x.ndim), keepdims=True) + epsilon)
