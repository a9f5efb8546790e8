"""Making one function's graph in each part."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping, Sequence

from mil_lower.cutting.schedule import Schedule, State, Step
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Origin, Value, located, nested, walk
from mil_lower.graph.function import Graph
from mil_lower.graph.rewrite import Rewriter
from mil_lower.graph.types import BOOL, FLOAT16, Type
from mil_lower.package.names import Namer


def split(schedule: Schedule, starts: Sequence[int], part_of: Mapping[Hashable, int]) -> dict[int, Graph]:
    """By the number of the part. `starts` has the positions at which the parts after the first begin."""
    whole, steps = schedule.graph, dict[int, list[Step]]()
    for position, step in enumerate(schedule.steps):
        steps.setdefault(bisect.bisect_right(starts, position), []).append(step)
    last = max(steps, default=0)
    for step in schedule.floating:
        steps.setdefault(last if step.update is None else part_of.get(State(step.update), 0), []).append(step)
    made_in = {v: part for part, own in steps.items() for step in own if step.node for v in step.node.outputs}
    passed = [v for part, own in steps.items() for step in own for v in step.needs if made_in.get(v, part) < part]
    namer = Namer()
    namer.taken |= {*whole.inputs, *whole.outputs, *whole.states}
    names = {value: namer.claim("hidden") for value in dict.fromkeys(passed)}
    graphs = {
        part: _graph(schedule, own, names, [value for value in names if made_in[value] == part])
        for part, own in sorted(steps.items())
    }
    # The whole still has the inputs and states that nothing touches.
    first = next(iter(graphs.values()))
    first.inputs |= {k: v for k, v in whole.inputs.items() if not any(k in graph.inputs for graph in graphs.values())}
    first.states |= {k: v for k, v in whole.states.items() if State(k) not in part_of and first is graphs.get(0)}
    return graphs


def _graph(schedule: Schedule, steps: Sequence[Step], names: Mapping[Value, str], handed: Sequence[Value]) -> Graph:
    """`names` has the values that pass between parts, and `handed` those that this part makes."""
    whole, graph = schedule.graph, Graph(schedule.graph.name)
    needs = dict.fromkeys(value for step in steps for value in step.needs)
    nodes = [*walk(value for value in needs if value not in schedule.placed), *(s.node for s in steps if s.node)]
    read = {*needs, *(value for node in nodes for value in node.needs)}
    graph.inputs = {name: value for name, value in whole.inputs.items() if value in read}
    given, received = {}, names.keys() - set(handed)
    for value in (value for value in needs if value in received):
        with located(Origin("input", names[value])):
            graph.inputs[names[value]] = carried = Value(_carried(value), name=names[value])
            given[value] = ops.cast(ops.reshape(carried, value.shape), value.dtype)
    graph.inputs |= _sizing_inputs(whole, graph, nodes)
    graph.inputs = graph.inputs or dict([next(iter(whole.inputs.items()))])  # Core ML needs one (rule A15).
    updates = {step.update: step.needs[0] for step in steps if step.update is not None}
    graph.states = {name: value for name, value in whole.states.items() if value in read or name in updates}
    outputs = {step.output: step.needs[0] for step in steps if step.output is not None}

    new = iter(Rewriter(given=given).copy(nodes, [*outputs.values(), *updates.values(), *handed]))
    graph.outputs, graph.updates = ({name: next(new) for name in own} for own in (outputs, updates))
    for value in handed:
        with located(Origin("output", names[value])):
            graph.output(names[value], ops.reshape(ops.cast(next(new), _carried(value).dtype), _carried(value).shape))
    return graph


def _carried(value: Value) -> Type:
    return Type(FLOAT16 if value.dtype == BOOL else value.dtype, value.shape or (1,))


def _sizing_inputs(whole: Graph, graph: Graph, nodes: Sequence[Node]) -> dict[str, Value]:
    """The inputs of the whole that tell those flexible dims which the part's own do not."""

    def told(value: Value) -> set[dims.Symbol]:
        return {line[0] for line in map(dims.affine, value.shape) if line}

    used = {s for node in nested(nodes) for s in (*node.symbols, *dims.symbols(tuple(v.shape for v in node.outputs)))}
    missing, found = used.difference(*map(told, graph.inputs.values())), {}
    for name, value in whole.inputs.items():
        if missing & told(value):
            missing, found[name] = missing - told(value), value
    return found
