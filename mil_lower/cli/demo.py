"""`mil-lower demo`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import mil_lower
from mil_lower.cli.common import Result, command

RATE, PITCH, NOISE = 16000, 440, 0.3
N_FFT, HOP = 512, 128
LEAST_AGREEMENT = 35  # In dB.


@command
def demo() -> Result:
    """Filter a noisy tone through an STFT, a mask and an inverse STFT, all in one package."""
    import numpy as np

    from mil_lower import graph as g
    from mil_lower.graph.types import Array

    def snr(got: Array, want: Array) -> float:
        return round(float(10 * np.log10(np.sum(want**2) / np.sum((got - want) ** 2))), 1)

    net = g.Graph("denoiser")
    spectrum = g.stft(net.input("noisy", "float32", (1, RATE)), N_FFT, HOP, window="hann")
    level = abs(spectrum)
    mask = g.sigmoid(4 * (level / level.mean(-2, keepdims=True) - 4))  # Open where a bin stands out from its frame.
    net.output("filtered", g.istft(spectrum * mask, N_FFT, HOP, window="hann", length=RATE))

    tone = 0.5 * np.sin(2 * np.pi * PITCH * np.arange(RATE)[None] / RATE)
    noisy = (tone + NOISE * np.random.default_rng(0).standard_normal(tone.shape)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        summary = mil_lower.convert(net, Path(folder) / "denoiser.mlpackage", precision="fp16")
        filtered = mil_lower.load(summary.package, runtime="simulator").predict({"noisy": noisy})["filtered"]
    before, after = snr(noisy, tone), snr(filtered, tone)
    agreement = snr(filtered, net.evaluate({"noisy": noisy})["filtered"])
    lines = [
        f"One second of a {PITCH} Hz tone in white noise, through STFT, mask and inverse STFT.",
        f"  package     {summary.ops} ops, {summary.size / 1e6:.1f} MB, {summary.precision}",
        f"  SNR before  {before} dB",
        f"  SNR after   {after} dB",
        f"  agreement   {agreement} dB with NumPy",
        "The package ran in the simulator, which shows what it means, not what a chip does.",
    ]
    figures = {"snr_before_db": before, "snr_after_db": after, "agreement_db": agreement}
    return Result(
        figures | {"ops": summary.ops, "size": summary.size}, "\n".join(lines), int(not agreement >= LEAST_AGREEMENT)
    )
