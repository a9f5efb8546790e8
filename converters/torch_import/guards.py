"""Checking that one trace holds for every size of the flexible dims.

A trace rests on conditions on the sizes. Some stand for a branch in the module, and the graph may then be wrong for
other sizes. Others only chose a memory layout. Running the module at sizes that break a condition tells the two apart.
Behind a branch there may be more conditions, as in `if h > 64 and w > 64`, so its other side is traced in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.export import ExportedProgram

from mil_lower.converters.torch_import.attributes import check_attributes
from mil_lower.converters.torch_import.conditions import (
    Condition,
    Sizes,
    above_one,
    conditions_of,
    declared_ranges,
    flags_that_hold,
    is_certain,
    points,
)
from mil_lower.converters.torch_import.exporting import Flat, Trace
from mil_lower.converters.torch_import.private import fixed_size
from mil_lower.converters.torch_import.program import recorded_inputs
from mil_lower.converters.torch_import.rehearsal import conditions_at
from mil_lower.converters.torch_import.trials import STYLES, Trials
from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.dim_flags import dim_flag
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import UnsupportedError

_MOST_TRACES = 12  # Of other sides. A loop over a flexible dim has one for each of its sizes.
_MOST_FAILURES = 40  # Sizes that are tried from one end of a side, to find some at which the module runs.
_STYLES_WHEN_LARGE = 3  # Runs at the largest sizes are slow.


class Breach(NamedTuple):
    condition: Condition
    sizes: Sizes


def pinned_dims(trace: Trace, shapes: Mapping[str, Shape]) -> Sizes:
    """The dims that a branch such as `if n == 8` has fixed. Refuses one that was turned into a number otherwise."""
    pins = {}
    for (name, shape), recorded in zip(shapes.items(), recorded_inputs(trace.program).values(), strict=True):
        for axis, (ours, theirs) in enumerate(zip(shape, recorded.shape, strict=True)):
            if (fixed := fixed_size(theirs)) is not None and not dims.is_static(ours):
                causes = _pinning(ours, fixed, conditions_of(trace.program, shapes.values(), trace.decisions))
                if not (causes and causes[0].is_branch):
                    raise _not_flexible(ours, f"axis {axis} of '{name}'", fixed, causes)
                pins[ours] = fixed
    return pins


def refuse_pins(pins: Sizes, conditions: Sequence[Condition], inputs: Mapping[str, Value]) -> None:
    """For a trace that has no other side, because the module runs at no other size."""
    for symbol, size in pins.items():
        name, shape = next((name, value.shape) for name, value in inputs.items() if symbol in value.shape)
        raise _not_flexible(symbol, f"axis {shape.index(symbol)} of '{name}'", size, _pinning(symbol, size, conditions))


def _pinning(symbol: dims.Symbol, size: int, conditions: Sequence[Condition]) -> list[Condition]:
    own = [c for c in conditions if c.line and c.symbols == (symbol,) and not c.holds(size + 1)]
    return [condition for condition in own if not condition.holds(size - 1)] or own[::-1]


def _not_flexible(symbol: dims.Symbol, axis: str, size: int, causes: Sequence[Condition]) -> UnsupportedError:
    return UnsupportedError(
        f"dim '{symbol}' cannot be flexible: the module fixes {axis} at {size}"
        f"{f' ({causes[0].line})' if causes else ''}. Pass {dim_flag(str(symbol), [size])}, or keep that size out of "
        "range(), Python loops, NumPy and an op's settings"
    )


def check_program(program: ExportedProgram, trials: Trials) -> None:
    """Refuse the graph unless it agrees with the program beyond the guards that arose while its ops were decomposed."""
    search = Search(trials, None)
    if breaches := search.breaches(conditions_of(program, trials.shapes.values())):
        raise search.refusal(breaches)


def check_exported_guards(program: ExportedProgram, inputs: Mapping[str, Value]) -> None:
    """Refuse a program unless each guard holds at all sizes. Without the module, nothing can be compared.

    Size 1 is the exception. PyTorch never traces it, and yet lets a program's range include it.
    """
    shapes = [value.shape for value in inputs.values()]
    ranges, conditions = declared_ranges(shapes), conditions_of(program, shapes)
    usual = exported_sizes(program, inputs)
    found = ((c, next(points(ranges, [*map(above_one, c.symbols), c.negated()], usual), None)) for c in conditions)
    if breaches := [Breach(condition, sizes) for condition, sizes in found if sizes is not None]:
        raise UnsupportedError(f"the program does not hold {_explain(breaches, ranges, usual)}")


def exported_sizes(program: ExportedProgram, inputs: Mapping[str, Value]) -> Sizes:
    """Small sizes for which the program's guards hold, if there are such."""
    shapes = [value.shape for value in inputs.values()]
    ranges = declared_ranges(shapes)
    least = {symbol: next(size for size in sizes if size > 1) for symbol, sizes in ranges.items()}
    conditions = [*conditions_of(program, shapes), *map(above_one, ranges)]
    return next(points(ranges, conditions, least), least) if ranges else {}


def holds_for(trace: Trace, inputs: Mapping[str, Value]) -> bool:
    """Whether the trace covers inputs of these fixed shapes."""
    for value, recorded in zip(inputs.values(), recorded_inputs(trace.program).values(), strict=True):
        for ours, fixed in zip(value.shape, map(fixed_size, recorded.shape), strict=True):
            if ours < 2 if fixed is None else ours != fixed:
                return False
    shapes = [value.shape for value in inputs.values()]
    return all(condition.holds() for condition in conditions_of(trace.program, shapes, trace.decisions))


def _explain(breaches: Sequence[Breach], ranges: Mapping[dims.Symbol, Sequence[int]], traced: Sizes) -> str:
    (condition, sizes), conditions = breaches[0], [breach.condition for breach in breaches]
    shown = [f"{s}={size}" for s, size in sizes.items() if s in condition.symbols or size != traced[s]]
    flags = flags_that_hold(ranges, conditions, traced) if all(c.holds_at(traced) for c in conditions) else ""
    advice = f"Pass {flags}" if flags else "Give the dims only sizes for which that holds"
    return f"at {' and '.join(shown) or 'these sizes'}, because its trace assumes {condition}. {advice}"


class Search:
    """Looks for sizes at which the module computes something other than the graph."""

    def __init__(self, trials: Trials, flat: Flat | None, paths: Sequence[list[Condition]] = ()) -> None:
        """`paths` has the conditions of each trace so far in which no dim is fixed."""
        self.trials, self._flat, self._paths = trials, flat, paths
        self._ranges = declared_ranges(trials.shapes.values())
        self._largest = {symbol: sizes[-1] for symbol, sizes in self._ranges.items()}
        self._agreed: dict[frozenset[object], int] = {}  # By sizes, on how many styles of input.
        self._differing: set[frozenset[object]] = set()
        self._traces_left = 0

    def breaches(self, conditions: Sequence[Condition], region: Sequence[Condition] = ()) -> list[Breach]:
        """Among the sizes in `region`. It goes on after the first, so that advice can avoid them all."""
        breaches: list[Breach] = []
        path: list[Condition] = []  # The module's own conditions so far. They come first.
        for condition in [*conditions, *map(above_one, self._ranges)] if self._ranges else ():
            if is_certain(condition, self._ranges):
                continue
            self._traces_left = _MOST_TRACES
            given = path if condition.is_own else [breach.condition for breach in breaches]
            if sizes := self._difference([*region, *given, condition.negated()], conditions):
                breaches.append(Breach(condition, sizes))
            path += [condition] if condition.is_own else []
        return breaches

    def refusal(self, breaches: Sequence[Breach]) -> UnsupportedError:
        explanation = _explain(breaches, self._ranges, self.trials.traced)
        return UnsupportedError(f"the module computes something else {explanation}")

    def sizes_beyond(self, breaches: Sequence[Breach], known: Sequence[Condition]) -> Sizes | None:
        """Sizes at which the module goes the other way at as many of the harmful branches as it can, and only there."""
        own, traced = [condition for condition in known if condition.is_own], self.trials.traced

        def is_harmful(condition: Condition) -> bool:
            sizes = next(points(self._ranges, self._narrowed([condition.negated()], own), traced), None)
            return sizes is not None and self._differs(sizes, _STYLES_WHEN_LARGE)

        harmful = [breach.condition for breach in breaches if len(breaches) == 1 or is_harmful(breach.condition)]
        wishes = [*(c.negated() for c in harmful), *map(above_one, self._ranges), *(c for c in own if c not in harmful)]
        found = points(self._ranges, self._narrowed(wishes[:1], wishes[1:]), traced)
        return next(filter(self.trials.runs, itertools.islice(found, _MOST_FAILURES)), None)

    def without_ones(self, sizes: Sizes, region: Sequence[Condition]) -> Sizes:
        """Sizes in the region with as few ones as may be, since PyTorch fixes those."""
        if 1 not in sizes.values():
            return sizes
        found = points(self._ranges, self._narrowed(region, list(map(above_one, self._ranges))), sizes)
        return next(filter(self.trials.runs, itertools.islice(found, _MOST_FAILURES)), sizes)

    def _difference(self, side: Sequence[Condition], known: Sequence[Condition]) -> Sizes | None:
        """Sizes that meet `side` and at which the graph is wrong. `known` are the conditions of the current trace."""
        is_own, ends = side[-1].is_own, []
        for sizes in self._ends(side, known):
            ends.append(sizes)
            if self._differs(sizes, (len(STYLES) if sizes is ends[0] else _STYLES_WHEN_LARGE) if is_own else 1):
                return sizes
        if not (is_own and ends and self._traces_left and self._flat is not None):
            return None
        self._traces_left -= 1
        path = list(side)
        for condition in (further := self._conditions_at(self._flat, ends[0])):
            if condition.is_own and all(condition.source != c.source or condition.symbols != c.symbols for c in path):
                if found := self._difference([*path, condition.negated()], further):
                    return found
                path.append(condition)
        return None

    def _ends(self, side: Sequence[Condition], known: Sequence[Condition]) -> Iterator[Sizes]:
        """The smallest and the largest sizes. For the module's own branch, also the largest of every dim."""
        traced, is_own = self.trials.traced, side[-1].is_own
        for usual, largest in [(traced, False), (traced, True), (self._largest, True)][: 3 if is_own else 2]:
            if (sizes := next(points(self._ranges, side, usual, largest), None)) is None:
                return
            if is_own and not self.trials.runs(sizes):
                others = points(self._ranges, self._narrowed(side, known), usual, largest)
                sizes = next(filter(self.trials.runs, itertools.islice(others, _MOST_FAILURES)), None)
            if sizes:
                yield sizes

    def _narrowed(self, side: Sequence[Condition], known: Sequence[Condition]) -> Sequence[Condition]:
        """`side` plus the `known` conditions that can hold with it. The module may need them, as for a reshape."""
        for condition in known:
            if any(points(self._ranges, [condition, *side], self.trials.traced)):
                side = [condition, *side]
        return side

    def _differs(self, sizes: Sizes, styles: int) -> bool:
        """Whether the module and the graph differ at these sizes, on that many styles of input."""
        if self._agreed.get(key := frozenset(sizes.items()), 0) >= styles:
            return False
        if (
            key in self._differing
            or (styles > 1 and self._has_other_state(sizes))
            or self.trials.differs(sizes, styles)
        ):
            self._differing.add(key)
            return True
        self._agreed[key] = styles
        return False

    def _has_other_state(self, sizes: Sizes) -> bool:
        assert self._flat is not None
        try:
            return not check_attributes(self._flat, self.trials, sizes) <= self.trials.buffers.keys()
        except UnsupportedError:
            return True

    def _conditions_at(self, flat: Flat, sizes: Sizes) -> list[Condition]:
        """The conditions of a trace at these sizes. PyTorch fixes a size of 1, which hides decisions on it."""
        ones = {symbol: 1 for symbol, size in sizes.items() if size == 1}
        shapes = {name: dims.substitute(shape, ones) for name, shape in self.trials.shapes.items()}
        if len(ones) == len(sizes):
            return []
        for known in () if ones else self._paths:
            if all(condition.holds_at(sizes) for condition in known):  # A new trace would go the same way.
                return known
        return conditions_at(flat, shapes, sizes)
