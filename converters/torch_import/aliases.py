"""Second names of buffers, and tensors whose `.data` is assigned.

An export and the reference put other tensors in the place of a module's buffers. Whatever else holds a buffer or a view
of one, such as a helper object or a tuple, still has the old tensor. So that is exchanged when an op is given it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mil_lower.converters.torch_import.private import BUFFERS, memory_of, really_computing, registers
from mil_lower.converters.torch_import.snapshot import Snapshot, type_of
from mil_lower.converters.torch_import.writes import is_dense
from mil_lower.graph.errors import UnsupportedError


class Buffers:
    """A module's buffers. PyTorch cannot export a write into memory that two share, so one of them is its owner."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._places = [(part, *held) for part in module.modules() for held in registers(part)[BUFFERS].items()]
        owners = {memory_of(held): (part, name, held) for part, name, held in self._places[::-1] if _is_whole(held)}
        for part, name, buffer in self._places:
            owner = owners.get(memory_of(buffer)) if is_dense(buffer) else None
            if owner and owner[:2] != (part, name) and owner[2].dtype == buffer.dtype:
                vars(part)[name] = registers(part)[BUFFERS].pop(name)
        self.by_path = dict(module.named_buffers())
        self._by_id = {id(buffer): path for path, buffer in self.by_path.items()}
        self._by_memory = {memory_of(buffer): path for path, buffer in self.by_path.items() if _is_whole(buffer)}

    def owner_of(self, item: Any) -> str | None:
        """The path of the buffer that the item is, or is a view of."""
        if type(item) is not Tensor or id(item) in self._by_id:
            return self._by_id.get(id(item))
        path = self._by_memory.get(memory_of(item)) if is_dense(item) else None
        return path if path and self.by_path[path].dtype == item.dtype else None

    def separate(self, paths: Collection[str]) -> None:
        """Give each buffer that shares memory with one of these a tensor of its own, and register all of them again."""
        for part, name, buffer in self._places:
            vars(part).pop(name, None)
            registers(part)[BUFFERS][name] = buffer.clone() if self.owner_of(buffer) in paths else buffer


def _is_whole(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _like(view: Tensor, whole: Tensor, other: Tensor) -> Tensor:
    """The same view of another tensor. Slices are far cheaper in a package than strides, which become a gather."""
    if view.is_contiguous() and view.numel() in (0, whole.numel()):
        return other.view(view.shape) if view.numel() else view
    sizes = {step: size for size, step in zip(view.shape, view.stride(), strict=True) if size > 1}
    starts = np.unravel_index(view.storage_offset(), whole.shape)
    box = tuple(slice(int(at), int(at) + sizes.get(step, 1)) for at, step in zip(starts, whole.stride(), strict=True))
    with really_computing():
        is_box = whole[box].squeeze().is_set_to(view.squeeze())
    if is_box:
        return other[box].view(view.shape)
    return other.as_strided(view.shape, view.stride(), view.storage_offset())


class Aliases(TorchFunctionMode):
    """Makes each second name of a buffer mean the tensor that the module now has in the buffer's place."""

    def __init__(self, buffers: Buffers, module: torch.nn.Module) -> None:
        super().__init__()
        self._buffers = buffers
        self.used: set[str] = set()  # The paths of the buffers whose second names were met.
        self._now = dict(module.named_buffers(remove_duplicate=False))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # What the body of a `torch.cond` reads becomes an operand.
            return func(*args, **(kwargs or {}))
        meant = self.meant(args)
        result = func(*meant, **{name: self.meant(item) for name, item in (kwargs or {}).items()})
        return args[0] if args and result is meant[0] else result  # After `alias += x` it is still the alias.

    def meant(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self.meant, item))
        if (path := self._buffers.owner_of(item)) is None or self._now[path] is self._buffers.by_path[path]:
            return item
        self.used.add(path)
        if item is self._buffers.by_path[path]:
            return self._now[path]
        return _like(item, self._buffers.by_path[path], self._now[path])

    def parted(self, before: Snapshot) -> set[str]:
        """The buffers that no longer share memory with a second name, because one of the two was assigned."""
        used = {id(self._now[path]): path for path in self.used}
        found = set()
        for change in before.changes():
            if path := used.get(id(change.old)) or self._buffers.owner_of(change.old):
                new = self.meant(change.new)
                is_still_view = isinstance(new, Tensor) and memory_of(new) == memory_of(self._now[path])
                found |= set() if is_still_view else {path}
        return found


class ExportedAliases(Aliases):
    """Also follows `tensor.data = other`, which an export cannot. From then on the tensor is a name of the other."""

    def __init__(self, buffers: Buffers, module: torch.nn.Module) -> None:
        super().__init__(buffers, module)
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or func != Tensor.data.__set__:
            return super().__torch_function__(func, types, args, kwargs)
        tensor = super().meant(args[0])
        self._assigned[id(tensor)] = tensor, self.meant(args[1])
        return None

    def meant(self, item: Any) -> Any:
        item = super().meant(item)
        return self._assigned[id(item)][1] if id(item) in self._assigned else item

    def write_assigned(self, before: Snapshot, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turn `self.buffer = new` and `self.buffer.data = new` into writes, since an export drops them.

        Returns the outputs, as copies if a write could change them.
        """
        news = {key: pair for key, pair in self._assigned.items() if key in before.arrays}
        for change in filter(before.is_buffer_write, before.changes()):
            change.container[change.key] = change.old
            news[id(change.old)] = change.old, change.new
        writes = [(old, self.meant(new).clone()) for old, new in news.values()]
        outputs = {name: self.meant(x).clone() if writes else self.meant(x) for name, x in outputs.items()}
        for old, new in writes:
            if type_of(old) != type_of(new):
                raise UnsupportedError(
                    f"it gives '{before.arrays[id(old)][0]}' data of another shape or dtype: if the first call only "
                    "sets the module up, call it once before converting"
                )
            super().meant(old).copy_(new)
        return outputs
