"""A function as a list of steps, so that a cut is a position in that list."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.compressed import compressed_node
from mil_lower.graph.types import BOOL, FLOAT16, FLOAT32, INT32, Array
from mil_lower.graph.weights import Weight
from mil_lower.legalize.empty import may_be_empty

_BLOB_OVERHEAD = 128  # A header, and the padding that aligns the next one.
_MOST_AXES = 5


class State(NamedTuple):
    """The anchor of a state. All steps that touch it must be in one part."""

    name: str


@dataclass(eq=False)
class Step:
    """A node, or the handing over of an output or of a state's new value."""

    needs: Sequence[Value]
    node: Node | None = None
    output: str | None = None
    update: str | None = None
    constants: dict[Hashable, int] = field(default_factory=dict)
    # What ties it to a part in every function alike: its states, and its matrix with the number of earlier uses.
    anchors: list[Hashable] = field(default_factory=list)


def stored_constants(node: Node) -> dict[Hashable, int]:
    """The bytes of each constant among the node's operands, under a key that is equal for equal ones."""
    found: dict[Hashable, int] = {}
    for index, value in enumerate(node.operands):
        if (data := value.data) is not None:
            bits = 8 * value.dtype.itemsize
            if index == 0 and compressed_node(node.outputs[0]):
                bits = node.attrs.get("bits") or int(node.operands[1].shape[-1]).bit_length() - 1
            key = data if isinstance(data, Weight) else (value.type, data.tobytes())
            found[key] = data.size * bits // 8 + (_BLOB_OVERHEAD if data.size > 1 else 0)
    return found


class Schedule:
    """The nodes that follow from a matrix, a state or random numbers. The others are computed again in each part.

    `floating` has the results that need none of the `steps`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self._states = graph, {value: State(name) for name, value in graph.states.items()}
        self._behind: dict[Value, dict[Hashable, int]] = {}  # The constants of each value that is not placed.
        self._uses = Counter[Hashable]()
        self.placed = set(graph.states.values())
        steps = [step for node in graph.nodes if (step := self._step_of(node))]
        results = [Step([value], output=name) for name, value in graph.outputs.items()]
        results += [Step([value], update=name, anchors=[State(name)]) for name, value in graph.updates.items()]
        for step in results:
            step.anchors += [self._states[value] for value in step.needs if value in self._states]
        self.floating = [step for step in results if step.needs[0] not in self.placed]
        self.steps = _in_order([*steps, *(step for step in results if step.needs[0] in self.placed)])

    def _step_of(self, node: Node) -> Step | None:
        constants = {key: size for inner in nested([node]) for key, size in stored_constants(inner).items()}
        for value in node.needs:
            constants |= self._behind.get(value, {})
        if node.is_known:
            self._behind |= dict.fromkeys(node.outputs, constants)
            return None
        anchors: list[Hashable] = [self._states[value] for value in node.needs if value in self._states]
        if matrices := [key for key in constants if isinstance(key, Weight) and max(key.shape) < key.size]:
            largest = max(matrices, key=lambda weight: weight.size)
            anchors.append((largest, self._uses[largest]))
            self._uses[largest] += 1
        if not anchors and self.placed.isdisjoint(node.needs) and all(inner.op.pure for inner in nested([node])):
            self._behind |= dict.fromkeys(node.outputs, constants)
            return None
        self.placed.update(node.outputs)
        return Step(node.needs, node, constants=constants, anchors=anchors)

    def widths(self) -> Array:
        """For each position, the bytes that a cut before it would pass on. Infinite if they cannot be passed."""
        last = {value: at for at, step in enumerate(self.steps) for value in step.needs}
        listed = [s for s in dims.symbols(tuple(value.shape for value in self.graph.inputs.values())) if s.choices]
        cases = [dict(zip(listed, sizes, strict=True)) for sizes in itertools.product(*(s.choices for s in listed))]
        changes = np.zeros((2, len(self.steps) + 2))
        for at, step in enumerate(self.steps):
            for value in step.node.outputs if step.node else ():
                size = math.prod(dims.bounds(dim)[1] for dim in value.shape) * value.dtype.itemsize
                change = (size, 0) if _can_pass(value, cases) else (0, 1)
                changes[:, at + 1] += change
                changes[:, last.get(value, at) + 1] -= change
        sizes, obstacles = changes.cumsum(1)
        return np.where(obstacles > 0, np.inf, sizes)


def _in_order(steps: list[Step]) -> list[Step]:
    """What only reads a state comes as late as it can, and what leads only to a state's new value as early."""
    maker = {value: step for step in steps if step.node for value in step.node.outputs}

    def makers(step: Step) -> Iterator[Step]:
        return (maker[value] for value in step.needs if value in maker)

    weighted = {step for step in steps if any(not isinstance(anchor, State) for anchor in step.anchors)}
    leading = weighted | {step for step in steps if step.output is not None}
    for step in reversed(steps):
        leading.update(makers(step) if step in leading else ())
    place: dict[Step, int] = {}
    for at, step in enumerate(steps):
        if earlier := [place[other] for other in makers(step) if other in place]:
            place[step] = at if step in leading and step.node else max(earlier)
        elif step in weighted:
            place[step] = at
    unplaced = {step for step in steps if step not in place}
    for step in reversed(steps):
        if (here := place.get(step)) is not None:
            place |= {other: min(place.get(other, here), here) for other in makers(step) if other in unplaced}
    # The rest have nothing to do with any matrix, as when a counter advances. They join their state's last use.
    last_use = {anchor: place[step] for step in sorted(place, key=place.__getitem__) for anchor in step.anchors}
    for step in steps:
        after = [*(place[other] for other in makers(step)), *(last_use[a] for a in step.anchors if a in last_use)]
        place.setdefault(step, max(after, default=len(steps)))
    return sorted(steps, key=place.__getitem__)


def _can_pass(value: Value, cases: Sequence[dict[dims.Symbol, int]]) -> bool:
    """`cases` are the combinations of listed sizes, in which an input's shapes must all differ (rule A32)."""
    if value.dtype not in (FLOAT16, FLOAT32, INT32, BOOL) or value.ndim > _MOST_AXES or may_be_empty(value.shape):
        return False
    if any(map(dims.depends_on_data, value.shape)):
        return False
    if len(cases) == 1 or dims.is_static(*value.shape):
        return True
    return len({dims.substitute(value.shape, case) for case in cases}) == len(cases)
