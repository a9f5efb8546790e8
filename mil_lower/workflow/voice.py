"""Speech as an output, and the interpreter's part for a `Vocode` stage. SpeechSynthesizer.swift follows this file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, INT32, Array, Type
from mil_lower.workflow.meanings import JudgedAs
from mil_lower.workflow.rows import longest, padded, shortest_fitting
from mil_lower.workflow.stages import Vocode

if TYPE_CHECKING:
    from mil_lower.workflow.interpreter import Interpreter

_LONGEST_TOKEN = 2**14  # Frames. More is minutes of one sound.


@dataclass(frozen=True)
class Speech:
    """Samples in -1..1."""

    judged_as: ClassVar[JudgedAs] = "values"
    rate: int
    speakers: int = 0  # To choose from.
    letters: dict[str, int] = field(default_factory=dict)  # Each one's token. If empty, the package has a tokenizer.
    blank: int | None = None  # The token around each letter.

    def spelled(self, text: str) -> list[int]:
        """As transformers does it: the letter that doubles as the blank parts the text, and gets no blanks itself."""
        lowered = "".join(letter if letter in self.letters else letter.lower() for letter in text)
        ids = [self.letters[letter] for letter in "".join(filter(self.letters.__contains__, lowered)).strip()]
        if (blank := self.blank) is None:
            return ids
        runs = ((is_blank, list(run)) for is_blank, run in groupby(ids, blank.__eq__))
        parts = (run if is_blank else [blank, *(n for token in run for n in (token, blank))] for is_blank, run in runs)
        return [token for part in parts for token in part]


class Noise:
    """Normal numbers from SplitMix64 and the Box-Muller transform, which Swift can repeat."""

    def __init__(self, seed: int) -> None:
        self._state = seed

    def draw(self, *shape: int) -> Array:
        count, step = 2 * int(np.prod(shape)), 0x9E3779B97F4A7C15
        bits = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(step) + np.uint64(self._state)
        self._state = (self._state + count * step) % 2**64
        bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
        size, angle = (((bits ^ bits >> 31) >> 11) / 2**53).reshape(-1, 2).T
        return np.asarray(np.sqrt(-2 * np.log(1 - size)) * np.cos(2 * np.pi * angle), FLOAT32).reshape(shape)


def spoken(
    interpreter: Interpreter,
    stage: Vocode,
    ids: Sequence[int],
    noise: Noise,
    speaker: int = 0,
    run: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> Iterator[Array]:
    """The samples for some tokens, a window at a time. `run` takes the place of the interpreter's."""
    run, types = run or interpreter.run, interpreter.types[stage.function]
    draws = np.zeros((1, 2, shortest_fitting(interpreter.input_type("noise").shape[2], len(ids))), FLOAT32)
    draws[..., : len(ids)] = (noise.draw(1, 2, len(ids)) * stage.noise_scale_duration)[..., : draws.shape[2]]
    found = run({"input_ids": ids, "noise": draws, "speaker": np.array([speaker], INT32)})
    durations = np.ceil(found["durations"][0, : len(ids)].astype(np.float64) / stage.speaking_rate)
    if not (durations <= _LONGEST_TOKEN).all():
        raise InvalidError(f"a token would last {durations.max():g} frames: pass a higher speaking_rate")
    rows = np.repeat(np.arange(len(ids)), durations.astype(int))
    means, spreads = (found[name][0, rows].astype(FLOAT32) for name in ("means", "spreads"))
    latents = means + noise.draw(*means.shape) * spreads * stage.noise_scale
    voice, size, done = {"voice": found["embedding"]} if "voice" in types else {}, longest(types["frame_mask"]), 0
    while done < len(rows):
        start = max(done - stage.reach, 0)
        window = latents[start : start + size]
        end = len(rows) if start + size >= len(rows) else start + size - stage.reach
        mask = padded(np.ones(len(window)), Type(FLOAT32, types["frame_mask"].shape))
        given = {"latents": np.pad(window, [(0, mask.shape[1] - len(window)), (0, 0)])[None], "frame_mask": mask}
        yield run(given | voice)["waveform"][0, (done - start) * stage.step : (end - start) * stage.step]
        done = end
