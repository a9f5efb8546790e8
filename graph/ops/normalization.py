"""Normalization."""

from __future__ import annotations

from mil_lower.graph.composite import composite
from mil_lower.graph.core import Value
from mil_lower.graph.dims import may_equal
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.elementwise import rsqrt
from mil_lower.graph.ops.reductions import mean
from mil_lower.graph.ops.shapes import reshape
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


def per_channel(vector: Value, like: Value) -> Value:
    """One number for each channel, in a shape that broadcasts against [batch, channels, *space]."""
    if like.ndim < 2 or vector.ndim != 1 or not may_equal(vector.size, like.shape[1]):
        raise InvalidError(f"{vector.type} does not hold one number for each channel of {like.type}")
    return reshape(vector, (vector.size, *[1] * (like.ndim - 2)))


@composite(FLOATS)
def scale_channels(x: Value, scale: Value, bias: Value) -> Value:
    """x·scale + bias along the second axis: what a batch norm is once it is trained."""
    return x * per_channel(scale, x) + per_channel(bias, x)


@composite(FLOATS)
def instance_norm(x: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    """Zero mean and unit variance over the space of each channel of [batch, channels, *space]."""
    return scale_channels(layer_norm(x, axis=2, epsilon=epsilon), scale, bias)
