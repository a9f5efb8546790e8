"""Choosing the next token from its scores."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mil_lower.converters.checkpoint.files import GENERATION_CONFIG, parse_json
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import record_of

_LIMITS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda value: 0 <= value < math.inf, "a number from 0"),
    "top_k": (lambda value: type(value) is int and value >= 0, "a whole number from 0"),
    **dict.fromkeys(
        ("top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
        (lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    ),
}
_TOP_H_TOKENS = 100  # transformers measures the entropy of only the likeliest.


def stored_settings(package: SavedPackage, function: str | None = None) -> dict[str, Any]:
    """The checkpoint's generation_config.json, as the package holds it for the model that has this function."""
    files = package.tokenizer_files(record_of(package, function).name)
    return parse_json(files.get(GENERATION_CONFIG, b"{}"), GENERATION_CONFIG)


@dataclass(frozen=True)
class Sampling:
    """The settings have the names, the meanings and the defaults that they have in transformers."""

    temperature: float = 1
    top_k: int = 50  # 0 keeps every token.
    top_p: float = 1
    min_p: float = 0
    top_h: float | None = None
    typical_p: float = 1
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0
    seed: int = 0

    @classmethod
    def of(cls, stored: Mapping[str, Any], seed: int | None = None, **given: float | None) -> Sampling:
        """The user's settings, and for the rest those `stored` in the checkpoint's generation_config.json."""
        settings = {}
        for name, (holds, expected) in _LIMITS.items():
            from_user = given.get(name) is not None
            if (value := given[name] if from_user else stored.get(name)) is None:
                continue
            if type(value) not in (int, float) or not holds(value):
                where = f"--{name.replace('_', '-')}" if from_user else f"{name} in the package's generation settings"
                raise InvalidError(f"{where} is {value!r}, not {expected}")
            settings[name] = value
        return cls(**settings, seed=secrets.randbits(32) if seed is None else seed)  # type: ignore[arg-type]

    def probabilities(self, scores: Array) -> Array:
        """Of each token in the vocabulary. The steps come in transformers' order, each on what the last one left."""
        if self.temperature == 0 or scores.max() == -np.inf:
            return np.where(np.arange(scores.size) == scores.argmax(), 1.0, 0.0)
        with np.errstate(over="ignore"):
            odds: Array = np.exp((scores.astype(np.float64) - scores.max()) / self.temperature)  # The likeliest has 1.
        if self.top_h is not None:
            order = np.argsort(-odds, kind="stable")
            entropies = np.cumsum(_entropy_terms(odds[order[:_TOP_H_TOKENS]]))
            odds[order[max(np.count_nonzero(entropies <= self.top_h * entropies[-1]), 1) :]] = 0
        if 0 < self.top_k < odds.size:
            odds[odds < np.partition(odds, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            order = np.argsort(-odds, kind="stable")
            enough = np.searchsorted(np.cumsum(odds[order]), self.top_p * odds.sum())
            odds[order[enough + 1 :]] = 0
        odds[odds < self.min_p] = 0
        if self.typical_p < 1:
            with np.errstate(divide="ignore"):
                distances = np.abs(np.log(odds / odds.sum()) + _entropy_terms(odds).sum())
            order = np.argsort(distances, kind="stable")
            enough = np.searchsorted(np.cumsum(odds[order])[:-1], self.typical_p * odds.sum())
            odds[distances > distances[order[enough]]] = 0
        if 0 < self.epsilon_cutoff < 1:
            odds[odds < min(self.epsilon_cutoff * odds.sum(), odds.max())] = 0
        if 0 < self.eta_cutoff < 1:
            least = min(self.eta_cutoff, math.sqrt(self.eta_cutoff) * math.exp(-_entropy_terms(odds).sum()))
            odds[odds < min(least * odds.sum(), odds.max())] = 0
        return np.asarray(odds / odds.sum())


def _entropy_terms(odds: Array) -> Array:
    shares = odds / odds.sum()
    return np.asarray(-shares * np.log(np.where(shares > 0, shares, 1)))


class Sampler:
    """Draws tokens. Its random numbers are SplitMix64's, which no library's upgrade changes."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._state = sampling, sampling.seed

    def __call__(self, scores: Array, ids: Sequence[int]) -> int:
        totals = np.cumsum(self._sampling.probabilities(scores))
        return int(np.searchsorted(totals, self._uniform() * totals[-1], side="right"))

    def _uniform(self) -> float:
        bits = self._state = (self._state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return ((bits ^ bits >> 31) >> 11) / 2**53
