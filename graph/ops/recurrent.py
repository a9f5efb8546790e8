"""Recurrent layers over [time, batch, features]. Each gives every step's hidden state, and then the last state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.activations import sigmoid
from mil_lower.graph.ops.control import while_loop
from mil_lower.graph.ops.elementwise import tanh, where
from mil_lower.graph.ops.indexing import scatter_nd, take
from mil_lower.graph.ops.linalg import linear
from mil_lower.graph.ops.shapes import split, stack, zeros
from mil_lower.graph.timing import Way
from mil_lower.graph.traits import Layout, Role, Traits
from mil_lower.graph.types import FLOATS, Type

Activation: TypeAlias = Callable[[Value], Value]
MOST_UNROLLED_STEPS = 8


def recur(
    step: Callable[..., Sequence[Value]], inputs: Value, state: Sequence[Value], live: Value | None = None
) -> tuple[Value, ...]:
    """Replace the state by `step(row, *state)` for each row of `inputs`. The state's first part is the output.

    Where `live`, of [time, batch, 1], is false, the state stays as it is and the output is zero.
    """
    length = inputs.shape[0]

    def advance(time: Value | int, old: Sequence[Value]) -> Sequence[Value]:
        def now(series: Value) -> Value:
            return series[time] if isinstance(time, int) else take(series, time, wraps=False)[0]

        new = step(now(inputs), *old)
        return new if live is None else [where(now(live), *pair) for pair in zip(new, old, strict=True)]

    def body(time: Value, outputs: Value, *old: Value) -> list[Value]:
        new = advance(time, old)
        return [time + 1, scatter_nd(outputs, time[None], new[0][None], wraps=False), *new]

    if isinstance(length, int) and length <= MOST_UNROLLED_STEPS:
        rows = []
        for time in range(length):
            state = advance(time, state)
            rows.append(state[0])
        outputs = stack(rows)
    else:
        initial = [zeros(1, "int32"), zeros((length, *state[0].shape), inputs.dtype), *state]
        _, outputs, *state = while_loop(lambda time, *_: time < length, body, initial)
    return outputs if live is None else where(live, outputs, 0), *state


def rnn_step(row: Value, h: Value, *, recurrence: Value, activations: Sequence[Activation] = (tanh,)) -> list[Value]:
    return [activations[0](row + linear(h, recurrence))]


def gru_step(
    row: Value,
    h: Value,
    *,
    recurrence: Value,
    late_bias: Value | None = None,
    activations: Sequence[Activation] = (sigmoid, tanh),
) -> list[Value]:
    """The reset gate scales `h`, or else, given a `late_bias` for the recurrent product, the sum of those two."""
    gate, squash = activations
    x_reset, x_new, x_update = split(row, 3, -1)
    if late_bias is None:
        r_reset, r_new, r_update = split(recurrence, 3)
        recalled = linear(gate(x_reset + linear(h, r_reset)) * h, r_new)
        h_update = linear(h, r_update)
    else:
        h_reset, h_new, h_update = split(linear(h, recurrence, late_bias), 3, -1)
        recalled = gate(x_reset + h_reset) * h_new
    update = gate(x_update + h_update)
    return [(1 - update) * squash(x_new + recalled) + update * h]


def lstm_step(
    row: Value,
    h: Value,
    c: Value,
    *,
    recurrence: Value,
    peepholes: Sequence[Value] = (),
    coupled: bool = False,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
) -> list[Value]:
    """`peepholes` let the input, forget and output gates see the cell. If `coupled`, it forgets as much as it takes."""
    gate, squash_input, squash_cell = activations
    i, f, o, new = split(row + linear(h, recurrence), 4, -1)
    if peepholes:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    c = (1 - gate(i) if coupled else gate(f)) * c + gate(i) * squash_input(new)
    return [gate(o + peepholes[2] * c if peepholes else o) * squash_cell(c), c]


def _layer_type(gates: int, states: int) -> Callable[..., list[Type]]:
    def infer(x: Type, *rest: Type, **attrs: Any) -> list[Type]:
        if len(x.shape) != 3 or len(rest[0].shape) != 2:
            raise InvalidError("the input must be [time, batch, features] and the state [batch, hidden]")
        (time, batch, features), hidden = x.shape, rest[0].shape[1]
        rows = gates * hidden
        shapes = [*[(batch, hidden)] * states, (rows, features), (rows, hidden), (rows,), (rows,)]
        for given, shape in zip(rest, shapes, strict=False):
            if len(given.shape) != len(shape) or not all(map(dims.may_equal, given.shape, shape)):
                raise InvalidError(f"{given} must have shape {dims.show(shape)}")
        return [Type(x.dtype, (time, batch, hidden)), *rest[:states]]

    return infer


def _layer_traits(states: int) -> Traits:
    """The two weights come after the input and the states."""

    def cost(node: Node) -> dims.Shape:
        x, weights = node.operands[0], node.operands[1 + states : 3 + states]
        return (*x.shape[:-1], sum(weight.size for weight in weights))

    def streams(node: Node, operand: int, axis: int) -> Way:
        if (operand, axis) == (0, 0):
            return Way.RECURS
        return Way.STEPWISE if operand <= states and axis == node.operands[operand].ndim - 2 else Way.WHOLE

    return Traits(
        Role.CONTRACTS,
        contracts=lambda node: (node.operands[0].shape[-1] + node.operands[1].shape[-1],),
        weights=lambda node: dict.fromkeys((1 + states, 2 + states), Layout(0, 1)),
        cost=cost,
        streams=streams,
    )


@composite(FLOATS, infer=_layer_type(1, 1), traits=_layer_traits(1))
def rnn(x: Value, h: Value, weight: Value, recurrence: Value, bias: Value) -> tuple[Value, ...]:
    return recur(partial(rnn_step, recurrence=recurrence), linear(x, weight, bias), [h])


@composite(FLOATS, infer=_layer_type(3, 1), traits=_layer_traits(1))
def gru(
    x: Value, h: Value, weight: Value, recurrence: Value, bias: Value, late_bias: Value | None = None
) -> tuple[Value, ...]:
    """The weights hold the gates in the order reset, new, update."""
    return recur(partial(gru_step, recurrence=recurrence, late_bias=late_bias), linear(x, weight, bias), [h])


@composite(FLOATS, infer=_layer_type(4, 2), traits=_layer_traits(2))
def lstm(x: Value, h: Value, c: Value, weight: Value, recurrence: Value, bias: Value) -> tuple[Value, ...]:
    """The weights hold the gates in the order input, forget, output, new."""
    return recur(partial(lstm_step, recurrence=recurrence), linear(x, weight, bias), [h, c])
