"""The tables that say how each op reaches MIL."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from mil_lower.graph.core import Node, Value
from mil_lower.graph.op import AnyOp
from mil_lower.graph.passes.table import RuleTable

F = TypeVar("F", bound=Callable[..., Any])

OLDEST_TARGET = 16
target: ContextVar[int] = ContextVar("target", default=OLDEST_TARGET)  # The iOS version being converted for.


class Lowering(NamedTuple):
    rule: Callable[..., Any]
    when: Callable[..., bool] | None
    since: int


LOWERINGS: dict[AnyOp, list[Lowering]] = defaultdict(list)
TARGET_NEEDS: dict[AnyOp, Callable[..., tuple[int, str] | None]] = {}

# Graph-to-graph rules for the uses of an op that MIL has no sound form of. They run before any lowering rule.
DECOMPOSITIONS = RuleTable()
decomposes = DECOMPOSITIONS.on


def lowers(op: AnyOp, *, when: Callable[..., bool] | None = None, since: int = OLDEST_TARGET) -> Callable[[F], F]:
    """Register a rule, which takes MIL values and the node's attributes, and returns MIL values.

    `when` sees the graph's operands and the attributes. A composite that no rule takes is expanded.
    """

    def register(rule: F) -> F:
        LOWERINGS[op].append(Lowering(rule, when, since))
        return rule

    return register


def needs_target(op: AnyOp) -> Callable[[F], F]:
    """Register a function of a node's operands and attributes that gives the oldest iOS for it, and the reason."""

    def register(need: F) -> F:
        TARGET_NEEDS[op] = need
        return need

    return register


def rule_for(node: Node) -> Callable[..., Any] | None:
    for rule, when, since in LOWERINGS.get(node.op, ()):
        if since <= target.get() and (when is None or when(*node.operands, **node.attrs)):
            return rule
    return None


def is_stored(value: Value) -> bool:
    """Whether MIL will count the value as a constant: it is one, or a compressed form of one."""
    node = value.node
    return value.is_constant or (
        node is not None and not node.op.foldable and bool(node.operands) and all(map(is_stored, node.operands))
    )
