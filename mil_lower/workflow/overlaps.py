"""The interpreter's part for `Windows` of one call: where the windows lie, and how their results become one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.audio import Audio, time_last
from mil_lower.workflow.interpreter import Interpreter
from mil_lower.workflow.rows import longest
from mil_lower.workflow.stages import ENCODED, NEXT, Frames

Run: TypeAlias = Callable[[Array], Array]  # From a window's samples to its result, without the batch axis.


def mean_of_windows(run: Run, audio: Array, length: int) -> Array:
    """Over the fewest windows that cover the audio. They are spread evenly, so that none needs padding."""
    count, last = math.ceil(len(audio) / length), max(len(audio) - length, 0)
    starts = [last * number // max(count - 1, 1) for number in range(count)]
    return np.asarray(np.mean([run(audio[start : start + length]) for start in starts], 0, np.float64))


class FrameStream:
    """Each frame of a recording once, from windows of `size` samples. Only one window's samples are held.

    A window's first `left` and last `right` frames lack context, so they are taken from its neighbours. The first may
    hold `whole` samples, if those are all.
    """

    def __init__(
        self, run: Run, medium: Audio, frames: Frames, size: int, length: int, left: int = 0, right: int = 0
    ) -> None:
        """A window gives `length` frames."""
        self._run, self._medium, self._frames, self._size = run, medium, frames, size
        self._length, self._left, self._right = length, left, right
        self.whole, self.lead = size, 0  # The second is the samples that a window has before its first frame.
        self.samples = 0  # So far.

    def of(self, pieces: Iterable[Array]) -> Iterator[Array]:
        """The frames of each window, as soon as its samples have come."""
        held, start, done = np.zeros(self.lead, FLOAT32), 0, 0
        hop = self._length - self._left - self._right
        for piece in pieces:
            held, self.samples = np.concatenate([held, piece]), self.samples + len(piece)
            while len(held) > (self._size if start else self.whole):
                if hop < 1:
                    strides = f"strides of {self._left} and {self._right}"
                    raise InvalidError(f"a window of {self._length} frames has none left between {strides}")
                yield self._run(held[: self._size])[done - start : self._length - self._right]
                held, start, done = held[hop * self._frames.step :], start + hop, start + self._length - self._right
        self._medium.check(range(self.samples))
        while done < (count := self._frames.count(self.samples)) and len(held) >= self._medium.least:
            yield (rows := self._run(held)[done - start : count - start])
            held, start, done = held[hop * self._frames.step :], start + hop, done + len(rows)


def overlapping(run: Run, medium: Audio, frames: Frames, length: int, left: int, right: int) -> FrameStream:
    right = max(right, math.ceil(frames.span / frames.step) - 1)  # These reach beyond the window.
    return FrameStream(run, medium, frames, length * frames.step, length, left, right)


def frame_stream(
    interpreter: Interpreter,
    length: int | None = None,
    strides: Sequence[int] | None = None,
    run: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> FrameStream:
    """Of the first call's first output. `length` and `strides`, in frames, take the place of the workflow's own."""
    workflow, call = interpreter.workflow, run or interpreter.run
    ((name, medium),), windows = workflow.media(Audio).items(), workflow.windows
    assert windows is not None and windows.frames is not None
    most, frames, chunks = longest(time_last(interpreter.input_type(name))), windows.frames, windows.chunks
    output = ENCODED if len(workflow.calls) > 1 else next(iter(workflow.outputs))
    past = {key: np.zeros(interpreter.input_type(key).shape, FLOAT32) for key in (chunks.carried if chunks else ())}

    def rows(window: Array) -> Array:
        found = call({name: window, **past})
        past.update({key: found[NEXT + key] for key in past})
        return np.asarray(found[output][0])

    if chunks:
        stream = FrameStream(rows, medium, frames, most, chunks.frames)
        stream.lead = chunks.lead
        return stream
    own = min(most if length is None else length, most // frames.step)
    stream = overlapping(rows, medium, frames, own, *(strides or [round(own * windows.overlap)] * 2))
    stream.whole = most if length is None else min(length * frames.step, most)
    return stream
