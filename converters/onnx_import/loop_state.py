"""How each tensor that a loop carries changes from one iteration to the next.

It is found by induction. The body is built on stand-ins that fit a guess, such as "axis 1 grows by 2". If its results
fit the same guess one iteration later, then the guess holds for every iteration. If not, a looser one is tried.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mil_lower.graph import dims
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Value, nested, walk
from mil_lower.graph.dims import UNBOUNDED, Dim, Shape, Symbol
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.op import sizes
from mil_lower.graph.rewrite import Rewriter
from mil_lower.graph.tracing import trace_dims
from mil_lower.graph.types import INT32, Type


class NeedsUnrolling(UnsupportedError):
    """The loop cannot be a `while_loop`."""


@dataclass
class Trial:
    """One iteration, built on stand-ins. It is part of no graph until it is replayed."""

    start: int  # The serial number ahead of its first value.
    count: Value  # The iteration number.
    number: Dim  # That as a symbol, unless it can only be 0.
    index: Dim  # That again, in a form that is provably below the trip count.
    before: list[Value] = field(default_factory=list)
    lengths: list[dict[int, Value]] = field(default_factory=list)  # For each tensor, the stand-ins for uneven axes.
    go: Any = None
    state: list[Any] = field(default_factory=list)  # The results, grouped into sequences.
    after: list[Value] = field(default_factory=list)  # Their tensors.
    rows: list[Value] = field(default_factory=list)

    def inner_symbols(self, item: Dim | Shape) -> list[Symbol]:
        """The symbols that are computed inside the loop, and so mean nothing outside it."""
        return [s for s in dims.symbols(item) if s.source is not None and s.source.serial > self.start]

    def reads(self, results: Sequence[Value]) -> set[Value]:
        return {*results, *(value for node in walk(results, self.start) for value in node.needs)}

    def is_repeatable(self, results: Sequence[Value]) -> bool:
        return all(node.op.pure for node in nested(walk(results, self.start)))

    def replay(self, given: Mapping[Value, Value], results: Sequence[Value]) -> list[Value]:
        """The results, built again with `given` in place of the stand-ins."""
        return Rewriter(given=given).run(results, self.start)


@dataclass(frozen=True, eq=False)
class Carried:
    """One tensor of a loop's state, with a guess at how it changes. At first that is: in its contents alone."""

    first: Value
    steps: dict[int, Dim] = field(default_factory=dict)  # For an axis that grows evenly, by how much.
    ranges: dict[int, tuple[int, int]] = field(default_factory=dict)  # For an uneven axis, its bounds.
    is_invariant: bool = False
    counter: tuple[Dim, int] | None = None  # For an integer that changes evenly: its first value, and by how much.
    is_irregular: bool = False  # It has turned out to be neither of the last two.

    @property
    def needs_buffer(self) -> bool:
        """Whether the loop must carry the tensor. An invariant or a counter follows from the iteration number."""
        return not self.is_invariant and self.counter is None

    def shape_at(self, index: Dim, lengths: Mapping[int, Value]) -> Shape:
        even = {axis: dims.normalize(self.first.shape[axis] + step * index) for axis, step in self.steps.items()}
        uneven = {axis: as_dim(lengths[axis], *bounds) for axis, bounds in self.ranges.items()}
        return tuple((even | uneven).get(axis, size) for axis, size in enumerate(self.first.shape))

    def value_at(self, index: Dim) -> Value:
        """The value of an invariant or a counter in that iteration."""
        if self.counter is None:
            return self.first
        return sizes(self.counter[0] + self.counter[1] * index, self.first.dtype).reshape(self.first.shape)

    def stand_in(self, index: Dim) -> tuple[Value, dict[int, Value]]:
        if not self.needs_buffer:
            return self.value_at(index), {}
        lengths = {axis: Value(Type(INT32, ())) for axis in self.ranges}
        return Value(Type(self.first.dtype, self.shape_at(index, lengths))), lengths

    def with_contents_revised(self, old: Value, new: Value) -> Carried:
        """The guess at whether the tensor is an invariant or a counter, corrected by one trial iteration."""
        if self.is_irregular:
            return self
        if self.is_invariant:
            return self if new is old else Carried(self.first, is_irregular=True)
        stride = None
        if old.dtype.kind == "i" and old.dtype.itemsize >= 4 and old.size == 1 and old.shape == new.shape:
            stride = dims.normalize(trace_dims(new)[0] - trace_dims(old)[0])
        if self.counter is not None:
            return self if stride == self.counter[1] else Carried(self.first, is_irregular=True)
        if new is old and not self.steps and not self.ranges:
            return Carried(self.first, is_invariant=True)
        return Carried(self.first, counter=(trace_dims(self.first)[0], stride)) if isinstance(stride, int) else self

    def with_shape_revised(self, old: Value, new: Value, trial: Trial) -> Carried:
        """The guess at how the tensor's shape changes, corrected by one trial iteration."""
        wrong = [axis for axis in range(old.ndim) if not self._holds(axis, old.shape[axis], new.shape[axis])]
        # A tensor that starts empty has had no say in the other sizes of what it was joined with.
        wrong = [axis for axis in wrong if old.shape[axis] == 0] or wrong
        steps, ranges = dict(self.steps), dict(self.ranges)
        for axis in wrong:
            step, (low, high) = dims.normalize(new.shape[axis] - old.shape[axis]), dims.bounds(new.shape[axis])
            if axis in ranges:
                least, most = ranges[axis]
                ranges[axis] = least if low >= least else 0, most if high <= most else UNBOUNDED
            elif axis not in steps and not trial.inner_symbols(step) and dims.at_most(0, step):
                steps[axis] = step
            else:
                steps.pop(axis, None)
                least, most = dims.bounds(self.first.shape[axis])
                ranges[axis] = max(min(least, low), 0), min(max(most, high), UNBOUNDED)
        return replace(self, steps=steps, ranges=ranges) if wrong else self

    def _holds(self, axis: int, old: Dim, new: Dim) -> bool:
        if axis not in self.ranges:
            return dims.same(new, old + self.steps.get(axis, 0))
        (low, high), (least, most) = dims.bounds(new), self.ranges[axis]
        return max(low, 0) >= least and min(high, UNBOUNDED) <= most
