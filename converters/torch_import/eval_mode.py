"""Running a module as `eval()` leaves it, while the user's module stays as it was."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from mil_lower.converters.torch_import.aliases import Buffers
from mil_lower.converters.torch_import.failures import reported
from mil_lower.converters.torch_import.fake_quantizers import prepare_quantized
from mil_lower.converters.torch_import.questions import Again
from mil_lower.converters.torch_import.scripts import Scripted, scripted_parts
from mil_lower.converters.torch_import.snapshot import Snapshot
from mil_lower.converters.torch_import.transformer_layers import PaddingZeros
from mil_lower.converters.torch_import.writes import is_dense, undoing_writes
from mil_lower.graph.types import Array

_MOST_COPIED = 1024


class Unprepared(BaseException):
    """Ends an export. It starts over after the module has been prepared by the call that this holds."""


class EvalMode:
    """Calls `module.eval()` once, keeps what that made of the module, and undoes it.

    A module's own `train` may merge or replace weights. Those that it writes into are kept as copies.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self._given, self.zeros = module, Snapshot(module), PaddingZeros()
        try:
            for parent, name, part in list(scripted_parts(module)):
                setattr(parent, name, Scripted(part))
            for part in module.modules():
                prepare_quantized(part)
                self.zeros.add_to(part)
            with reported("the module's eval() fails"), undoing_writes(self._given) as written, torch.no_grad():
                _call_eval(module)
            for key, tensor in written.items():
                if isinstance(old := self._given.arrays[key][1], torch.nn.Parameter):
                    written[key] = torch.nn.Parameter(tensor, old.requires_grad)
            for weight in filter(_is_from_inference, module.parameters()):
                written[id(weight)] = torch.nn.Parameter(written.get(id(weight), weight).detach(), requires_grad=False)
            for container, key, tensor_id in Snapshot(module).places(written) if written else ():
                container[key] = written[tensor_id]
            self.buffers = Buffers(module)
            self._hold(self._given.again())
        finally:
            self._given.restore()
        self.has_aliases = False  # Whether an export has met a second name of a buffer.
        self._imported: set[str] = set()

    def _hold(self, held: Snapshot) -> None:
        self.held = held
        self.registered = {id(tensor) for tensor in (*self.module.parameters(), *self.module.buffers())}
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

    @contextmanager
    def exporting(self) -> Iterator[None]:
        """As `entered`. A file that the module imports as it runs is loaded outside, or its tensors would be fake."""

        def find_spec(name: str, *_: Any) -> None:
            if name in self.held.imports and name not in self._imported:
                raise Unprepared(partial(self._load, name))

        finder: Any = SimpleNamespace(find_spec=find_spec)
        try:
            with self.entered(), ExitStack() as stack:
                sys.meta_path.insert(0, finder)
                stack.callback(sys.meta_path.remove, finder)
                yield
        except Unprepared as unprepared:
            unprepared.args[0]()
            raise Again from None

    def _load(self, name: str) -> None:
        self._imported.add(name)
        with suppress(Exception):  # The module will meet the error itself.
            importlib.import_module(name)
        self._given = Snapshot(self.module)
        with self.entered():
            self._hold(Snapshot(self.module))

    def separate(self, paths: set[str]) -> None:
        """Makes these buffers independent of their second names."""
        with self.entered():
            self.buffers.separate(paths)
            self.buffers = Buffers(self.module)
            self._hold(Snapshot(self.module))


def _is_from_inference(weight: torch.Tensor) -> bool:
    """A weight that was made under `torch.inference_mode` cannot be exported while it asks for gradients."""
    return is_dense(weight) and weight.requires_grad and weight.is_inference()


def _call_eval(module: torch.nn.Module) -> None:
    try:
        module.eval()
    except NotImplementedError:  # The module of an exported program has only one mode, and refuses the call.
        module.training = False
        for part in module.children():
            _call_eval(part)


def evaluating(module: torch.nn.Module) -> AbstractContextManager[None]:
    return EvalMode(module).entered()
