"""Branches, loops, and blocks that only change a mode of PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.rules.operands import Scalar, typed
from mil_lower.graph import ops
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Value
from mil_lower.graph.ops.recurrent import MOST_UNROLLED_STEPS
from mil_lower.graph.types import BOOL, INT32, INT64

RULES = ImportRules()

Body = Callable[..., list[Any]]


def _tensors(items: Sequence[Any]) -> list[Value]:
    return [item if isinstance(item, Value) else typed(item, INT64) for item in items]


@RULES.imports("cond", namespace="higher_order")
def cond(pred: Scalar, true_fn: Body, false_fn: Body, operands: Sequence[Any]) -> tuple[Value, ...]:
    return ops.cond(typed(pred, BOOL), lambda: _tensors(true_fn(*operands)), lambda: _tensors(false_fn(*operands)))


@RULES.imports("while_loop", namespace="higher_order")
def while_loop(
    cond_fn: Body, body_fn: Body, carried_inputs: Sequence[Any], additional_inputs: Sequence[Any]
) -> tuple[Value, ...]:
    def arguments(values: Sequence[Value]) -> list[Any]:
        """A Python integer is carried as a tensor."""
        pairs = zip(values, carried_inputs, strict=True)
        return [*(value if isinstance(first, Value) else as_dim(value) for value, first in pairs), *additional_inputs]

    return ops.while_loop(
        lambda *values: cond_fn(*arguments(values))[0],
        lambda *values: _tensors(body_fn(*arguments(values))),
        _tensors(carried_inputs),
    )


def _looped(
    step: Callable[[list[Value], list[Value]], list[Any]], initial: Sequence[Value], xs: Sequence[Value]
) -> list[Value]:
    """`step` takes the carried values and a row of each of `xs`. It gives new ones, and then rows to be stacked."""
    length, count = xs[0].shape[0], len(initial)
    if isinstance(length, int) and 0 < length <= MOST_UNROLLED_STEPS:
        carried = list(initial)
        rows: list[list[Value]] = []
        for time in range(length):
            found = step(carried, [x[time] for x in xs])
            carried, rows = found[:count], [*rows, found[count:]]
        return [*carried, *(ops.stack(column) for column in zip(*rows, strict=True))]

    def body(time: Value, *values: Value) -> list[Value]:
        found = step(list(values[:count]), [ops.take(x, time, wraps=False)[0] for x in xs])
        pairs = zip(values[count:], found[count:], strict=True)
        return [time + 1, *found[:count], *(ops.scatter_nd(y, time[None], row[None], wraps=False) for y, row in pairs)]

    blanks = [ops.zeros((length, *row.shape), row.dtype) for row in step(list(initial), [x[0] for x in xs])[count:]]
    return list(ops.while_loop(lambda time, *_: time < length, body, [ops.zeros(1, INT32), *initial, *blanks])[1:])


@RULES.imports("scan", namespace="higher_order")
def scan(combine_fn: Body, init: Sequence[Value], xs: Sequence[Value], others: Sequence[Any]) -> list[Value]:
    return _looped(lambda carried, rows: combine_fn(*carried, *rows, *others), init, xs)


@RULES.imports("map_impl", namespace="higher_order")
def map_rows(function: Body, xs: Sequence[Value], others: Sequence[Any]) -> list[Value]:
    return _looped(lambda _, rows: function(*rows, *others), [], xs)


@RULES.imports("wrap_with_set_grad_enabled", namespace="higher_order")
def with_gradients(enabled: bool, body: Body, *operands: Any) -> list[Any]:
    return body(*operands)


@RULES.imports("wrap_with_autocast", namespace="higher_order")
def with_autocast(
    device_type: str, dtype: Any, enabled: bool, cache_enabled: Any, body: Body, *operands: Any
) -> list[Any]:
    return body(*operands)
