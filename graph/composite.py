"""Composites: ops whose definition is a formula over other ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import mil_lower.graph as g
from mil_lower.graph import dims
from mil_lower.graph.constants import as_value
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.op import Op, R
from mil_lower.graph.readers import Readers
from mil_lower.graph.types import Array, Type, as_axis, require_kind


def composite(
    kinds: str | None = None,
    *,
    infer: Callable[..., Any] | None = None,
    meaning: Callable[..., Any] | None = None,
    **options: Any,
) -> Callable[[Callable[..., R]], Op[..., R]]:
    """Define an op by its body.

    Parameters annotated `Value` are the operands: they come first, and optional ones may only be left off the end.
    The rest are attributes; one named `axis` is made non-negative against the first operand. With `kinds`, operands
    are brought to one dtype, which must be of those kinds. The type rule and the meaning come from the body, unless
    `infer` or `meaning` gives a quicker one.
    """

    def define(body: Callable[..., R]) -> Op[..., R]:
        signature = inspect.signature(body)
        names = [name for name, p in signature.parameters.items() if "Value" in str(p.annotation)]

        @wraps(body)
        def build(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise InvalidError(f"{op.name}: {error}") from None
            bound.apply_defaults()
            given = [bound.arguments.pop(name) for name in names]
            while given and given[-1] is None:
                given.pop()
            if missing := [name for name, operand in zip(names, given, strict=False) if operand is None]:
                raise InvalidError(f"{op.name} needs its operand '{missing[0]}'")
            if len(given) < len(names) and signature.parameters[names[len(given)]].default is not None:
                raise InvalidError(f"{op.name} needs its operand '{names[len(given)]}'")
            operands = g.ops.unify(*given, kinds=kinds) if kinds else [as_value(operand) for operand in given]
            attrs = {name: _frozen(attr) for name, attr in bound.arguments.items()}
            if computed := [name for name, attr in attrs.items() if isinstance(attr, Value)]:
                raise InvalidError(f"the '{computed[0]}' of {op.name} must be given in Python, not as a value")
            if "axis" in attrs:
                attrs["axis"] = as_axis(attrs["axis"], operands[0].ndim)
            results = op.apply(*operands, **attrs)
            return results[0] if signature.return_annotation == "Value" else results

        @dims.cached
        def trace(*types: Type, **attrs: Any) -> tuple[list[Value], list[Value]]:
            parameters = [Value(type) for type in types]
            return parameters, _listed(body(*parameters, **attrs))

        def infer_types(*types: Type, **attrs: Any) -> Any:
            if kinds:
                require_kind(types[0].dtype, kinds)
            return infer(*types, **attrs) if infer else [value.type for value in trace(*types, **attrs)[1]]

        @dims.cached
        def plan(*types: Type, **attrs: Any) -> tuple[list[Value], list[Value], Readers]:
            parameters, results = trace(*types, **attrs)
            return parameters, results, Readers(results)

        def evaluate(*arrays: Array, **attrs: Any) -> list[Array]:
            parameters, results, readers = plan(*[Type(array.dtype, array.shape) for array in arrays], **attrs)
            evaluator = Evaluator(dict(zip(parameters, arrays, strict=True)))
            for _ in evaluator.steps(readers):
                pass
            return [evaluator[value] for value in results]

        op: Op[..., R] = Op(body.__name__, build, infer_types, meaning or evaluate, body, **options)
        return op

    return define


def expand(node: Node) -> list[Value]:
    """A composite node's formula, on that node's operands."""
    assert node.op.body is not None, f"{node.op.name} is a primitive"
    return _listed(node.op.body(*node.operands, **node.attrs))


def _listed(results: Any) -> list[Value]:
    return [results] if isinstance(results, Value) else list(results)


def _frozen(attr: Any) -> Any:
    attr = attr.tolist() if hasattr(attr, "tolist") else attr
    return tuple(map(_frozen, attr)) if isinstance(attr, list | tuple | range) else attr
