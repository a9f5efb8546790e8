"""Signs that a window holds no speech, or that its transcript went wrong. Doubts.swift follows this file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mil_lower.graph.types import Array

_PER_SECOND, _FEWEST = 10, 5  # Levels. Fewer cannot show that a sound is steady, so it must be faint and doubted.
_INAUDIBLE, _FAINT = 1e-9, 1e-4  # Powers: -90 and -40 dB of full scale.
_STEADY, _NEARLY_STEADY = 1.5, 2  # The loudest level over the median. Speech as loud as the noise around it has more.
_TOKEN_BYTES, _REPEAT_BYTES, _FRAME_BYTES = 2, 2.25, 8  # What zlib spends on a new token, a repeated run, and a stream.


@dataclass(frozen=True)
class Thresholds:
    """Whisper's own (Radford et al. 2022, section 4.5), under transformers' names. None turns one off."""

    no_speech_threshold: float | None = 0.6
    logprob_threshold: float | None = -1.0
    # Of the tokens, as in transformers. Its suggested 1.35 rejects a sentence that is really said three times.
    compression_ratio_threshold: float | None = 2.4

    def doubts_speech(self, no_speech: float) -> bool:
        return self.no_speech_threshold is not None and no_speech > self.no_speech_threshold

    def is_unlikely(self, logprob: float) -> bool:
        return self.logprob_threshold is not None and logprob < self.logprob_threshold

    def is_repetitive(self, tokens: Sequence[int]) -> bool:
        most = self.compression_ratio_threshold
        return most is not None and compression_ratio(tokens) > most


def compression_ratio(tokens: Sequence[int]) -> float:
    """About what zlib gives. Swift has no zlib on every system, and must come to the same answer."""
    size, at = float(_FRAME_BYTES), 0
    while at < len(tokens):
        longest = 0
        for earlier in range(at):
            length = 0
            while at + length < len(tokens) and tokens[earlier + length] == tokens[at + length]:
                length += 1
            longest = max(longest, length)
        size, at = (size + _REPEAT_BYTES, at + longest) if longest > 1 else (size + _TOKEN_BYTES, at + 1)
    return _TOKEN_BYTES * len(tokens) / size


def levels(samples: Array, rate: int) -> Array:
    """The power of each tenth of a second."""
    size = max(min(rate // _PER_SECOND, len(samples)), 1)
    return np.asarray(samples[: len(samples) // size * size].reshape(-1, size).var(1, dtype=np.float64))


def is_still(samples: Array, rate: int, is_doubted: bool = False) -> bool:
    """Whether it is silence, or steady noise that is faint or in which the model doubts that anyone speaks.

    The thresholds alone are not enough: Whisper is fairly sure that pure silence says "you".
    """
    if not len(powers := np.sort(levels(samples, rate))):
        return False
    usual = powers[len(powers) // 2]
    if len(powers) < _FEWEST:
        usual = min(usual, _FAINT) if is_doubted else 0
    most = _NEARLY_STEADY * usual if is_doubted else _STEADY * min(usual, _FAINT)
    return bool(powers[-1] <= most + _INAUDIBLE)


def until_pause(window: Array, rate: int) -> int:
    """The samples up to the middle of the quietest moment in the window's last third."""
    first = len(window) - len(window) // 3
    size = min(rate // _PER_SECOND, len(window) - first)
    return first + int(levels(window[first:], rate).argmin()) * size + size // 2
