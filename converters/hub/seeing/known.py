"""Exporting a model on one example, of which only the floats may change.

A vision model's Python code reads the numbers in its masks, sizes and token ids, which an export does not know. Here
such tensors stay real, and so does every integer that follows from them, or from the picture before it meets a weight.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mil_lower.converters.torch_import.private import pytree, really_computing

_WRITES = re.compile(r"[a-z_]*[a-z]_|__setitem__|__i(add|sub|mul|truediv|floordiv|and|or)__")


class KnownIntegers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._examples: dict[int, tuple[Tensor, Tensor]] = {}  # Each traced tensor that has a real one, with that.

    def pair(self, traced: Tensor, real: Tensor) -> Tensor:
        self._examples[id(traced)] = traced, real
        return traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        leaves, tree = pytree.tree_flatten((args, kwargs))
        traced = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not is_real(leaf)]
        writes = _WRITES.fullmatch(name) is not None
        if any(id(leaf) not in self._examples for leaf in traced):
            if writes:
                self._examples.pop(id(args[0]), None)
            return _traced(func, name, args, kwargs)
        examples = [self._examples[id(leaf)][1] if id(leaf) in self._examples else leaf for leaf in leaves]
        by_position, by_name = pytree.tree_unflatten(examples, tree)
        with really_computing():
            result = func(*by_position, **by_name)
            reals = pytree.tree_leaves(result)
            floats = [isinstance(real, Tensor) and real.is_floating_point() for real in reals]
        if is_real(args[0]) if writes else not any(floats):
            return result
        if traced:
            found = pytree.tree_leaves(_traced(func, name, args, kwargs))
        else:  # The model may write traced numbers into it.
            found = [real.clone() if is_float else real for real, is_float in zip(reals, floats, strict=True)]
        paired = (self.pair(a, b) if is_float else b for a, b, is_float in zip(found, reals, floats, strict=True))
        return pytree.tree_unflatten(list(paired), pytree.tree_structure(result))


def is_real(item: Any) -> bool:
    return type(item) is Tensor


def _traced(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """With numbers for real sizes, and no real mask as an index, since the export would not know what those hold."""
    if name in ("__getitem__", "__setitem__"):
        x, index, *value = args
        parts = index if isinstance(index, tuple) else (index,)
        if _is_full(parts[0]) and all(isinstance(part, slice) and part == slice(None) for part in parts[1:]):
            rest = x.shape[parts[0].ndim :]
            if not value:
                return x.reshape(-1, *rest)
            if isinstance(value[0], Tensor) and value[0].numel() == x.numel():
                x.copy_(value[0].reshape(x.shape))
                return None
        parts = tuple(slice(*map(_number, (p.start, p.stop, p.step))) if isinstance(p, slice) else p for p in parts)
        with really_computing():
            index = tuple(one for part in parts for one in (part.nonzero(as_tuple=True) if _is_mask(part) else [part]))
        args = (x, index, *value)
    elif name == "masked_scatter" and len(args) == 3 and _is_full(args[1]) and args[2].numel() == args[0].numel():
        return args[2].reshape(args[0].shape)
    rest, kwargs = pytree.tree_map(_number, (args[1:], kwargs))
    return func(*args[:1], *rest, **kwargs)


def _is_mask(item: Any) -> bool:
    return is_real(item) and item.dtype == torch.bool and item.ndim > 0


def _is_full(item: Any) -> bool:
    with really_computing():
        return _is_mask(item) and bool(item.all())


def _number(item: Any) -> Any:
    with really_computing():
        return item.item() if is_real(item) and not item.ndim and item.dtype in (torch.int32, torch.int64) else item
