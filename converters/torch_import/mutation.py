"""Ops that write into a tensor.

Most, such as `relu_` or `x += y`, write into a tensor that nothing else looks at, and mean the same as their functional
form. `views.py` rewrites a program that has any other.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import fx

from mil_lower.converters.torch_import.private import OpOverload, memory_of, pytree, schema_of


def writes(target: Any) -> bool:
    return isinstance(target, OpOverload) and schema_of(target).is_mutable


@cache
def functional_form(target: Any) -> Any:
    """`aten.add.Tensor` for `aten.add_.Tensor`. None for an op that has no such form, or does not write."""
    if not writes(target) or target.namespace != "aten":
        return None
    name = target.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    for overload in [getattr(packet, each) for each in packet.overloads()] if packet else ():
        if not writes(overload) and _parameters(overload) == _parameters(target):
            return overload
    return None


def _parameters(op: Any) -> list[tuple[str, str]]:
    """Each parameter's name and type. The first has no name, since some functional forms call it `input`."""
    return [
        (argument.name if index else "", str(argument.type)) for index, argument in enumerate(schema_of(op).arguments)
    ]


def storages(node: fx.Node) -> Iterator[int]:
    for item in pytree.tree_leaves(node.meta.get("val")):
        if isinstance(item, torch.Tensor):
            yield memory_of(item)


def writes_are_private(graph: fx.Graph) -> bool:
    """Whether each write is into memory that the graph made itself, and that no earlier node's result is read from."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        if writes(node.target):
            written = node.args[0] if node.args else None
            if functional_form(node.target) is None or not isinstance(written, fx.Node):
                return False
            if set(storages(node)) != set(storages(written)):  # A saved program forgets what shares memory.
                return False
            for holder in (holder for storage in storages(written) for holder in sharing[storage]):
                if not _makes_or_views(holder) or any(order[user] > order[node] for user in holder.users):
                    return False
        for storage in storages(node):
            sharing.setdefault(storage, []).append(node)
    return True


def _makes_or_views(node: fx.Node) -> bool:
    """False for an input, a buffer, or the result of a subgraph, which may be a view of anything."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return isinstance(source.target, OpOverload)
