"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mil_lower.graph import dims
from mil_lower.graph.constants import Operand, as_value, known
from mil_lower.graph.core import Region, Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.shapes import reshape
from mil_lower.graph.timing import Way, always
from mil_lower.graph.traits import OPAQUE
from mil_lower.graph.types import BOOL, Array, Type

Body = Callable[..., Sequence[Operand] | Value]


def _values(results: Sequence[Operand] | Value) -> list[Value]:
    """Only a list or a tuple is several values: an array is one."""
    return [as_value(result) for result in (results if isinstance(results, list | tuple) else [results])]


def _truth(value: Operand) -> Value:
    flag = as_value(value)
    if flag.dtype != BOOL or flag.size != 1:
        raise InvalidError(f"a condition must be one bool, not {flag.type}")
    return reshape(flag, ())


def _require_alike(first: Sequence[Type], second: Sequence[Value], what: str) -> None:
    pairs = zip(first, second, strict=False)
    if len(first) != len(second) or any(a.dtype != b.dtype or not dims.same_shape(a.shape, b.shape) for a, b in pairs):
        raise UnsupportedError(
            f"{what} must have the same types (rule A17), "
            f"not ({', '.join(map(str, first))}) and ({', '.join(str(value.type) for value in second)})"
        )


def _cond_type(condition: Type, *, then: Region, otherwise: Region) -> list[Type]:
    types = [value.type for value in then.results]
    _require_alike(types, otherwise.results, "the results of both branches")
    return types


@primitive(_cond_type, lambda condition, *, then, otherwise: then() if condition else otherwise(), traits=OPAQUE)
def cond(condition: Operand, then: Body, otherwise: Body) -> tuple[Value, ...]:
    """The results of `then()` or of `otherwise()`. Only the branch taken runs."""
    flag = _truth(condition)
    if (decided := known(flag)) is not None:
        return tuple(_values(then() if decided else otherwise()))
    return cond.apply(flag, then=Region(lambda: _values(then())), otherwise=Region(lambda: _values(otherwise())))


def _while_type(*carried: Type, test: Region, body: Region) -> list[Type]:
    _require_alike(carried, body.results, "a loop's values before and after its body")
    return list(carried)


def _while(*carried: Array, test: Callable[..., Any], body: Callable[..., Any]) -> Sequence[Array]:
    while test(*carried)[0]:
        carried = body(*carried)
    return carried


@primitive(_while_type, _while, traits=OPAQUE.streaming(always(Way.LOOPS)))
def while_loop(test: Callable[..., Operand], body: Body, initial: Sequence[Operand]) -> tuple[Value, ...]:
    """Replace the values by `body(*values)` for as long as `test(*values)` holds."""
    carried = _values(initial)
    types = [value.type for value in carried]
    return while_loop.apply(
        *carried,
        test=Region(lambda *values: [_truth(test(*values))], types),
        body=Region(lambda *values: _values(body(*values)), types),
    )
