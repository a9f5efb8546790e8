"""How far one array is from another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

MASK = 1e30  # Beside one mask of -3.4e38 no error would show, so such a number counts as 1 and its error in proportion.
MOST_NATS = 50.0
_CHUNK = 2**16  # Elements that are widened to float64 at a time.


@dataclass(frozen=True)
class Figures:
    """How one output compares with its reference in one case."""

    name: str
    case: str
    snr_db: float | None  # None for integers and bools, which must be equal, and for what could not be compared.
    max_error: float | None
    nans: int  # NaNs and infinities that the reference does not have.
    problem: str | None = None
    random: bool = False  # It depends on random numbers, so only its shape and NaNs were checked.
    margin_db: float | None = None  # By how much the whole, or its worst part, exceeds what this case asks of it.
    kl: float | None = None  # The mean divergence, if a language model is judged by that.
    cosine: float | None = None  # The mean, if a compressed model's embeddings are judged by that.
    room_db: float | None = None  # The margin by the stricter standard that precision is chosen to.

    @property
    def passed(self) -> bool:
        return self.problem is None

    @property
    def rank(self) -> tuple[bool, float]:
        """A key that sorts the worst first: whether it passed, and the margin in dB."""
        return self.passed, self.margin_db if self.margin_db is not None else math.inf if self.passed else -math.inf

    @property
    def room(self) -> float:
        return self.rank[1] if self.room_db is None else min(self.room_db, self.rank[1])

    def __str__(self) -> str:
        if self.snr_db is None:
            return self.problem or ("random, so its values were not compared" if self.random else "equal")
        if self.nans and self.problem:  # The figures cover only the finite values, and would mislead.
            return self.problem
        figures = f"SNR {self.snr_db:.1f} dB, largest error {self.max_error:.3g}, {self.nans:,} NaN or infinite"
        figures = figures if self.kl is None else f"mean KL divergence {self.kl:.3g}, {figures}"
        figures = figures if self.cosine is None else f"mean cosine {self.cosine:.4f}, {figures}"
        return figures if self.passed else f"{figures}: {self.problem}"


class Difference(NamedTuple):
    """How two arrays of floats differ. `power`, `noise` and `largest` cover the elements that are finite in both."""

    power: float = 0.0  # Sums of squares.
    noise: float = 0.0
    largest: float = 0.0
    strays: int = 0  # Elements that differ in being NaN or infinite.
    nans: int = 0  # Those of them that are so in the first array.

    def plus(self, other: Difference) -> Difference:
        power, noise, _, strays, nans = (a + b for a, b in zip(self, other, strict=True))
        return Difference(power, noise, max(self.largest, other.largest), int(strays), int(nans))


def difference(got: Array, want: Array) -> Difference:
    total = Difference()
    with np.errstate(all="ignore"):
        for ours, theirs in zip(_chunks(got), _chunks(want), strict=True):
            size, error = np.abs(theirs), np.abs(ours - theirs)
            largest, strays, nans = float(error.max()), 0, 0
            if not (math.isfinite(largest) and size.max() < MASK):
                finite = np.isfinite(ours) & np.isfinite(theirs)
                differs = ~finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
                strays, nans = int(differs.sum()), int(np.sum(differs & ~np.isfinite(ours)))
                size, error = size[finite], error[finite]
                largest, masks = float(error.max(initial=0)), size >= MASK
                size, error = np.where(masks, 1, size), error / np.where(masks, size, 1)
            total = total.plus(Difference(_squares(size), _squares(error), largest, strays, nans))
    return total


def mean_square(array: Array) -> float:
    """The mean square of the elements, where masks and NaNs count as 0."""
    sizes = (np.abs(chunk) for chunk in _chunks(array))
    return sum(_squares(size if size.max() < MASK else size[size < MASK]) for size in sizes) / max(array.size, 1)


def _chunks(array: Array) -> Iterator[Array]:
    flat, wide = array.reshape(-1), np.result_type(array, np.float64)
    return (flat[start : start + _CHUNK].astype(wide) for start in range(0, flat.size, _CHUNK))


def _squares(vector: Array) -> float:
    return float(np.einsum("i,i", vector, vector))


def compare(
    name: str, case: str, got: Array, want: Array, min_snr: float, least_power: float = 0, *, random: bool = False
) -> Figures:
    """Floats must reach `min_snr`. Integers, bools, labels, infinities and NaNs must be the same.

    A signal whose mean square is below `least_power` is allowed the error that one of that power would be.
    """
    if got.shape != want.shape:
        return Figures(name, case, None, None, 0, f"has shape {list(got.shape)}, not {list(want.shape)}")
    if random:
        nans = int(np.sum(~np.isfinite(got))) if want.dtype.kind in "fc" and np.isfinite(want).all() else 0
        return Figures(name, case, None, None, nans, f"{nans:,} values are NaN or infinite" if nans else None, True)
    if want.dtype.kind not in "fc":
        wrong = np.asarray(got != want)
        if not wrong.any():
            return Figures(name, case, None, 0.0, 0)
        first = f"first {got[wrong][0].item()!r} for {want[wrong][0].item()!r}"
        largest = None if want.dtype.kind == "U" else float(np.abs(got[wrong].astype(float) - want[wrong]).max())
        return Figures(name, case, None, largest, 0, f"{int(wrong.sum()):,} of {want.size:,} values differ, {first}")
    found = difference(got, want)
    if found.strays:
        problem = f"{found.strays:,} of {want.size:,} values differ in being NaN or infinite"
        return Figures(name, case, -math.inf, found.largest, found.nans, problem, margin_db=-math.inf)
    margin = decibels_of(max(found.power, least_power * want.size), found.noise) - min_snr
    snr = decibels_of(found.power, found.noise)
    return Figures(name, case, snr, found.largest, 0, f"needs {min_snr:g} dB" if margin < 0 else None, margin_db=margin)


def decibels(signal: Array, error: Array) -> float:
    return decibels_of(*(float(np.square(part, dtype=np.float64).sum()) for part in (signal, error)))


def decibels_of(power: float, noise: float) -> float:
    return math.inf if not noise else -math.inf if not power else 10 * (math.log10(power) - math.log10(noise))


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits.astype(np.float32, copy=False) - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def divergences(got: Array, want: Array) -> Array:
    """The KL divergence in each row, from log-probabilities. NaN counts as the largest."""
    with np.errstate(invalid="ignore"):
        odds = np.exp(want)
        sums = np.where(odds > 0, odds * (want - got), 0).sum(-1, dtype=float)
    return np.asarray(np.nan_to_num(sums, nan=MOST_NATS).clip(0, MOST_NATS))


def cosines(got: Array, want: Array) -> Array:
    """The cosine between each pair of rows. It is 1 for two rows of zeros."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(want, axis=-1)
        return np.where(lengths == 0, ~(got - want).any(-1), np.vecdot(got, want).real / lengths)
