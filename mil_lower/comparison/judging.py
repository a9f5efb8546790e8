"""The one judge of an output. `convert`, `verify` and the kit all use it."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mil_lower.comparison.arrays import (
    MASK,
    Array,
    Difference,
    Figures,
    compare,
    cosines,
    decibels_of,
    difference,
    divergences,
    log_softmax,
    mean_square,
)
from mil_lower.comparison.parts import Part, concentration, misranked_rows, parts_of

Kind: TypeAlias = Literal["tokens", "classes", "embedding", "values"]

USUAL_SNR = 35.0
ROUGH_SLACK = 15  # In dB below the goal.
LEAST_SNR = 1.5  # No goal is lower. An output of zeros scores 0 dB.
TOGETHER = "all ordinary cases together"
GENERATED_SPARE = 3  # In dB. Real inputs may do this much worse than generated ones.
_NEGLIGIBLE = 1e-3  # Of the usual power. An output that is fainter than this is judged as if it were this loud.
_FEW = 16  # An output with fewer elements can be all near zero by chance.
_TIE = 3  # In units of the error that the goal allows.
_COARSE_TIE = 0.25  # Of the best class's lead, for a compressed model.
_MISRANKED = -6.0  # The margin in dB that a wrong order counts as.
_ONE_CALL = 10  # How many times the allowed mean KL divergence a single call may have.
_OWN_NOISE = 4  # How many times the source's own noise a package may have.
_OTHER_LENGTH, _IN_PLACE = 0.05, 0.1  # Shares of the rows, when near ties reorder them.
_DECILES = np.arange(1, 10) / 10
_KEPT_CASES, _KEPT_ELEMENTS = 32, 4096  # To see what varies from case to case.


class Demand(enum.IntEnum):
    """What a case asks of the outputs."""

    FULL = 3  # An input like those of real use: the goal, for the whole and for its parts.
    ROUGH = 2  # An unusual one, such as silence: no gross error.
    FINITE = 1  # One whose result means nothing, such as a row that is all padding: no new NaN or infinity.
    NONE = 0  # An extreme one. It is judged as ROUGH is, but only to report the limit.


@dataclass(frozen=True)
class Goal:
    min_snr: float = USUAL_SNR
    max_kl: float | None = None  # For a language model's logits.
    # For compressed weights: the ordinary cases meet the goal together, by the figure that suits the output's kind.
    is_coarse: bool = False

    @property
    def min_cosine(self) -> float:
        """The cosine between a signal and the same signal with unrelated noise at `min_snr`."""
        return round(1 / math.sqrt(1 + 10 ** (-self.min_snr / 10)), 3)

    def describe(self, kind: Kind) -> str:
        if kind == "tokens" and self.max_kl is not None:
            divergence = f"a mean KL divergence of {self.max_kl:g}"
            return divergence if self.is_coarse else f"{self.min_snr:g} dB and {divergence}"
        by_cosine = self.is_coarse and kind == "embedding"
        return f"a mean cosine of {self.min_cosine}" if by_cosine else f"{self.min_snr:g} dB"


class Case(NamedTuple):
    label: str
    got: Array
    want: Array
    demand: Demand = Demand.FULL
    is_random: bool = False
    calls: int = 1  # In a long run, the results of this many calls are stacked.
    noise: float = 0  # The `distance` by which rounding or near ties move the source's own result.


def near_tie(min_snr: float) -> float:
    """Two numbers that differ by less than this share of their scale may change places."""
    return float(_TIE * 10 ** (-min_snr / 20))


def distance(got: Array, want: Array) -> float:
    """The squared error of floats, or the number of integers that differ."""
    if got.shape != want.shape:
        return math.inf
    return difference(got, want).noise if want.dtype.kind in "fc" else float(np.count_nonzero(got != want))


def is_mostly_noise(case: Case) -> bool:
    """Whether the source's own noise is so large that a result within it could be anything."""
    return _OWN_NOISE * case.noise > _most_noise(case.want)


def is_within_noise(case: Case) -> bool:
    """Whether the result is about as near to the source's as the source is to itself, however far that is."""
    return distance(case.got, case.want) <= _OWN_NOISE**2 * case.noise


def _most_noise(want: Array) -> float:
    """The `distance` beyond which a result says little of `want`: half of what varies, or of the integers."""
    if want.dtype.kind not in "fc":
        return want.size / 2
    shown = want[np.abs(want) < MASK]
    return mean_square(shown - shown.mean()) * shown.size / 2 if shown.size else 0


@dataclass
class Judge:
    """Judges one output. Call it on each case, `count` the ordinary ones, and then judge them `together`."""

    name: str
    goal: Goal = Goal()
    kind: Kind = "values"
    usual: float = 0.0  # The output's mean square in an ordinary case.
    is_generated: bool = False  # The inputs are not the user's.
    _sums: dict[str, float] = field(default_factory=dict, init=False)
    _difference: Difference = field(default=Difference(), init=False)
    _alone: list[Figures] = field(default_factory=list, init=False)  # Under a coarse goal, each case by itself.
    _kept: list[tuple[tuple[int, ...], Array, Array]] = field(default_factory=list, init=False)

    def __call__(self, case: Case) -> Figures:
        if case.is_random or case.demand is Demand.FINITE:
            figures = compare(self.name, case.label, case.got, case.want, 0, random=True)
            return replace(figures, random=case.is_random)
        figures = self._by_shape(case) if self.goal.is_coarse else self._by_noise(case)
        if figures.passed or not case.noise or figures.snr_db == -math.inf:
            return figures if not figures.passed or not self._counts(case) else self._by_divergence(case, figures)
        is_excused = distance(case.got, case.want) <= min(_OWN_NOISE * case.noise, _most_noise(case.want))
        if is_excused and case.want.dtype.kind in "fc":  # Noise in one part is no excuse for losing another.
            is_excused = Judge(self.name, Goal(LEAST_SNR), usual=self.usual)(case._replace(noise=0)).passed
        is_excused = is_excused or (is_mostly_noise(case) and self._is_reordered(case))
        return replace(figures, problem=None, margin_db=0.0) if is_excused else figures

    def _is_reordered(self, case: Case) -> bool:
        """Whether the result has the reference's values in another order along some axis, as near ties can cause.

        Some rows must stay in place. If the source's own length varies, the lengths must be about equal instead.
        """
        got, want = (np.atleast_1d(array.astype(np.result_type(array, np.float32))) for array in (case.got, case.want))
        axes = [axis for axis, (a, b) in enumerate(zip(got.shape, want.shape, strict=False)) if a != b]
        if got.shape == want.shape:
            is_near = np.abs(got - want) <= (near_tie(USUAL_SNR) if case.want.dtype.kind in "fc" else 0) * np.abs(want)
            if np.count_nonzero(is_near & (want != 0)) < _IN_PLACE * np.count_nonzero(want):
                return False
        elif case.noise < math.inf or got.ndim != want.ndim or len(axes) > 1:
            return False
        elif not np.allclose(got.shape, want.shape, rtol=_OTHER_LENGTH, atol=1) or not (got.size and want.size):
            return bool(abs(got.shape[axes[0]] - want.shape[axes[0]]) == 1)
        # Sorting across slices of different scales would hide the small ones.
        ours, theirs = (np.quantile(np.abs(array), _DECILES, method="nearest") for array in (got, want))
        if not np.allclose(ours, theirs, rtol=0.5, atol=0):
            return False
        judge = Judge(self.name, Goal(max(self._level - ROUGH_SLACK, LEAST_SNR)))
        for axis in axes or range(want.ndim):
            spread = np.linspace(0, got.shape[axis] - 1, want.shape[axis]).round().astype(int)
            if judge(Case("", np.sort(got, axis).take(spread, axis), np.sort(want, axis))).passed:
                return True
        return False

    @property
    def _level(self) -> float:
        """The SNR that one ordinary case must reach."""
        return LEAST_SNR if self.goal.is_coarse else self.goal.min_snr

    def _counts(self, case: Case) -> bool:
        """Whether the case is an ordinary one, with floats that can be compared."""
        is_whole = case.want.size and case.got.shape == case.want.shape and case.want.dtype.kind in "fc"
        return bool(is_whole) and case.demand is Demand.FULL and not case.is_random

    def _by_shape(self, case: Case) -> Figures:
        """Judges one case of a compressed model: only its shape, NaNs and integers are checked."""
        figures = compare(self.name, case.label, case.got, case.want, -math.inf)
        is_excused = figures.passed or (case.demand is not Demand.FULL and figures.snr_db is None)
        return replace(figures, problem=None, margin_db=None) if is_excused else figures

    def _by_noise(self, case: Case) -> Figures:
        full, is_few = case.demand is Demand.FULL, case.want.size < _FEW * case.calls
        least = self.usual if is_few else 0 if full else self.usual * _NEGLIGIBLE
        got, want = self._compared(case)
        figures = compare(self.name, case.label, got, want, self._level if full else self._level - ROUGH_SLACK, least)
        if not full or not figures.passed or figures.snr_db in (None, math.inf):
            return figures
        want, error = _real(got, want)
        spare, power = GENERATED_SPARE if self.is_generated else 0, mean_square(want)
        room = figures.rank[1] - spare
        # A decoder's rows are its tokens. Some always do worse, above all the first, whose huge values the last
        # layers cancel. Holding each to the goal would take whole models off the Neural Engine.
        if self.is_generated and self.kind != "tokens" and case.calls == 1 and (risk := concentration(error)):
            room = min(room, figures.rank[1] - risk)
        for part in parts_of(want, error):
            figures = self._with_part(figures, part, power)
            room = min(room, self._margin(part._replace(slack=0) if part.is_essential else part, power) - spare)
        is_scores = self.kind in ("tokens", "classes") and not self.goal.is_coarse
        if is_scores and figures.passed and (count := misranked_rows(want + error, want, near_tie(self._level))):
            problem = f"another class is best in {count:,} of {want.size // want.shape[-1]:,} rows"
            return replace(figures, problem=problem, margin_db=_MISRANKED)
        return replace(figures, room_db=room)

    def _compared(self, case: Case) -> tuple[Array, Array]:
        """The arrays to compare. A compressed model's probabilities become roots, whose error follows the KL."""
        got, want = case.got, case.want
        if self.goal.is_coarse and self.kind == "classes" and want.dtype.kind == "f" and want.size and want.ndim:
            with np.errstate(invalid="ignore"):
                if want.min() >= 0 and np.allclose(want.sum(-1), 1, atol=0.01):
                    return np.sqrt(got), np.sqrt(want)
        return got, want

    def _needed(self, part: Part) -> float:
        return max(self._level - part.slack, -math.inf if part.is_minor else min(LEAST_SNR, self._level))

    def _margin(self, part: Part, whole_power: float) -> float:
        """A part's margin in dB. An error that is tiny in absolute terms, or within fp32's rounding, also passes."""
        small = 10 ** (-(max(self._level, 20) + ROUGH_SLACK) / 10)
        harmless = max(small * min(whole_power, 1), 2.0**-42 * min(whole_power, 1e8))
        return max(decibels_of(part.signal, part.error) - self._needed(part), decibels_of(harmless, part.error))

    def _with_part(self, figures: Figures, part: Part, whole_power: float) -> Figures:
        if (margin := self._margin(part, whole_power)) >= figures.rank[1]:
            return figures
        problem = f"{part.name}: {decibels_of(part.signal, part.error):.1f} dB, needs {self._needed(part):g}"
        return _with_margin(figures, margin, problem)

    def _by_divergence(self, case: Case, figures: Figures) -> Figures:
        """Limits the KL divergence of one call, since one broken function has too few tokens to move the mean."""
        if self.kind != "tokens" or self.goal.max_kl is None:
            return figures
        kl, most = float(_divergences(case).mean()), _ONE_CALL * self.goal.max_kl
        problem = f"needs at most {most:g} in one call"
        return figures if kl <= most else replace(figures, kl=kl, margin_db=decibels_of(most, kl), problem=problem)

    def count(self, case: Case) -> None:
        if not self._counts(case) or case.noise:
            return
        got, want = self._compared(case)
        if (found := difference(got, want)).strays:
            return
        self._difference = self._difference.plus(found)
        if len(self._kept) < _KEPT_CASES and case.calls == 1:
            thinned = (array.flat[:: array.size // _KEPT_ELEMENTS | 1] for array in (got, want))
            self._kept.append((want.shape, *_real(*thinned)))
        # One token says little, and a language model's cache shows in its logits.
        is_enough = math.prod(want.shape[:-1]) >= _FEW if self.kind == "tokens" else not self.goal.max_kl
        if self.goal.is_coarse and is_enough and want.size >= _FEW * case.calls:
            self._alone.append(self._by_noise(case))
        terms = {"rows": want.size / (want.shape or (1,))[-1]}
        if self.kind == "tokens" and self.goal.max_kl is not None:
            terms["kl"] = _divergences(case).sum()
        elif self.kind == "embedding" and self.goal.is_coarse and want.ndim:
            terms["cosine"] = np.nan_to_num(cosines(got, want)).sum()
        elif self.kind == "classes" and self.goal.is_coarse:
            terms["misranked"] = misranked_rows(got, want, _COARSE_TIE)
        self._sums |= {key: self._sums.get(key, 0) + float(term) for key, term in terms.items()}

    def together(self) -> Figures | None:
        """The figures for all counted cases together. None if they add nothing to those of the single cases."""
        if not (rows := self._sums.get("rows")):
            return None
        goal, found = self.goal, self._difference
        if len(failed := [figures for figures in self._alone if not figures.passed]) > len(self._alone) / 2:
            return failed[0]
        figures = Figures(self.name, TOGETHER, decibels_of(found.power, found.noise), found.largest, 0)
        if "kl" in self._sums and goal.max_kl is not None:
            kl = self._sums["kl"] / rows
            figures = _with_margin(
                replace(figures, kl=kl), decibels_of(goal.max_kl, kl), f"needs at most {goal.max_kl:g}"
            )
        elif "cosine" in self._sums:
            cosine = self._sums["cosine"] / rows
            margin = decibels_of(1 - goal.min_cosine, max(1 - cosine, 0))
            figures = _with_margin(replace(figures, cosine=cosine), margin, f"needs a mean cosine of {goal.min_cosine}")
        elif goal.is_coarse and goal.max_kl is None:
            # One odd case can hold most of the error.
            middle = np.median([one.snr_db or 0 for one in self._alone]) if self._alone else -math.inf
            margin = max(decibels_of(found.power, found.noise), float(middle)) - goal.min_snr
            figures = _with_margin(figures, margin, f"needs {goal.min_snr:g} dB")
            if figures.passed and (count := int(self._sums.get("misranked", 0))) > max(rows / 2, 2):
                figures = _with_margin(figures, _MISRANKED, f"another class is best in {count:,} of {rows:,.0f} rows")
        alike = [arrays for shape, *arrays in self._kept if shape == self._kept[0][0]]
        if len(alike) > 1 and not (goal.is_coarse and goal.max_kl and self.kind != "tokens"):
            want, error = (np.stack(side) for side in zip(*alike, strict=True))
            varying = float(want.var(0).mean()), float(error.var(0).mean())
            is_minor = want.size < _FEW // 2
            part = Part("the part that varies from case to case", *varying, ROUGH_SLACK, is_minor=is_minor)
            if not (varied := self._with_part(figures, part, mean_square(want))).passed:
                return varied
        return None if figures.margin_db is None else figures


def _with_margin(figures: Figures, margin: float, problem: str) -> Figures:
    return replace(figures, margin_db=margin, problem=problem if margin < 0 else None)


def _divergences(case: Case) -> Array:
    return divergences(log_softmax(case.got), log_softmax(case.want))


def has_signal(want: Array) -> bool:
    """Whether the array has anything to compare. A few integers count even if they are 0, as a class may be."""
    if want.dtype.kind in "fc":
        return bool((np.isfinite(want) & (want != 0)).any())
    return bool(want.any()) or 0 < want.size < _FEW


def _real(got: Array, want: Array) -> tuple[Array, Array]:
    """The expected values and the errors, as real numbers. What is not finite counts as a mask."""
    got, want = (np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in (got, want))
    with np.errstate(all="ignore"):
        if want.size > 2**16 and want.itemsize <= 4 and 1e-9 < float(max(want.max(), -want.min())) < 1e12:
            want = want.astype(np.float32, copy=False)  # Its squares fit too, and a large output is not doubled.
            return want, np.subtract(got, want, dtype=np.float32)
        huge = ~(np.abs(want := want.astype(np.float64)) < MASK)
        want = np.where(huge, -MASK, want)
        return want, np.where(huge, 0, got - want)
