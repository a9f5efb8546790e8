"""How `mil-lower run` on a stream grows with the recording, from reading its file to writing the result."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import mil_lower
import mil_lower.graph as g
from mil_lower.samples.audio import wave_writer
from mil_lower.samples.recordings import speech
from scripts.benchmarks.measure import measure_with_cpu

_RATE, _CHUNK, _MINUTES = 16000, 4096, (1, 10, 60)


def run() -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        package = mil_lower.convert(
            _denoiser(), folder / "m.mlpackage", stream={"t": _CHUNK}, sample_rate=_RATE
        ).package
        for minutes in _MINUTES:
            with wave_writer(folder / "in.wav", _RATE, 1) as write:
                for _ in range(minutes):
                    write(speech(60 * _RATE)[:, None])
            command = [
                "run",
                package,
                "--runtime",
                "simulator",
                "--inputs",
                folder / "in.wav",
                "-o",
                folder / "out.wav",
            ]
            _, peak, seconds = measure_with_cpu([sys.executable, "-m", "mil_lower", *command], 3600)
            each = (seconds - rows[-1]["CPU seconds"]) / (minutes - rows[-1]["minutes"]) if rows else None
            rows.append(
                {"minutes": minutes, "CPU seconds": seconds, "for each further minute": each, "peak MB": peak / 1e6}
            )
    return rows


def _denoiser() -> g.Graph:
    """A mask for each frame of a spectrum, from two convolutions that look a frame ahead."""
    graph, rng = g.Graph(), np.random.default_rng(0)
    x = graph.input("x", "float32", (1, "t"))
    z = g.stft(x, 512, 256, window="hann")
    first, second = (g.constant(rng.normal(size=shape) / 30) for shape in ((16, 257, 3), (257, 16, 3)))
    mask = g.sigmoid(g.conv(g.tanh(g.conv(abs(z), first, pads=[(1, 1)])), second, pads=[(2, 0)]))
    graph.output("y", g.istft(z * mask, 512, 256, window="hann", length=x.shape[1]))
    return graph
