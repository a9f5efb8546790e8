"""Activation functions that MIL has sound ops for."""

from __future__ import annotations

import numpy as np

from mil_lower.apple import Var, mb
from mil_lower.graph import ops
from mil_lower.graph.constants import scalar as number
from mil_lower.graph.core import Value
from mil_lower.graph.rewrite import Replacement
from mil_lower.graph.types import FLOAT16, FLOAT32
from mil_lower.lowering.context import const, scalar
from mil_lower.lowering.target import Family

RULES = Family()


@RULES.lowers(ops.relu, when=lambda x: x.dtype.kind == "f")
def relu(x: Var) -> Var:
    return mb.relu(x=x)


@RULES.lowers(ops.leaky_relu)
def leaky_relu(x: Var, *, slope: float) -> Var:
    return mb.leaky_relu(x=x, alpha=scalar(slope, x))


@RULES.decomposes(ops.prelu)
def one_slope(x: Value, slope: Value) -> Replacement:
    plain = x.dtype.kind == "f" and number(slope) is not None and slope.ndim <= x.ndim
    return ops.leaky_relu(x, number(slope)) if plain else None


def _has_slope_per_channel(x: Value, slope: Value) -> bool:
    """Apple expects its own tests of `prelu` to fail in fp16, and at ranks 3 and 5 (rule B34)."""
    if x.dtype != FLOAT32 or x.ndim != 4 or not isinstance(slope.data, np.ndarray):
        return False
    return slope.shape in ((x.shape[1], 1, 1), (1, x.shape[1], 1, 1))


@RULES.lowers(ops.prelu, when=_has_slope_per_channel)
def prelu(x: Var, slope: Var) -> Var:
    return mb.prelu(x=x, alpha=const(np.ravel(slope.val)))


@RULES.lowers(ops.elu)
def elu(x: Var, *, alpha: float) -> Var:
    return mb.elu(x=x, alpha=scalar(alpha, x))


@RULES.lowers(ops.softplus, when=lambda x: x.dtype == FLOAT32)  # In fp16 it drops to 0 above 10.4 (rule B18).
def softplus(x: Var) -> Var:
    return mb.softplus(x=x)


@RULES.lowers(ops.softsign)
def softsign(x: Var) -> Var:
    return mb.softsign(x=x)


@RULES.lowers(ops.sigmoid)
def sigmoid(x: Var) -> Var:
    return mb.sigmoid(x=x)


@RULES.lowers(ops.hard_sigmoid)
def hard_sigmoid(x: Var, *, slope: float, offset: float) -> Var:
    return mb.sigmoid_hard(x=x, alpha=scalar(slope, x), beta=scalar(offset, x))


@RULES.decomposes(ops.silu)
def silu_by_tanh(x: Value) -> Replacement:
    """The Neural Engine's own `silu` is coarse near 0, where most of a model's values are (rules N7, N30)."""
    if x.dtype != FLOAT16:
        return None
    half = x * 0.5
    return half * (1 + ops.tanh(half))


@RULES.lowers(ops.silu, when=lambda x: x.dtype == FLOAT32)
def silu(x: Var) -> Var:
    return mb.silu(x=x)


@RULES.lowers(ops.gelu)
def gelu(x: Var, *, approximate: bool) -> Var:
    return mb.gelu(x=x, mode=const("TANH_APPROXIMATION" if approximate else "EXACT"))


@RULES.lowers(ops.softmax)
def softmax(x: Var, *, axis: int) -> Var:
    return mb.softmax(x=x, axis=const(axis))
