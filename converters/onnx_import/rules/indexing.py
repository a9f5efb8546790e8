"""Slices, gathers and scatters."""

from __future__ import annotations

from mil_lower.converters.onnx_import.registry import Dims, Ints, imports
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError


@imports("Slice")
def slice_(x: Value, starts: Dims, ends: Dims, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise InvalidError("starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = ops.slice_axis(x, axis, start, end, step)
    return x


@imports("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)
