"""The lowering rules and decompositions, one module per op family, and the targets that are made of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mil_lower.graph import dims
from mil_lower.graph.core import nested
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.lowering.rules import (
    activations,
    cache_writes,
    compressed,
    control,
    convolution,
    elementwise,
    indexing,
    linalg,
    normalization,
    padding,
    pooling,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    shapes,
)
from mil_lower.lowering.target import OLDEST_IOS, Target
from mil_lower.workflow.data import SOLE_FUNCTION

FAMILIES = [
    activations.RULES,
    cache_writes.RULES,  # Ahead of the general rules for scatters.
    compressed.RULES,
    control.RULES,
    convolution.RULES,
    elementwise.RULES,
    indexing.RULES,
    linalg.RULES,
    normalization.RULES,
    padding.RULES,
    pooling.RULES,
    random.RULES,
    recurrent.RULES,
    reductions.RULES,
    resizing.RULES,
    sampling.RULES,
    shapes.RULES,
]


def target_for(ios: int | None) -> Target:
    """The target for an iOS version. None means the oldest."""
    return Target.of(ios or OLDEST_IOS, FAMILIES)


def choose_target(graphs: Mapping[str, Graph], asked: int | None) -> Target:
    """The target for the iOS version asked for, or else the oldest that serves a package of these functions."""
    oldest, reason = max(_needs(graphs), default=(OLDEST_IOS, ""))
    if asked is not None and asked < oldest:
        raise UnsupportedError(f"{reason} needs iOS{oldest} (rule A18): pass --target iOS{oldest}, or no target")
    return target_for(asked or oldest)


def _needs(graphs: Mapping[str, Graph]) -> Iterator[tuple[int, str]]:
    by_op = {op: need for family in FAMILIES for op, need in family.needs.items()}
    if list(graphs) != [SOLE_FUNCTION]:
        yield 18, "a package with several functions"
    for graph in graphs.values():
        if graph.states:
            yield 18, "state"
        if sum(any(symbol.choices for symbol in dims.symbols(value.shape)) for value in graph.inputs.values()) > 1:
            yield 18, "more than one input with listed sizes"
        for node in nested(graph.nodes):
            if node.op in by_op and (need := by_op[node.op](*node.operands, **node.attrs)):
                yield need
