"""How large the values of a model were seen to be, and which nodes that puts out of fp16's reach."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array
from mil_lower.precision.halving import peak
from mil_lower.precision.plan import Plan, floats

LARGEST_SUM = 2.0**15  # On the Neural Engine (rule N5). For other ops it leaves a factor of 2 for inputs not seen.
_SAMPLED = 256


class Range(NamedTuple):
    peak: float = 0.0  # The largest finite magnitude.
    typical: float = math.inf  # The median magnitude of what is not zero, in the ordinary probe where it is least.

    def join(self, other: Range) -> Range:
        return Range(max(self.peak, other.peak), min(self.typical, other.typical))


def range_of(array: Array, *, is_logit: bool = False, is_ordinary: bool = True) -> Range:
    """The range of an array. For logits only the positive elements count, since all very negative ones are alike."""
    top = float(np.nan_to_num(array.max(initial=0), posinf=0)) if is_logit else peak(array)
    if not is_ordinary or is_logit or not top:
        return Range(top)
    # A step that is prime to the row's length reaches every column.
    step = array.size // _SAMPLED + 1
    while math.gcd(step, array.size) > 1:
        step += 1
    sizes = np.abs(array.flat[::step])
    sizes = np.sort(sizes[sizes > 0])
    return Range(top, min(float(sizes[sizes.size // 2]), top) if sizes.size else top)


class NodeKeys:
    """Gives a node or a value a key that its counterparts in the model's other functions share.

    What is learned from running one function, such as `prefill`, then applies to those that were not run.
    """

    def __init__(self, graphs: Mapping[str, Graph]) -> None:
        self._keys: dict[Node | Value, Hashable] = {}
        for graph in graphs.values():
            self._keys |= {value: name for name, value in graph.inputs.items()}
            seen: Counter[Hashable] = Counter()
            for node in nested(graph.nodes):
                seen[node.origin, node.op] += 1
                self._keys[node] = key = node.origin, node.op, seen[node.origin, node.op]
                self._keys |= {value: (key, index) for index, value in enumerate(node.outputs)}

    def __call__(self, item: Node | Value) -> Hashable:
        return self._keys.get(item, item)


def out_of_range(nodes: Sequence[Node], plan: Plan, ranges: Mapping[Value, Range]) -> Iterator[tuple[Node, float]]:
    """The nodes that the plan leaves in fp16 although they read or make a larger value, and how large that is."""
    for node in nested(nodes):
        if node not in plan.fp32 and not node.regions:
            read = [value for index, value in enumerate(node.operands) if (node, index) not in plan.limits]
            largest = max((ranges[v].peak for v in floats((*read, *node.outputs)) if v in ranges), default=0)
            if largest >= LARGEST_SUM:
                yield node, largest
