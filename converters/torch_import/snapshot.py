"""What a module holds before a call, to find out what the call assigned and to put it back."""

from __future__ import annotations

import copy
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
from mil_lower.converters.torch_import.surroundings import Fields, Namespace, Surroundings, is_user_type

ABSENT = object()
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_FIELDS = (Fields, Namespace)
_ARRAYS, _TABLES, _ROWS = (torch.Tensor, np.ndarray), (dict, OrderedDict), (list, deque, set, tuple)
_REAL = (torch.Tensor, torch.nn.Parameter)
_HOLDERS = (SimpleNamespace, UserDict, UserList, ChainMap, WeakKeyDictionary, WeakValueDictionary, threading.local)


class Change(NamedTuple):
    path: str
    container: Any
    key: Any
    old: Any  # These two may be ABSENT.
    new: Any


def _now(container: Any) -> Any:
    return container.now() if type(container) in _FIELDS else container


def _entries(table: dict[Any, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    try:
        return tuple(table), tuple(table.values())
    except TypeError:  # An OrderedDict hashes its keys to list them, and one may hold a symbolic size.
        return tuple(dict.keys(table)), tuple(dict.values(table))


class _Held(NamedTuple):
    path: str
    container: Any
    keys: tuple[Any, ...]
    items: tuple[Any, ...]

    @classmethod
    def of(cls, path: str, container: Any) -> _Held:
        if isinstance(now := _now(container), dict):
            return cls(path, container, *_entries(now))
        return cls(path, container, tuple(range(len(container))), tuple(container))

    def is_intact(self) -> bool:
        if len(container := _now(self.container)) != len(self.items):
            return False
        if isinstance(container, dict):
            keys, items = _entries(container)
            return all(map(operator.is_, keys + items, self.keys + self.items))
        if isinstance(container, set):
            return container.issuperset(self.items)
        return all(map(operator.is_, container, self.items))


class Snapshot:
    """A record of a module's attributes, of what its code names, and of all the containers that those lead to."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._held: list[_Held] = []
        self.arrays: dict[int, tuple[str, Any]] = {}  # By id: a path, and the tensor or NumPy array that is there.
        outside = Surroundings(module)
        seen, waiting = {}, deque([("", module)])
        while waiting or outside.found:
            queue = waiting or outside.found  # The module's own paths come first.
            path, item = queue.popleft()
            if id(item) in seen:
                continue
            if isinstance(item, _ARRAYS):
                self.arrays.setdefault(id(item), (user_path(path), item))
                if type(item) in _REAL:  # It may be given attributes.
                    queue.append((path, vars(item)))
            elif type(item) in _TABLES and not item:  # Most are for hooks.
                seen[id(item)] = item
                self._held.append(_Held(path, item, (), ()))
            elif queue is waiting or outside.includes(item):
                seen[id(item)] = item
                queue += self._visit(path, item)
                outside.visit(path, item)
        self._held += [_Held.of(*named) for named in outside.namespaces()]
        self._memos, self.imports = outside.memos, outside.imports
        self._buffers = {id(registers(part)[BUFFERS]) for part in module.modules()}
        self._module = module
        self._sort()

    def _sort(self) -> None:
        self._filled = [held for held in self._held if held.items]
        self._empty = [held.container for held in self._held if not held.items]

    def _visit(self, path: str, item: Any) -> Iterator[tuple[str, Any]]:
        if type(item) is Fields or isinstance(item, _ROWS) or _is_plain_dict(item):
            held = _Held.of(path, item)
            self._held += [] if isinstance(item, tuple) else [held]
            for key, part in zip(held.keys, held.items, strict=True):
                if type(part) not in _ATOMS:
                    yield path if isinstance(key, str) and key in REGISTERS else _inside(path, key), part
        if is_user_type(type(item)) or isinstance(item, (torch.nn.Module, *_HOLDERS)):
            yield path, getattr(item, "__dict__", None)
            for kind in filter(is_user_type, type(item).__mro__):
                if slots := _slots(kind):
                    yield path, Fields(item, slots)

    def again(self) -> Snapshot:
        """A snapshot of the module as it is now. If only flags and numbers have changed, no new search is needed."""
        if any(type(item) not in _ATOMS for change in self.changes() for item in (change.old, change.new)):
            return Snapshot(self._module)
        changed, later = set(map(id, self._changed())), copy.copy(self)
        later._held = [_Held.of(held.path, held.container) if id(held) in changed else held for held in self._held]
        later._sort()
        return later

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
        for memo in self._memos:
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
        return are_tensors and id(change.container) in self._buffers and type_of(change.old) == type_of(change.new)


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


def type_of(tensor: torch.Tensor) -> tuple[Any, str]:
    return tensor.dtype, str(tensor.shape)  # Comparing flexible sizes themselves would fix them.
