"""Pooling over [batch, channels, *space]."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from mil_lower.graph import dims, intervals
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import as_value
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.op import Op
from mil_lower.graph.ops.convolution import Steps, sliding, taps, unfold, window_attrs, window_counts, window_places
from mil_lower.graph.ops.elementwise import sqrt, where
from mil_lower.graph.ops.padding import Widths, pad
from mil_lower.graph.ops.resizing import settled
from mil_lower.graph.ops.shapes import as_shape, full
from mil_lower.graph.scaling import scales
from mil_lower.graph.traits import LINEAR, Role, Traits
from mil_lower.graph.types import FLOATS, Array, Type, require_kind


def _pool(name: str, combine: np.ufunc, fill: float, averages: bool, traits: Traits) -> Op[..., Value]:
    def infer(x: Type, *, kernel: Steps, **window: Any) -> Type:
        require_kind(x.dtype, FLOATS)
        if len(kernel) != len(x.shape) - 2 or min(kernel) < 1:
            raise InvalidError(f"the kernel {list(kernel)} must have a positive size for each axis of space")
        return Type(x.dtype, (*x.shape[:2], *window_counts(x.shape[2:], kernel, **window)))

    def meaning(x: Array, *, kernel: Steps, strides: Steps, pads: Widths, dilations: Steps) -> Any:
        counts = window_counts(x.shape[2:], kernel, strides, pads, dilations)
        x = np.pad(x, ((0, 0), (0, 0), *pads), constant_values=fill)
        total = reduce(combine, (x[index] for _, index in taps(kernel, counts, strides, dilations)))
        return total / dims.product(kernel) if averages else total

    def build(
        x: Value,
        kernel: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        pads: Sequence[Sequence[Dim]] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> Value:
        """Strides default to 1. Padding counts as zeros in an average, and never wins a maximum."""
        window = window_attrs(x, strides, pads, dilations)
        if dims.symbols(window["pads"]):
            x, window = pad(x, [(0, 0), (0, 0), *window["pads"]], fill=fill), window_attrs(x, strides, None, dilations)
        return op.bind(as_value(x), kernel=as_shape(kernel), **window)

    op: Op[..., Value] = Op(name, build, infer, meaning, traits=traits.streaming(partial(sliding, fill=fill)))
    return op


max_pool = _pool("max_pool", np.maximum, -np.inf, averages=False, traits=Traits(Role.PICKS, scales("a -> a")))
average_pool = _pool(
    "average_pool",
    np.add,
    0,
    averages=True,
    traits=Traits(scaling=scales("a -> a"), bounds=lambda node, x: intervals.hull(x, (0, 0))),
)


def _pooled_type(x: Type, *, kernel: Steps, power: float = 1, **window: Any) -> Any:
    return max_pool.infer(x, kernel=kernel, **window)


@composite(FLOATS, infer=_pooled_type, traits=Traits(scaling=scales("a -> a"), bounds=lambda node, x: x))
def average_pool_inside(x: Value, kernel: Steps, strides: Steps, pads: Widths, dilations: Steps) -> Value:
    """The mean of just the elements of each window that are not padding."""
    window: dict[str, Any] = {"strides": strides, "pads": pads, "dilations": dilations}
    shares = average_pool(full((1, 1, *x.shape[2:]), 1, x.dtype), kernel, **window)
    return average_pool(x, kernel, **window) / settled(shares)


def _raised(x: Value, power: float) -> Value:
    return x if power == 1 else x * x if power == 2 else sqrt(x) if power == 0.5 else x**power


@composite(FLOATS, infer=_pooled_type, needs_fp32=True, traits=LINEAR)
def lp_pool(x: Value, power: float, kernel: Steps, strides: Steps, pads: Widths, dilations: Steps) -> Value:
    means = average_pool(_raised(abs(x), power), kernel, strides=strides, pads=pads, dilations=dilations)
    return _raised(means * dims.product(kernel), 1 / power)


@composite(FLOATS, needs_fp32=True, traits=LINEAR)
def global_lp_pool(x: Value, power: float) -> Value:
    return _raised(_raised(abs(x), power).sum(range(2, x.ndim), keepdims=True), 1 / power)


@composite(FLOATS, traits=Traits(scaling=scales("a -> 1")))
def max_pool_places(x: Value, kernel: Steps, strides: Steps, pads: Widths, dilations: Steps) -> Value:
    """Where the first largest element of each window lies in its flattened space, as int32."""
    space, window = x.shape[2:], {"strides": strides, "pads": pads, "dilations": dilations}
    places = window_places(space, kernel, **window)
    windows = unfold(x, places, -np.inf)
    found = where(windows < windows.max(2, keepdims=True), dims.product(space), places).min(2)
    return found.reshape(*x.shape[:2], *window_counts(space, kernel, strides, pads, dilations))


def rounded_up(space: Shape, window: dict[str, Any]) -> dict[str, Any]:
    """A pool's window with the padding at the end that `ceil_mode` stands for (rule B25)."""
    pads = []
    axes = zip(space, *(window[key] for key in ("kernel", "strides", "pads", "dilations")), strict=True)
    for size, count, stride, (before, after), dilation in axes:
        span = dilation * (count - 1) + 1
        most = min(after + stride - 1, span - 1)  # No window may start in the padding at the end.
        unused = (size + before + most - span) % stride if isinstance(size, int) else 0
        pads.append((before, max(most - unused, min(after, most))))
    return window | {"pads": tuple(pads)}


def average_pool_counting(x: Value, window: dict[str, Any], counted: Widths | None) -> Value:
    """An average in which only the `counted` part of the padding adds to the divisor, not what `rounded_up` adds."""
    if counted == window["pads"] or not any(width != 0 for pair in window["pads"] for width in pair):
        return average_pool(x, **window)
    if counted is not None:
        ends = [(before, after, whole) for (before, after), (_, whole) in zip(counted, window["pads"], strict=True)]
        x = pad(x, [(0, 0), (0, 0), *[(before, min(after, whole)) for before, after, whole in ends]])
        window = window | {"pads": [(0, max(whole - after, 0)) for _, after, whole in ends]}
    return average_pool_inside(x, **window)
