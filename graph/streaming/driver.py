"""The pass: it follows time through a graph, and has each node's rule build what one call does."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.composite import expand
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Origin, Value, located, nested, next_serial, walk
from mil_lower.graph.dims import Symbol
from mil_lower.graph.errors import InvalidError, UnknownNameError, UnsupportedError
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.function import Graph
from mil_lower.graph.passes import simplify
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.streaming import attention, carrying, layouts, patches, windows
from mil_lower.graph.streaming.call import Call, Flow, Memory, Plan
from mil_lower.graph.streaming.clip import Clip, Refusal
from mil_lower.graph.streaming.schedule import Series, Stream
from mil_lower.graph.timing import Spread, Synthesis, Timing, Way, Window
from mil_lower.graph.types import Type

Rule = Callable[[Call, Node, layouts.Operands], list[Flow]]

_WHOLE = "it needs the whole clip"
_RULES: Mapping[Way, Rule] = {
    Way.STEPWISE: layouts.stepwise,
    Way.RESHAPES: layouts.reshapes,
    Way.SLICES: layouts.slices,
    Way.PADS: layouts.pads,
    Way.JOINS: layouts.joins,
    Way.PICKS: windows.picks,
    Way.RESIZES: windows.resizes,
    Way.COUNTS: carrying.counts,
    Way.ACCUMULATES: carrying.accumulates,
    Way.RECURS: carrying.recurs,
    Way.LOOPS: carrying.loops,
    Way.ATTENDS: attention.attends,
}


def stream(graph: Graph, dim: str, chunk: int) -> tuple[Graph, Stream]:
    """A graph of fixed shapes that takes `chunk` steps of the dim in each call, and how to call it.

    Its states are its memories. Its outputs are zeros before the clip's start, and after the end if it is told of that.
    """
    clip = Clip(_time(graph, dim))
    graph = simplify(graph)  # Attention that is spelled out becomes one op.
    period, strided = _period(graph, clip)
    clip.least_chunk = period
    survey = _Builder(graph, clip, dims.ceil_div(chunk, period) * period, Plan())
    if chunk % period:
        near = [size for size in (chunk - chunk % period, chunk - chunk % period + period) if size]
        raise InvalidError(
            f"a chunk of {chunk} does not suit the strides up to {strided}: "
            f"use a multiple of {period}, such as {' or '.join(f'--stream {dim}={size}' for size in near)}"
        )
    ends, initial = survey.reads_end, dict[int, Value]()
    if ends and period == 1 and survey.ends_with_input:
        # If that also holds for chunks of one step, no output depends on what follows the clip: it is cut off later.
        with suppress(UnsupportedError):
            ends = not _Builder(graph, clip, 1, Plan()).ends_with_input
    if survey.call.early:
        initial = _initial(_Builder(graph, clip, chunk, Plan(warm_up=survey.call.early)).call.memories)
    # Masking the outputs adds no memory, but may have to wait for the clip's start too.
    survey.outputs(ends)
    plan = Plan(waits=max(survey.call.waits, 1), ends=ends, initial=initial)
    return _Builder(graph, clip, chunk, plan).finish()


def _time(graph: Graph, dim: str) -> Symbol:
    symbols = {symbol.name: symbol for symbol in dims.symbols(tuple(value.shape for value in graph.inputs.values()))}
    if dim not in symbols:
        raise UnknownNameError.of("dim", dim, f"its flexible dims are {', '.join(map(repr, symbols)) or 'none'}")
    if others := [name for name in symbols if name != dim]:
        raise InvalidError(f"a stream has fixed shapes, so dim '{others[0]}' needs one size: pass --dim {others[0]}=1")
    if graph.states:
        raise InvalidError(
            f"--stream is for a model of whole clips, but this one keeps '{next(iter(graph.states))}' from call to "
            "call. If it streams already, leave out --stream"
        )
    for name, value in graph.inputs.items():
        lines = [dims.affine(size) for size in value.shape if not isinstance(size, int)]
        if len(lines) > 1 or any(line is None or line[1] < 1 or line[2] for line in lines):
            raise UnsupportedError(
                f"input '{name}' is {value.type}, but a stream needs one axis that is a multiple of {dim}"
            )
    return symbols[dim]


def _period(graph: Graph, clip: Clip) -> tuple[int, object]:
    """The fewest steps that make whole steps everywhere, and the last node that adds to it."""
    period, last = 1, None
    for node in graph.nodes:
        with suppress(Refusal):  # The node's own rule says so, if the stream needs it.
            own = math.lcm(period, *(clip.period(size) for value in node.outputs for size in value.shape))
            period, last = own, _name(node) if own > period else last
    return period, last


def _name(node: Node) -> object:
    return node.origin or node.op.name


def _initial(memories: list[Memory]) -> dict[int, Value]:
    """What the warm-up leaves in the memories, unless it is zeros. It may depend on an input that is not a series."""
    early = {number: one.new for number, one in enumerate(memories) if one.is_early and one.new is not None}
    fixed = [number for number, value in early.items() if value.is_known]
    for number, array in zip(fixed, Evaluator({}).run([early[number] for number in fixed]), strict=True):
        early[number] = constant(array := np.where(array == array, array, np.zeros_like(array)), array.dtype)
        if not array.any():
            del early[number]
    return early


class _Builder:
    """One build of the call. A node that cannot be streamed is an error only once an output needs it."""

    def __init__(self, graph: Graph, clip: Clip, chunk: int, plan: Plan) -> None:
        self._graph, self._clip, self.call = graph, clip, Call(clip, chunk, plan)
        self._flows: dict[Value, Flow | UnsupportedError] = {}
        self._inputs: dict[str, Flow] = {}
        for name, value in graph.inputs.items():
            if clip.axes(value):
                shape = tuple(map(self.call.count, value.shape))
                given = ops.zeros(shape, value.dtype) if plan.warm_up else Value(Type(value.dtype, shape), name=name)
                self._flows[value] = self._inputs[name] = self.call.result(value, given, 0)
        self._visit(graph.nodes)
        self._results = {name: self._result(name, value) for name, value in graph.outputs.items()}

    @property
    def reads_end(self) -> bool:
        return self.call.padding in self._needed([x.chunk for x in self._results.values()])

    @property
    def ends_with_input(self) -> bool:
        """Whether the call that takes the last step of a clip completes the outputs."""
        return all(self.call.lengths(x, np.zeros(1, int))[0] + x.delay <= 0 for x in self._results.values())

    def outputs(self, ends: bool) -> dict[str, Value]:
        found = {}
        for name, x in self._results.items():
            with located(Origin("output", name)):
                found[name] = self.call.masked(x, start=True, end=ends).chunk
        return found

    def finish(self) -> tuple[Graph, Stream]:
        call, graph, old = self.call, Graph(self._graph.name), self._graph
        graph.inputs = old.inputs | {name: x.chunk for name, x in self._inputs.items()}
        graph.outputs = self.outputs(call.plan.ends)
        needed, padding = self._needed(graph.outputs.values()), None
        if call.plan.ends:
            padding = call.padding.name = _free("padding", {*old.inputs, *old.outputs})
            graph.inputs[padding] = call.padding
        for number, memory in enumerate(one for one in (call.age, *call.memories) if one.state in needed):
            name = memory.state.name = _free(f"memory_{number}", {*old.inputs, *old.outputs})
            graph.states[name] = memory.state
            graph.update(name, memory.new)

        def series(x: Flow, count: int) -> Series:
            return Series(x.axis, x.rate, x.delay, call.lengths(x, np.arange(count)).tolist())

        inputs = {name: series(x, 1) for name, x in self._inputs.items()}
        outputs = {name: series(x, self._clip.period(x.size)) for name, x in self._results.items()}
        return after_pass("stream", graph), Stream(call.chunk, inputs, outputs, padding)

    def _needed(self, results: Iterable[Value]) -> set[Value]:
        """The values that the results read, in this call or through a memory."""
        later = {one.state: one.new for one in (self.call.age, *self.call.memories)}
        found, stack = set[Value](), list(results)
        while stack:
            if (value := stack.pop()) not in found:
                found.add(value)
                stack += value.node.needs if value.node else ()
                if (new := later.get(value)) is not None:
                    stack.append(new)
        return found

    def _result(self, name: str, value: Value) -> Flow:
        x = self._flows.get(value)
        if isinstance(x, UnsupportedError):
            raise x
        if x is None or x.outer > 1:
            why = "does not run over time" if x is None else "holds several clips, one after another"
            raise UnsupportedError(f"output '{name}' cannot be streamed, since it {why}")
        with located(Origin("output", name)):
            return self.call.certain(self.call.delayed(replace(x, is_steady=False), 0))

    def _visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            is_timed = any(self._clip.time in inner.symbols for inner in nested([node]))
            if not is_timed and not any(value in self._flows for value in node.needs):
                continue
            try:
                with located(node.origin):
                    self._flows |= self._streamed(node)
            except Refusal as refusal:
                reason = str(refusal).removeprefix(f"{node.origin}: ")
                self._flows |= dict.fromkeys(node.outputs, _refused(node, reason))

    def _streamed(self, node: Node) -> Mapping[Value, Flow | UnsupportedError]:
        clip, flows, start = self._clip, self._flows, next_serial()
        if (masked := patches.with_masks(node, clip)) is not None:
            return self._as_formula(node, [masked], start)
        timed = [(at, x.axis) for at, value in enumerate(node.operands) if isinstance(x := flows.get(value), Flow)]
        timing = _timing(node, timed)
        read = [flows.get(value, value) for value in _read(node, timing)]
        if failed := [x for x in read if isinstance(x, UnsupportedError)]:
            return dict.fromkeys(node.outputs, failed[0])
        if timing is None and node.op.body is not None:
            return self._as_formula(node, expand(node), start)
        if timing is None:
            raise Refusal("it is a branch that depends on the clip" if node.regions else "it needs the clip's length")
        if timing is Way.WHOLE:
            return dict.fromkeys(node.outputs, _refused(node, _WHOLE))
        if not (outputs := [value for value in node.outputs if clip.axes(value)]):
            raise Refusal("it keeps a fixed number of the clip's steps")
        if len(clip.axes(outputs[0])) > 1:
            raise Refusal("it relates every step to every other")
        if timing is Way.STEPWISE and node.op.indices is not None:
            self._check_lookup(node)
        found = _rule(timing)(self.call, node, [x for x in read if not isinstance(x, UnsupportedError)])
        last = dict.fromkeys(node.outputs, _refused(node, "its last state needs the whole clip"))
        return {**last, **dict(zip(outputs, found, strict=True))}

    def _as_formula(self, node: Node, results: Sequence[Value], start: int) -> Mapping[Value, Flow | UnsupportedError]:
        """`results` are the node's, from nodes that were made since `start`."""
        self._visit(walk(results, start))
        found = (self._flows.get(result) or _refused(node, _WHOLE) for result in results)
        return dict(zip(node.outputs, found, strict=True))

    def _check_lookup(self, node: Node) -> None:
        """Indices that count the steps would leave their table."""
        clip, indices = self._clip, node.operands[node.op.indices or 0]
        if clip.axes(indices) and clip.is_table(indices):
            short, long = (np.abs(clip.table(indices, n * clip.time.high)).max() for n in (1, 2))
            if long > short:
                raise Refusal("it reads a table by position, and a stream would outlast the table")


def _timing(node: Node, timed: list[tuple[int, int]]) -> Timing | None:
    """What the op says for the operands and axes that are time. None if it says nothing."""
    if (streams := node.op.traits.streams) is None:
        return Way.STEPWISE if node.op.elementwise else None
    found = [streams(node, index, axis) for index, axis in timed]
    if not found and (node.symbols or node.regions):  # Its attributes bring time in.
        found = [streams(node, 0, 0)]
    return Way.WHOLE if Way.WHOLE in found else next((one for one in found if one is not Way.STEPWISE), Way.STEPWISE)


def _read(node: Node, timing: Timing | None) -> Sequence[Value]:
    """What a rule is given chunks of. It computes indices and masks for a whole clip instead."""
    if timing is Way.LOOPS:
        return [*node.operands[2:], *node.attrs["body"].captures]
    return node.operands[:1] if timing is Way.PICKS else node.operands[:3] if timing is Way.ATTENDS else node.operands


def _rule(timing: Timing) -> Rule:
    if isinstance(timing, Window):
        return partial(windows.slides, timing)
    if isinstance(timing, Spread):
        return partial(windows.spreads, timing)
    return partial(windows.synthesizes, timing) if isinstance(timing, Synthesis) else _RULES[timing]


def _refused(node: Node, reason: str) -> UnsupportedError:
    error = UnsupportedError(f"{_name(node)} cannot be streamed, since {reason}")
    error.located = True
    return error


def _free(name: str, taken: Collection[str]) -> str:
    return _free(f"{name}_", taken) if name in taken else name
