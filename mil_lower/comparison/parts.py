"""The parts of an output in which an error would be lost in the SNR of the whole.

Logits beside a mask of -10,000, scores beside box corners in the hundreds, and a signal on an offset of 1,000 can each
be entirely wrong while the whole stays above 35 dB. Each such part is judged by its own size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mil_lower.comparison.arrays import Array

_MASK, _MASK_GAP = 1e3, 16  # A mask is at least this large, and this many times larger than all the rest.
_SCALE_GAP = 8  # Slices that are this many times smaller than the next larger one are of another scale.
_LEAST_ELEMENTS = 4
_LEAST_IN_SLICE = 8
_MUCH, _MANY_TIMES = 1 / 3, 16

# In dB below the goal. A part of a right result can be worse than the whole, since rounding follows the larger terms.
_VARYING_SLACK, _SCALE_SLACK, _SLICE_SLACK = 15, 15, 25


class Part(NamedTuple):
    name: str
    signal: float  # Mean squares.
    error: float
    slack: float
    is_essential: bool = False  # It holds all of the output's information, so precision is chosen with no slack.
    is_minor: bool = False  # It is so little of the output that a coarse model may lose it.


def parts_of(want: Array, error: Array) -> Iterator[Part]:
    """The parts to judge separately. Both arrays are finite and real."""
    if not (shown := unmasked(want)).all():
        yield Part("the values that are not masked", _power(want[shown]), _power(error[shown]), 0)
        want, error = np.where(shown, want, want[shown].mean()), np.where(shown, error, 0)
    if want.size < _LEAST_ELEMENTS:
        return
    yield Part("the part that varies", _variance(want), _variance(error), _VARYING_SLACK, is_essential=True)
    for axis, size in enumerate(want.shape):
        if 1 < size < want.size:
            varying = _variance(want, axis), _variance(error, axis)
            yield Part(f"the part that varies along axis {axis}", *varying, _VARYING_SLACK)
            yield from _slices(axis, _powers_along(want, axis), _powers_along(error, axis), want.size // size)
    if max(want.shape) == want.size:
        yield from _other_scales("the small values", np.square(want).ravel(), np.square(error).ravel(), 1)


def _variance(array: Array, axis: int | None = None) -> float:
    centred = array - array.mean(axis, np.float64, keepdims=True).astype(array.dtype)
    return float(np.square(centred, out=centred).mean())


def _powers_along(array: Array, axis: int) -> Array:
    """The mean square of each slice."""
    blocks = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    return np.asarray(np.einsum("ijk,ijk->j", blocks, blocks) * (array.shape[axis] / array.size), np.float64)


def unmasked(want: Array) -> Array:
    """A bool for each element. It is False for masks: a cluster of values that are far larger than all others."""
    if max(want.max(initial=0), -want.min(initial=0)) >= _MASK:
        size = np.abs(want)
        used = np.flatnonzero(np.bincount(np.frexp(size[size >= 1])[1]))
        for below, above in zip([0, *used], used, strict=False):
            if 2.0**above > _MASK and 2.0 ** (above - below) > _MASK_GAP and (size < 2.0**below).any():
                return np.asarray(size < 2.0**below)
    return np.ones(want.shape, bool)


def _slices(axis: int, signals: Array, errors: Array, each: int) -> Iterator[Part]:
    yield from _other_scales(f"the small slices along axis {axis}", signals, errors, each)
    usual = np.flatnonzero(signals * _SCALE_GAP**2 > np.median(signals))
    if each >= _LEAST_IN_SLICE and usual.size:
        worst = usual[np.argmax(errors[usual] / signals[usual])]
        name = f"slice {worst} along axis {axis}"
        yield Part(name, float(signals[worst]), float(errors[worst]), _SLICE_SLACK, is_minor=True)


def _other_scales(name: str, signals: Array, errors: Array, each: int) -> Iterator[Part]:
    """A part for each of the three highest gaps in the slices' sizes, with all the slices below that gap."""
    ordered = np.sort(signals)
    gaps = np.flatnonzero((ordered[1:] > _SCALE_GAP**2 * ordered[:-1]) & (ordered[:-1] > 0))
    for gap in gaps[-3:]:
        if (gap + 1) * each >= _LEAST_ELEMENTS:
            small, is_minor = signals <= ordered[gap], bool(each == 1 or gap + 1 < len(signals) / 4)
            yield Part(name, float(signals[small].mean()), float(errors[small].mean()), _SCALE_SLACK, is_minor=is_minor)


def _power(array: Array) -> float:
    return float(np.square(array).mean())


def misranked_rows(got: Array, want: Array, tolerance: float) -> int:
    """How many rows of scores have another best class, other than by a near tie.

    A tie is near if the two differ by less than `tolerance` times the best score's lead over the median.
    """
    if want.ndim == 0 or want.shape[-1] < 2 or not want.size:
        return 0
    best = want.max(-1)
    chosen = np.take_along_axis(want, got.argmax(-1)[..., None], -1)[..., 0]
    if not (differs := chosen < best).any():
        return 0
    shown = np.where(unmasked(want), want, np.nan)[differs]
    lead = best[differs] - np.nanmedian(np.where(np.isnan(shown).all(-1, keepdims=True), want[differs], shown), -1)
    sizes = np.maximum(lead, np.abs(best[differs]) / 16)
    return int(np.sum((best - chosen)[differs] > tolerance * sizes))


def concentration(error: Array) -> float:
    """If one row of many holds much of the error, by how many dB it exceeds the average row's. Otherwise 0.

    Such a model magnifies rounding in a few rows, by a factor that varies widely from one input to the next.
    """
    if error.ndim < 2 or not error.size:
        return 0
    rows = np.einsum("...i,...i", error, error).astype(np.float64).ravel()
    share = rows.max() / (rows.sum() or 1)
    return 10 * math.log10(share * rows.size) if share > _MUCH and share * rows.size > _MANY_TIMES else 0
