"""Tracing a model that calls `int()` on a flexible size, which would fix that size at the sample's."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch


class _LikeInt(type):
    def __call__(cls, *given: Any) -> Any:
        is_size = len(given) == 1 and isinstance(given[0], torch.SymInt | torch.SymFloat)
        return torch.sym_int(given[0]) if is_size else int(*given)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, int)


@contextmanager
def keeping_sizes_symbolic(model: Any) -> Iterator[None]:
    """In the files of transformers that define the model, `int` then leaves a size as it is."""
    names = {type(part).__module__ for part in model.modules()} | {"transformers.utils.generic"}
    with ExitStack() as stack:
        for name in (name for name in names if name.startswith("transformers.")):
            stack.enter_context(patch.dict(vars(sys.modules[name]), int=_LikeInt("int", (), {})))
        yield
