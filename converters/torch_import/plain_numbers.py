"""Python's `int`, `float`, `len` and `math.sqrt`, in forms that keep a symbolic number symbolic.

The real ones must return plain numbers, which would fix a flexible size. Ours take their place only in a file whose
code is seen to ask for such a number, and only while it is exported.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

_MOST_PLACES = 100  # Code that is compiled anew in each call would never be done.
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class _Like(type):
    """A class that passes for its base in `isinstance` and in comparisons."""

    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, (cls.__mro__[1], torch.SymInt if issubclass(cls, int) else torch.SymFloat))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__mro__[1]

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])


def _number(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    return (item.long() if item.dtype == torch.bool else item).item()


class _Int(int, metaclass=_Like):
    dtype = np.dtype(int)  # For `dtype=int` in NumPy.

    def __new__(cls, item: Any = 0, *base: Any, **named: Any) -> Any:
        item = _number(item)
        return torch.sym_int(item) if isinstance(item, _SYMBOLIC) else int(item, *base, **named)


class _Float(float, metaclass=_Like):
    dtype = np.dtype(float)

    def __new__(cls, item: Any = 0.0) -> Any:
        item = _number(item)
        return torch.sym_float(item) if isinstance(item, _SYMBOLIC) else float(item)


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else len(item)


def _sqrt(number: Any) -> Any:
    return torch.sym_sqrt(number) if isinstance(number, _SYMBOLIC) else math.sqrt(number)


def _is(name: str, item: Any) -> bool:
    if isinstance(item, torch.SymFloat | torch.Tensor):
        return bool(getattr(torch, name)(item if torch.is_tensor(item) else torch.scalar_tensor(item)))
    return bool(getattr(math, name)(item))


_MATH = {"sqrt": _sqrt, **{name: partial(_is, name) for name in ("isnan", "isinf", "isfinite")}}
STAND_INS: dict[int, Any] = {
    id(int): _Int,
    id(float): _Float,
    id(len): _len,
    id(math): SimpleNamespace(**vars(math) | _MATH),
    **{id(getattr(math, name)): ours for name, ours in _MATH.items()},
}
_MISSING_METHODS: dict[str, Any] = {
    "sqrt": _sqrt,  # Which `np.sqrt` calls.
    "__divmod__": lambda a, b: (a // b, a % b),
    "__rdivmod__": lambda b, a: (a // b, a % b),
}


class PlainNumbers:
    def __init__(self) -> None:
        self._places: list[tuple[dict[str, Any], dict[str, Any]]] = []  # A file's globals, and our forms by name.

    def learn(self, frame: FrameType) -> bool:
        """Whether the frame's code uses a function that is not replaced yet. If so, it will be from the next export."""
        if len(self._places) == _MOST_PLACES:
            return False
        names = frame.f_globals
        meant = {name: names.get(name, getattr(builtins, name, None)) for name in frame.f_code.co_names}
        if ours := {name: STAND_INS[id(item)] for name, item in meant.items() if id(item) in STAND_INS}:
            self._places.append((names, ours))
        return bool(ours)

    @contextmanager
    def replaced(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in _SYMBOLIC:
                stack.enter_context(patch.multiple(kind, create=True, **_MISSING_METHODS))
            for names, ours in self._places:
                for name, item in ours.items():
                    if name in names:
                        stack.callback(names.__setitem__, name, names[name])
                    else:
                        stack.callback(names.pop, name)
                    names[name] = item
            yield
