"""The memories that the host holds: they are passed to each call, and take what the call returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.graph.types import FLOAT16, Array, Type
from mil_lower.workflow.data import Memory
from mil_lower.workflow.paging import paged_out
from mil_lower.workflow.stages import POSITION


class HostMemories:
    def __init__(self, memories: Mapping[str, Memory]) -> None:
        self._memories = {name: memory for name, memory in memories.items() if memory.output}
        self.arrays = {name: np.zeros(memory.shape, FLOAT16) for name, memory in self._memories.items()}

    def inputs(self, types: Mapping[str, Type]) -> dict[str, Array]:
        """For a function with these inputs, which may take only the first slots. `store` changes these views."""
        own = {name: array for name, array in self.arrays.items() if name in types}
        return {name: array[tuple(map(slice, types[name].shape))] for name, array in own.items()}

    def store(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for name, memory in self._memories.items():
            if (new := outputs.get(memory.output or "")) is not None and memory.appends:
                slots = self.arrays[name][:, :, inputs[POSITION].item() :][:, :, : new.shape[2]]
                slots[...] = new[:, :, : slots.shape[2]]  # Rows past the last slot come from padding.
            elif new is not None:
                self.arrays[name] = new.copy()  # The caller has the output too.


def with_copies(rows: Array, filled: int, spans: Sequence[Sequence[int]] = ()) -> Array:
    """With the later half of the `filled` slots repeated throughout, as if a long text had been read.

    Empty slots would draw attention as no real text does. So would a lack of the first one, which models attend to
    most. The repeats are short enough to fall on the same positions in a ring, which begins after empty slots.
    """
    copies, period = rows.copy(), max(filled // 2, 1)
    for row, start, count in spans or [(row, 0, rows.shape[2]) for row in range(len(rows))]:
        own = copies[row, :, start : start + count]
        first = int(own.any((0, 2)).argmax()) // filled * filled
        own[:, 1:] = own[:, first + filled - period + np.arange(1, count) % period]
    return paged_out(copies)
