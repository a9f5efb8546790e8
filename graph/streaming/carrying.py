"""The rules for ops that carry a summary of all earlier steps from call to call."""

from __future__ import annotations

from mil_lower.graph import ops
from mil_lower.graph.constants import known
from mil_lower.graph.core import Node
from mil_lower.graph.streaming.call import Call, Flow, choose
from mil_lower.graph.streaming.layouts import Operands, series
from mil_lower.graph.types import INT32, with_dim


def counts(call: Call, node: Node, operands: Operands) -> list[Flow]:
    places = ops.arange(rate := call.count(node.output.size), INT32)
    memory = call.recall(Flow(places, 0, 0, node.output.size), (1,))
    memory.new = memory.held + rate
    return [call.result(node.output, ops.cast(memory.held + places, node.output.dtype), 0)]


def accumulates(call: Call, node: Node, operands: Operands) -> list[Flow]:
    """A second memory keeps what the total rounds away (Kahan, 1965). After an hour, that is much of each chunk."""
    x = call.masked(series(operands[0]), start=True, end=False)
    (sums,) = node.with_operands(x.chunk)
    total, lost = call.recall(x, with_dim(sums.shape, x.axis, 1)), None
    if sums.dtype.kind == "f":
        sums = sums + (lost := call.recall(x, total.state.shape)).held
    added = ops.narrow(sums, x.axis, x.rate - 1, 1)
    total.new = total.held + added
    if lost:
        lost.new = added - (total.new - total.held)
    return [call.result(node.output, sums + total.held, x.delay)]


def recurs(call: Call, node: Node, operands: Operands) -> list[Flow]:
    """If the clip starts in the middle of a chunk, the layer runs on each side of that place, and is reset between."""
    x, count = call.delayed(first := series(operands[0]), first.delay), len(node.outputs) - 1
    initial, weights = node.operands[1 : 1 + count], node.operands[1 + count :]
    memories = [call.recall(x, value.shape) for value in initial]
    states, parts, cut = [memory.held for memory in memories], [], x.delay % x.rate
    starts_from_zeros = x.delay == 0 and all((held := known(value)) is not None and not held.any() for value in initial)
    has_begun = None if starts_from_zeros else call.inside(x, cut - x.delay - 1, 1, end=False)
    cut = 0 if has_begun is None else cut
    if cut:
        early, *states = node.with_operands(ops.narrow(x.chunk, 0, 0, cut), *states, *weights)
        parts.append(early)
    states = [choose(has_begun, state, value) for state, value in zip(states, initial, strict=True)]
    late, *states = node.with_operands(ops.narrow(x.chunk, 0, cut, x.rate - cut), *states, *weights)
    for memory, state in zip(memories, states, strict=True):
        memory.new = state
    return [call.result(node.outputs[0], ops.concatenate([*parts, late]), x.delay)]
