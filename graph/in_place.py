"""Updating a state without copying it, for those who evaluate a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.readers import Readers
from mil_lower.graph.types import Array


def writes_in_place(graph: Graph) -> set[Node]:
    """The updates of a state after which nothing reads its earlier contents, if that is all of them.

    Copying a language model's cache for each layer would take far longer than the model itself.
    """
    if not any(value.made_by(ops.update_slice) for value in graph.updates.values()):
        return set()
    readers, writes = Readers(graph.results), set()

    def last_read(value: Value, but: Node) -> float:
        if readers.is_returned(value):
            return math.inf
        views = [node for node in readers.of(value) if node is not but and (node.op.moves or node.op is ops.cast)]
        times = [node.serial for node in readers.of(value)] + [last_read(node.outputs[0], but) for node in views]
        return max(times, default=0)

    for name, value in graph.updates.items():
        while (node := value.made_by(ops.update_slice)) and last_read(value := node.operands[0], node) <= node.serial:
            writes.add(node)
        if value is not graph.states[name] or any(node.regions for node in readers.nodes):
            return set()
    return writes


def write_patch(state: Array, patch: Array, starts: Sequence[int]) -> Array:
    """What `update_slice` gives, in the memory of `state`."""
    if not all(0 <= start <= size - n for start, n, size in zip(starts, patch.shape, state.shape, strict=True)):
        raise InvalidError(f"{list(patch.shape)} elements from {list(starts)} are not within {list(state.shape)}")
    state[tuple(slice(start, start + n) for start, n in zip(starts, patch.shape, strict=True))] = patch
    return state
