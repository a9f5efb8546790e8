"""A condition on sizes as a dim that is 1 where it holds and 0 elsewhere, so that a package can test it."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from mil_lower.converters.torch_import.conditions import Condition, Ranges
from mil_lower.graph import dims, ops
from mil_lower.graph.dims import Dim, Symbol
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.tracing import COMPARISONS

_MOST_TRIED, _MOST_CHANGES = 2**20, 8
_less = COMPARISONS[ops.less]
_STEPS: dict[Any, Callable[..., Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: dims.floor_div,
    ast.Mod: lambda a, b: a - b * dims.floor_div(a, b),
    ast.USub: operator.neg,
    ast.Not: lambda a: 1 - a,
    ast.And: dims.minimum,
    ast.Or: dims.maximum,
    ast.Eq: COMPARISONS[ops.equal],
    ast.NotEq: COMPARISONS[ops.not_equal],
    ast.Lt: _less,
    ast.LtE: COMPARISONS[ops.less_equal],
    ast.Gt: lambda a, b: _less(b, a),
    ast.GtE: lambda a, b: _less(b, a + 1),
    "min": dims.minimum,
    "max": dims.maximum,
}


def truth_of(condition: Condition, ranges: Ranges) -> Dim:
    try:
        return _formula(ast.parse(condition.source, mode="eval").body, condition.symbols)
    except KeyError:
        pass
    # Floats would round otherwise in a package, so find the sizes at which the answer changes.
    symbol, *others = condition.symbols
    if not others and len(sizes := ranges[symbol]) <= _MOST_TRIED:
        answers = [int(condition.holds(size)) for size in sizes]
        changes = [(size, b - a) for size, a, b in zip(sizes[1:], answers, answers[1:], strict=False) if a != b]
        if len(changes) <= _MOST_CHANGES:
            return dims.normalize(answers[0] + sum(step * _less(size - 1, symbol) for size, step in changes))
    raise UnsupportedError(f"a package cannot test {condition}: write it with integers")


def _formula(node: ast.AST, symbols: Sequence[Symbol]) -> Dim:
    """Raises a KeyError for anything but arithmetic on integers."""
    step: Any
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return symbols[int(name[1:])]
        case ast.UnaryOp(sign, operand):
            return dims.normalize(_STEPS[type(sign)](_formula(operand, symbols)))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            step, parts = type(sign), [left, right]
        case ast.BoolOp(sign, parts):
            step = type(sign)
        case ast.Call(ast.Name(step), parts):
            pass
        case _:
            raise KeyError(node)
    combine = _STEPS[step]
    return reduce(lambda a, b: dims.normalize(combine(a, b)), [_formula(part, symbols) for part in parts])
