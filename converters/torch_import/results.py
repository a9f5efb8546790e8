"""Holding what a rule built to the type that PyTorch recorded for the node."""

from __future__ import annotations

from typing import Any

import torch

from mil_lower.converters.signatures import as_dims
from mil_lower.converters.torch_import.private import formula_of, stated_bounds
from mil_lower.converters.torch_import.tensors import dtype_of
from mil_lower.graph import dims, limits, ops
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Value
from mil_lower.graph.dims import UNBOUNDED, Dim
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.ranges import interval
from mil_lower.graph.types import INT32, DType


def first_dtype(recorded: Any) -> DType | None:
    first = recorded[0] if isinstance(recorded, list | tuple) and recorded else recorded
    return dtype_of(first.dtype) if isinstance(first, torch.Tensor) else None


def conform(built: Any, recorded: Any) -> Any:
    """A tensor gets PyTorch's dtype, and an integer becomes a dim."""
    if isinstance(recorded, list | tuple) and isinstance(built, list | tuple):
        return [conform(ours, theirs) for ours, theirs in zip(built, recorded, strict=True)]
    if isinstance(recorded, torch.SymInt | int) and not isinstance(recorded, bool) and isinstance(built, Value):
        return _as_size(ops.cast(built, INT32) if built.dtype.kind != "i" else built, recorded)
    if not isinstance(recorded, torch.Tensor) or built is None:
        return built
    value = ops.cast(built, dtype_of(recorded.dtype))
    pairs = zip(value.shape, recorded.shape, strict=False)
    if value.ndim != recorded.ndim or any(isinstance(b, int) and not dims.may_equal(a, b) for a, b in pairs):
        raise UnsupportedError(f"its rule gives shape {dims.show(value.shape)}, but PyTorch {list(recorded.shape)}")
    limits.check_axes(value.shape)
    return value


def _as_size(value: Value, recorded: torch.SymInt | int) -> Dim:
    """A number that depends on data keeps the bounds that `torch._check` gave it."""
    (size,) = as_dims(value, "the size")
    if not dims.depends_on_data(size) or isinstance(recorded, int):
        return size
    stated, (low, high) = stated_bounds(recorded, formula_of(recorded)), interval(value)
    return as_dim(value, int(max(stated.lower, low, -UNBOUNDED)), int(min(stated.upper, high, UNBOUNDED)))
