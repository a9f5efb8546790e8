"""How a front end says what a model remembers: each such tensor is a float32 state, named for its role and its layer.

`mil_lower.memories` later packs these into the few tensors that a package holds or is passed.
"""

from __future__ import annotations

from collections.abc import Mapping

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.dims import Shape
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, INT32, with_dim
from mil_lower.workflow.data import Memory
from mil_lower.workflow.stages import IDS, LOGITS, POSITION, Generate, Reader

KEYS, VALUES = "keys", "values"  # [1, heads, slots, head size], with a slot for each token that was read.
SOURCE = "source"  # The same shape, but one call writes it whole, and the others only read it.
RECURRENT = "recurrent"  # Of any shape. Each call replaces it.

_ROUND = 32  # Attention over a round number of slots suits the hardware.


def memory_name(role: str, layer: int, part: object = "") -> str:
    return f"{role}.{layer}.{part}".removesuffix(".")


def role_and_layer(name: str) -> tuple[str, int]:
    role, layer, *_ = name.split(".")
    return role, int(layer)


def memories_of(graphs: Mapping[str, Graph]) -> dict[str, Memory]:
    states = {name: value for graph in graphs.values() for name, value in graph.states.items()}
    return {
        name: Memory(list(map(int, value.shape)), appends=role_and_layer(name)[0] in (KEYS, VALUES))
        for name, value in states.items()
    }


def recall(graph: Graph, name: str, shape: Shape) -> Value:
    """What a memory holds as the call starts."""
    return graph.states[name] if name in graph.states else graph.state(name, FLOAT32, shape)


def replace_memory(graph: Graph, name: str, new: Value) -> None:
    recall(graph, name, new.shape)
    graph.update(name, ops.cast(new, FLOAT32))


class ReaderGraph:
    """One function of a `Generate` stage as it is built. `start` is its position as a dim."""

    def __init__(self, stage: Generate, function: Reader) -> None:
        self.graph, self._function = Graph(function.name), function
        self.ids = self.graph.input(IDS, INT32, (1, function.tokens))
        self.position = self.graph.input(POSITION, INT32, (1,))
        with located(Origin("input", POSITION)):
            self.start = as_dim(self.position, 0, stage.last_position(function))
        # The padding of a last chunk needs slots too.
        self._slots = stage.functions[0].reach or dims.ceil_div(stage.context + stage.widest - 1, _ROUND) * _ROUND
        self.seen = int(function.reach or self._slots)  # How many it attends over.

    def append(self, role: str, layer: int, new: Value) -> Value:
        """Stores a layer's new keys or values at their position. Returns those of all the slots that are seen."""
        held = recall(self.graph, name := memory_name(role, layer), with_dim(new.shape, 2, self._slots))
        with located(Origin("Cache", name)):
            self.graph.update(name, held := ops.update_slice(held, ops.cast(new, FLOAT32), (0, 0, self.start, 0)))
            return ops.narrow(held, 2, 0, self.seen)

    def finish(self, logits: Value) -> Graph:
        if self._function.logits:
            self.graph.output(LOGITS, logits)
        return self.graph
