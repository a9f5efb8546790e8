"""Giving each memory the form that a package can hold: fp16, and written as rule N16 allows.

Each stays a state of its own, also if the host is to hold it. `packing` joins them once the model has been cut.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mil_lower.converters.remembering import KEYS, RECURRENT, SOURCE, VALUES, role_and_layer
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, constant
from mil_lower.graph.core import Node, Origin, Value, located
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.passes import simplify_algebra
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.rewrite import Rewriter
from mil_lower.graph.types import FLOAT16, FLOAT32, INT32, with_dim
from mil_lower.memories.windows import is_causal, name_windows, views_of, windows_of
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import IDS, POSITION, Generate, Ring

NEXT_POSITION = "next_position"  # The output of a function that would have none, which Core ML does not allow.
ALIGNMENT = 32
# By role, the output that the host stores. Beside an encoder's memories, keys and values share one.
_OUTPUTS = {KEYS: "new_keys", VALUES: "new_values", SOURCE: "cross_cache", RECURRENT: "new_recurrent_state"}


def lay_out(graphs: Mapping[str, Graph], workflow: Workflow, cache: str | None) -> tuple[dict[str, Graph], Workflow]:
    """The host holds the recurrent memories (rule N28), and with `cache="io"` all of them."""
    if not workflow.memories or (stage := workflow.generate) is None:
        if cache is not None:
            raise InvalidError("--cache is for language-model checkpoints. For this model's state, see --state")
        return dict(graphs), workflow
    graphs = name_windows({name: simplify_algebra(graph) for name, graph in graphs.items()}, workflow)
    roles = {name: role_and_layer(name)[0] for name in workflow.memories}
    outputs = _OUTPUTS | dict.fromkeys((KEYS, VALUES), "new_rows") if SOURCE in roles.values() else _OUTPUTS
    windows, rings, memories = {} if cache == "io" else windows_of(graphs, workflow), dict[str, int](), {}
    for name, memory in workflow.memories.items():
        memories[name] = replace(
            memory, output=outputs[roles[name]] if cache == "io" or roles[name] == RECURRENT else None
        )
        slots = dims.ceil_div(windows.get(name, stage.context) + stage.widest - 1, ALIGNMENT) * ALIGNMENT
        if (room := slots + 2 * _margin(stage)) <= stage.context - stage.chunk:
            rings[name], memories[name] = slots, replace(memory, shape=list(with_dim(tuple(memory.shape), 2, room)))
    laid_out = replace(workflow, memories=memories)
    if rings:
        ring = Ring(min(rings.values()), min(slots - windows[name] + 1 for name, slots in rings.items()))
        laid_out = laid_out.with_stages(lambda one: replace(one, ring=ring) if isinstance(one, Generate) else one)
    new = {name: _Layout(graph, laid_out, rings).graph for name, graph in graphs.items() if graph.states}
    return graphs | {name: after_pass("lay_out", graph) for name, graph in new.items()}, laid_out


def passed_slots(stage: Generate, function: str) -> int:
    """How many slots of a memory the host passes to a function."""
    return stage.function(function).reach or stage.context


def padded(x: Value, shape: Shape) -> Value:
    """With zeros at the end of each axis."""
    return x if x.shape == shape else ops.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def _margin(stage: Generate) -> int:
    """The spare slots on each side of a ring. A chunk that wraps around is written twice, and spills into them."""
    return stage.widest if stage.widest > 1 else 0


class _Layout:
    """Builds `graph`, one function. `rings` has the slots of each memory that keeps only a sliding window."""

    def __init__(self, old: Graph, workflow: Workflow, rings: Mapping[str, int]) -> None:
        assert workflow.generate is not None
        self._memories, self._stage, self._rings = workflow.memories, workflow.generate, rings
        self.graph = graph = Graph(old.name)
        graph.inputs = dict(old.inputs)
        for name, memory in self._memories.items():
            graph.state(name, FLOAT16, memory.shape)
        self._views = views_of(old, workflow)
        self._wholes = {value: name for name, value in old.states.items() if not self._memories[name].appends}
        self._recalled: dict[str, Value] = {}
        self._new: dict[str, Value] = {}  # What the call appends to each memory, in fp16.
        self._masks: dict[tuple[int | None, int | None], Value] = {}
        self._ring_starts: dict[int, list[dims.Dim]] = {}
        self._start: dims.Dim = 0
        results = Rewriter(apply=self._apply).run(old.results)
        graph.outputs = dict(zip(old.outputs, results, strict=False))
        for name, new in zip(old.updates, results[len(old.outputs) :], strict=True):
            if not self._memories[name].appends:
                with located(Origin("Cache", f"{name}.write")):
                    graph.update(name, ops.cast(new, FLOAT16))
        if not graph.outputs:
            with located(Origin("Add", NEXT_POSITION)):
                reads = POSITION in graph.inputs
                after = graph.inputs[POSITION] + graph.inputs[IDS].shape[1] if reads else constant([0], INT32)
                graph.output(NEXT_POSITION, after)

    def _apply(self, node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        if name := self._views.get(node.outputs[0]):
            if node.op is ops.update_slice:
                self._start = attrs["starts"][2]
                with located(Origin("Cache", f"{name}.write")):
                    self._append(name, ops.cast(operands[1], FLOAT16))
            with located(Origin("Cache", f"{name}.read")):
                return [ops.cast(self._view(name, node.output.shape), FLOAT32)]
        if is_causal(node) and all(value in self._views for value in node.operands[1:3]):
            names = [self._views[value] for value in node.operands[1:3]]
            if self._memories[names[0]].output:
                keys, values = map(self._given_and_new, names)
                return [self._attend(operands[0], keys, values, attrs, None)]
            if self._wraps(names[0]):
                return [self._attend(operands[0], operands[1], operands[2], attrs, self._rings[names[0]])]
        operands = [self._recall(self._wholes[value]) if value in self._wholes else value for value in operands]
        return node.op.apply(*operands, **attrs)

    def _recall(self, name: str) -> Value:
        if name not in self._recalled:
            with located(Origin("Cache", f"{name}.read")):
                self._recalled[name] = ops.cast(self.graph.states[name], FLOAT32)
        return self._recalled[name]

    def _wraps(self, name: str) -> bool:
        """Whether this function can reach the end of the memory's ring."""
        return name in self._rings and passed_slots(self._stage, self.graph.name) > self._rings[name]

    def _append(self, name: str, new: Value) -> None:
        self._new[name], held = new, self.graph.states[name]
        margin = _margin(self._stage) if name in self._rings else 0
        for start in (
            self._starts_in_ring(self._rings[name], new.shape[2]) if self._wraps(name) else [self._start + margin]
        ):
            held = ops.update_slice(held, new, (0, 0, start, 0))
        self.graph.update(name, held)

    def _starts_in_ring(self, slots: int, count: dims.Dim) -> list[dims.Dim]:
        """A position's slot is its remainder. A chunk is written there, and again a whole ring earlier if it wraps."""
        if slots not in self._ring_starts:
            margin, first = _margin(self._stage), self.graph.inputs[POSITION] % slots
            starts = [first] if count == 1 else [first, ops.where(first + count > slots, first - slots, first)]
            self._ring_starts[slots] = [as_dim(start + margin, 0, margin + slots - 1) for start in starts]
        return self._ring_starts[slots]

    def _view(self, name: str, shape: Shape) -> Value:
        if self._memories[name].output:
            return ops.update_slice(padded(self._given(name), shape), self._new[name], (0, 0, self._start, 0))
        if name not in self._rings:
            return ops.narrow(self.graph.updates[name], 2, 0, shape[2])
        return ops.narrow(self.graph.updates[name], 2, _margin(self._stage), min(int(shape[2]), self._rings[name]))

    def _given(self, name: str) -> Value:
        """The slots that the host passes in."""
        return ops.narrow(self.graph.states[name], 2, 0, passed_slots(self._stage, self.graph.name))

    def _given_and_new(self, name: str) -> Value:
        """The new rows are put after the last slot, which needs no write at a position."""
        with located(Origin("Cache", f"{name}.read")):
            return ops.cast(ops.concatenate([self._given(name), self._new[name]], 2), FLOAT32)

    def _attend(self, q: Value, k: Value, v: Value, attrs: Mapping[str, Any], ring: int | None) -> Value:
        """Over keys that are not in the order of their positions."""
        if (key := (behind := attrs["behind"], ring)) not in self._masks:
            with located(Origin("Mask", "causal_mask" if behind is None else "sliding_mask")):
                count = q.shape[-2]
                new = ops.arange(count) + self.graph.inputs[POSITION]
                keys, queries = self._positions(new, ring), ops.reshape(new, (count, 1))
                self._masks[key] = keys <= queries if behind is None else (keys <= queries) & (keys >= queries - behind)
        # Each query sees its own key, so the guard that `attention` adds for a mask is not needed.
        return attend(q, k, v, constant(0, INT32), self._masks[key], scale=attrs["scale"], softcap=attrs["softcap"])

    def _positions(self, new: Value, ring: int | None) -> Value:
        """Of each key. A slot that holds none counts as later than every query."""
        position = self.graph.inputs[POSITION]
        end = position + new.shape[0]
        if ring:
            held = end - 1 - (end + (ring - 1) - ops.arange(ring)) % ring
            return ops.where(held < 0, end, held)
        slots = ops.arange(passed_slots(self._stage, self.graph.name))
        return ops.concatenate([ops.where(slots < position, slots, end), new], 0)
