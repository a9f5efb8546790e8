"""Knowing a tensor by the code that makes it, so that it can be found both in a trace and in the running module."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mil_lower.converters.torch_import.frames import callers, place_of
from mil_lower.converters.torch_import.origins import is_users

Maker = Hashable  # An input is its own maker, by its name.


def call_of(func: Any) -> tuple[Any, ...]:
    """The function that is being called, with the lines that lead to it."""
    places = (place_of(frame) for frame in callers() if is_users(frame.f_code.co_filename))
    return getattr(func, "__name__", ""), *places


class Makers(TorchFunctionMode):
    """Each tensor that the module makes goes through `visit`, which may replace it."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def visit(self, maker: Maker, tensor: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In the body of a `torch.cond`.
            return func(*args, **(kwargs or {}))
        result = self.call(func, args, kwargs or {})
        if isinstance(result, torch.Tensor):
            found = self.visit(call := call_of(func), result)
            is_in_place = call[0].endswith("_") and not call[0].endswith("__")
            return result.copy_(found) if is_in_place and found is not result else found
        if isinstance(result, tuple) and result and all(isinstance(item, torch.Tensor) for item in result):
            call = call_of(func)
            items = [self.visit((call, index), item) for index, item in enumerate(result)]
            return result if all(map(operator.is_, items, result)) else type(result)(items)
        return result
