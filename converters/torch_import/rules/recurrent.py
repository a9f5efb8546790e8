"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.ops import recurrent
from mil_lower.graph.types import INT32

RULES = ImportRules()

# Where the graph's gates stand in PyTorch's weights.
_GATE_ORDERS = {"lstm": (0, 1, 3, 2), "gru": (0, 2, 1), "rnn_tanh": (0,), "rnn_relu": (0,)}


def _reordered(kind: str, weight: Value) -> Value:
    order = _GATE_ORDERS[kind]
    rows = np.arange(weight.shape[0]).reshape(len(order), -1)[list(order)].ravel()
    return weight if len(order) == 1 else ops.take(weight, constant(rows, INT32), wraps=False)


def _layer(
    kind: str, x: Value, state: list[Value], params: Sequence[Value], has_biases: bool, live: Value | None = None
) -> tuple[Value, ...]:
    """One direction of one layer. `params` are two weights, then any two biases, then any projection."""
    weight, recurrence = (_reordered(kind, value) for value in params[:2])
    no_bias = ops.zeros(weight.shape[:1], x.dtype)
    early, late = [_reordered(kind, value) for value in params[2:4]] if has_biases else (no_bias, no_bias)
    if kind == "gru":
        return recurrent.gru(x, *state, weight, recurrence, early, late)
    if kind == "rnn_tanh":
        return recurrent.rnn(x, *state, weight, recurrence, early + late)
    if kind == "lstm" and len(params) % 2 == 0 and live is None:
        return recurrent.lstm(x, *state, weight, recurrence, early + late)

    def step(row: Value, *old: Value) -> list[Value]:
        if kind == "rnn_relu":
            return recurrent.rnn_step(row, *old, recurrence=recurrence, activations=[ops.relu])
        h, c = recurrent.lstm_step(row, *old, recurrence=recurrence)
        return [ops.linear(h, params[-1]) if len(params) % 2 else h, c]

    return recurrent.recur(step, ops.linear(x, weight, early + late), state, live)


def _at_times(x: Value, times: Value) -> Value:
    """For each sequence of the batch, its steps at `times`, which is [count, batch]."""
    batch = x.shape[1]
    return ops.take(x.reshape(x.shape[0] * batch, x.shape[2]), times * batch + ops.arange(batch), wraps=False)


def _reversed(x: Value, lengths: Value | None) -> Value:
    if lengths is None:
        return ops.flip(x, 0)
    return _at_times(x, ops.maximum(lengths - 1 - ops.arange(x.shape[0])[:, None], 0))


@RULES.imports("recurrent", namespace="mil_lower")
def layers(
    kind: str,
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Value | None = None,
) -> list[Value]:
    """With `lengths`, the outputs beyond each sequence's end mean nothing."""
    if train and dropout and num_layers > 1:
        raise UnsupportedError("it drops elements at random: export the module in evaluation mode")
    states, directions = [hx] if isinstance(hx, Value) else hx, 2 if bidirectional else 1
    share, last_states = len(params) // (num_layers * directions), []
    x = ops.swapaxes(x, 0, 1) if batch_first else x
    lengths = None if lengths is None else ops.cast(lengths, INT32)
    for layer in range(num_layers):
        outputs = []
        for backward in range(directions):
            index = layer * directions + backward
            own, state = params[index * share : (index + 1) * share], [part[index] for part in states]
            run = partial(_layer, kind, _reversed(x, lengths) if backward else x, state, own, has_biases)
            output, *last = run()
            if lengths is not None:  # An LSTM's last cell takes a loop, which is dropped if nothing reads it.
                live = ops.arange(x.shape[0])[:, None, None] < lengths[:, None]
                last = [_at_times(output, lengths[None] - 1)[0], *(run(live)[2:] if kind == "lstm" else ())]
            outputs.append(_reversed(output, lengths) if backward else output)
            last_states.append(last)
        x = ops.concatenate(outputs, -1)
    return [
        ops.swapaxes(x, 0, 1) if batch_first else x,
        *(ops.stack(parts) for parts in zip(*last_states, strict=True)),
    ]


for _kind in _GATE_ORDERS:
    RULES.imports(f"{_kind}.input")(partial(layers, _kind))
