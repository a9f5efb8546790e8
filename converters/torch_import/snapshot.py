"""What a module holds before a call, to find out what the call assigned and to put it back."""

from __future__ import annotations

import operator
import sys
from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterator, MutableMapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from mil_lower.converters.torch_import.origins import user_path

ABSENT = object()
_REGISTERS = ("_modules", "_parameters", "_buffers")  # Their entries are reached as attributes of the module.
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})


class Change(NamedTuple):
    path: str
    container: Any
    key: Any
    old: Any  # These two may be ABSENT.
    new: Any


class _Fields(MutableMapping[str, Any]):
    """Attributes that are in no dict that can be written: an object's slots, or a class's data."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, item: Any) -> None:
        setattr(self._owner, name, item)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        for name in list(self):  # A class may go on inheriting what it no longer holds.
            del self[name]


class _Held(NamedTuple):
    path: str
    container: Any
    keys: tuple[Any, ...]
    items: tuple[Any, ...]

    @classmethod
    def of(cls, path: str, container: Any) -> _Held:
        if isinstance(container, dict | _Fields):
            return cls(path, container, tuple(container), tuple(container.values()))
        return cls(path, container, tuple(range(len(container))), tuple(container))

    def is_intact(self) -> bool:
        if len(container := self.container) != len(self.items):
            return False
        if isinstance(container, dict | _Fields):
            return tuple(container) == self.keys and all(map(operator.is_, container.values(), self.items))
        if isinstance(container, set):
            return container.issuperset(self.items)
        return all(map(operator.is_, container, self.items))


class Snapshot:
    """A record of a module's attributes, and of all the parts, lists, dicts and helper objects that they lead to."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._held: list[_Held] = []
        self.arrays: dict[int, tuple[str, Any]] = {}  # By id: a path, and the tensor or NumPy array that is there.
        self._classes: set[type] = set()
        seen, waiting = set(), deque([("", module)])
        while waiting:
            path, item = waiting.popleft()
            if isinstance(item, torch.Tensor | np.ndarray):
                self.arrays.setdefault(id(item), (user_path(path), item))
            elif id(item) not in seen:
                seen.add(id(item))
                waiting += ((inner, part) for inner, part in self._visit(path, item) if type(part) not in _ATOMS)
        self._buffers = {id(part._buffers) for part in module.modules()}
        self._filled = [held for held in self._held if held.items]
        self._empty = [held.container for held in self._held if not held.items]

    def _visit(self, path: str, item: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(item, dict | _Fields | list | deque | set | tuple):
            held = _Held.of(path, item)
            self._held += [] if isinstance(item, tuple) else [held]
            for key, part in zip(held.keys, held.items, strict=True):
                yield path if isinstance(key, str) and key in _REGISTERS else _inside(path, key), part
        if isinstance(item, torch.nn.Module | SimpleNamespace | UserDict | UserList) or _is_user_type(type(item)):
            yield path, getattr(item, "__dict__", None)
            for kind in filter(_is_user_type, type(item).__mro__):
                members = {name: member for name, member in vars(kind).items() if not name.startswith("__")}
                if slots := [name for name, member in members.items() if isinstance(member, MemberDescriptorType)]:
                    yield path, _Fields(item, slots)
                if isinstance(item, torch.nn.Module) and kind not in self._classes:
                    self._classes.add(kind)
                    yield path, _Fields(kind, [name for name, m in members.items() if not hasattr(m, "__get__")])

    def _changed(self) -> list[_Held]:
        """The containers that have changed. Most are empty tables of hooks, which are checked together."""
        return [held for held in (self._held if any(self._empty) else self._filled) if not held.is_intact()]

    def changes(self) -> list[Change]:
        """What has been assigned, added or removed."""
        found = []
        for held in self._changed():
            now = _Held.of(held.path, held.container)
            before, after = (dict(zip(one.keys, one.items, strict=True)) for one in (held, now))
            for key in before | after:
                if (old := before.get(key, ABSENT)) is not (new := after.get(key, ABSENT)):
                    found.append(Change(user_path(_inside(held.path, key)), held.container, key, old, new))
        return found

    def restore(self) -> None:
        for _, container, keys, items in self._changed():
            container.clear()
            if isinstance(container, dict | _Fields):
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


def _inside(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _is_user_type(kind: type) -> bool:
    """Whether objects of this type hold the module's state. Functions, classes, loggers and threads do not."""
    library = str(kind.__module__).partition(".")[0]
    is_foreign = library in sys.stdlib_module_names or library in ("torch", "sympy")
    return not (is_foreign or issubclass(kind, type | _Fields))


def _type(tensor: torch.Tensor) -> tuple[Any, str]:
    return tensor.dtype, str(tensor.shape)  # Comparing flexible sizes themselves would fix them.
