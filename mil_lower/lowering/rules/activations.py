"""Activation functions that MIL has sound ops for."""

from __future__ import annotations

from mil_lower.apple import Var, mb
from mil_lower.graph import ops
from mil_lower.lowering.context import const, scalar
from mil_lower.lowering.registry import lowers


@lowers(ops.relu, when=lambda x: x.dtype.kind == "f")
def relu(x: Var) -> Var:
    return mb.relu(x=x)


@lowers(ops.leaky_relu)
def leaky_relu(x: Var, *, slope: float) -> Var:
    return mb.leaky_relu(x=x, alpha=scalar(slope, x))


@lowers(ops.sigmoid)
def sigmoid(x: Var) -> Var:
    return mb.sigmoid(x=x)


@lowers(ops.hard_sigmoid)
def hard_sigmoid(x: Var, *, slope: float, offset: float) -> Var:
    return mb.sigmoid_hard(x=x, alpha=scalar(slope, x), beta=scalar(offset, x))


@lowers(ops.silu)
def silu(x: Var) -> Var:
    return mb.silu(x=x)


@lowers(ops.gelu)
def gelu(x: Var, *, approximate: bool) -> Var:
    return mb.gelu(x=x, mode=const("TANH_APPROXIMATION" if approximate else "EXACT"))


@lowers(ops.softmax)
def softmax(x: Var, *, axis: int) -> Var:
    return mb.softmax(x=x, axis=const(axis))
