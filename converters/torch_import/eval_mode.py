"""Running a module as `eval()` leaves it, while the user's module stays as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from mil_lower.converters.torch_import.failures import reported
from mil_lower.converters.torch_import.snapshot import Snapshot
from mil_lower.converters.torch_import.writes import is_dense, undoing_writes
from mil_lower.graph.types import Array

_MOST_COPIED = 1024


class EvalMode:
    """Calls `module.eval()` once, keeps what that made of the module, and undoes it.

    A module's own `train` may merge or replace weights. Those that it writes into are kept as copies.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self._given = module, Snapshot(module)
        try:
            with reported("the module's eval() fails"), undoing_writes(self._given) as written, torch.no_grad():
                _call_eval(module)
            for key, tensor in written.items():
                if isinstance(old := self._given.arrays[key][1], torch.nn.Parameter):
                    written[key] = torch.nn.Parameter(tensor, old.requires_grad)
            for container, key, tensor_id in Snapshot(module).places(written) if written else ():
                container[key] = written[tensor_id]
            self.held = Snapshot(module)
            self.registered = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        finally:
            self._given.restore()
        self._counters = [(path, array, array.copy()) for path, array in self._unguarded()]

    def _unguarded(self) -> Iterator[tuple[str, Array]]:
        """What even an export can write into: NumPy's arrays, and tensors of one number that are not registered."""
        for key, (path, item) in self.held.arrays.items():
            if isinstance(item, np.ndarray) and item.size <= _MOST_COPIED and item.flags.writeable:
                yield path, item
            elif key not in self.registered and is_dense(item) and item.numel() == 1 and item.is_cpu:
                yield path, item.detach().reshape(1).view(torch.uint8).numpy()

    def written_counters(self) -> list[str]:
        return [path for path, array, before in self._counters if array.tobytes() != before.tobytes()]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Also without gradients, and without the fused kernel that hides a transformer layer's ops."""
        fused = torch.backends.mha.get_fastpath_enabled()
        try:
            self.held.restore()
            torch.backends.mha.set_fastpath_enabled(False)
            with torch.no_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
            self._given.restore()
            for _, array, before in self._counters:
                array[...] = before


def _call_eval(module: torch.nn.Module) -> None:
    try:
        module.eval()
    except NotImplementedError:  # The module of an exported program has only one mode, and refuses the call.
        module.training = False
        for part in module.children():
            _call_eval(part)


def evaluating(module: torch.nn.Module) -> AbstractContextManager[None]:
    return EvalMode(module).entered()
