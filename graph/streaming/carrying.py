"""The rules for ops that carry a summary of all earlier steps from call to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mil_lower.graph import ops
from mil_lower.graph.constants import known, scalar
from mil_lower.graph.core import Node, Value, walk
from mil_lower.graph.ops.recurrent import recur
from mil_lower.graph.rewrite import Rewriter
from mil_lower.graph.streaming.call import Call, Flow, choose
from mil_lower.graph.streaming.clip import Clip, Refusal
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
    initial, weights = node.operands[1 : len(node.outputs)], node.operands[len(node.outputs) :]
    x, chunk = _recurrent(call, series(operands[0]), initial, lambda *given: node.with_operands(*given, *weights))
    return [call.result(node.outputs[0], chunk, x.delay)]


def loops(call: Call, node: Node, captures: Operands) -> list[Flow]:
    """For the loop that `recur` builds: each turn reads the next row of a series, and writes its first state."""
    body, flows = node.attrs["body"], [x for x in captures if isinstance(x, Flow)]
    timed = {value for value in body.captures if call.clip.axes(value)}
    reads = [one for one in body.nodes if not timed.isdisjoint(one.needs)]
    turn = [one for one in walk(body.results[2:], body.start) if one not in reads]
    if not (len(flows) == len(reads) == 1 and _is_recurrence(node, reads[0], turn, call.clip)):
        raise Refusal("it is a loop over time")

    def step(row: Value, *old: Value) -> list[Value]:
        given = {reads[0].output: row[None], **dict(zip(body.parameters[2:], old, strict=True))}
        return Rewriter(given=given).copy(turn, body.results[2:])

    x, chunk = _recurrent(call, series(flows[0]), node.operands[2:], lambda rows, *states: recur(step, rows, states))
    return [call.result(node.outputs[1], chunk, x.delay)]


def _is_recurrence(loop: Node, read: Node, turn: Sequence[Node], clip: Clip) -> bool:
    body = loop.attrs["body"]
    if len(body.results) < 3 or read.op is not ops.take or any(map(clip.axes, loop.operands[2:])):
        return False
    (time, outputs, *_), (count, write) = body.parameters, (value.node for value in body.results[:2])
    if not (count and count.op is ops.add and write and write.op is ops.scatter_nd and scalar(loop.operands[0]) == 0):
        return False
    place, row = (node.operands[0] if (node := value.made_by(ops.reshape)) else None for value in write.operands[1:])
    return (
        count.operands[0] is time
        and scalar(count.operands[1]) == 1
        and read.operands[1] is place is time
        and read.attrs["axis"] == 0
        and write.operands[0] is outputs
        and row is body.results[2]
        and {time, outputs}.isdisjoint(value for inner in turn for value in inner.needs)
    )


def _recurrent(
    call: Call, x: Flow, initial: Sequence[Value], run: Callable[..., Sequence[Value]]
) -> tuple[Flow, Value]:
    """If the clip starts in the middle of a chunk, the layer runs on each side of that place, and is reset between."""
    x = call.delayed(x, x.delay)
    memories = [call.recall(x, value.shape) for value in initial]
    states, parts, cut = [memory.held for memory in memories], [], x.delay % x.rate
    starts_from_zeros = x.delay == 0 and all((held := known(value)) is not None and not held.any() for value in initial)
    has_begun = None if starts_from_zeros else call.inside(x, cut - x.delay - 1, 1, end=False)
    cut = 0 if has_begun is None else cut
    if cut:
        early, *states = run(ops.narrow(x.chunk, 0, 0, cut), *states)
        parts.append(early)
    states = [choose(has_begun, state, value) for state, value in zip(states, initial, strict=True)]
    late, *states = run(ops.narrow(x.chunk, 0, cut, x.rate - cut), *states)
    for memory, state in zip(memories, states, strict=True):
        memory.new = state
    return x, ops.concatenate([*parts, late])
