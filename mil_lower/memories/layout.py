"""Packing a model's memories into at most two fp16 tensors (rule C8), and writing to them as rule N16 allows.

Keys and values are stacked as [rows, heads, slots, head size]. Where layers differ in heads or head size, each row has
room for the most. Recurrent memories are flattened into [layers, rows, 256].

Memories that the host is to hold stay states until `pass_memories`, so that nothing before it needs to hold them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mil_lower.converters.remembering import KEYS, RECURRENT, SOURCE, VALUES, role_and_layer
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Origin, Value, located
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.rewrite import Rewriter
from mil_lower.graph.types import FLOAT16, FLOAT32, INT32, with_dim
from mil_lower.workflow.data import Memory, Workflow
from mil_lower.workflow.stages import IDS, POSITION

NEXT_POSITION = "next_position"  # The output of a function that would have none, which Core ML does not allow.
_ALIGNMENT, _ROW = 32, 256  # Of the last dim of a stacked state, and of a flattened one (rule C8).
# By role, the tensor that holds it and the output that the host stores there. Beside a third role, two must share one.
_HOMES = {
    KEYS: ("key_cache", "new_keys"),
    VALUES: ("value_cache", "new_values"),
    SOURCE: ("cross_cache", "cross_cache"),
    RECURRENT: ("recurrent_state", "recurrent_state"),
}
_SHARED_HOMES = {SOURCE: ("self_cache", "new_rows"), RECURRENT: ("key_value_cache", "new_rows")}


class _Place(NamedTuple):
    home: str
    starts: tuple[int, ...]


def lay_out(graphs: Mapping[str, Graph], workflow: Workflow, cache: str | None) -> tuple[dict[str, Graph], Workflow]:
    """With `cache="io"`, for the host to hold the memories."""
    if not workflow.memories:
        if cache is not None:
            raise InvalidError("--cache is for language-model checkpoints. For this model's state, see --state")
        return dict(graphs), workflow
    roles, is_passed = {name: role_and_layer(name)[0] for name in workflow.memories}, cache == "io"
    if is_passed and RECURRENT in roles.values():
        raise UnsupportedError("its recurrent state cannot be passed in and out: leave out --cache io")
    shared = next((home for role, home in _SHARED_HOMES.items() if role in roles.values()), None)
    members: dict[tuple[str, str], dict[str, Memory]] = {}
    for name in sorted(roles, key=lambda name: (not workflow.memories[name].appends, role_and_layer(name)[::-1])):
        memory = workflow.memories[name]
        members.setdefault(shared if shared and memory.appends else _HOMES[roles[name]], {})[name] = memory
    places: dict[str, _Place] = {}
    states: dict[str, Memory] = {}
    for (home, output), own in members.items():
        shape, starts = _flattened(own) if roles[next(iter(own))] == RECURRENT else _stacked(own, is_passed)
        places |= {name: _Place(home, start) for name, start in zip(own, starts, strict=True)}
        states[home] = Memory(shape, next(iter(own.values())).appends, output if is_passed else None)
    found = {name: _Packing(graph, workflow, places, states).graph for name, graph in graphs.items()}
    for home, state in states.items():
        if is_passed and state.appends and workflow.generate:  # The host drops the rows of padding.
            states[home] = replace(state, shape=[*state.shape[:2], workflow.generate.context, state.shape[3]])
    return {name: after_pass("lay_out", graph) for name, graph in found.items()}, replace(workflow, memories=states)


def passed_slots(workflow: Workflow, function: str) -> int:
    """How many slots of a memory the host passes to a function."""
    assert workflow.generate is not None
    return workflow.generate.function(function).reach or workflow.generate.context


def _stacked(members: Mapping[str, Memory], is_passed: bool) -> tuple[list[int], list[tuple[int, ...]]]:
    _, heads, slots, size = map(max, zip(*(memory.shape for memory in members.values()), strict=True))
    width = size if is_passed else math.ceil(size / _ALIGNMENT) * _ALIGNMENT
    return [len(members), heads, slots, width], [(row, 0, 0, 0) for row in range(len(members))]


def _flattened(members: Mapping[str, Memory]) -> tuple[list[int], list[tuple[int, ...]]]:
    """Each starts a new row of its layer."""
    used, starts = Counter[int](), list[tuple[int, ...]]()
    for name, memory in members.items():
        first = used[layer := role_and_layer(name)[1]]
        used[layer] += math.ceil(math.prod(memory.shape) / _ROW)
        starts.append((len(used) - 1, first, 0))
    return [len(used), max(used.values()), _ROW], starts


class _Packing:
    """Builds `graph`, one function on the packed states. All functions declare them, so that one state serves all."""

    def __init__(
        self, old: Graph, workflow: Workflow, places: Mapping[str, _Place], states: Mapping[str, Memory]
    ) -> None:
        self._old, self._workflow, self._places, self._states = old, workflow, places, states
        self.graph = graph = Graph(old.name)
        graph.inputs = dict(old.inputs)
        self._contents = {home: graph.state(home, FLOAT16, state.shape) for home, state in states.items()}
        appended = [name for name in old.updates if workflow.memories[name].appends]
        self._appends = {old.updates[name].node: name for name in appended}
        self._wholes = {value: name for name, value in old.states.items() if name not in appended}
        self._recalled: dict[str, Value] = {}
        self._new: dict[str, Value] = {}  # What the call writes to each memory, in fp16.
        self._views: dict[Value, str] = {}  # The values that show a memory with its new rows.
        self._masks: dict[int | None, Value] = {}
        self._start: dims.Dim = 0
        results = Rewriter(apply=self._apply).run(old.results)
        graph.outputs = dict(zip(old.outputs, results, strict=False))
        for name, new in zip(old.updates, results[len(old.outputs) :], strict=True):
            if name not in appended:
                self._write(name, new)
        self._finish()

    def _apply(self, node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        if name := self._appends.get(node):
            self._start = attrs["starts"][2]
            self._write(name, operands[1])
        elif node.op is ops.strided_slice:
            name = self._appends.get(node.operands[0].node)
        if name:
            self._views[node.output] = name
            return [self._view(name, node.output.shape)]
        if node.op is attend and len(operands) == 4 and attrs["ahead"] == 0:
            names = [self._views.get(value, "") for value in node.operands[1:3]]
            if all(name and self._is_passed(name) for name in names):
                return [self._attend_over_both(operands[0], names, attrs)]
        operands = [self._recall(self._wholes[value]) if value in self._wholes else value for value in operands]
        return node.op.apply(*operands, **attrs)

    def _is_passed(self, name: str) -> bool:
        return bool(self._states[self._places[name].home].output)

    def _write(self, name: str, new: Value) -> None:
        home, starts = self._places[name]
        with located(Origin("Cache", f"{name}.write")):
            self._new[name] = new = ops.cast(new, FLOAT16)
            if len(starts) == 3:
                flat = _padded(ops.reshape(new, (-1,)), (dims.ceil_div(new.size, _ROW) * _ROW,))
                new = ops.reshape(flat, (1, -1, _ROW))
            elif self._states[home].appends:
                starts = with_dim(starts, 2, self._start)
            if not self._is_passed(name):
                self._contents[home] = ops.update_slice(self._contents[home], new, starts)
                self.graph.update(home, self._contents[home])

    def _read(self, name: str, shape: Shape) -> Value:
        home, starts = self._places[name]
        if len(starts) == 4:
            return ops.strided_slice(self._contents[home], starts, shape)
        rows = ops.strided_slice(self._contents[home], starts, (1, dims.ceil_div(size := math.prod(shape), _ROW), _ROW))
        return ops.reshape(ops.narrow(ops.reshape(rows, (-1,)), 0, 0, size), shape)

    def _recall(self, name: str) -> Value:
        if name not in self._recalled:
            with located(Origin("Cache", f"{name}.read")):
                self._recalled[name] = ops.cast(self._read(name, self._old.states[name].shape), FLOAT32)
        return self._recalled[name]

    def _given(self, name: str) -> Value:
        """The slots that the host passes in."""
        return self._read(name, with_dim(self._new[name].shape, 2, passed_slots(self._workflow, self._old.name)))

    def _view(self, name: str, shape: Shape) -> Value:
        with located(Origin("Cache", f"{name}.read")):
            if not self._is_passed(name):
                return ops.cast(self._read(name, shape), FLOAT32)
            held = ops.update_slice(_padded(self._given(name), shape), self._new[name], (0, 0, self._start, 0))
            return ops.cast(held, FLOAT32)

    def _attend_over_both(self, q: Value, names: Sequence[str], attrs: Mapping[str, Any]) -> Value:
        """The new rows are put after the last slot, which needs no write at a position."""
        both = []
        for name in names:
            with located(Origin("Cache", f"{name}.read")):
                both.append(ops.cast(ops.concatenate([self._given(name), self._new[name]], 2), FLOAT32))
        if (behind := attrs["behind"]) not in self._masks:
            with located(Origin("Mask", "causal_mask" if behind is None else "sliding_mask")):
                self._masks[behind] = self._mask(q.shape[-2], behind)
        # Each query sees its own key, so the guard that `attention` adds for a mask is not needed.
        return attend(q, *both, constant(0, INT32), self._masks[behind], scale=attrs["scale"], softcap=attrs["softcap"])

    def _mask(self, count: dims.Dim, behind: int | None) -> Value:
        """[queries, slots + queries]. A slot from `position` on is stale, so it counts as later than every query."""
        position = self.graph.inputs[POSITION]
        slots, new = ops.arange(passed_slots(self._workflow, self._old.name)), ops.arange(count) + position
        keys = ops.concatenate([ops.where(slots < position, slots, position + count), new], 0)
        queries = ops.reshape(new, (count, 1))
        return keys <= queries if behind is None else (keys <= queries) & (keys >= queries - behind)

    def _finish(self) -> None:
        graph = self.graph
        for home, state in self._states.items():
            rows = [self._new[name] for name, place in self._places.items() if place.home == home and name in self._new]
            if state.output and rows:
                with located(Origin("Cache", state.output)):
                    new = ops.concatenate(
                        [_padded(x, (1, state.shape[1], x.shape[2], state.shape[3])) for x in rows], 0
                    )
                    start = (0, 0, self._start, 0)
                    graph.update(home, ops.update_slice(graph.states[home], new, start) if state.appends else new)
        if not graph.outputs:
            with located(Origin("Add", NEXT_POSITION)):
                reads = POSITION in graph.inputs
                after = graph.inputs[POSITION] + graph.inputs[IDS].shape[1] if reads else constant([0], INT32)
                graph.output(NEXT_POSITION, after)


def _padded(x: Value, shape: Shape) -> Value:
    """With zeros at the end of each axis."""
    return x if x.shape == shape else ops.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])
