"""Rewrite rules kept by the op that they match."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from mil_lower.graph.core import Node
from mil_lower.graph.op import AnyOp
from mil_lower.graph.rewrite import Replacement

F = TypeVar("F", bound=Callable[..., Replacement])


class RuleTable:
    """A rewrite rule made of smaller ones. Each takes a node's operands, then its attributes as keywords, and returns
    what replaces the node, or None to pass."""

    def __init__(self) -> None:
        self.rules: dict[AnyOp, list[Callable[..., Replacement]]] = defaultdict(list)

    def on(self, *ops: AnyOp) -> Callable[[F], F]:
        def register(rule: F) -> F:
            for op in ops:
                self.rules[op].append(rule)
            return rule

        return register

    def __call__(self, node: Node) -> Replacement:
        for rule in self.rules.get(node.op, ()):
            if (found := rule(*node.operands, **node.attrs)) is not None:
                return found
        return None
