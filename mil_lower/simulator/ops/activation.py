"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mil_lower.simulator.error_function import normal_cdf
from mil_lower.simulator.registry import KernelTable, choose
from mil_lower.simulator.tensors import Array

KERNELS = KernelTable()
simulates = KERNELS.simulates


def per_channel(vector: Array, x: Array) -> Array:
    """Shapes `vector` to broadcast along axis 1 of `x`."""
    return vector.reshape(-1, *[1] * (x.ndim - 2))


@simulates("relu", exact=True)
def relu(x: Array) -> Any:
    return x.clip(0, np.inf)  # Three times as quick as np.maximum with a scalar.


@simulates("relu6", exact=True)
def relu6(x: Array) -> Any:
    return x.clip(0, 6)


@simulates("leaky_relu")
def leaky_relu(x: Array, alpha: float = 0.01) -> Any:
    return np.maximum(x, x * alpha) if 0 < alpha < 1 else np.where(x >= 0, x, x * alpha)


@simulates("clamped_relu")
def clamped_relu(x: Array, alpha: float, beta: float) -> Any:
    return np.minimum(leaky_relu(x, alpha), beta)


@simulates("prelu")
def prelu(x: Array, alpha: Array) -> Array:
    return np.where(x > 0, x, x * per_channel(alpha, x))


@simulates("thresholded_relu", exact=True)
def thresholded_relu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x >= alpha, x, 0)


@simulates("elu")
def elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@simulates("gelu")
def gelu(x: Array, mode: str = "EXACT") -> Any:
    gates: dict[str, Callable[[], Any]] = {
        "EXACT": lambda: normal_cdf(x),
        # MIL writes (1 + tanh(u)) / 2. That equals sigmoid(2u), which does not cancel for negative x.
        "TANH_APPROXIMATION": lambda: sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
        "SIGMOID_APPROXIMATION": lambda: sigmoid(1.702 * x),
    }
    return x * choose("mode", mode, gates)()


@simulates("linear_activation")
def linear_activation(x: Array, alpha: float, beta: float = 0.0) -> Array:
    return alpha * x + beta


@simulates("scaled_tanh")
def scaled_tanh(x: Array, alpha: float = 1.0, beta: float = 1.0) -> Any:
    return alpha * np.tanh(beta * x)


@simulates("sigmoid")
def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


@simulates("sigmoid_hard")
def sigmoid_hard(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return np.clip(alpha * x + beta, 0, 1)


@simulates("silu")
def silu(x: Array) -> Any:
    return x / (1 + np.exp(-x))


@simulates("softplus")
def softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@simulates("softplus_parametric")
def softplus_parametric(x: Array, alpha: Array, beta: Array) -> Any:
    return per_channel(alpha, x) * softplus(per_channel(beta, x) * x)


@simulates("softsign")
def softsign(x: Array) -> Any:
    return x / (1 + np.abs(x))


@simulates("softmax")
def softmax(x: Array, axis: int = -1) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    weights /= weights.sum(axis, keepdims=True)
    return weights
