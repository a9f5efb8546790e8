"""Activation functions, in forms that do not overflow."""

from __future__ import annotations

import math

from mil_lower.graph import intervals
from mil_lower.graph.composite import composite
from mil_lower.graph.core import Value
from mil_lower.graph.ops.elementwise import clip, erf, exp, log, maximum, real_abs, tanh, where
from mil_lower.graph.ops.floats import expm1, log1p_of_fraction
from mil_lower.graph.ops.reductions import reduce_max, reduce_sum
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import ACROSS_AXES
from mil_lower.graph.traits import LINEAR, OPAQUE, Role, Traits, reduced_dims
from mil_lower.graph.types import FLOATS, REALS

_PROBABILITY = Traits(Role.BOUNDED | Role.SATURATES, bounds=lambda node, x: (0, 1))


@composite(
    REALS, elementwise=True, traits=Traits(Role.PICKS, scales("a -> a"), lambda node, x: intervals.maximum(x, (0, 0)))
)
def relu(x: Value) -> Value:
    return maximum(x, 0)


@composite(FLOATS, elementwise=True, traits=LINEAR)
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return where(x < 0, x * slope, x)


@composite(REALS, elementwise=True, traits=Traits(scaling=scales("a, 1 -> a")))
def prelu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


@composite(FLOATS, elementwise=True, traits=OPAQUE)
def elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * expm1(x), x)


@composite(FLOATS, elementwise=True, traits=OPAQUE)
def softplus(x: Value) -> Value:
    """log(1 + exp(x)), to a relative error under 5e-7 in fp32."""
    # exp(x) overflows fp16 just above 11, so only what is at most 0 is exponentiated (rule B18).
    return maximum(x, 0) + log1p_of_fraction(exp(-real_abs(x)))


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


@composite(FLOATS, elementwise=True, traits=Traits(Role.BOUNDED, bounds=lambda node, x: (-1, 1)))
def softsign(x: Value) -> Value:
    return x / (1 + real_abs(x))


@composite(FLOATS, elementwise=True, traits=_PROBABILITY)
def sigmoid(x: Value) -> Value:
    small = exp(-real_abs(x))
    return where(x < 0, small, 1) / (1 + small)


@composite(FLOATS, elementwise=True, traits=Traits(Role.BOUNDED, bounds=lambda node, x: (0, 1)))
def hard_sigmoid(x: Value, slope: float = 0.2, offset: float = 0.5) -> Value:
    return clip(x * slope + offset, 0, 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


@composite(FLOATS, elementwise=True, traits=OPAQUE)
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@composite(FLOATS, elementwise=True, traits=OPAQUE)
def gelu(x: Value, approximate: bool = False) -> Value:
    """x·Φ(x), or with `approximate` its tanh form."""
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@composite(FLOATS, traits=_PROBABILITY)
def softmax(x: Value, axis: int = -1) -> Value:
    weights = exp(x - reduce_max(x, axis, keepdims=True))
    return weights / reduce_sum(weights, axis, keepdims=True)


@composite(
    FLOATS,
    traits=Traits(
        Role.SUMS_EXPONENTIALS, bounds=lambda node, x: (-math.inf, 0), contracts=reduced_dims, streams=ACROSS_AXES
    ),
)
def log_softmax(x: Value, axis: int = -1) -> Value:
    # log(softmax(x)) is -inf wherever a probability underflows (rule B20).
    shifted = x - reduce_max(x, axis, keepdims=True)
    return shifted - log(reduce_sum(exp(shifted), axis, keepdims=True))
