"""The nodes that stay in fp32, grouped for people to read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mil_lower.graph import dims
from mil_lower.graph.core import Node
from mil_lower.graph.dims import Dim
from mil_lower.legalize.magnitudes import PRODUCTS, only_moves


@dataclass(frozen=True)
class Fp32Region:
    """Connected nodes that are computed in fp32."""

    nodes: tuple[str, ...]  # The source's, in order.
    reasons: tuple[str, ...]
    macs: int  # Multiply-accumulates, at the largest sizes.

    def __str__(self) -> str:
        span = self.nodes[0] if len(self.nodes) == 1 else f"{self.nodes[0]} to {self.nodes[-1]}"
        return f"{span}{f' ({len(self.nodes)} nodes)' * (len(self.nodes) > 2)}: {'; '.join(self.reasons)}"


def connected_regions(reasons: Mapping[Node, str]) -> list[Fp32Region]:
    leaders = {node: node for node in sorted(reasons, key=lambda node: node.serial)}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in leaders:
        for value in node.operands:
            if value.node in leaders:
                leaders[leader(node)] = leader(value.node)
    groups: dict[Node, list[Node]] = {}
    for node in leaders:
        groups.setdefault(leader(node), []).append(node)
    return [
        Fp32Region(
            tuple(dict.fromkeys(str(node.origin or node.op.name) for node in group)),
            tuple(dict.fromkeys(reasons[node] for node in group)),
            sum(map(multiply_accumulates, group)),
        )
        for group in groups.values()
        if not all(only_moves(node) or node.op.name == "cast" for node in group)
    ]


def multiply_accumulates(node: Node) -> int:
    name, shapes = node.op.name, [value.shape for value in node.operands]
    if name not in PRODUCTS:
        return 0
    result = node.outputs[0].shape
    if name in ("matmul", "linear"):
        return most(*result, shapes[0][-2 if node.attrs.get("transpose_x") else -1])
    if name == "attend":
        return most(*result[:-1], shapes[1][-2], shapes[0][-1] + result[-1])
    if name in ("conv", "conv_transpose"):
        return most(*(result if name == "conv" else shapes[0]), *shapes[1][1:])
    return most(*shapes[0][:-1]) * sum(most(*value.shape) for value in node.operands[1:] if value.is_constant)


def most(*sizes: Dim) -> int:
    """The largest that a product of dims can be."""
    return math.prod(int(dims.bounds(size)[1]) for size in sizes)
