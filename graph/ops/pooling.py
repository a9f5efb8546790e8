"""Pooling over [batch, channels, *space]."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.op import Op
from mil_lower.graph.ops.convolution import Steps, taps, window_attrs, window_counts
from mil_lower.graph.ops.padding import Widths, pad
from mil_lower.graph.ops.shapes import as_shape
from mil_lower.graph.types import FLOATS, Array, Type, require_kind


def _pool(name: str, combine: np.ufunc, fill: float, averages: bool) -> Op[..., Value]:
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
        return op.bind(x, kernel=as_shape(kernel), **window)

    op: Op[..., Value] = Op(name, build, infer, meaning)
    return op


max_pool = _pool("max_pool", np.maximum, -np.inf, averages=False)
average_pool = _pool("average_pool", np.add, 0, averages=True)
