"""Running a module as `eval()` leaves it, while the user's module stays as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from mil_lower.converters.torch_import.failures import reported
from mil_lower.converters.torch_import.private import BUFFERS, WEIGHTS, memory_of, registers
from mil_lower.converters.torch_import.scripts import Scripted, scripted_parts
from mil_lower.converters.torch_import.snapshot import Snapshot
from mil_lower.converters.torch_import.writes import is_dense, undoing_writes
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import Array

_MOST_COPIED = 1024
_INT8_KERNELS = (
    "torch.ao.nn.quantized.modules.linear",
    "torch.ao.nn.quantized.modules.conv",
    "torch.ao.nn.quantized.dynamic",
    "torch.ao.nn.intrinsic.quantized",
)


class Alias(NamedTuple):
    container: Any
    key: Any
    path: str  # Of the buffer.
    layout: tuple[Any, ...] | None  # Of a view.


class EvalMode:
    """Calls `module.eval()` once, keeps what that made of the module, and undoes it.

    A module's own `train` may merge or replace weights. Those that it writes into are kept as copies.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self._given = module, Snapshot(module)
        try:
            for parent, name, part in list(scripted_parts(module)):
                setattr(parent, name, Scripted(part))
            for part in module.modules():
                _prepare_quantized(part)
            with reported("the module's eval() fails"), undoing_writes(self._given) as written, torch.no_grad():
                _call_eval(module)
            for key, tensor in written.items():
                if isinstance(old := self._given.arrays[key][1], torch.nn.Parameter):
                    written[key] = torch.nn.Parameter(tensor, old.requires_grad)
            for container, key, tensor_id in Snapshot(module).places(written) if written else ():
                container[key] = written[tensor_id]
            _register_once(module)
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

    def aliases(self) -> list[Alias]:
        """The other names of the buffers, such as a helper object's attribute that holds one or a view of one."""
        with self.entered():
            buffers = {memory_of(t): (path, t) for path, t in self.module.named_buffers() if _is_whole(t)}
            own = {id(registers(part)[name]) for part in self.module.modules() for name in (BUFFERS, WEIGHTS)}
        shared = {key: t for key, (_, t) in self.held.arrays.items() if is_dense(t) and memory_of(t) in buffers}
        found = []
        for container, key, tensor_id in self.held.places(shared):
            path, whole = buffers[memory_of(view := shared[tensor_id])]
            if id(container) not in own and view.dtype == whole.dtype:
                layout = None if view is whole else (view.shape, view.stride(), view.storage_offset())
                found.append(Alias(container, key, path, layout))
        return found

    def follow(self, aliases: Sequence[Alias]) -> None:
        """Make them refer to the tensors that now stand in for the buffers."""
        for container, key, path, layout in aliases:
            whole = self.module.get_buffer(path)
            container[key] = whole.as_strided(*layout) if layout else whole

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


def _is_whole(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _register_once(module: torch.nn.Module) -> None:
    """PyTorch cannot export a write into memory that two buffers share, so all but one become its aliases."""
    places = [(part, *held) for part in module.modules() for held in registers(part)[BUFFERS].items()]
    owners = {memory_of(buffer): (part, name, buffer) for part, name, buffer in places[::-1] if _is_whole(buffer)}
    for part, name, buffer in places:
        owner = owners.get(memory_of(buffer)) if is_dense(buffer) else None
        if owner and owner[:2] != (part, name) and owner[2].dtype == buffer.dtype:
            vars(part)[name] = registers(part)[BUFFERS].pop(name)


def _prepare_quantized(part: torch.nn.Module) -> None:
    if type(part).__module__.startswith(_INT8_KERNELS):
        raise UnsupportedError(
            f"its {type(part).__name__} runs PyTorch's own int8 kernels. Pass the model as it was before "
            "torch.ao.quantization.convert or quantize_dynamic; --weights int8 stores any model's weights in 8 bits"
        )
    if isinstance(part, torch.ao.quantization.FakeQuantizeBase):
        if part.observer_enabled.any():
            raise UnsupportedError(
                "its quantizers still learn from each input, even after eval(): call "
                "model.apply(torch.ao.quantization.disable_observer)"
            )
        for name, buffer in list(part.named_buffers(recurse=False)):  # The fused op writes its scale in any case.
            setattr(part, name, buffer.clone())


def _call_eval(module: torch.nn.Module) -> None:
    try:
        module.eval()
    except NotImplementedError:  # The module of an exported program has only one mode, and refuses the call.
        module.training = False
        for part in module.children():
            _call_eval(part)


def evaluating(module: torch.nn.Module) -> AbstractContextManager[None]:
    return EvalMode(module).entered()
