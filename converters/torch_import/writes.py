"""Finding and undoing writes into a module's tensors, without copying those that are only read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mil_lower.converters.torch_import.private import OpOverload, TorchDispatchMode, memory_of, pytree, schema_of
from mil_lower.converters.torch_import.snapshot import Snapshot


def is_dense(item: Any) -> bool:
    """Whether it is a tensor with plain memory, unlike a sparse or a streamed one."""
    if not isinstance(item, torch.Tensor) or torch.nn.parameter.is_lazy(item):
        return False
    return item.layout == torch.strided and type(item).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


class _Log(TorchDispatchMode):
    """Copies a tensor before an op first writes into its memory."""

    supports_higher_order_operators = True

    def __init__(self, views: list[torch.Tensor]) -> None:
        super().__init__()
        self.watched = set(map(memory_of, views))
        self.saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles its branches.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(schema_of(op).arguments if isinstance(op, OpOverload) else ()):
            if argument.is_write:
                given = args[index] if index < len(args) else kwargs.get(argument.name)
                for tensor in filter(is_dense, pytree.tree_leaves(given)):
                    if (memory := memory_of(tensor)) in self.watched and memory not in self.saved:
                        self.saved[memory] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return op(*args, **kwargs)


@contextmanager
def undoing_writes(held: Snapshot) -> Iterator[dict[int, torch.Tensor]]:
    """Afterwards each tensor is as it was, and the dict has the contents that it was given, by the tensor's id.

    `tensor.data = other` counts as a write.
    """
    tensors = [(item, item.data, item.requires_grad) for _, item in held.arrays.values() if is_dense(item)]
    log = _Log([view for _, view, _ in tensors])
    written: dict[int, torch.Tensor] = {}
    try:
        with log:
            yield written
    finally:
        for tensor, view, _ in tensors:
            if memory_of(view) in log.saved or _layout(tensor) != _layout(view):
                written[id(tensor)] = tensor.detach().clone()
        for storage, before in log.saved.values():
            storage[: before.nbytes()].copy_(before)
        for tensor, view, requires_grad in tensors:
            if id(tensor) in written:
                tensor.data = view
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
