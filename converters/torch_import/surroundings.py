"""What a module's code can change outside it: globals, closures, default arguments, classes and `lru_cache`s."""

from __future__ import annotations

import dis
import functools
import gc
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_MEMO = type(functools.cache(len))
_STATELESS = frozenset({*sys.stdlib_module_names, "torch", "sympy"})
_NOT_FOLLOWED = _STATELESS | {"mil_lower", "numpy", "scipy"}
_CALLED_UNNAMED = ("forward", "__call__", "__getitem__", "__getattr__", "__missing__")


class Fields(MutableMapping[str, Any]):
    """Some attributes of an object: its slots, a class's data, a file's globals, or the content of a closure's cell."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, list(names)

    def __getitem__(self, name: str) -> Any:
        try:
            return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name)
        except (AttributeError, ValueError):  # The second is for an empty cell.
            raise KeyError(name) from None

    def __setitem__(self, name: str, item: Any) -> None:
        setattr(self._owner, name, item)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.now())

    def __len__(self) -> int:
        return len(self.now())

    def now(self) -> dict[str, Any]:
        held = vars(self._owner) if isinstance(self._owner, type) else self
        return {name: held[name] for name in self._names if name in held}

    def restore(self, before: Mapping[str, Any]) -> None:
        for name in [name for name in self if name not in before]:
            del self[name]
        self.update({name: item for name, item in before.items() if name not in self or self[name] is not item})


class _Globals:
    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class Memo:
    """An `lru_cache`, which can be made to forget what it has learnt since now."""

    def __init__(self, function: Any) -> None:
        self._function, self._misses = function, function.cache_info().misses
        self._keys = {id(key): key for key in self._table()} if function.cache_info().currsize else {}

    def _table(self) -> dict[Any, Any]:
        """CPython offers no way to drop one entry, but allows for an entry that has left this dict."""
        return [part for part in gc.get_referents(self._function) if type(part) is dict][-2]  # Then comes `__dict__`.

    def restore(self) -> None:
        if self._function.cache_info().misses == self._misses:
            return
        if self._keys:
            while (table := self._table()) and id(next(reversed(table))) not in self._keys:
                table.popitem()
        else:
            self._function.cache_clear()
        self._misses = self._function.cache_info().misses


class Surroundings:
    """Follows code by the names in it. A member of a class or of a file is followed once some code has its name.

    That takes in the user's own files and the libraries that the module's layers are from. Of any other library only
    the functions' caches are followed, since the rest of its state is not the model's.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._libraries = {
            _library(base.__module__) for kind in set(map(type, module.modules())) for base in kind.__mro__
        }
        self.found: deque[tuple[str, Any]] = deque()  # Each with its path. The caller visits them in turn.
        self.memos: list[Memo] = []
        self._named = set(_CALLED_UNNAMED)
        self._unnamed: defaultdict[str, list[Any]] = defaultdict(list)

    def includes(self, item: Any) -> bool:
        return not is_user_type(type(item)) or self._is_home(type(item).__module__)

    def _is_home(self, module: object) -> bool:
        file = str(getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__"))
        return _is_followed(module) and (_library(module) in self._libraries or "-packages" not in file)

    def visit(self, path: str, item: Any) -> None:
        kind = type(item)
        if kind is FunctionType:
            self._function(item)
        elif kind is _MEMO:
            self.memos.append(Memo(item))
            self._add(path, item.__wrapped__)
        elif kind in (MethodType, staticmethod, classmethod):
            self._add(path, item.__func__, getattr(item, "__self__", None))
        elif kind in (functools.partial, functools.cached_property):
            self._add(path, item.func, getattr(item, "args", None), getattr(item, "keywords", None))
        elif kind is property:
            self._add(path, item.fget)
        elif issubclass(kind, ModuleType):
            if _is_followed(vars(item).get("__name__")):
                self._members(vars(item))
            if self._is_home(vars(item).get("__name__")):  # Another file may assign these, as `utils.TABLE = table`.
                names = [name for name, held in vars(item).items() if held is None or isinstance(held, torch.Tensor)]
                self._add(path, Fields(item, data) if (data := [name for name in names if name[:2] != "__"]) else None)
        elif issubclass(kind, type):
            if self._is_home(item.__module__):
                data = [name for name, member in vars(item).items() if not hasattr(type(member), "__get__")]
                data = [name for name in data if not name.startswith(("__", "_abc"))]
                self._add(path, Fields(item, data) if data else None)
                self._members(vars(item))
            self._add(path, *item.__bases__)
        elif is_user_type(kind):
            self._add(path, kind)

    def _add(self, path: str, *items: Any) -> None:
        self.found.extend((path, item) for item in items if item is not None)

    def _members(self, members: Mapping[str, Any]) -> None:
        for name, member in list(members.items()):
            if name in self._named:
                self._add(name, member)
            else:
                self._unnamed[name].append(member)

    def _function(self, function: FunctionType) -> None:
        if not _is_followed(function.__globals__.get("__name__")):
            self._add("", vars(function).get("__wrapped__"))  # As under `torch.no_grad()`.
            return
        (names, assigned), held = _names(function.__code__), function.__globals__
        if (is_home := self._is_home(held.get("__name__"))) and assigned:
            self._add("", Fields(_Globals(held), assigned))
        self.found.extend((name, held[name]) for name in names if name in held)
        self._add(function.__name__, vars(function), function.__defaults__, function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                is_assignable = is_home and not callable(cell.cell_contents)
                self._add(name, cell.cell_contents, Fields(cell, ["cell_contents"]) if is_assignable else None)
        for name in set(names) - self._named:
            self._named.add(name)
            self._add(name, *self._unnamed.pop(name, ()))


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The attributes and globals that the code names, and the globals that it assigns."""
    inner = [_names(part) for part in code.co_consts if isinstance(part, CodeType)]
    names = dict.fromkeys([*code.co_names, *(name for named, _ in inner for name in named)])
    steps = dis.get_instructions(code) if dis.opmap["STORE_GLOBAL"] in code.co_code[::2] else ()
    assigned = frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL")
    plain = tuple(name for name in names if name.isidentifier() and not name.startswith("__"))
    return plain, assigned.union(*(more for _, more in inner))


def _library(module: object) -> str:
    return str(module).partition(".")[0]


def _is_followed(module: object) -> bool:
    return _library(module) not in _NOT_FOLLOWED


def is_user_type(kind: type) -> bool:
    """Whether objects of this type hold the module's state. Functions, classes, loggers and threads do not."""
    return not (_library(kind.__module__) in _STATELESS or issubclass(kind, type | ModuleType | Fields))
