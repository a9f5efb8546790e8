"""Handing a function's memories to the host: they become inputs, and what the call writes becomes outputs."""

from __future__ import annotations

from dataclasses import replace

from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.rewrite import Rewriter, copy_results
from mil_lower.graph.types import FLOAT16, with_dim
from mil_lower.memories.layout import NEXT_POSITION, passed_slots
from mil_lower.package.manifest import Port, Signature
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import POSITION


def pass_memories(graph: Graph, signature: Signature, workflow: Workflow) -> tuple[Graph, Signature]:
    if not (passed := {name: memory for name, memory in workflow.memories.items() if memory.output}):
        return graph, signature
    closed, opened, given = graph.without_results(), Graph(graph.name), {}
    closed.outputs = {name: value for name, value in graph.outputs.items() if name != NEXT_POSITION}
    opened.inputs = dict(graph.inputs)
    for name, memory in passed.items():
        if POSITION in graph.inputs:
            slots = passed_slots(workflow, graph.name) if memory.appends else memory.shape[2]
            held = opened.input(name, FLOAT16, with_dim(tuple(memory.shape), 2, slots))
            given[graph.states[name]] = ops.cast(held, graph.states[name].dtype)  # Precision may have widened it.
        if (new := graph.updates.get(name)) is not None:
            write = new.made_by(ops.update_slice) if memory.appends else None
            closed.output(str(memory.output), ops.cast(write.operands[1] if write else new, FLOAT16))
    copy_results(closed, opened, Rewriter(given=given))

    def ports(old: list[Port], values: dict[str, Value]) -> list[Port]:
        known = {port.feature: port for port in old}
        return [known.get(name) or Port(name, name, FLOAT16.name, [*x.shape], [*x.shape]) for name, x in values.items()]

    inputs, outputs = ports(signature.inputs, opened.inputs), ports(signature.outputs, opened.outputs)
    return after_pass("pass_memories", opened), replace(signature, inputs=inputs, outputs=outputs, states=[])


def without_memories(signature: Signature, workflow: Workflow) -> Signature:
    """What is left for a caller who lets the interpreter see to the memories."""
    if not workflow.memories:
        return signature
    written = {NEXT_POSITION, *(memory.output for memory in workflow.memories.values())}
    inputs, states = (
        [p for p in own if p.name not in workflow.memories] for own in (signature.inputs, signature.states)
    )
    return replace(
        signature, inputs=inputs, states=states, outputs=[p for p in signature.outputs if p.name not in written]
    )
