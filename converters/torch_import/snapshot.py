"""What a module holds before a call, to find out what the call assigned and to put it back."""

from __future__ import annotations

import operator
import threading
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Collection, Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

from mil_lower.converters.torch_import.origins import user_path
from mil_lower.converters.torch_import.private import BUFFERS, REGISTERS, registers
from mil_lower.converters.torch_import.surroundings import Fields, Surroundings, is_user_type

ABSENT = object()
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_HOLDERS = (SimpleNamespace, UserDict, UserList, ChainMap, WeakKeyDictionary, WeakValueDictionary, threading.local)


class Change(NamedTuple):
    path: str
    container: Any
    key: Any
    old: Any  # These two may be ABSENT.
    new: Any


def _now(container: Any) -> Any:
    return container.now() if type(container) is Fields else container


class _Held(NamedTuple):
    path: str
    container: Any
    keys: tuple[Any, ...]
    items: tuple[Any, ...]

    @classmethod
    def of(cls, path: str, container: Any) -> _Held:
        if isinstance(now := _now(container), dict):
            return cls(path, container, tuple(now), tuple(now.values()))
        return cls(path, container, tuple(range(len(container))), tuple(container))

    def is_intact(self) -> bool:
        if len(container := _now(self.container)) != len(self.items):
            return False
        if isinstance(container, dict):
            return all(map(operator.is_, (*container, *container.values()), (*self.keys, *self.items)))
        if isinstance(container, set):
            return container.issuperset(self.items)
        return all(map(operator.is_, container, self.items))


class Snapshot:
    """A record of a module's attributes, of what its code names, and of all the containers that those lead to."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._held: list[_Held] = []
        self.arrays: dict[int, tuple[str, Any]] = {}  # By id: a path, and the tensor or NumPy array that is there.
        self._outside = Surroundings(module)
        seen, waiting = {}, deque([("", module)])
        while waiting or self._outside.found:
            queue = waiting or self._outside.found  # The module's own paths come first.
            path, item = queue.popleft()
            if isinstance(item, torch.Tensor | np.ndarray):
                self.arrays.setdefault(id(item), (user_path(path), item))
            elif id(item) not in seen and (queue is waiting or self._outside.includes(item)):
                seen[id(item)] = item
                queue += ((inner, part) for inner, part in self._visit(path, item) if type(part) not in _ATOMS)
        self._buffers = {id(registers(part)[BUFFERS]) for part in module.modules()}
        self._filled = [held for held in self._held if held.items]
        self._empty = [held.container for held in self._held if not held.items]

    def _visit(self, path: str, item: Any) -> Iterator[tuple[str, Any]]:
        if type(item) is Fields or isinstance(item, list | deque | set | tuple) or _is_plain_dict(item):
            held = _Held.of(path, item)
            self._held += [] if isinstance(item, tuple) else [held]
            for key, part in zip(held.keys, held.items, strict=True):
                yield path if isinstance(key, str) and key in REGISTERS else _inside(path, key), part
        if isinstance(item, (torch.nn.Module, *_HOLDERS)) or is_user_type(type(item)):
            yield path, getattr(item, "__dict__", None)
            for kind in filter(is_user_type, type(item).__mro__):
                if slots := _slots(kind):
                    yield path, Fields(item, slots)
        self._outside.visit(path, item)

    def _changed(self) -> list[_Held]:
        """The containers that have changed. Most are empty tables of hooks, which are checked together."""
        return [held for held in (self._held if any(self._empty) else self._filled) if not held.is_intact()]

    def changes(self) -> list[Change]:
        """What has been assigned, added or removed."""
        found = []
        for held in self._changed():
            now = _Held.of(held.path, held.container)
            before, after = (dict(zip(map(_identity, one.keys), one.items, strict=True)) for one in (held, now))
            for name, key in {_identity(key): key for key in (*held.keys, *now.keys)}.items():
                if (old := before.get(name, ABSENT)) is not (new := after.get(name, ABSENT)):
                    found.append(Change(user_path(_inside(held.path, key)), held.container, key, old, new))
        return found

    def restore(self) -> None:
        for memo in self._outside.memos:
            memo.restore()
        for _, container, keys, items in self._changed():
            if isinstance(container, Fields):
                container.restore(dict(zip(keys, items, strict=True)))
                continue
            container.clear()
            if isinstance(container, dict):
                for key, item in zip(keys, items, strict=True):  # A Counter's `update` would count the pairs.
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(items)

    def places(self, ids: Collection[int]) -> list[tuple[Any, Any, int]]:
        """A container, a key and the id for each place that holds an item with one of these ids."""
        slots = ((held.container, *slot) for held in self._filled for slot in zip(held.keys, held.items, strict=True))
        return [(box, key, id(item)) for box, key, item in slots if id(item) in ids and not isinstance(box, set)]

    def is_buffer_write(self, change: Change) -> bool:
        """Whether a buffer was given another tensor of its type."""
        are_tensors = isinstance(change.old, torch.Tensor) and isinstance(change.new, torch.Tensor)
        return are_tensors and id(change.container) in self._buffers and _type(change.old) == _type(change.new)

    def write_assigned_buffers(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Turn `self.buffer = new` into a write, since an export drops such an assignment in any part of a module.

        Returns the outputs, as copies if a write could change them.
        """
        writes = [(change, change.new.clone()) for change in self.changes() if self.is_buffer_write(change)]
        outputs = {name: tensor.clone() for name, tensor in outputs.items()} if writes else outputs
        for change, new in writes:
            change.container[change.key] = change.old
            change.old.copy_(new)
        return outputs


def _identity(key: object) -> object:
    """A key may hold a symbolic size, which cannot be hashed or compared here."""
    return key if type(key) in _ATOMS else (id(key),)


def _inside(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _is_plain_dict(item: Any) -> bool:
    """A dict with a `values` of its own may load them when it is asked."""
    return isinstance(item, dict) and type(item).values in (dict.values, OrderedDict.values)


def _slots(kind: type) -> list[str]:
    members = vars(kind) if "__slots__" in vars(kind) else {}
    return [name for name, member in members.items() if isinstance(member, MemberDescriptorType)]


def _type(tensor: torch.Tensor) -> tuple[Any, str]:
    return tensor.dtype, str(tensor.shape)  # Comparing flexible sizes themselves would fix them.
