"""Loops: unrolled when they are static and small, and otherwise a `while_loop`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from mil_lower.converters.onnx_import.branches import choose, settle
from mil_lower.converters.onnx_import.loop_buffers import RolledLoop
from mil_lower.converters.onnx_import.loop_limits import limits_in_condition
from mil_lower.converters.onnx_import.loop_state import Carried, NeedsUnrolling, Trial
from mil_lower.converters.onnx_import.padded_sequence import alike
from mil_lower.converters.onnx_import.regions import describe, form, is_sequence, nest, tensors
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, constant, known
from mil_lower.graph.core import Value, next_serial
from mil_lower.graph.dims import UNBOUNDED, Dim
from mil_lower.graph.op import sizes
from mil_lower.graph.types import INT32, INT64, Type

# Limits on unrolling, as (iterations, values built).
_SMALL = (16, 4_000)  # Within this, a loop is always unrolled.
_LARGE = (4096, 400_000)  # Within this, it is unrolled unless it makes a plain `while_loop`.

Step = Callable[[Value, list[Any]], tuple[Value, list[Any], list[Value]]]


@dataclass(frozen=True)
class Loop:
    """`step` takes the iteration number and the state. It returns whether to go on, the new state, and a row of each
    scan output. The results are the last state, then the stacked rows."""

    step: Step
    state: list[Any]
    trips: Dim | None  # The most iterations, if there is a limit.
    go: Value
    is_peeled: bool = False

    def build(self) -> list[Any]:
        if (results := self._unrolled(*_SMALL)) is not None:
            return results
        try:
            loop, rolled = self._normalized()
            plain = rolled.is_plain and list(map(form, loop.state)) == list(map(form, self.state))
            if plain or (results := self._unrolled(*_LARGE)) is None:
                state, stacks = rolled.build()
                results = [*nest(loop.state, state), *stacks]
        except NeedsUnrolling:
            if (results := self._unrolled(*_LARGE)) is None:
                raise
        return results

    def _run(self, index: Value, state: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        go, state, rows = self.step(index, state)
        return settle(go), list(map(settle, state)), list(map(settle, rows))

    def _unrolled(self, most_trips: int, most_values: int) -> list[Any] | None:
        if not (self.trips is None or isinstance(self.trips, int)):
            return None
        go, state, start = self.go, self.state, next_serial()
        rows: list[list[Value]] = []
        while len(rows) != self.trips:
            if (decided := known(go)) is not None and not decided.item():
                break
            if decided is None or len(rows) == most_trips or next_serial() - start > most_values:
                return None
            go, state, row = self._run(constant(len(rows), INT64), state)
            rows.append(list(map(_shaped_like, row, rows[0])) if rows else row)
        if not rows:
            return [*state, *(ops.zeros((0, *row.shape), row.dtype) for row in self._run(constant(0, INT64), state)[2])]
        return [*state, *(ops.stack(column) for column in zip(*rows, strict=True))]

    def _normalized(self) -> tuple[Loop, RolledLoop]:
        """An equal loop whose state keeps its form, and whose trip count is the least that its condition implies."""
        loop, carried, trial = self._infer_state()
        limits, only_limits = limits_in_condition(trial)
        limits += [] if self.trips is None else [self.trips]
        trips = reduce(dims.minimum, limits) if limits else None
        if trips is not None and (self.trips is None or not dims.same(trips, self.trips)):
            loop, carried, trial = replace(loop, trips=trips)._infer_state()
        return loop, RolledLoop(trial, carried, loop.trips, loop.go, bool(limits and only_limits and known(loop.go)))

    def _infer_state(self) -> tuple[Loop, list[Carried], Trial]:
        """Loosens the guesses at how the state changes until a trial bears them out."""
        carried = [Carried(value) for value in tensors(self.state)]
        while True:
            trial = self._trial(carried)
            if list(map(form, trial.state)) != list(map(form, self.state)):
                return self._with_body_types(trial)._infer_state()
            changes = list(zip(carried, trial.before, trial.after, strict=True))
            # Counters and invariants come first, since shapes may be computed from them.
            revised = [each.with_contents_revised(old, new) for each, old, new in changes]
            if revised == carried:
                revised = [each.with_shape_revised(old, new, trial) for each, old, new in changes]
            if revised == carried:
                return self, carried, trial
            carried = revised

    def _trial(self, carried: list[Carried]) -> Trial:
        start, count = next_serial(), Value(Type(INT32, ()))
        # As a bounded dim, the iteration number gives slices such as x[i : i + 1] a known size.
        most = UNBOUNDED if self.trips is None else min(dims.bounds(self.trips)[1], UNBOUNDED)
        index = number = as_dim(count, 0, most if most == UNBOUNDED else max(most - 1, 0))
        if self.trips is not None and not dims.depends_on_data(self.trips):
            index = dims.minimum(index, dims.maximum(self.trips - 1, 0))
        trial = Trial(start, count, number, index)
        for each in carried:
            value, lengths = each.stand_in(index)
            trial.before.append(value)
            trial.lengths.append(lengths)
        before = nest(self.state, trial.before)
        go, after, rows = self._run(sizes(index), before)
        trial.go = ops.reshape(go, ())
        trial.state = [
            alike(new, old)[0] if is_sequence(old) and is_sequence(new) and form(old) != form(new) else new
            for old, new in zip(before, after, strict=True)
        ]
        # ONNX requires that a scan output's rows have one shape. A slice x[i : i + 1] is assumed to stay within x, so
        # that its length is 1. A run that breaks either assumption fails.
        trial.rows = [ops.reshape(row, dims.substitute(row.shape, {number: 0})) for row in rows]
        trial.after = [ops.reshape(v, [_one_if_sliced(n, number) for n in v.shape]) for v in tensors(trial.state)]
        return trial

    def _with_body_types(self, trial: Trial) -> Loop:
        """The loop with a first state of the form that its body gives."""
        state, changes_rank = [], False
        for old, new in zip(self.state, trial.state, strict=True):
            if form(old) == form(new):
                state.append(old)
            elif is_sequence(old) and is_sequence(new):
                state.append(alike(old, new)[0])
            elif not self.is_peeled and (first := self._at_rank_of(old, new, trial)) is not None:
                state.append(first)
                changes_rank = True
            else:
                raise NeedsUnrolling(
                    f"a value changes from {describe(old)} to {describe(new)} in the loop, and Core ML's loops keep "
                    "ranks and element types (rule A17): export it with a first value of the later type"
                )
        return (
            replace(self, state=state, step=self._peeled, is_peeled=True)
            if changes_rank
            else replace(self, state=state)
        )

    def _at_rank_of(self, old: Any, new: Any, trial: Trial) -> Value | None:
        """The initial value at the rank that the body gives. Only a loop that never runs returns it."""
        if not isinstance(old, Value) or not isinstance(new, Value) or old.dtype != new.dtype:
            return None
        shape = [1 if trial.inner_symbols(size) else size for size in new.shape]
        if dims.same(old.size, dims.product(shape)):
            return ops.reshape(old, shape)
        if old.size == 1:
            return ops.broadcast_to(ops.reshape(old, ()), shape)
        if old.size == 0 and shape:
            return ops.zeros((0, *shape[1:]), old.dtype)
        runs = known(self.go) and (self.trips is None or dims.at_most(1, self.trips))
        return ops.zeros(shape, old.dtype) if runs else None

    def _peeled(self, index: Value, state: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        """A step with a branch of its own for the first iteration, which reads the first state as it was given."""
        first_rows: list[Value] = []

        def first() -> list[Any]:
            go, after, rows = self._run(constant(0, INT64), self.state)
            first_rows.extend(rows)
            return [go, *after, *rows]

        def later() -> list[Any]:
            go, after, rows = self._run(index, state)
            return [go, *after, *map(_shaped_like, rows, first_rows)]

        go, *results = choose(ops.equal(index, 0), first, later)
        return go, results[: len(state)], results[len(state) :]


def _one_if_sliced(size: Dim, number: Dim) -> Dim:
    sliced = dims.symbols(size) == [number] and dims.bounds(size) == (0, 1) and dims.substitute(size, {number: 0}) == 1
    return 1 if sliced else size


def _shaped_like(row: Value, first: Value) -> Value:
    """A scan output's row in the shape of the first row, as ONNX Runtime gives it."""
    return ops.reshape(row, first.shape) if row.ndim != first.ndim and dims.same(row.size, first.size) else row
