"""Floats that must be exact (rule B22): counts, which fp16 holds only up to 2048, and what decides a step or phase."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.ops.resizing import resize
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Role
from mil_lower.graph.types import FLOAT16
from mil_lower.precision.halving import LARGEST
from mil_lower.precision.magnitudes import Estimate, Magnitudes
from mil_lower.precision.plan import EXACT, floats, is_weight


def continues_a_count(node: Node, result: Estimate, kept: Mapping[Node, str]) -> bool:
    """Whether the node makes floats of integers, or computes with nothing but such floats and constants."""
    if node.op is ops.cast and node.operands[0].dtype.kind in "iu" and node.operands[0].dtype.itemsize > 1:
        return not result.fixed
    after_count = any(kept.get(value.node) == EXACT for value in floats(node.operands) if value.node)
    return node.has(Role.COUNTS) or (result.counted and after_count and not node.has(Role.CONTRACTS))


def feeding_decisions(nodes: Sequence[Node], readers: Readers, magnitudes: Magnitudes) -> Iterator[Node]:
    """The nodes that lead to a step or a phase, if that starts from counts, running sums or the inputs themselves.

    A decision on what came out of a layer with weights is left alone: fp16's rounding is in that already.
    """
    wanted: set[Value] = set()
    for node in reversed(nodes):
        data = floats(node.operands)
        if node.regions:
            if wanted.intersection(node.outputs):
                wanted.update(data, *(floats(region.results) for region in node.regions))
            if node.op is ops.while_loop:
                wanted.update(_loop_counters(node, readers))
            continue
        found = [magnitudes.recorded(value) for value in data]
        decides = node.has(Role.STEPS | Role.PERIODIC) or (node.op is ops.cast and node.output.dtype.kind in "iub")
        decides = decides and not (node.outputs[0].dtype.kind == "b" and all(map(_is_half, data)))
        if decides and found and (any(e.indexed for e in found) or not any(e.learned for e in found)):
            keep = True
        else:
            learned = magnitudes.recorded(node.outputs[0]).learned
            cheap = node.op.elementwise or node.op.moves or node.has(Role.SUMS) or node.op is resize
            keep = not wanted.isdisjoint(node.outputs) and (cheap or not learned) and not _is_embedding(node)
        if keep:
            wanted.update(data)
            yield node


def _is_half(value: Value) -> bool:
    """Whether it only holds copies of numbers that fp16 has, as of a state. Comparing them is exact in fp16 too."""
    stack = [value]
    while stack:
        if (node := (top := stack.pop()).node) and (node.op.moves or node.op is ops.cast) and "fill" not in node.attrs:
            stack += node.operands[: node.op.indices]
        elif isinstance(top.data, np.ndarray) and top.dtype.kind == "f":
            if not np.array_equal(top.data, top.data.clip(-LARGEST, LARGEST).astype(FLOAT16)):
                return False
        elif node or top.dtype != FLOAT16:
            return False
    return True


def coordinate_nodes(nodes: Sequence[Node], magnitudes: Magnitudes) -> Iterator[Node]:
    """The nodes that read coordinates, and those that make them from grids, offsets and inputs.

    fp16 cannot tell neighbouring pixels apart beyond 2048, and is a quarter of a pixel off from 512.
    """
    wanted: set[Value] = set()
    for node in reversed(nodes):
        if (coordinates := node.op.traits.coordinates) and (positions := coordinates(node)):
            wanted.update(node.operands[index] for index in positions)
            yield node
        elif not wanted.isdisjoint(node.outputs) and (node.op.moves or node.op.elementwise):
            found = [magnitudes.recorded(value) for value in floats(node.operands)]
            if node.op.moves or not all(each.learned and not each.indexed for each in found):
                wanted.update(floats(node.operands))
                yield node


def _loop_counters(loop: Node, readers: Readers) -> Iterator[Value]:
    """The first and next value of each float that may be a loop's counter. In fp16 it would stall at 2048."""
    test, body = loop.regions
    for parameter, *ends in zip(test.parameters, body.results, loop.operands, strict=True):
        if readers.of(parameter) or parameter.size == 1:
            yield from floats(ends)


def _is_embedding(node: Node) -> bool:
    """Whether the node looks up a table so large that keeping it in fp32 would double the package."""
    return node.op.indices == 1 and is_weight(node.operands[0]) and bool(node.operands[0].size > 2**20)
