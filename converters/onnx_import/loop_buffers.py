"""A loop whose changes are understood, as a `while_loop` over buffers of fixed size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mil_lower.converters.onnx_import.loop_limits import rehearse
from mil_lower.converters.onnx_import.loop_state import Carried, NeedsUnrolling, Trial
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, constant, known
from mil_lower.graph.core import Value
from mil_lower.graph.dims import UNBOUNDED, Dim, Shape
from mil_lower.graph.op import sizes
from mil_lower.graph.types import BOOL, INT32, with_dim

MOST_SLOTS = 2**20  # Exporters write a huge trip count to mean "no limit". No buffer is made for one.
_MOST_SPARE = 2**24  # Up to this many elements, a buffer for the worst case is cheaper than finding the real size.


@dataclass
class RolledLoop:
    trial: Trial
    carried: list[Carried]
    trips: Dim | None  # The most iterations, if there is a limit.
    go: Value
    counted: bool  # Whether only `trips` ends it.

    @property
    def is_plain(self) -> bool:
        """Whether every size follows from the trip count."""
        grows = self.trial.rows or any(each.steps for each in self.carried)
        uneven = any(each.ranges for each in self.carried) or any(map(self._uneven_axes, self.trial.rows))
        return not uneven and not (grows and self._slots is None)

    @property
    def surely_runs(self) -> bool:
        return bool(known(self.go)) and (self.trips is None or dims.at_most(1, self.trips))

    @property
    def _slots(self) -> Dim | None:
        return None if self.trips is None or dims.bounds(self.trips)[0] > MOST_SLOTS else self.trips

    def _uneven_axes(self, row: Value) -> list[int]:
        return [axis for axis, size in enumerate(row.shape) if self.trial.inner_symbols(size)]

    def _test(self, count: Value, go: Value, *rest: Value) -> Value:
        if self.trips is None:
            return go
        more = ops.less(count, self.trips)
        return more if self.counted else ops.logical_and(go, more)

    def _worst_case(self, each: Carried, old: Value, new: Value) -> Shape | None:
        """The shape of a buffer that holds the tensor whatever the data. None if it has no bound."""
        room = list(each.first.shape)
        for axis in (*each.steps, *each.ranges):
            step = each.steps.get(axis, max(dims.bounds(dims.normalize(new.shape[axis] - old.shape[axis]))[1], 0))
            if axis in each.ranges and each.ranges[axis][1] < UNBOUNDED:
                room[axis] = each.ranges[axis][1]
            elif self._slots is None or dims.at_most(UNBOUNDED // 2, step):
                return None
            else:
                room[axis] = dims.normalize(room[axis] + step * self._slots)
        return tuple(room)

    def _buffer_shapes(self) -> tuple[list[Shape], list[Shape]]:
        """The shapes of the buffers for the state, and for the scan outputs."""
        worst = list(map(self._worst_case, self.carried, self.trial.before, self.trial.after))
        modest = [
            None if room and each.ranges and dims.most(*room) > _MOST_SPARE else room
            for room, each in zip(worst, self.carried, strict=True)
        ]
        try:
            return self._measure_buffers(modest)
        except NeedsUnrolling:
            return self._measure_buffers(worst)

    def _measure_buffers(self, rooms: list[Shape | None]) -> tuple[list[Shape], list[Shape]]:
        """Completes the buffers' shapes. Those that are None are measured by running the loop once beforehand."""
        trial, slots = self.trial, self._slots
        open_ended = [i for i, room in enumerate(rooms) if room is None]
        watched = [trial.after[i].shape[axis] for i in open_ended for axis in self.carried[i].ranges]
        watched += [row.shape[axis] for row in trial.rows for axis in self._uneven_axes(row)]
        peaks: dict[Dim, Dim] = {}
        if open_ended or watched or (trial.rows and slots is None):
            count, *found = rehearse(trial, self.carried, self._test, self.go, watched)
            slots = self.trips if self.counted else as_dim(count, 0)
            peaks = {n: as_dim(v, 0, min(dims.bounds(n)[1], UNBOUNDED)) for n, v in zip(watched, found, strict=True)}

        def measured(each: Carried, new: Value) -> Shape:
            return tuple(
                dims.maximum(size, peaks[new.shape[axis]])
                if axis in each.ranges
                else dims.normalize(size + each.steps.get(axis, 0) * slots)
                for axis, size in enumerate(each.first.shape)
            )

        state = [
            measured(each, new) if room is None else room
            for room, each, new in zip(rooms, self.carried, trial.after, strict=True)
        ]
        rows = [[peaks[n] if trial.inner_symbols(n) else n for n in row.shape] for row in trial.rows]
        return state, [(dims.maximum(slots, 1), *shape) for shape in rows]

    def build(self) -> tuple[list[Value], list[Value]]:
        """The last state's tensors, and the scan outputs."""
        trial = self.trial
        rooms, stacks = self._buffer_shapes()
        held = [
            _Buffer(*parts)
            for parts in zip(self.carried, rooms, trial.before, trial.after, trial.lengths, strict=True)
            if parts[0].needs_buffer
        ]

        def body(count: Value, go: Value, *rest: Value) -> list[Value]:
            parts, given, buffers = iter(rest), {trial.count: count}, []
            (index,) = dims.substitute((trial.index,), _renamed(trial.number, count))
            for each in held:
                buffer, lengths = each.read(parts)
                given |= {each.old: _cut(buffer, each.carried.shape_at(index, lengths))}
                given |= {each.lengths[axis]: length for axis, length in lengths.items()}
                buffers.append(buffer)
            go, *found = trial.replay(given, [trial.go, *(each.written for each in held), *trial.rows])
            results = [count + 1, go]
            for each, buffer, value in zip(held, buffers, found, strict=False):
                results += each.write(buffer, given[each.old], value)
            for stack, row in zip(parts, found[len(held) :], strict=True):
                results.append(ops.scatter_nd(stack, count[None], ops.reshape(row, stack.shape[1:]), wraps=False))
            return results

        start = [constant(0, INT32), ops.reshape(ops.cast(self.go, BOOL), ())]
        start += itertools.chain.from_iterable(each.pack(each.carried.first) for each in held)
        start += [ops.zeros(shape, row.dtype) for shape, row in zip(stacks, trial.rows, strict=True)]
        count, _, *rest = ops.while_loop(self._test, body, start)
        most = UNBOUNDED if self.trips is None else min(dims.bounds(self.trips)[1], UNBOUNDED)
        iterations, parts, last = self.trips if self.counted else as_dim(count, 0, most), iter(rest), {}
        for each in held:
            buffer, lengths = each.read(parts)
            shape = list(each.carried.shape_at(iterations, lengths))
            for axis in lengths:
                if self.surely_runs and not trial.inner_symbols(each.new.shape[axis]):
                    shape[axis] = each.new.shape[axis]
            last[each.carried] = _cut(buffer, shape)
        state = [last[each] if each.needs_buffer else each.value_at(iterations) for each in self.carried]
        return state, [ops.narrow(stack, 0, 0, iterations) for stack in parts]


def _renamed(number: Dim, count: Value) -> dict[dims.Symbol, Dim]:
    return {symbol: as_dim(count, symbol.low, symbol.high) for symbol in dims.symbols(number)}


def _cut(buffer: Value, shape: Sequence[Dim]) -> Value:
    return ops.strided_slice(buffer, [0] * buffer.ndim, shape)


class _Buffer:
    """What the `while_loop` carries for one tensor: the tensor padded to its room, and each uneven length."""

    def __init__(self, carried: Carried, room: Shape, old: Value, new: Value, lengths: dict[int, Value]) -> None:
        self.carried, self.old, self.new, self.lengths = carried, old, new, lengths
        varying = {*carried.steps, *carried.ranges}
        self.room = [dims.maximum(size, 1) if axis in varying else size for axis, size in enumerate(room)]
        # Rows that are added at the end are written into the buffer, and the earlier ones are not copied.
        node = new.made_by(ops.concatenate)
        self.appends = bool(node and varying == {0} and node.attrs["axis"] == 0 and node.operands[0] is old)
        self.written = ops.concatenate(node.operands[1:]) if node and self.appends else new

    def read(self, parts: Iterator[Value]) -> tuple[Value, dict[int, Value]]:
        return next(parts), {axis: next(parts) for axis in self.lengths}

    def pack(self, value: Value) -> list[Value]:
        varying = {*self.carried.steps, *self.carried.ranges}
        value = ops.reshape(value, [n if axis in varying else self.room[axis] for axis, n in enumerate(value.shape)])
        return [ops.pad_to(value, self.room), *(sizes(value.shape[axis], INT32) for axis in self.lengths)]

    def write(self, buffer: Value, old: Value, written: Value) -> list[Value]:
        if not self.appends:
            return self.pack(written)
        start, added = old.shape[0], written.shape[0]
        rows, places = ops.reshape(written, with_dim(buffer.shape, 0, added)), ops.arange(added) + start
        return [
            ops.scatter_nd(buffer, places[:, None], rows, wraps=False),
            *[sizes(start + added, INT32)] * len(self.lengths),
        ]
