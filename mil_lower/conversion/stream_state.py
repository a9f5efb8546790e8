"""Packing the memories of a stream into one fp16 tensor (rule N27), once each has been given its precision."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.rewrite import Rewriter, copy_results
from mil_lower.graph.types import FLOAT16, FLOAT32, INT32, Type
from mil_lower.legalize.states import store_as_digits
from mil_lower.memories.layout import ALIGNMENT
from mil_lower.package.manifest import Port, Signature
from mil_lower.workflow.data import Memory, Workflow

_HOME, _NEW_MEMORY = "stream_memory", "new_stream_memory"
_MOST_ROWS = 2**14  # Rule N3.


def held_by_host(workflow: Workflow) -> Workflow:
    """The workflow of a package that takes its memory as an input, and returns the new one.

    That is the default, since a stream shifts its memory, and a state that is shifted may fail to load (rule N16).
    """
    memories = {name: replace(memory, output=_NEW_MEMORY) for name, memory in workflow.memories.items()}
    return replace(workflow, memories=memories)


def pack_stream(
    graphs: Mapping[str, Graph], workflow: Workflow, ending: str
) -> tuple[dict[str, Graph], dict[str, Memory]]:
    """As `memories.packing.pack`. The memories that are kept exactly become digits together, which takes few ops."""
    if not any(graph.states for graph in graphs.values()):
        return dict(graphs), {}
    ((function, graph),) = graphs.items()
    exact = Signature()
    for dtype in (FLOAT32, INT32):
        if names := [name for name, value in graph.states.items() if value.dtype == dtype]:
            graph = _joined(graph, names, names[0])
            exact.states.append(Port(names[0], names[0], dtype.name, [], []))
    graph, _ = store_as_digits(graph, exact)
    assert all(value.dtype == FLOAT16 for value in graph.states.values())
    graph = _joined(graph, list(graph.states), home := _HOME + ending)
    shape, output = list(map(int, graph.states[home].shape)), None
    if any(memory.output for memory in workflow.memories.values()):
        graph.inputs[home] = graph.states.pop(home)
        graph.output(output := _NEW_MEMORY + ending, graph.updates.pop(home))
    return {function: after_pass("pack_stream", graph)}, {home: Memory(shape, output=output)}


def _joined(graph: Graph, names: Sequence[str], home: str) -> Graph:
    """With these states as the rows of one. Each starts a new row."""
    held, width = [graph.states[name] for name in names], ALIGNMENT
    while sum(counts := [dims.ceil_div(value.size, width) for value in held]) > max(_MOST_ROWS, len(held)):
        width *= 2
    state, given, start = Value(Type(held[0].dtype, (sum(counts), width)), name=home), {}, 0
    for name, value, count in zip(names, held, counts, strict=True):
        with located(Origin("state", name)):
            rows = ops.narrow(state, 0, start, count)
            rows = rows if rows.size == value.size else ops.narrow(ops.reshape(rows, -1), 0, 0, value.size)
            given[value], start = ops.reshape(rows, value.shape), start + count
    copy = graph.without_results()
    copy.states = {name: value for name, value in graph.states.items() if name not in names} | {home: state}
    copy_results(graph, copy, Rewriter(given=given))
    parts = []
    for name, value, count in zip(names, held, counts, strict=True):
        with located(Origin("state", name)):
            new = copy.updates.pop(name, given[value])
            if spare := count * width - value.size:
                new = ops.concatenate([ops.reshape(new, -1), ops.zeros(spare, new.dtype)])
            parts.append(ops.reshape(new, (count, width)))
    with located(Origin("state", names[0])):
        copy.update(home, ops.concatenate(parts))
    return copy
