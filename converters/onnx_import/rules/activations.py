"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable

from mil_lower.converters.onnx_import.registry import imports
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import as_axis


@imports("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@imports("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@imports("Sigmoid")
def sigmoid(x: Value) -> Value:
    return ops.sigmoid(x)


@imports("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.hard_sigmoid(x, alpha, beta)


@imports("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise InvalidError(f"approximate '{approximate}' is neither 'none' nor 'tanh'")
    return ops.gelu(x, approximate == "tanh")


def along_axis(op_type: str, function: Callable[[Value, int], Value]) -> None:
    @imports(op_type, since=13)
    def rule(x: Value, *, axis: int = -1) -> Value:
        return function(x, axis)

    @imports(op_type)
    def rule_of_rows(x: Value, *, axis: int = 1) -> Value:
        # Before opset 13, all dims from `axis` onward count as one.
        axis = as_axis(axis, x.ndim)
        return ops.reshape(function(ops.reshape(x, (*x.shape[:axis], -1)), axis), x.shape)


along_axis("Softmax", ops.softmax)
along_axis("LogSoftmax", ops.log_softmax)
