"""From a recording's frames to tokens, as they come: a `Transduce` stage, or CTC. Recognition.swift follows this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import FLOAT32, INT32, Array
from mil_lower.workflow.interpreter import Interpreter
from mil_lower.workflow.stages import LOGITS, NEXT, Transduce

_STATE = ("hidden", "cell")


class Heard(NamedTuple):
    token: int
    start: int  # In frames.
    end: int


def transduced(interpreter: Interpreter, stage: Transduce, blank: int, pieces: Iterable[Array]) -> Iterator[Heard]:
    """Greedy decoding. A call scores several frames, and its scores hold until one of them gives a token."""
    types = interpreter.types[stage.function]
    state = {name: np.zeros(types[name].shape, FLOAT32) for name in _STATE}
    size, token, at, seen, at_once = types["frames"].shape[1], stage.start, 0, 0, 0
    for frames in pieces:
        base, seen = seen, seen + len(frames)
        while at < seen:
            first, block = at, frames[at - base :][:size]
            given = {"frames": np.pad(block, [(0, size - len(block)), (0, 0)])[None], "token": np.array([token], INT32)}
            found, best = interpreter.run(given | state), blank
            while best == blank and at < first + len(block):
                best = _likeliest(found[LOGITS][0, at - first], at)
                step = stage.durations[_likeliest(found["durations"][0, at - first], at)] if stage.durations else 0
                if best != blank:
                    yield Heard(best, at, at + (step if stage.durations else 1))
                    token, state, at_once = best, {name: found[NEXT + name] for name in _STATE}, at_once + 1
                if best == blank or step or at_once >= stage.most_at_once:
                    at, at_once = at + max(step, 1), 0


def collapsed(blank: int, pieces: Iterable[Array]) -> Iterator[Heard]:
    """CTC's decoding. A run of frames with the same best class gives its token once."""
    token, start, at = blank, 0, 0
    for row in (row for rows in pieces for row in rows):
        if (best := _likeliest(row, at)) != token:
            yield from [Heard(token, start, at)] * (token != blank)
            token, start = best, at
        at += 1
    yield from [Heard(token, start, at)] * (token != blank)


def _likeliest(scores: Array, frame: int) -> int:
    if not np.isfinite(scores[best := int(scores.argmax())]):
        raise UnsupportedError(
            f"the scores of frame {frame} are not finite, so the model overflows in this package: "
            "convert it with a higher --precision (fp16, auto, fp32)"
        )
    return best
