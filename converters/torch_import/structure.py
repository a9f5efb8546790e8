"""Flat names for the tensors in nested inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
import gc
from collections import UserDict, UserList
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from mil_lower.converters.torch_import.packing import PACK_INSIDE
from mil_lower.converters.torch_import.private import pytree
from mil_lower.graph.errors import InvalidError, UnsupportedError

WITNESS = "mil_lower_witness_"  # Begins the name of an output that is exported only to be looked at.


class Parts(NamedTuple):
    """What a container holds, and a function that makes a container like it from other items."""

    items: dict[Any, Any]
    rebuild: Callable[[list[Any]], Any]


class Nested(NamedTuple):
    """The tensors in an argument by flat name, and a function that builds the argument around others."""

    tensors: list[tuple[str, Any]]
    build: Callable[[Iterator[Any]], Any]


def is_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray | np.generic)


def joined(name: str, key: object) -> str:
    return f"{name}_{key}" if name else str(key)


def take_apart(item: Any, name: str = "", taken: Collection[str] | None = None) -> Nested:
    """`style.scale` and `style["scale"]` are named "style_scale". A tensor that cannot be replaced is refused.

    If the names that a package takes are given, an object that holds none of them is a constant, as it is there.
    """
    if is_tensor(item):
        return Nested([(name, item)], next)
    if isinstance(item, torch.nn.utils.rnn.PackedSequence):
        raise UnsupportedError(PACK_INSIDE)
    if (parts := _registered_parts(item)) is None and _holds_tensor(item):
        parts = _other_parts(item)
        if taken is not None and not (parts and any(_is_taken(joined(name, key), taken) for key in parts.items)):
            parts = None
        elif parts is None or _holds_tensor(parts.rebuild([None] * len(parts.items))):
            raise UnsupportedError(
                f"input '{name}' is a {type(item).__name__} that holds a tensor, which would become a constant: "
                "pass its tensors in a dict, a list or a dataclass, or as arguments of their own"
            )
    if parts is None:
        return Nested([], lambda _: item)
    inner = [take_apart(part, joined(name, key), taken) for key, part in parts.items.items()]
    tensors = [tensor for part in inner for tensor in part.tensors]
    return Nested(tensors, lambda supply: parts.rebuild([part.build(supply) for part in inner]))


def _is_taken(name: str, taken: Collection[str]) -> bool:
    return any(f"{other}_".startswith(f"{name}_") for other in taken)


def _registered_parts(item: Any) -> Parts | None:
    """Of a container that PyTorch knows: a list, a dict, a named tuple, transformers' ModelOutput and the like."""
    if pytree.tree_is_leaf(item):
        return None
    paths, tree = pytree.tree_flatten_with_path(item, is_leaf=lambda part: part is not item)
    keys = [getattr(key, "key", getattr(key, "name", getattr(key, "idx", key))) for (key,), _ in paths]
    return Parts(dict(zip(keys, (part for _, part in paths), strict=True)), tree.unflatten)


def _other_parts(item: Any) -> Parts | None:
    items: dict[Any, Any]
    put: Callable[[Any, Any, Any], None]
    if isinstance(item, dict | UserDict | list | UserList):
        items, put = dict(item if isinstance(item, Mapping) else enumerate(item)), type(item).__setitem__
    elif isinstance(item, SimpleNamespace):
        items, put = dict(vars(item)), setattr
    elif dataclasses.is_dataclass(item):
        fields = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        items, put = fields | getattr(item, "__dict__", {}), object.__setattr__  # It may be frozen.
    else:
        return None

    def rebuild(parts: list[Any]) -> Any:
        other = _copy(item)
        for key, part in zip(items, parts, strict=True):
            put(other, key, part)
        return other

    return Parts(items, rebuild)


def _copy(item: Any) -> Any:
    if not isinstance(item, dict) or type(item).__reduce__ is not object.__reduce__:
        return copy.copy(item)
    # A dict whose keys are also its attributes has a `__getattr__` that `copy` trips over, or is its own `__dict__`.
    other = dict.__new__(type(item))
    dict.update(other, item)
    if (attributes := getattr(item, "__dict__", None)) is not None:
        object.__setattr__(other, "__dict__", other if attributes is item else dict(attributes))
    return other


def _holds_tensor(item: Any) -> bool:
    """A module's tensors do not count, since they are weights."""
    seen, waiting = {}, [item]
    while waiting:
        if isinstance(item := waiting.pop(), torch.Tensor | np.ndarray):
            return True
        if id(item) not in seen and not isinstance(item, type | ModuleType | torch.nn.Module):
            seen[id(item)] = item
            is_function = isinstance(item, FunctionType)  # It also refers to all of its file's globals.
            waiting += [item.__closure__, item.__defaults__] if is_function else gc.get_referents(item)
    return False


def named_outputs(result: Any) -> dict[str, Any]:
    """A mapping's keys and a record's fields are kept. The rest is "output", or "output_0" and so on."""
    found: dict[str, Any] = {}
    for name, leaf in _leaves(result, ""):
        if name in found:
            raise InvalidError(f"two of the module's outputs would be named '{name}': rename one")
        found[name] = leaf
    return found


def _leaves(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    parts: Mapping[Any, Any]
    if isinstance(item, Mapping):
        parts = item
    elif dataclasses.is_dataclass(item):
        parts = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    elif isinstance(item, tuple) and (fields := getattr(item, "_fields", getattr(item, "__match_args__", None))):
        parts = dict(zip(fields, item, strict=False))
    elif isinstance(item, list | tuple):
        parts, name = dict(enumerate(item)), name or "output"
    elif not pytree.tree_is_leaf(item):
        parts, name = dict(enumerate(pytree.tree_leaves(item))), name or "output"
    else:
        if item is not None:
            yield name or "output", item
        return
    for key, part in parts.items():
        yield from _leaves(part, joined(name, key))
