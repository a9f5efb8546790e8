"""What a module's code can change outside it: globals, closures, default arguments, classes and `lru_cache`s."""

from __future__ import annotations

import dis
import functools
import gc
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import torch

_MEMO = type(functools.cache(len))
_STATELESS = frozenset({*sys.stdlib_module_names, "torch", "sympy"})
_NOT_FOLLOWED = _STATELESS | {"mil_lower", "numpy", "scipy"}
_CALLED_UNNAMED = ("forward", "__call__", "__getitem__", "__getattr__", "__missing__")
_BY_STRING = frozenset({"getattr", "setattr", "globals", "vars", "__dict__", "modules", "import_module"})
_CODE = (ModuleType, type, FunctionType, BuiltinFunctionType, staticmethod, classmethod, property)
_TABLES = (torch.Tensor, NoneType)


class Fields(MutableMapping[str, Any]):
    """Some attributes of an object: its slots, or the content of a closure's cell."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, list(names)

    def __getitem__(self, name: str) -> Any:
        return self.now()[name]

    def __setitem__(self, name: str, item: Any) -> None:
        setattr(self._owner, name, item)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.now())

    def __len__(self) -> int:
        return len(self.now())

    def now(self) -> dict[str, Any]:
        found = {}
        for name in self._names:
            with suppress(AttributeError, ValueError):  # The second is for an empty cell.
                found[name] = getattr(self._owner, name)
        return found

    def restore(self, before: Mapping[str, Any]) -> None:
        now = self.now()
        for name in now.keys() - before.keys():
            del self[name]
        self.update({name: item for name, item in before.items() if name not in now or now[name] is not item})


class Namespace(Fields):
    """The data of a class or a file that code has `named` or that can stand for a table, and any that is added later.

    The rest is left alone, since another thread may change it.
    """

    def __init__(self, owner: Any, named: Collection[str]) -> None:
        self._members = members = vars(owner)
        self._known = set(members)
        may_change = [n for n, item in members.copy().items() if n in named or issubclass(type(item), _TABLES)]
        super().__init__(owner, self._data(may_change))

    def _data(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name[:2] != "__" and not issubclass(type(self._members[name]), _CODE)]

    def now(self) -> dict[str, Any]:
        added = sorted(self._data(self._members.keys() - self._known))
        return {name: self._members[name] for name in (*self._names, *added) if name in self._members}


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
    """Follows code by the names in it. A member of a library's class or file is followed once some code has its name.

    That takes in the user's own files, the libraries that the module's layers are from, and any file that imports
    PyTorch. Of other files only the containers are followed, since the rest of their state is not the model's.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._libraries = {
            _library(base.__module__) for kind in set(map(type, module.modules())) for base in kind.__mro__
        }
        self.found: deque[tuple[str, Any]] = deque()  # Each with its path. The caller visits them in turn.
        self.memos: list[Memo] = []
        self.imports: set[str] = set()  # The files that the code may import, and that are not loaded yet.
        self._named = set(_CALLED_UNNAMED)
        self._unnamed: defaultdict[str, list[Any]] = defaultdict(list)
        self._owners: dict[int, tuple[str, Any]] = {}

    def namespaces(self) -> list[tuple[str, Namespace]]:
        """Those that the code can assign to, once all that was found has been visited."""
        return [(path, Namespace(owner, self._named)) for path, owner in self._owners.values()]

    def includes(self, item: Any) -> bool:
        kind = type(item)
        return not is_user_type(kind) or issubclass(kind, MutableMapping) or self._is_home(_file_of(kind))

    def _is_home(self, file: Mapping[str, Any]) -> bool:
        name = file.get("__name__")
        return _is_followed(name) and (_library(name) in self._libraries or "torch" in file or _is_own(file))

    def visit(self, path: str, item: Any) -> None:
        kind = type(item)
        if kind is FunctionType:
            self._function(item)
        elif kind is _MEMO:
            self.memos.append(Memo(item))
            self._add(path, item.__wrapped__)
        elif kind in (MethodType, staticmethod, classmethod):
            self._add(path, item.__func__, getattr(item, "__self__", None))
        elif kind in (functools.partial, functools.partialmethod, functools.cached_property):
            self._add(path, item.func, getattr(item, "args", None), getattr(item, "keywords", None))
        elif kind is property:
            self._add(path, item.fget)
        elif issubclass(kind, ModuleType):
            if _is_followed(vars(item).get("__name__")):
                self._members(vars(item))
                self._watch(path, vars(item))
        elif issubclass(kind, type):
            if self._is_home(file := _file_of(item)):
                self._owners[id(item)] = path, item
                self._members(vars(item), follows_all=_is_own(file))
            self._add(path, *item.__bases__)
        elif is_user_type(kind):
            self._add(path, kind)

    def _add(self, path: str, *items: Any) -> None:
        self.found.extend([(path, item) for item in items if item is not None])

    def _watch(self, path: str, file: dict[str, Any]) -> None:
        if id(file) not in self._owners and self._is_home(file):
            self._owners[id(file)] = path, _Globals(file)

    def _members(self, members: Mapping[str, Any], follows_all: bool = False) -> None:
        for name, member in list(members.items()):
            if follows_all or name in self._named:
                self._add(name, member)
            else:
                self._unnamed[name].append(member)

    def _function(self, function: FunctionType) -> None:
        file = function.__globals__
        if not _is_followed(file.get("__name__")):
            self._add("", vars(function).get("__wrapped__"))  # As under `torch.no_grad()`.
            return
        names, imports = _names(function.__code__, str(file.get("__name__")))
        self._watch("", file)
        self.found.extend([(name, file[name]) for name in names if name in file])
        self.found.extend([(name, sys.modules[name]) for name in imports if name in sys.modules])
        self.imports.update([name for name in imports if name not in sys.modules and _is_followed(name)])
        self._add(function.__name__, vars(function), function.__defaults__, function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                is_assignable = not issubclass(type(cell.cell_contents), _CODE) and self._is_home(file)
                self._add(name, cell.cell_contents, Fields(cell, ["cell_contents"]) if is_assignable else None)
        for name in [name for name in names if name not in self._named]:
            self._named.add(name)
            self._add(name, *self._unnamed.pop(name, ()))


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType, file: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The attributes and globals that the code names, and the files that it may import as it runs."""
    inner = [_names(part, file) for part in code.co_consts if isinstance(part, CodeType)]
    names, imports = list(code.co_names), []
    if _BY_STRING.intersection(names):
        imports = [part for part in code.co_consts if isinstance(part, str)]
        names += imports
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        stated, source = [], ""
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                stated += [source := step.argval, _library(source)]
            elif step.opname == "IMPORT_FROM":
                stated.append(f"{source}.{step.argval}".strip("."))
        packages = ["", *itertools.accumulate(f"{part}." for part in file.split("."))]  # For a relative import.
        imports += [f"{package}{name}".strip(".") for name in stated for package in packages]
    names += [name for more, _ in inner for name in more]
    imports += [name for _, more in inner for name in more]
    return tuple(dict.fromkeys(n for n in names if n.isidentifier() and n[:2] != "__")), tuple(dict.fromkeys(imports))


def _library(module: object) -> str:
    return str(module).partition(".")[0]


def _file_of(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(str(kind.__module__)), "__dict__", None) or {"__name__": kind.__module__}


def _is_own(file: Mapping[str, Any]) -> bool:
    return "-packages" not in str(file.get("__file__"))


def _is_followed(module: object) -> bool:
    return _library(module) not in _NOT_FOLLOWED


def is_user_type(kind: type) -> bool:
    """Whether objects of this type hold the module's state. Functions, classes, loggers and threads do not."""
    return not (_library(kind.__module__) in _STATELESS or issubclass(kind, type | ModuleType | Fields))
