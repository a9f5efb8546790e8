"""One call of a stream as it is built: its memories, and which of its steps lie inside the clip.

A value that runs over time becomes a `Flow`: `rate` steps in each call, `delay` steps late. So position i of call n
holds step n·rate + i − delay. Steps are counted from n·rate here, which makes them the same numbers in every call. A
position outside the clip holds anything, so a rule that reads one masks it first.

Padding at the start makes a delay negative. The steps before the first call then follow from no input. They are
computed beforehand, by one long call number −1, the *warm-up*, whose memories the first call starts from.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.constants import constant, known
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.streaming.clip import Clip, Refusal
from mil_lower.graph.types import FLOAT32, INT32, Array, Type, with_dim


class Border(NamedTuple):
    """Padding at the start that copies later steps. It is filled in by `Call.steps`, once those have arrived."""

    width: int
    reflects: bool
    unread: int = 0  # Its first steps, which need not be right.

    def source(self, step: Array | int) -> Array:
        return np.asarray(2 * self.width - step if self.reflects else np.full_like(step, self.width))


@dataclass(frozen=True)
class Flow:
    chunk: Value
    axis: int
    delay: int
    size: Dim  # Of that axis, for the whole clip.
    outer: int = 1  # The axis holds this many series, one after another, as when time is merged into the batch.
    is_steady: bool = False  # All its steps are the same, so any delay is right.
    border: Border | None = None

    @property
    def rate(self) -> int:
        return int(self.chunk.shape[self.axis]) // self.outer


@dataclass(frozen=True)
class Plan:
    """What one build of the call tells the next."""

    warm_up: int = 0  # If not 0, this is the warm-up, and it is as long as that many calls.
    waits: int = 2**24  # The calls after which no position lies before the clip.
    ends: bool = True  # Whether the call is told where the clip ends.
    initial: Mapping[int, Value] = field(default_factory=dict)  # By memory, what it starts from unless that is zeros.


@dataclass
class Memory:
    state: Value
    held: Value  # As the call starts.
    is_early: bool  # It holds steps from before the first call.
    new: Value | None = None


class Call:
    def __init__(self, clip: Clip, chunk: int, plan: Plan) -> None:
        self.clip, self.plan, self._scale = clip, plan, plan.warm_up or 1
        self.chunk = chunk * self._scale
        self.memories: list[Memory] = []
        self.padding = Value(Type(INT32, (1,)))
        self.waits = self.early = 0  # In calls: the longest wait for the clip's start, and how early a step comes.
        # Element k tells whether k calls have been made. It is shifted and not counted, so it never outgrows fp16.
        self.age = Memory(state := Value(Type(FLOAT32, (max(plan.waits, 1),))), state, is_early=False)
        with located(Origin("Stream", "calls")):
            self._made = ops.concatenate([constant([1.0]), state])
            self.age.new = ops.narrow(self._made, 0, 0, state.size)

    def unit(self, rate: int) -> int:
        """A rate as it is outside the warm-up."""
        return rate // self._scale

    def count(self, size: Dim) -> int:
        """What a dim of the whole clip becomes in a call."""
        slope = self.clip.slope(size)
        return int(slope * self.chunk) if slope else self.clip.fixed(size, "its size")

    def result(self, whole: Value, chunk: Value, delay: int, like: Flow | None = None) -> Flow:
        """The flow for a value of the whole clip. It has the steps of `like`, if that is given."""
        (axis,) = self.clip.axes(whole)
        if chunk.shape != tuple(map(self.count, whole.shape)):
            raise Refusal("its result does not keep pace with its input")
        chunk.name = chunk.name or whole.name
        found = Flow(chunk, axis, delay, whole.shape[axis])
        found = replace(found, outer=like.outer, is_steady=like.is_steady, border=like.border) if like else found
        self._note(found)
        return found

    def lengths(self, x: Flow, steps: Array) -> Array:
        """Its steps for clips of that many."""
        return self.clip.sizes(x.size, steps) // x.outer

    def recall(self, x: Flow, shape: Shape) -> Memory:
        """A new memory of the steps of `x`. Every build must ask for the same ones, in the same order."""
        self._note(x)
        held = state = Value(Type(x.chunk.dtype, shape))
        if self.plan.warm_up:
            held = ops.zeros(shape, state.dtype)
        elif (initial := self.plan.initial.get(len(self.memories))) is not None:
            held = choose(self.after_calls(np.ones(1, int)), state, initial)
        self.memories.append(Memory(state, held, x.delay < 0 and x.border is None))
        return self.memories[-1]

    def steps(self, x: Flow, first: int, count: int) -> Value:
        """`count` steps from `first` on. Those that have yet to arrive are zeros, and must not matter."""
        back, joined = max(-x.delay - first, 0), x.chunk
        if back:
            memory = self.recall(x, with_dim(joined.shape, x.axis, back))
            joined = ops.concatenate([memory.held, joined], x.axis)
        joined = self._with_border(x, joined, -x.delay - back)
        if back:
            memory.new = ops.narrow(joined, x.axis, x.rate, back)
        start = first + x.delay + back
        joined = ops.pad_axis(joined, x.axis, 0, max(start + count - back - x.rate, 0))
        return ops.narrow(joined, x.axis, start, count)

    def least_delay(self, x: Flow, last: Array) -> int:
        """For a result whose step j, of those in one call, reads `x` up to step `last[j]`."""
        calls = (last + x.delay) // self.unit(x.rate)
        if x.border:
            calls[0] = max(calls[0], self._border_call(x))
        return int((calls * len(last) - np.arange(len(last))).max())

    def delayed(self, x: Flow, delay: int) -> Flow:
        """With at least that delay, and with its border filled in."""
        delay = max(delay, self.least_delay(x, np.arange(self.unit(x.rate))))
        if x.is_steady or (delay == x.delay and not x.border):
            return replace(x, delay=delay)
        chunk = self.steps(_unmerged(x), -delay, x.rate)
        return replace(x, chunk=ops.reshape(chunk, x.chunk.shape), delay=delay, border=None)

    def certain(self, x: Flow) -> Flow:
        """So late that each step is known to exist as it passes. `x[:-3]` has to wait for three more."""
        return self.delayed(x, -int(self.lengths(x, np.zeros(1, int))[0]))

    def after_calls(self, calls: Array) -> Value | None:
        """For each number, whether that many calls came before this one. None if they always did."""
        if self.plan.warm_up:
            return constant(calls < 0)
        if calls.max() <= 0:
            return None
        self.waits = max(self.waits, int(calls.max()))
        return ops.take(self._made, constant(calls.clip(0), INT32), wraps=False) > 0.5

    def inside(self, x: Flow, first: int, count: int, start: bool = True, end: bool = True) -> Value | None:
        """For `count` steps from `first` on, whether each is past the start and before the end. None if all are."""
        steps = first + np.arange(count)
        begun = self.after_calls(-(steps // x.rate)) if start else None
        if not (end and self.plan.ends) or self.plan.warm_up:
            return begun
        shortest = (first - int(self.lengths(x, np.zeros(1, int))[0])) // x.rate - 1
        clips = np.arange(min(shortest, 0) * self.chunk, self.chunk + 1)
        needed = clips[np.searchsorted(self.lengths(x, clips), steps, "right").clip(max=len(clips) - 1)]
        lasts = self.padding <= constant(self.chunk - needed, INT32)
        return lasts if begun is None else begun & lasts

    def masked(self, x: Flow, start: bool, end: bool, fill: float = 0) -> Flow:
        """With `fill` before the clip's start, after its end, or both."""
        x = self.certain(x) if end else self.delayed(x, x.delay)
        if (inside := self.inside(x, -x.delay, x.rate, start, end)) is not None:
            inside = ops.reshape(inside, (x.rate, *[1] * (x.chunk.ndim - x.axis - 1)))
        return replace(x, chunk=choose(inside, x.chunk, constant(fill, x.chunk.dtype)), is_steady=False)

    def _note(self, x: Flow) -> None:
        self.early = max(self.early, -(x.delay // self.unit(x.rate)))

    def _border_call(self, x: Flow) -> int:
        """The call in which the last step that the border copies arrives."""
        assert x.border is not None
        return (int(x.border.source(min(x.border.unread, x.border.width))) + x.delay) // self.unit(x.rate)

    def _with_border(self, x: Flow, joined: Value, first: int) -> Value:
        if x.border is None or self.plan.warm_up:
            return joined
        call = self._border_call(x)
        steps = call * x.rate + first + np.arange(joined.shape[x.axis])
        sources = np.where((steps >= 0) & (steps < x.border.width), x.border.source(steps), steps)
        filled = ops.take(joined, constant((sources - steps[0]).clip(0, len(steps) - 1), INT32), x.axis, wraps=False)
        filled = choose(self.after_calls(np.array([call])), filled, joined)
        return choose(self.after_calls(np.array([call + 1])), joined, filled)


def choose(condition: Value | None, x: Value, other: Value) -> Value:
    """`where`, in the shape of `x`. None is always true, and a side that is never taken is not read."""
    held = None if condition is None else known(condition)
    if condition is None or (held is not None and held.all()):
        return x
    return ops.broadcast_to(other, x.shape) if held is not None and not held.any() else ops.where(condition, x, other)


def _unmerged(x: Flow) -> Flow:
    if x.outer == 1:
        return x
    chunk = ops.reshape(x.chunk, with_dim(x.chunk.shape, x.axis, x.outer, x.rate))
    return replace(x, chunk=chunk, axis=x.axis + 1, outer=1)
