"""`mil_lower.register_importer`."""

from __future__ import annotations

from collections.abc import Callable

import mil_lower.converters.onnx_import.rules  # noqa: F401
from mil_lower.converters.onnx_import.registry import RULES, F, imports


def register_importer(op_type: str, *, domain: str = "", since: int = 1) -> Callable[[F], F]:
    """Decorate a function that builds an ONNX op from `mil_lower.graph` ops. It replaces any rule from `since` on.

    The function takes the node's inputs as values, by position, and its attributes by name. It returns a value, or a
    tuple of them.
    """

    def register(function: F) -> F:
        RULES[domain, op_type] = [rule for rule in RULES[domain, op_type] if rule.since < since]
        return imports(op_type, domain=domain, since=since)(function)

    return register
