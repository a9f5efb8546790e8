"""Outputs that a package gives as images. Pixels are whole numbers in 0..255, which may not hold the values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from mil_lower.comparison.arrays import Figures, decibels
from mil_lower.comparison.judging import Demand
from mil_lower.graph.types import Array
from mil_lower.package.pixels import Pixels
from mil_lower.verification.expecting import Expectation
from mil_lower.workflow.picture import Enlarged

_OVERSHOOT = 8  # Levels beyond 0..255. A model that draws pictures often goes a little past black and white.
_MUCH_CLIPPED = 1 / 3
_LEAST_SNR = 15  # Of what varies, after rounding.
_SAMPLED, _MOST_PROBES = 2**16, 16


def without_rounding(pixels: Pixels, got: Array, want: Array) -> Array:
    """`got` without the error that an image must have: half a level, and all that is beyond 0..255."""
    if got.shape != want.shape or pixels.floats:
        return got
    levels = pixels.nearest_planes(got).astype(np.float32)
    low, high = np.where(levels == 0, -np.inf, levels - 0.5), np.where(levels == 255, np.inf, levels + 0.5)
    return np.asarray(np.clip(want, pixels.tensor(low, np.float32), pixels.tensor(high, np.float32)), want.dtype)


def unfit_images(expected: Expectation) -> Iterator[Figures]:
    """A failure for each image whose settings lose what the model gives.

    That is judged on the user's samples. Without them the input's scale is a guess, so any probe that fits will do.
    """
    ordinary = [probe for probe in expected.results if probe.demand is Demand.FULL]
    given = [probe for probe in ordinary if probe.given][:_MOST_PROBES]
    groups = [given] if given else [[probe] for probe in ordinary]
    for port in expected.signatures[ordinary[0].steps[0].function].outputs:
        is_known = isinstance(expected.source.workflow.meaning(port.name), Enlarged)  # It has the input's settings.
        if (pixels := port.image) and not pixels.floats and not is_known:
            faults = [_fault(pixels, (expected.results[probe][0][port.name] for probe in group)) for group in groups]
            if all(faults):
                yield Figures(port.name, groups[0][0].label, None, None, 0, faults[0])


def _fault(pixels: Pixels, tensors: Iterable[Array]) -> str | None:
    levels = np.concatenate([pixels.levels(x).flat[:: x.size // _SAMPLED | 1] for x in tensors])
    if not (levels := levels[np.isfinite(levels)]).size:
        return None
    if (share := np.mean(np.abs(levels - 127.5) > 127.5 + _OVERSHOOT)) > _MUCH_CLIPPED:
        fault = f"{share:.0%} of its values are clipped"
    elif np.ptp(levels) and levels.max() < _OVERSHOOT and _rounded_snr(levels) < _LEAST_SNR:
        fault = "it is nearly black"
    else:
        return None
    return (
        f"{fault}, as its pixels would be {levels.min():.4g} to {levels.max():.4g} and not 0 to 255. "
        "Give the image a scale, mean and std that fit, or leave it an array"
    )


def _rounded_snr(levels: Array) -> float:
    return decibels(levels - levels.mean(), np.rint(levels).clip(0, 255) - levels)
