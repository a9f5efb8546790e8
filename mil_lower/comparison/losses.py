"""What an output lost, in the terms that suit its kind."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from mil_lower.comparison.arrays import MASK, MOST_NATS, Array, cosines, decibels_of, divergences, log_softmax
from mil_lower.comparison.judging import Kind
from mil_lower.graph.phrases import counted

_CACHED = 2**17  # Elements that are compared at a time.
_MOST_DB = 200.0  # Figures are kept finite, for JSON.


@dataclass(frozen=True)
class Loss:
    """One output of the compressed model beside the float model's. Figures that do not suit its kind are None."""

    name: str
    rows: int  # Tokens, sets of scores or vectors that were compared.
    snr_db: float | None = None
    kl: float | None = None  # Mean KL divergence from the float model, in nats.
    perplexity: float | None = None
    float_perplexity: float | None = None
    top1: float | None = None  # The share of rows with the same best class. For integers, of equal elements.
    cosine: float | None = None
    problem: str | None = None

    def __str__(self) -> str:
        figures = [
            self.kl is not None and f"KL divergence {self.kl:.3g}",
            self.perplexity is not None and f"perplexity {self.perplexity:.2f} (from {self.float_perplexity:.2f})",
            self.top1 is not None and f"top-1 agreement {self.top1:.1%} of {self.rows:,}",
            self.cosine is not None and f"mean cosine {self.cosine:.4f}",
            self.snr_db is not None and f"SNR {self.snr_db:.1f} dB",
            self.problem,
        ]
        return ", ".join(figure for figure in figures if figure) or "nothing to compare"


def bounded_decibels(signal: float, noise: float) -> float:
    return float(np.clip(np.nan_to_num(decibels_of(signal, noise), nan=-_MOST_DB), -_MOST_DB, _MOST_DB))


@dataclass
class Tally:
    """Sums for one output, over the calls so far."""

    name: str
    kind: Kind
    _sums: dict[str, float] = field(default_factory=dict)

    def add(self, got: Array, want: Array, following: Array | None = None) -> None:
        """Adds one call. For logits, `following` holds the token that really came after each row."""
        if got.shape != want.shape:
            self._count(reshaped=1)
        elif want.size and want.dtype.kind not in "fc":
            self._count(rows=want.size, same=np.sum(got == want))
        elif want.size:
            got, want = (array.reshape(-1, (want.shape or (1,))[-1]) for array in (got, want))
            step = max(_CACHED // want.shape[-1], 1)
            with np.errstate(all="ignore"):
                for rows in (slice(start, start + step) for start in range(0, len(want), step)):
                    self._add_floats(got[rows], want[rows], None if following is None else following.ravel()[rows])

    def _add_floats(self, got: Array, want: Array, following: Array | None) -> None:
        self._count(rows=len(want))
        if self.kind in ("tokens", "classes") and want.shape[-1] > 1:
            self._count(same=np.sum(got.argmax(-1) == want.argmax(-1)))
        if self.kind == "tokens":
            got, want = log_softmax(got), log_softmax(want)
            self._count(kl=divergences(got, want).sum())
            if following is not None:
                places = np.arange(len(want)), following.reshape(-1)
                self._count(predicted=len(want), ours=-got[places].sum(), theirs=-want[places].sum())
            return
        counts = np.abs(want) < MASK
        got, want = (np.where(counts, array, 0).astype(np.result_type(want, float)) for array in (got, want))
        self._count(power=float(np.vdot(want, want).real), noise=float(np.vdot(got - want, got - want).real))
        if self.kind == "embedding":
            self._count(cosine=cosines(got, want).sum())

    def _count(self, **terms: float | np.number) -> None:
        self._sums |= {key: self._sums.get(key, 0) + float(term) for key, term in terms.items()}

    @property
    def distortion(self) -> float:
        """A figure in which small, independent errors add up: the KL divergence, or else noise over signal."""
        loss = self.loss()
        return loss.kl if loss.kl is not None else 0 if loss.snr_db is None else 10 ** (-loss.snr_db / 10)

    def loss(self) -> Loss:
        sums, rows = self._sums, int(self._sums.get("rows", 0))

        def mean(key: str) -> float | None:
            return float(np.nan_to_num(sums[key] / rows)) if key in sums else None

        def perplexity(key: str) -> float | None:
            return math.exp(np.fmin(sums[key] / sums["predicted"], MOST_NATS)) if key in sums else None

        snr = bounded_decibels(sums["power"], sums["noise"]) if sums.get("power") or sums.get("noise") else None
        reshaped = int(sums.get("reshaped", 0))
        problem = f"another shape in {counted(reshaped, 'call')}" if reshaped else None
        figures = perplexity("ours"), perplexity("theirs"), mean("same"), mean("cosine")
        return Loss(self.name, rows, snr, mean("kl"), *figures, problem)
