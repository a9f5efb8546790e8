"""The memories that the host holds: they are passed to each call, and take what the call returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mil_lower.graph.types import FLOAT16, Array, Type
from mil_lower.workflow.data import Memory
from mil_lower.workflow.stages import POSITION


class HostMemories:
    def __init__(self, memories: Mapping[str, Memory]) -> None:
        self._memories = {name: memory for name, memory in memories.items() if memory.output}
        self.arrays = {name: np.zeros(memory.shape, FLOAT16) for name, memory in self._memories.items()}

    def inputs(self, types: Mapping[str, Type]) -> dict[str, Array]:
        """For a function with these inputs, which may take only the first slots. `store` changes these views."""
        return {
            name: array[tuple(map(slice, types[name].shape))] for name, array in self.arrays.items() if name in types
        }

    def store(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for name, memory in self._memories.items():
            if (new := outputs.get(memory.output or "")) is not None and memory.appends:
                slots = self.arrays[name][:, :, inputs[POSITION].item() :][:, :, : new.shape[2]]
                slots[...] = new[:, :, : slots.shape[2]]  # Rows past the last slot come from padding.
            elif new is not None:
                self.arrays[name] = new


def with_copies(rows: Array, filled: int) -> Array:
    """With each slot from `filled` on given one of the earlier ones, as if a long text had been read.

    Empty slots would draw attention as no real text does. So would more of the first one, which models attend to most.
    """
    slots = np.arange(rows.shape[2])
    if filled > 1:
        slots[filled:] = np.resize(slots[1:filled], len(slots[filled:]))
    return rows.take(slots, 2)
