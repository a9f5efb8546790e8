"""Covering the whole range of the flexible dims with traces, where the module branches on a size.

One trace is best, since a branch keeps a model off the Neural Engine. Often the general side is right for all sizes, as
when a pad of width 0 was skipped. Otherwise the range is split, and the package chooses among the traces.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, cast

import torch

from mil_lower.converters.onnx_import.branches import choose
from mil_lower.converters.recurrence import keep_as_state
from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_import import guards, shortcuts
from mil_lower.converters.torch_import.attributes import check_attributes, check_untraced, check_weights, check_writes
from mil_lower.converters.torch_import.conditions import Condition, Sizes, conditions_of, declared_ranges, points
from mil_lower.converters.torch_import.exporting import Flat, Trace, export
from mil_lower.converters.torch_import.failures import quietly
from mil_lower.converters.torch_import.guards import Breach, Search
from mil_lower.converters.torch_import.importing import import_source
from mil_lower.converters.torch_import.origins import user_path
from mil_lower.converters.torch_import.program import (
    changed_buffers,
    changed_weights,
    program_results,
    read_buffers,
    set_results,
)
from mil_lower.converters.torch_import.reference import TorchReference
from mil_lower.converters.torch_import.tensors import array_of
from mil_lower.converters.torch_import.trials import Trials, attempt
from mil_lower.converters.torch_import.truths import truth_of
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_value
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.op import sizes as sizes_value
from mil_lower.graph.types import INT32

Region = Sequence[Condition]  # The sizes for which all of these hold.

_MOST_SIDES = 8
_MOST_TRACES = 20
_MOST_TRIES_FOR_ONE = 3


@dataclass(eq=False)
class Side:
    """One trace, and the graph that is made of it alone."""

    trace: Trace
    source: Source
    witnesses: Mapping[str, Value]
    pins: Sizes  # The dims that it takes at one size only.
    conditions: list[Condition]
    search: Search

    @property
    def reference(self) -> TorchReference:
        return self.search.trials.source


class Sides:
    def __init__(self, flat: Flat, graph: Graph, inputs: Mapping[str, Value], request: Request) -> None:
        self._flat, self._graph, self._inputs, self._request = flat, graph, inputs, request
        self._sample = {name: array_of(tensor) for name, tensor in flat.call.tensors.items()}
        self._ranges = declared_ranges(value.shape for value in inputs.values())
        self._traced: dict[frozenset[Any], Side] = {}
        self._paths: list[list[Condition]] = []

    def trace(self, sizes: Sizes | None = None, pins: Sizes | None = None) -> Side:
        shapes = {name: dims.substitute(value.shape, pins or {}) for name, value in self._inputs.items()}
        try:
            trace = export(self._flat, shapes, sizes)
            pins = (pins or {}) | guards.pinned_dims(trace, shapes)
            fed = self._fed(pins)
            source, witnesses = import_source(
                trace.program, self._flat, self._blank(), self._inputs, self._request, fed
            )
        except InvalidError:
            check_writes(self._flat, self._sample)  # PyTorch's own message for this does not name the attribute.
            raise
        conditions = conditions_of(trace.program, shapes.values(), trace.decisions)
        conditions += [Condition((symbol,), f"s0 == {size}", is_branch=True) for symbol, size in pins.items()]
        trials = Trials(cast(TorchReference, source.open_reference()), self._sample, trace.sizes)
        self._paths += [] if pins else [conditions]
        return Side(trace, source, witnesses, pins, conditions, Search(trials, self._flat, self._paths))

    def checked(self, side: Side) -> Side:
        """Refuses a trace that is wrong even at its own sizes. Returns it, or a better one."""
        trials, lessons = side.search.trials, self._flat.lessons
        if side.trace.assigns:
            check_attributes(self._flat, trials, side.trace.sizes)
        if side.trace.untraced:
            check_untraced(self._flat, side.trace.untraced, trials.arrays(side.trace.sizes, None))
        if weights := changed_weights(side.reference.program):
            check_weights(self._flat, weights, self._sample)
        for shortcut in side.trace.shortcuts:
            if fault := shortcuts.fault_of(shortcut, side.witnesses, trials, self._flat):
                refusal = shortcut.question.refusal(fault)
                if shortcut.site in lessons.reversed or not shortcut.question.limit:
                    raise refusal
                lessons.reversed.add(shortcut.site)  # `if n > 100: x = x[:100]` has its general case above the limit.
                try:
                    return self._whole(side.trace.sizes, side.pins)
                except Error:
                    raise refusal from None
        return side

    def covering(self, first: Side) -> Source:
        """A source that is right at all sizes."""
        if not (breaches := first.search.breaches(first.conditions)):
            guards.refuse_pins(first.pins, first.conditions, self._inputs)
            return first.source
        refusal = first.search.refusal(breaches)
        if not all(breach.condition.is_branch for breach in breaches):
            raise refusal
        try:
            if general := self._general(first, breaches):
                return self._with_samples(general.source, [first, general])
            parts = self._split([], first)
            return self._with_samples(self._joined(parts, breaches[0].condition), [side for _, side in parts])
        except Error as error:
            raise UnsupportedError(f"{refusal}\nThe sides of that branch cannot be joined: {error}") from error

    def _with_samples(self, source: Source, sides: Sequence[Side]) -> Source:
        """With the user's sample at the sizes of each side, so that the package is run on all of them."""
        samples = []
        for side in dict.fromkeys(sides):
            trials = side.search.trials
            if attempt(trials.source, steps := trials.steps(trials.traced, None)[:1]):
                samples.append(steps[0].inputs)
        return replace(source, samples=samples)

    def _blank(self) -> Graph:
        return self._graph.without_results()

    def _fed(self, pins: Sizes) -> list[Value]:
        return [ops.reshape(x, dims.substitute(x.shape, pins)) if pins else x for x in self._inputs.values()]

    def _whole(self, sizes: Sizes, pins: Sizes) -> Side:
        side = self.trace(sizes, pins)
        if side.source.unsupported:
            raise UnsupportedError(side.source.unsupported[0])
        return self.checked(side)

    def _at(self, sizes: Sizes, region: Region = ()) -> Side:
        """The trace at these sizes. It fixes a size of 1, as PyTorch would, and any that is the only one there."""

        def is_only(symbol: dims.Symbol, size: int) -> bool:
            return not any(points(self._ranges, [*region, Condition((symbol,), f"s0 != {size}")], sizes))

        pins = {symbol: size for symbol, size in sizes.items() if size == 1 or is_only(symbol, size)}
        if (key := frozenset([*sizes.items(), *pins])) not in self._traced:
            if len(self._traced) == _MOST_TRACES:
                raise UnsupportedError("there are too many of them")
            self._traced[key] = self._whole(sizes, pins)
        return self._traced[key]

    def _general(self, side: Side, breaches: Sequence[Breach]) -> Side | None:
        """A trace that is right at all sizes, if one is found by going the other way wherever this one is wrong."""
        tried = [side.conditions]
        for _ in range(_MOST_TRIES_FOR_ONE):
            if (sizes := side.search.sizes_beyond(breaches, side.conditions)) is None or 1 in sizes.values():
                break
            if (side := self._at(sizes)).conditions in tried or side.pins:
                break
            if not (breaches := side.search.breaches(side.conditions)):
                return side
            tried.append(side.conditions)
        return None

    def _split(self, region: Region, side: Side) -> list[tuple[Region, Side]]:
        if not (breaches := side.search.breaches(side.conditions, region)):
            return [(region, side)]
        condition, sizes = breaches[0]
        if not (condition.is_branch and condition.holds_at(side.trace.sizes)):
            raise UnsupportedError(f"one of them assumes {condition}")
        inside, outside = [*region, condition], [*region, condition.negated()]
        other = self._at(side.search.without_ones(sizes, outside), outside)
        if region and not other.pins and not other.search.breaches(other.conditions, region):
            return [(region, other)]
        return [*self._split(inside, side), *self._split(outside, other)]

    def _joined(self, parts: Sequence[tuple[Region, Side]], cause: Condition) -> Source:
        flags: dict[Side, Dim] = {}
        for region, side in parts:
            side = next((other for other in flags if _are_alike(side, other)), side)
            flag = reduce(dims.minimum, (truth_of(condition, self._ranges) for condition in region), 1)
            flags[side] = dims.maximum(flags.get(side, 0), flag)
        if len(flags) > _MOST_SIDES:
            raise UnsupportedError(f"there are more than {_MOST_SIDES} of them")
        graph, first = self._blank(), parts[0][1]
        buffers = {path: held for side in flags for path, held in changed_buffers(side.reference.program).items()}
        if moving := {user_path(path) for path in buffers} & {path for side in flags for path in side.trace.settled}:
            raise UnsupportedError(f"one of them decides by the buffer '{min(moving)}', which another changes")
        held = read_buffers(graph, buffers)
        names = list(dict.fromkeys([*first.reference.graph.outputs, *self._request.state.values()]))

        def results(side: Side) -> list[Value]:
            outputs, changed, _ = program_results(side.reference.program, self._fed(side.pins), held)
            if outputs.keys() - side.witnesses.keys() != set(names):
                raise UnsupportedError("they return different outputs")
            states = [ops.reshape(ops.cast(changed.get(path, old), old.dtype), old.shape) for path, old in held.items()]
            return [*(as_value(outputs[name]) for name in names), *states]

        with quietly():
            found = _chosen([(flag, partial(results, side)) for side, flag in flags.items()])
        set_results(graph, dict(zip(names, found, strict=False)), dict(zip(held, found[len(names) :], strict=True)))
        graph = keep_as_state(graph, self._request.state)
        reference = partial(replace, first.reference, graph=graph, buffers=buffers, shows_tensors=False)
        source = replace(first.source, functions=dict.fromkeys(first.source.functions, graph), open_reference=reference)
        source.presets.notes.append(
            f"The module branches on {cause}, so the package holds {len(flags)} traces of it and chooses one in each "
            "call. With sizes on one side of that branch, it would need only one."
        )
        return source


def _chosen(sides: Sequence[tuple[Dim, Any]]) -> list[Value]:
    """The results of the side whose flag is 1. Each side is a function that builds them."""
    (flag, build), *others = sides
    if not others:
        return list(build())
    both: list[list[Value]] = []

    def noting(function: Any) -> list[Value]:
        both.append(function())
        return both[-1]

    found = choose(sizes_value(flag, INT32) > 0, partial(noting, build), partial(noting, partial(_chosen, others)))
    for index, (value, a, b) in enumerate(zip(found, *both, strict=True)):
        if not isinstance(value, Value):
            raise UnsupportedError(f"one gives {a.type} where another gives {b.type} (rule A17)")
        if not any(map(dims.depends_on_data, (*a.shape, *b.shape))):  # Then the inputs' sizes give the result's.
            shape = [dims.normalize(n + (m - n) * flag) for m, n in zip(a.shape, b.shape, strict=True)]
            found[index] = ops.reshape(value, shape) if any(map(dims.depends_on_data, value.shape)) else value
    return found


def _are_alike(a: Side, b: Side) -> bool:
    first, second = a.trace.program, b.trace.program
    if a.pins != b.pins or first.graph_module.code != second.graph_module.code or any(first.graph_module.children()):
        return False
    pairs = zip(first.constants.values(), second.constants.values(), strict=True)
    return all(x is y or (x.dtype == y.dtype and torch.equal(x, y)) for x, y in pairs)
