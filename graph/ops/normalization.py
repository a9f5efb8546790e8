"""Normalization."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from mil_lower.graph.composite import composite
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import may_equal, product
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.elementwise import add, maximum, rsqrt, sqrt, where
from mil_lower.graph.ops.padding import pad_axis
from mil_lower.graph.ops.reductions import mean
from mil_lower.graph.ops.shapes import narrow, reshape
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import ACROSS_AXES, STEPWISE, along
from mil_lower.graph.traits import (
    LAYER_SCALING,
    OPAQUE,
    Role,
    Traits,
)
from mil_lower.graph.types import FLOATS

_NORM = Role.BOUNDED | Role.NORMALIZES


def _normalized_axes(node: Node, operand: int) -> range:
    return range(0) if operand else range(node.attrs.get("axis", 2), node.operands[0].ndim)


_TRAILING = along(_normalized_axes)


@composite(FLOATS, traits=Traits(_NORM, scales("a, b, b -> b", epsilon="a*a"), streams=_TRAILING))
def layer_norm(
    x: Value, scale: Value | None = None, bias: Value | None = None, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    """Zero mean and unit variance over the axes from `axis` on. `scale` and `bias` broadcast."""
    y = rms_norm(x - mean(x, range(axis, x.ndim), keepdims=True), axis, epsilon)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


@composite(FLOATS, traits=Traits(_NORM, scales("a -> 1", epsilon="a*a"), streams=_TRAILING))
def rms_norm(x: Value, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """Unit mean square over the axes from `axis` on."""
    return x * rsqrt(mean(x * x, range(axis, x.ndim), keepdims=True) + epsilon)


def per_channel(vector: Value, like: Value) -> Value:
    """One number for each channel, in a shape that broadcasts against [batch, channels, *space]."""
    if like.ndim < 2 or vector.ndim != 1 or not may_equal(vector.size, like.shape[1]):
        raise InvalidError(f"{vector.type} does not hold one number for each channel of {like.type}")
    return reshape(vector, (vector.size, *[1] * (like.ndim - 2)))


@composite(FLOATS, traits=Traits(scaling=LAYER_SCALING, streams=STEPWISE))
def scale_channels(x: Value, scale: Value, bias: Value) -> Value:
    """x·scale + bias along the second axis: what a batch norm is once it is trained."""
    return x * per_channel(scale, x) + per_channel(bias, x)


@composite(FLOATS, traits=Traits(_NORM, scales("a, b, b -> b", epsilon="a*a"), streams=_TRAILING))
def instance_norm(x: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    """Zero mean and unit variance over the space of each channel of [batch, channels, *space]."""
    return scale_channels(layer_norm(x, axis=2, epsilon=epsilon), scale, bias)


def channel_groups(x: Value, groups: int) -> Value:
    """[batch, channels, *space] as [batch, groups, channels in a group, space]."""
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, product(x.shape[2:])))


def group_norm(x: Value, groups: int, epsilon: float) -> Value:
    """Zero mean and unit variance over each group of channels."""
    return reshape(layer_norm(channel_groups(x, groups), axis=2, epsilon=epsilon), x.shape)


def _near_one(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """`x` over its largest magnitude, whose square cannot overflow or vanish (rule B21), and that divisor."""
    top = abs(x).max(axes, keepdims=True)
    divisor = where(top > 0, top, 1)
    return x / divisor, divisor


@composite(FLOATS, traits=Traits(_NORM, scales("a -> 1"), streams=ACROSS_AXES))
def lp_normalize(x: Value, axis: int = -1, power: int = 2) -> Value:
    """Unit L1 or L2 norm along an axis. Zeros stay zeros."""
    unit, _ = _near_one(x, [axis])
    norm = abs(unit).sum(axis, keepdims=True) if power == 1 else sqrt((unit * unit).sum(axis, keepdims=True))
    return unit / maximum(norm, 1)


@composite(FLOATS, traits=Traits(_NORM, scales("a -> 1", epsilon="a"), streams=ACROSS_AXES))
def standardize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """(x - mean) / (deviation + epsilon)."""
    unit, divisor = _near_one(x - mean(x, axes, keepdims=True), axes)
    deviation = sqrt(mean(unit * unit, axes, keepdims=True))
    return unit / where(deviation > 0, deviation + epsilon / divisor, 1)


@composite(FLOATS, traits=OPAQUE)
def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """x / (bias + alpha · the mean square of `size` channels)^beta. An even window has its extra channel after."""
    if size < 1 or x.ndim < 2:
        raise InvalidError(f"{x.type} has no window of {size} channels")
    terms = pad_axis(x * (alpha / size) * x, 1, (size - 1) // 2, size // 2)  # In this order, for fp16 (rule B21).
    return x / (bias + reduce(add, [narrow(terms, 1, start, x.shape[1]) for start in range(size)])) ** beta
