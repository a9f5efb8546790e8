"""Whisper's front end, from samples to a log-mel spectrogram."""

from __future__ import annotations

import math

from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.ops.short_time import stft
from mil_lower.graph.types import FLOAT32, Array

_LEAST_POWER, _DECADES = 1e-10, 8


def log_mel(audio: Value, n_fft: int, hop: int, filters: Array) -> Value:
    """[1, samples] as [1, bands, samples / hop], given filters of [bins, bands]."""
    with located(Origin("STFT", "log_mel.stft")):
        spectrum = ops.narrow(stft(audio, n_fft, hop, window="hann"), -1, 0, audio.shape[-1] // hop)
    with located(Origin("MelFilters", "log_mel.filters")):
        power = ops.matmul(constant(filters.T.astype(FLOAT32), FLOAT32), ops.norm_sq(spectrum))
    with located(Origin("Log", "log_mel.log")):
        decades = ops.log(ops.maximum(power, _LEAST_POWER)) / math.log(10)
        return (ops.maximum(decades, ops.reduce_max(decades, (1, 2), keepdims=True) - _DECADES) + 4) / 4
