"""A buffer that the module changes, as state.

A state starts as zeros. A buffer that starts otherwise is read from its first value until a flag in the state says
that a call has been made, or until the caller writes something other than zeros to it.
"""

from __future__ import annotations

import torch

from mil_lower.converters.torch_import.tensors import constant_of
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.function import Graph
from mil_lower.graph.types import BOOL, INT32

STARTED = "buffers_started"


def read_buffer(graph: Graph, name: str, buffer: torch.Tensor) -> Value:
    """Declare the state. Returns what the buffer holds when a call starts."""
    first = constant_of(buffer, name)
    held = graph.state(name, first.dtype, first.shape)
    if not buffer.any():
        return held
    if STARTED not in graph.states:
        graph.state(STARTED, BOOL, (1,))
        graph.update(STARTED, constant([True], BOOL))
    is_written = ops.cast(held != 0, INT32).max() > 0
    return ops.where(graph.states[STARTED].reshape(()) | is_written, held, first)


def write_buffer(graph: Graph, name: str, value: Value) -> None:
    state = graph.states[name]
    graph.update(name, ops.reshape(ops.cast(value, state.dtype), state.shape))
