"""`cache[:, place] = x` and `cache[:, start:end] = x` during an export, where the places are numbers in tensors.

PyTorch would ask for those numbers. Here each element of the tensor chooses between its old value and a new one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mil_lower.converters.torch_import.private import Sizes, formula_of


def _is_from_data(number: Any) -> bool:
    if isinstance(number, Tensor):
        return not number.ndim and number.dtype in (torch.int32, torch.int64)
    return isinstance(number, torch.SymInt) and bool(Sizes.from_data(formula_of(number)))


def _moves(item: Any) -> bool:
    if isinstance(item, slice):
        return item.step is None and (_is_from_data(item.start) or _is_from_data(item.stop))
    return _is_from_data(item)


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def is_write_at_places(x: Tensor, index: Any, value: Any) -> bool:
    others = [item for item in _items(index) if not _moves(item)]
    is_basic = all(item is None or item is ... or type(item) in (int, slice, torch.SymInt) for item in others)
    return len(others) < len(_items(index)) and is_basic and not any(map(_is_from_data, getattr(value, "shape", ())))


def write_at_places(x: Tensor, index: Any, value: Any) -> None:
    view = x[tuple(slice(None) if _moves(item) else item for item in _items(index))]
    kept = [item for item in _items(index) if _moves(item) or not isinstance(item, int | torch.SymInt)]
    gap = next((at for at, item in enumerate(kept) if item is ...), len(kept))
    moving = {at if at < gap else view.ndim - len(kept) + at: item for at, item in enumerate(kept) if _moves(item)}
    rank = view.ndim - sum(not isinstance(item, slice) for item in moving.values())
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    value = value.reshape((*[1] * rank, *value.shape)[value.ndim :])
    is_written: Any = True
    for axis, item in moving.items():
        size = view.shape[axis]
        places = torch.arange(size)
        if isinstance(item, slice):
            start, stop = _counted(item.start, size, 0).clamp(min=0), _counted(item.stop, size, size)
            inside = (places >= start) & (places < stop)
            if str(value.shape[axis]) != "1":
                value = value.index_select(axis, (places - start).clamp(0, value.shape[axis] - 1))
        else:
            inside, value = places == _counted(item, size, 0), value.unsqueeze(axis)
        is_written = inside.reshape(size, *[1] * (view.ndim - axis - 1)) & is_written
    view.copy_(torch.where(is_written, value, view))


def _counted(place: Any, size: Any, default: Any) -> Tensor:
    """A negative place is counted from the end."""
    if not isinstance(place, Tensor):
        place = torch.scalar_tensor(default if place is None else place, dtype=torch.int64)
    return torch.where(place < 0, place + size, place)
