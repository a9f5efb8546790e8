"""The tensors that a package keeps between predictions."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from numpy.typing import ArrayLike

from mil_lower.graph.errors import InvalidError
from mil_lower.simulator.features import fit_dtype
from mil_lower.simulator.tensors import Array, TensorType
from mil_lower.workflow.paging import sparse_zeros


class Buffer:
    """One state tensor. A prediction may update `array` in place, so callers only ever get copies of it."""

    def __init__(self, declared: TensorType) -> None:
        self.declared = declared
        self.array = sparse_zeros(tuple(dim or 0 for dim in declared.shape or ()), declared.held_as)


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

    def rearrange(self, name: str, function: Callable[[Array], Array]) -> None:
        """Replaces the tensor by a function of it that only moves its elements. A large one is not copied for that."""
        buffer = self._buffer(name)
        buffer.array = function(buffer.array)

    def _buffer(self, name: str) -> Buffer:
        if name not in self._buffers:
            raise InvalidError(f"There is no state {name!r}. This one holds: {', '.join(self._buffers) or 'nothing'}.")
        return self._buffers[name]
