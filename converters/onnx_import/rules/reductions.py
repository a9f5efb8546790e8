"""Reductions."""

from __future__ import annotations

from collections.abc import Callable

from mil_lower.converters.onnx_import.registry import Ints, imports
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.types import BOOL, INT32, as_axes

Reducer = Callable[[Value, tuple[int, ...], bool], Value]


def _extreme(reducer: Reducer) -> Reducer:
    return lambda x, *how: reducer(ops.cast(x, INT32), *how) > 0 if x.dtype == BOOL else reducer(x, *how)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": ops.reduce_sum,
    "ReduceProd": ops.reduce_prod,
    "ReduceMax": _extreme(ops.reduce_max),
    "ReduceMin": _extreme(ops.reduce_min),
    "ReduceMean": lambda x, axes, keepdims: ops.reduce_mean(x, axes, keepdims) if axes else x,
    "ReduceL1": lambda x, *how: ops.reduce_sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.sqrt(ops.reduce_sum(x * x, *how)),
    "ReduceSumSquare": lambda x, *how: ops.reduce_sum(x * x, *how),
    "ReduceLogSum": lambda x, *how: ops.log(ops.reduce_sum(x, *how)),
    "ReduceLogSumExp": lambda x, axes, keepdims: ops.logsumexp(x, axes, keepdims) if axes else x,
}


def _reduction(op_type: str, reducer: Reducer) -> None:
    @imports(op_type)
    def rule(x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        chosen = as_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        return ops.cast(reducer(x, tuple(sorted(chosen)), bool(keepdims)), x.dtype)


for _op_type, _reducer in _REDUCERS.items():
    _reduction(_op_type, _reducer)
