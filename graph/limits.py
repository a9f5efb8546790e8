"""The limits on a model's size. They lie above what real models have, so that a wrong file fails at once."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Value, located
from mil_lower.graph.errors import UnsupportedError

MOST_NODES = 250_000  # With functions inlined and loops unrolled.
MOST_NESTING = 30  # Of branches, loops and function calls. Protobuf itself reads little more.
MOST_AXES = 32
MOST_ELEMENTS = 2**31 - 1  # In one tensor of the package. MIL's sizes and indices are int32.
MOST_COMPUTED = 2**28  # Elements in a tensor that is computed during conversion from smaller constants.


def check_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise UnsupportedError(f"it has more than the limit of {MOST_NODES:,} nodes: split the model")


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise UnsupportedError(f"its branches, loops and functions nest deeper than the limit of {MOST_NESTING}")


def check_axes(shape: dims.Shape) -> None:
    """Refuses too many axes, or one too long. It suits a tensor that is never held whole, such as tiled scores."""
    if len(shape) > MOST_AXES:
        raise UnsupportedError(f"a tensor has {len(shape)} axes, over the limit of {MOST_AXES}")
    if any(isinstance(size, int) and size > MOST_ELEMENTS for size in shape):
        check_tensor(tuple(size or 1 for size in shape))


def check_tensor(shape: dims.Shape, what: str = "a tensor", most: int = MOST_ELEMENTS) -> None:
    """Refuses a tensor with too many axes or elements. A flexible dim counts at its smallest."""
    if len(shape) > MOST_AXES:
        raise UnsupportedError(f"{what} has {len(shape)} axes, over the limit of {MOST_AXES}")
    if (count := math.prod(max(dims.bounds(size)[0], 0) for size in shape)) > most:
        raise UnsupportedError(f"{what} of shape {dims.show(shape)} has {count:,} elements, over the limit of {most:,}")


def check_structure(nodes: Iterable[Node]) -> None:
    """Refuses too many nodes, or too deep a nesting. It does not recurse, so it can run before code that does."""
    count, depth, level = 0, 0, list(nodes)
    while level:
        check_nodes(count := count + len(level))
        check_nesting(depth)
        depth, level = depth + 1, [inner for node in level for region in node.regions for inner in region.nodes]


def check_tensors(nodes: Iterable[Node], parameters: Iterable[Value] = ()) -> None:
    """Checks the size of the inputs and of every node's results, since a back end may evaluate constant ones."""
    for value in parameters:
        check_tensor(value.shape, f"'{value.name}'")
    known: set[Value] = set()
    for node in nodes:
        with located(node.origin):
            for value in node.outputs:
                check_tensor(value.shape)
        if node.op.pure and not node.symbols and all(value.is_constant or value in known for value in node.needs):
            known.update(node.outputs)
            check_computable([node])


def check_computable(nodes: Iterable[Node]) -> None:
    """Refuses to evaluate constants that are too large: a few bytes in a file can ask for any amount of memory."""
    for node in nodes:
        stored = sum(value.size for value in node.operands if dims.is_static(*value.shape))
        with located(node.origin):
            for value in node.outputs:
                check_tensor(value.shape, "a computed constant", max(MOST_COMPUTED, min(stored, MOST_ELEMENTS)))
