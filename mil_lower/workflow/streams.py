"""The interpreter's part for a stream: pieces of any size go in, and the outputs come out as soon as they are known."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.streaming.schedule import Series, Stream
from mil_lower.graph.types import INT32, Array


def between(array: Array, axis: int, start: int, end: int | None = None) -> Array:
    return array[(*[slice(None)] * axis, slice(start, end))]


def stretch(array: Array, axis: int, start: int, count: int) -> Array:
    """`count` steps from `start` on, with zeros for those that lie outside the array."""
    held, before = between(array, axis, max(start, 0), max(start + count, 0)), min(max(-start, 0), count)
    if (after := count - before - held.shape[axis]) or before:
        return np.pad(held, [(before, after) if n == axis else (0, 0) for n in range(array.ndim)])
    return held


def clip_length(stream: Stream, counts: Mapping[str, int]) -> int:
    """The steps of a clip whose inputs have these many."""
    name, first = next(iter(stream.inputs.items()))
    clip = counts[name] * stream.chunk // first.steps
    if any(stream.length(series, clip) != counts[name] for name, series in stream.inputs.items()):
        given = ", ".join(f"{counts[name]:,} of '{name}'" for name in stream.inputs)
        each = ", ".join(f"{series.steps:,} of '{name}'" for name, series in stream.inputs.items())
        raise InvalidError(f"the inputs do not end together: they have the steps {given}, and a call takes {each}")
    return clip


def call_inputs(stream: Stream, arrays: Mapping[str, Array], number: int, after_end: int) -> dict[str, Array]:
    """For the call of that number."""
    found = dict(arrays)
    for name, one in stream.inputs.items():
        found[name] = stretch(arrays[name], one.axis, number * one.steps, one.steps)
    if stream.padding:
        found[stream.padding] = np.array([after_end], INT32)
    return found


def until_end(stream: Stream, outputs: Mapping[str, Array], after_end: int) -> dict[str, Array]:
    """A call's outputs with zeros after their end, as a model that is told of the end gives them."""
    return {
        name: stretch(between(outputs[name], one.axis, 0, stream.before_end(one, after_end)), one.axis, 0, one.steps)
        for name, one in stream.outputs.items()
    }


class Streamer:
    """One clip. `call` must start from zeroed memories, and keep them."""

    def __init__(self, stream: Stream, call: Callable[[dict[str, Array]], Mapping[str, Any]]) -> None:
        self._stream, self._call, self._calls = stream, call, 0
        self._waiting: dict[str, Array] = {}  # The steps that no call has taken, and the inputs that are no series.

    def push(self, pieces: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        """The new steps of each output, for each call that can now be made."""
        stream, waiting = self._stream, self._waiting
        for name, piece in pieces.items():
            is_more = name in stream.inputs and name in waiting
            waiting[name] = np.concatenate([waiting[name], piece], stream.inputs[name].axis) if is_more else piece
        while all(self._count(name) >= series.steps for name, series in stream.inputs.items()):
            found = self._outputs(0, 0)
            waiting |= {name: between(waiting[name], one.axis, one.steps) for name, one in stream.inputs.items()}
            yield found
        # The caller may fill its array again.
        waiting |= {name: waiting[name].copy() for name in pieces}

    def flush(self) -> Iterator[dict[str, Array]]:
        """The rest of the outputs, once the clip has ended."""
        stream, made = self._stream, self._calls
        clip = clip_length(stream, {name: made * one.steps + self._count(name) for name, one in stream.inputs.items()})
        for number in range(made, stream.calls(clip) if clip else 0):
            yield self._outputs(number - made, stream.after_end(number, clip))

    def _count(self, name: str) -> int:
        return int(self._waiting[name].shape[self._stream.inputs[name].axis]) if name in self._waiting else 0

    def _outputs(self, number: int, after_end: int) -> dict[str, Array]:
        def inside(array: Array, series: Series) -> Array:
            first = (self._calls - 1) * series.steps - series.delay
            end = self._stream.before_end(series, after_end)
            return between(array[None] if series.stacks else array, series.axis, max(-first, 0), end)

        found = self._call(call_inputs(self._stream, self._waiting, number, after_end))
        self._calls += 1
        return {name: inside(found[name], series) for name, series in self._stream.outputs.items()}
