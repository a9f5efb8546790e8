"""The interpreter's part for `Windows` of one call: where the windows lie, and how their results become one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.stages import Frames

Run: TypeAlias = Callable[[Array], Array]  # From a window's samples to its result, without the batch axis.


def mean_of_windows(run: Run, audio: Array, length: int) -> Array:
    """Over the fewest windows that cover the audio. They are spread evenly, so that none needs padding."""
    count, last = math.ceil(len(audio) / length), max(len(audio) - length, 0)
    starts = [last * number // max(count - 1, 1) for number in range(count)]
    return np.asarray(np.mean([run(audio[start : start + length]) for start in starts], 0, np.float64))


def joined_frames(run: Run, audio: Array, frames: Frames, length: int, left: int, right: int) -> Array:
    """Each frame of the audio once, from windows of `length` frames' steps.

    A window's first `left` and last `right` frames lack context, so they are taken from its neighbours.
    """
    right = max(right, math.ceil(frames.span / frames.step) - 1)  # These reach beyond the window.
    if left + right >= length:
        raise InvalidError(f"a window of {length} frames has none left between strides of {left} and {right}")
    parts, start, is_last = [], 0, False
    while not is_last:
        window = audio[start * frames.step : (start + length) * frames.step]
        is_last = (start + length) * frames.step >= len(audio)
        first, end = left if start else 0, frames.count(len(window)) if is_last else length - right
        if first < end:
            parts.append(run(window)[first:end])
        start += length - left - right
    return np.concatenate(parts)
