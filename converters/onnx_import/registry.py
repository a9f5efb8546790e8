"""The table of import rules, and how a node's inputs and attributes reach a rule's parameters.

A rule reads like the op's schema: inputs by position, attributes by name. An input that was an attribute in older
opsets is one parameter that either can fill. The annotations below ask for an input in another form than a Value.
A rule may also take `n_outputs`, `opset`, or the onnx-ir `node`.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from mil_lower.graph import dims
from mil_lower.graph.constants import known
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.tracing import trace_dims
from mil_lower.graph.types import INTEGERS, Array, require_kind

F = TypeVar("F", bound=Callable[..., Any])

Const: TypeAlias = Array  # A constant's numbers.
Ints: TypeAlias = Sequence[int]  # A constant, flattened.
Floats: TypeAlias = Sequence[float]  # A constant, flattened.
Number: TypeAlias = Any  # A constant of one element.
Dims: TypeAlias = Sequence[dims.Dim]  # Integers that may be flexible, or depend on data.
Size: TypeAlias = Any  # One such integer.


@dataclass
class Rule:
    function: Callable[..., Any]
    since: int

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, inputs: Sequence[Any], attrs: Mapping[str, Any], extras: Mapping[str, Any]) -> Any:
        parameters = self.signature.parameters
        extras = {name: extra for name, extra in extras.items() if name != "opset" or name not in attrs}
        if unknown := [name for name in attrs if name not in parameters or name in extras]:
            raise UnsupportedError(f"attribute '{unknown[0]}' is not supported")
        try:
            bound = self.signature.bind(*inputs, **attrs, **{k: v for k, v in extras.items() if k in parameters})
        except TypeError as error:
            raise InvalidError(f"its inputs and attributes do not fit the op: {error}") from None
        for name, given in bound.arguments.items():
            parameter = parameters[name]
            if given is None and "None" not in str(parameter.annotation) and parameter.annotation != "Any":
                if parameter.default is parameter.empty:
                    raise InvalidError(f"input '{name}' is missing")
                bound.arguments[name] = parameter.default
            elif isinstance(given, Value) and (form := _FORMS.get(str(parameter.annotation).removesuffix(" | None"))):
                bound.arguments[name] = form(given, name)
        return self.function(*bound.args, **bound.kwargs)


RULES: dict[tuple[str, str], list[Rule]] = defaultdict(list)


def imports(*op_types: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register the rule for these ops from opset `since` until the next rule takes over."""

    def register(function: F) -> F:
        for op_type in op_types:
            rules = RULES[domain, op_type]
            assert all(rule.since != since for rule in rules), f"{op_type}-{since} has two rules"
            rules.append(Rule(function, since))
        return function

    return register


def rule_for(domain: str, op_type: str, opset: int) -> Rule | None:
    rules = [rule for rule in RULES.get((domain, op_type), ()) if rule.since <= opset]
    return max(rules, key=lambda rule: rule.since, default=None)


def require_constant(value: Value, name: str) -> Array:
    if (array := known(value)) is None:
        raise UnsupportedError(
            f"input '{name}' is computed at run time: make it a constant, or pass --fix for an input"
        )
    return array


def as_dims(value: Value, name: str, low: int = -dims.UNBOUNDED) -> list[dims.Dim]:
    """The integers in a value. Those that depend on data become new symbols, of at least `low`."""
    if not dims.is_static(*value.shape):
        raise UnsupportedError(f"the length of input '{name}' is not known until run time")
    require_kind(value.dtype, INTEGERS, f"input '{name}'")
    return trace_dims(value, low)


def _only(items: Sequence[Any], name: str) -> Any:
    if len(items) != 1:
        raise InvalidError(f"input '{name}' must hold one element, not {len(items)}")
    return items[0]


def _flat(value: Value, name: str) -> Any:
    return require_constant(value, name).ravel().tolist()


_FORMS: dict[str, Callable[[Value, str], Any]] = {
    "Const": require_constant,
    "Ints": _flat,
    "Floats": _flat,
    "Number": lambda value, name: _only(_flat(value, name), name),
    "Dims": as_dims,
    "Size": lambda value, name: _only(as_dims(value, name), name),
}
