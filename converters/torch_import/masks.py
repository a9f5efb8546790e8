"""Knowing a mask by the code that makes it, so that it can be found both in a trace and in the running module."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mil_lower.converters.torch_import.frames import callers, place_of
from mil_lower.converters.torch_import.origins import is_users
from mil_lower.converters.torch_import.tape import is_mask

Maker = Hashable


class Masks(TorchFunctionMode):
    """Each tensor of bools or integers that the module makes goes through `visit`, which may replace it."""

    def __init__(self, visit: Callable[[Maker, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._visit = visit

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or not is_mask(result):
            return result
        places = (place_of(frame) for frame in callers() if is_users(frame.f_code.co_filename))
        return self._visit((getattr(func, "__name__", ""), *places), result)
