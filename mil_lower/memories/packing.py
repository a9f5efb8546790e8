"""Packing the memories of one package into one state (rule N27), and into the few tensors that the host passes.

Keys and values are stacked as [rows, heads, slots, head size]. Where layers differ in heads or head size, each row has
room for the most. In the state, memories with few slots share a row. Recurrent ones are flattened into
[layers, rows, 256].
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mil_lower.converters.remembering import RECURRENT, role_and_layer
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Origin, Value, located
from mil_lower.graph.dims import Shape
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.rewrite import Rewriter
from mil_lower.graph.types import FLOAT16, FLOAT32, DType, with_dim
from mil_lower.memories.layout import ALIGNMENT, NEXT_POSITION, padded, passed_slots
from mil_lower.package.manifest import Signature
from mil_lower.package.names import identifier
from mil_lower.workflow.data import Memory, Workflow

_ROW = 256
# By the output that the host stores, the tensor that holds a memory. Without one it is the state.
_HOMES = {
    None: "key_value_cache",
    "new_keys": "key_cache",
    "new_values": "value_cache",
    "new_rows": "self_cache",
    "cross_cache": "cross_cache",
    "new_recurrent_state": "recurrent_state",
}


class _Place(NamedTuple):
    home: str
    starts: tuple[int, ...]


def pack(graphs: Mapping[str, Graph], workflow: Workflow, ending: str) -> tuple[dict[str, Graph], dict[str, Memory]]:
    """One model's functions, and the memories that they then have. `ending` keeps apart the names of several parts."""
    held = {feature: value.dtype for graph in graphs.values() for feature, value in graph.states.items()}
    own = {name: memory for name, memory in workflow.memories.items() if identifier(name) in held}
    if not own or (stage := workflow.generate) is None:
        return dict(graphs), {}
    members: dict[str | None, dict[str, Memory]] = {}
    for name in sorted(own, key=lambda name: (not own[name].appends, role_and_layer(name)[::-1])):
        members.setdefault(own[name].output, {})[name] = own[name]
    places, homes, dtypes = dict[str, _Place](), dict[str, Memory](), dict[str, DType]()
    for output, memories in members.items():
        home, appends = _HOMES[output] + ending, any(memory.appends for memory in memories.values())
        is_flat = role_and_layer(next(iter(memories)))[0] == RECURRENT
        shape, starts = _flattened(memories) if is_flat else _stacked(memories, is_state=output is None)
        places |= {identifier(name): _Place(home, start) for name, start in zip(memories, starts, strict=True)}
        spans = [[s[0], s[2], m.shape[2]] for m, s in zip(memories.values(), starts, strict=True) if m.appends]
        if output and appends:  # The host drops the rows of padding.
            shape[2] = stage.context
        is_plain = output or spans == [[row, 0, shape[2]] for row in range(shape[0])]
        homes[home] = Memory(shape, appends, output and output + ending, [] if is_plain else spans)
        is_wide = any(held[identifier(name)] != FLOAT16 for name in memories) and (is_flat or output is None)
        dtypes[home] = FLOAT32 if is_wide else FLOAT16
    packed = {name: _Packing(graph, workflow, places, homes, dtypes).graph for name, graph in graphs.items()}
    return {name: after_pass("pack", graph) for name, graph in packed.items()}, homes


def without_memories(signature: Signature, workflow: Workflow) -> Signature:
    """What is left for a caller who leaves the memories to the runtime."""
    if not workflow.memories:
        return signature
    written = {memory.output for memory in workflow.memories.values()}
    inputs, states = (
        [p for p in own if p.name not in workflow.memories] for own in (signature.inputs, signature.states)
    )
    outputs = [port for port in signature.outputs if port.name not in written and port.name != NEXT_POSITION]
    return replace(signature, inputs=inputs, states=states, outputs=outputs)


def _stacked(members: Mapping[str, Memory], is_state: bool) -> tuple[list[int], list[tuple[int, ...]]]:
    _, heads, slots, size = map(max, zip(*(memory.shape for memory in members.values()), strict=True))
    used, starts = list[int](), list[tuple[int, ...]]()
    for memory in members.values():
        row = next((row for row, end in enumerate(used) if is_state and end + memory.shape[2] <= slots), len(used))
        used += [0] if row == len(used) else []
        starts.append((row, 0, used[row], 0))
        used[row] += memory.shape[2]
    return [len(used), heads, slots, dims.ceil_div(size, ALIGNMENT) * ALIGNMENT if is_state else size], starts


def _flattened(members: Mapping[str, Memory]) -> tuple[list[int], list[tuple[int, ...]]]:
    """Each starts a new row of its layer."""
    used, starts = Counter[int](), list[tuple[int, ...]]()
    for name, memory in members.items():
        first = used[layer := role_and_layer(name)[1]]
        used[layer] += math.ceil(math.prod(memory.shape) / _ROW)
        starts.append((len(used) - 1, first, 0))
    return [len(used), max(used.values()), _ROW], starts


class _Packing:
    """Builds `graph`, one function. Each slice of a memory and each write to one is moved to the memory's place."""

    def __init__(
        self,
        old: Graph,
        workflow: Workflow,
        places: Mapping[str, _Place],
        homes: Mapping[str, Memory],
        dtypes: Mapping[str, DType],
    ) -> None:
        self._workflow, self._places, self._homes, self._dtypes = workflow, places, homes, dtypes
        self.graph = graph = Graph(old.name)
        graph.inputs = dict(old.inputs)
        self._contents: dict[str, Value] = {}
        self._new: dict[str, Value] = {}  # What the call writes to each memory that the host holds.
        self._starts: dict[str, Shape] = {}
        self._names = {value: name for name, value in old.states.items()}  # Of the memory that a value stands for.
        for name, value in old.updates.items():
            chain = []
            while node := value.made_by(ops.update_slice):
                chain.append(value)
                value = node.operands[0]
            self._names |= dict.fromkeys(
                chain if value is old.states[name] and len(places[name].starts) == 4 else (), name
            )
        results = Rewriter(apply=self._apply).run(old.results)
        graph.outputs = {key: self._whole(a, b) for (key, a), b in zip(old.outputs.items(), results, strict=False)}
        for (name, value), new in zip(old.updates.items(), results[len(old.outputs) :], strict=True):
            if self._names.get(value) != name:
                with located(Origin("Cache", f"{name}.write")):
                    self._write(name, self._whole(value, new), (0, 0, 0, 0))
        for home, memory in homes.items():
            if memory.output and (names := [name for name in self._new if places[name].home == home]):
                with located(Origin("Cache", memory.output)):
                    graph.output(memory.output, self._joined(sorted(names, key=places.__getitem__), memory))

    def _apply(self, node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        if name := self._names.get(node.outputs[0]):
            self._write(name, operands[1], attrs["starts"])
            return node.outputs
        name = self._names.get(node.operands[0]) if node.op is ops.strided_slice else None
        if name and len(self._places[name].starts) == 4 and not self._is_unstored(node.operands[0]):
            return [ops.cast(self._slice(name, attrs), node.output.dtype)]
        return node.op.apply(*map(self._whole, node.operands, operands), **attrs)

    def _held(self, home: str) -> Value:
        if home not in self._contents:
            memory, stage = self._homes[home], self._workflow.generate
            if memory.output is None:
                self._contents[home] = self.graph.state(home, self._dtypes[home], memory.shape)
            else:
                slots = passed_slots(stage, self.graph.name) if stage and memory.appends else memory.shape[2]
                self._contents[home] = self.graph.input(home, self._dtypes[home], with_dim((*memory.shape,), 2, slots))
        return self._contents[home]

    def _moved(self, name: str, starts: Shape) -> Shape:
        return tuple(a + b for a, b in zip(self._places[name].starts, starts, strict=True))

    def _slice(self, name: str, attrs: Mapping[str, Any]) -> Value:
        moved = {**attrs, "starts": self._moved(name, attrs["starts"])}
        return ops.strided_slice(self._held(self._places[name].home), **moved)

    def _is_unstored(self, old: Value) -> bool:
        """Whether the value is a memory with rows that the host has yet to store."""
        return old.node is not None and self._homes[self._places[self._names[old]].home].output is not None

    def _whole(self, old: Value, new: Value) -> Value:
        """`new`, unless `old` stands for a memory."""
        if (name := self._names.get(old)) is None:
            return new
        (home, starts), size = self._places[name], math.prod(old.shape)
        with located(Origin("Cache", f"{name}.read")):
            if old.node and self._is_unstored(old):
                before = self._whole(old.node.operands[0], new)
                return ops.update_slice(before, ops.cast(self._new[name], old.dtype), self._starts[name])
            if len(starts) == 4:
                return ops.cast(ops.strided_slice(self._held(home), starts, old.shape), old.dtype)
            rows = ops.strided_slice(self._held(home), starts, (1, dims.ceil_div(size, _ROW), _ROW))
            return ops.cast(ops.reshape(ops.narrow(ops.reshape(rows, (-1,)), 0, 0, size), old.shape), old.dtype)

    def _write(self, name: str, new: Value, starts: Shape) -> None:
        new = ops.cast(new, self._dtypes[home := self._places[name].home])
        if self._homes[home].output:
            self._new[name], self._starts[name] = new, starts
        else:
            self._contents[home] = ops.update_slice(self._held(home), new, self._moved(name, starts))
            self.graph.update(home, self._contents[home])

    def _joined(self, names: Sequence[str], home: Memory) -> Value:
        """What the host is to store."""
        if len(home.shape) == 4:
            rows = [self._new[name] for name in names]
            slots = rows[0].shape[2] if home.appends else home.shape[2]
            return ops.concatenate([padded(x, (1, home.shape[1], slots, home.shape[3])) for x in rows], 0)
        layers: dict[int, list[Value]] = {}
        for name in names:
            flat = ops.reshape(self._new[name], (-1,))
            whole_rows = padded(flat, (dims.ceil_div(flat.size, _ROW) * _ROW,))
            layers.setdefault(self._places[name].starts[0], []).append(ops.reshape(whole_rows, (1, -1, _ROW)))
        return ops.concatenate([padded(ops.concatenate(rows, 1), (1, *home.shape[1:])) for rows in layers.values()], 0)
