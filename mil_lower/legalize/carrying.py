"""Changing how values are represented as they pass through branches and loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.rewrite import inline


def carry_as(
    node: Node, pack: Callable[[Value], Sequence[Value]], unpack: Callable[[Sequence[Value], Value], Value]
) -> list[Value]:
    """Rebuild a `cond` or `while_loop` to carry `pack(value)` in place of each value.

    `unpack` takes those parts and the node's old result, for its type, and makes the value again.
    """
    counts = [len(pack(value)) for value in node.outputs]

    def packed(values: Sequence[Value]) -> list[Value]:
        return [part for value in values for part in pack(value)]

    def unpacked(parts: Sequence[Value]) -> list[Value]:
        rest = iter(parts)
        return [unpack(list(itertools.islice(rest, n)), old) for n, old in zip(counts, node.outputs, strict=True)]

    if node.op is ops.cond:
        then, otherwise = node.regions
        return unpacked(ops.cond(node.operands[0], lambda: packed(inline(then)), lambda: packed(inline(otherwise))))
    test, body = node.regions
    return unpacked(
        ops.while_loop(
            lambda *parts: inline(test, *unpacked(parts))[0],
            lambda *parts: packed(inline(body, *unpacked(parts))),
            packed(node.operands),
        )
    )
