"""The tensors that a package keeps between predictions."""

from __future__ import annotations

import math
import mmap
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from mil_lower.graph.errors import InvalidError
from mil_lower.simulator.features import fit_dtype
from mil_lower.simulator.ownership import Pages
from mil_lower.simulator.tensors import Array, TensorType


class Buffer:
    """One state tensor. A prediction may update `array` in place, so callers only ever get copies of it."""

    def __init__(self, declared: TensorType) -> None:
        self.declared = declared
        shape = [dim or 0 for dim in declared.shape or ()]
        # Fresh pages take memory only where they are written. `np.zeros` would ask Linux for huge ones.
        pages = Pages(-1, max(math.prod(shape), 1) * declared.held_as.itemsize, access=mmap.ACCESS_COPY)
        self.array: Array = np.ndarray(shape, declared.held_as, pages)


class State:
    """The counterpart of coremltools' MLState. Get one from `Simulator.make_state`."""

    def __init__(self, types: Mapping[str, TensorType]) -> None:
        self._buffers = {name: Buffer(declared) for name, declared in types.items()}

    def read_state(self, name: str) -> Array:
        """A copy of the state's tensor."""
        buffer = self._buffer(name)
        return buffer.declared.copy_out(buffer.array)

    def write_state(self, name: str, value: ArrayLike) -> None:
        buffer = self._buffer(name)
        array = fit_dtype(f"State {name!r}", value, buffer.declared.dtype)
        if array.shape != buffer.array.shape:
            raise InvalidError(f"State {name!r} has shape {buffer.array.shape}, but was given {array.shape}.")
        buffer.array = buffer.declared.hold(array.copy(), overwrite=True)

    def _buffer(self, name: str) -> Buffer:
        if name not in self._buffers:
            raise InvalidError(f"There is no state {name!r}. This one holds: {', '.join(self._buffers) or 'nothing'}.")
        return self._buffers[name]
