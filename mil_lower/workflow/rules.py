"""What a checkpoint says of the tokens that it may write, and how that changes the scores of the next one.

The steps and their order are those of transformers' logits processors. Limits.swift follows this file.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mil_lower.graph.types import Array

_LARGEST_GROWTH = 1e200  # Of the end token's score. It wins long before, and must stay finite.


@dataclass(frozen=True)
class TokenRules:
    """The fields have the names and the meanings that they have in generation_config.json."""

    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    bad_words_ids: list[list[int]] = field(default_factory=list)
    sequence_bias: list[tuple[list[int], float]] = field(default_factory=list)  # Ids, and the last one's bias.
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    min_length: int = 0
    min_new_tokens: int = 0
    max_length: int | None = None
    max_new_tokens: int | None = None
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    exponential_decay_length_penalty: tuple[int, float] | None = None  # Its start and its factor.
    stop_strings: list[str] = field(default_factory=list)

    def stray_tokens(self, vocab_size: int) -> list[Any]:
        """The ids that the rules name and that are outside the vocabulary."""
        words = [*self.bad_words_ids, *(ids for ids, _ in self.sequence_bias)]
        named = [self.forced_bos_token_id, self.forced_eos_token_id, *self.suppress_tokens, *self.begin_suppress_tokens]
        named += [token for word in words for token in word]
        return [n for n in named if n is not None and not (type(n) is int and 0 <= n < vocab_size)]

    def most_new_tokens(self, prompt_length: int) -> int | None:
        """The checkpoint's own limit. A `max_length` that the prompt already reaches sets none."""
        if self.max_new_tokens is None and self.max_length is not None and self.max_length > prompt_length:
            return self.max_length - prompt_length
        return self.max_new_tokens


@dataclass(frozen=True)
class Limits:
    rules: TokenRules
    end_tokens: Sequence[int]
    prompt_length: int
    most_tokens: int  # With the prompt.
    source: Sequence[int] = ()  # What an encoder read, or else the prompt.

    @classmethod
    def of(
        cls,
        rules: TokenRules,
        end_tokens: Sequence[int],
        prompt_length: int,
        context: int,
        max_tokens: int | None,
        source: Sequence[int],
    ) -> Limits:
        """The last token is never read, so a sequence can be one longer than the context."""
        most = context + 1 if max_tokens is None else min(prompt_length + max_tokens, context + 1)
        return cls(rules, end_tokens, prompt_length, most, source)

    def apply(self, logits: Array, ids: Sequence[int]) -> Array:
        """The scores for the token after `ids`, with -inf for those that may not come."""
        rules, new, scores = self.rules, len(ids) - self.prompt_length, logits.astype(np.float64)
        ends = [token for token in set(self.end_tokens) if 0 <= token < scores.size]
        for phrase, bias in rules.sequence_bias:
            if _ends_with(ids, phrase[:-1]):
                scores[phrase[-1]] += bias
        _penalize(scores, self.source, 1 / rules.encoder_repetition_penalty)
        _penalize(scores, ids, rules.repetition_penalty)

        phrases = rules.bad_words_ids + _runs(ids, rules.no_repeat_ngram_size)
        phrases += _runs(self.source, rules.encoder_no_repeat_ngram_size)
        scores[[phrase[-1] for phrase in phrases if _ends_with(ids, phrase[:-1])]] = -np.inf
        if new < rules.min_new_tokens if rules.min_new_tokens else len(ids) < rules.min_length:
            scores[ends] = -np.inf

        last = rules.forced_eos_token_id if len(ids) == self.most_tokens - 1 else None
        first = rules.forced_bos_token_id if len(ids) == 1 else None
        if (forced := first if last is None else last) is not None:
            scores = np.where(np.arange(scores.size) == forced, 0, -np.inf)

        start, factor = rules.exponential_decay_length_penalty or (new, 1)
        if new > start:
            with np.errstate(over="ignore"):
                growth = min(np.float64(factor) ** (new - start), _LARGEST_GROWTH) - 1
            allowed = [token for token in ends if np.isfinite(scores[token])]
            scores[allowed] += np.abs(scores[allowed]) * growth

        scores[rules.suppress_tokens] = -np.inf
        follows_forced = self.prompt_length == 1 and rules.forced_bos_token_id is not None
        if new == (1 if follows_forced else 0):
            scores[rules.begin_suppress_tokens] = -np.inf
        return scores


def _penalize(scores: Array, ids: Sequence[int], penalty: float) -> None:
    """Above 1, it makes these tokens less likely. An encoder may have tokens that the decoder lacks."""
    if penalty != 1:
        seen = [token for token in set(ids) if token < scores.size]
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)


def _runs(ids: Sequence[int], size: int) -> list[list[int]]:
    return [list(ids[at : at + size]) for at in range(len(ids) - size + 1)] if size else []


def _ends_with(ids: Sequence[int], tail: list[int]) -> bool:
    return len(tail) <= len(ids) and list(ids[len(ids) - len(tail) :]) == tail
