"""What a checkpoint says of the tokens that it may write. `mil_lower.generation.rules` applies it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TokenRules:
    """The fields have the names and the meanings that they have in generation_config.json."""

    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    bad_words_ids: list[list[int]] = field(default_factory=list)
    sequence_bias: list[list[Any]] = field(default_factory=list)  # Pairs of some ids, and the bias of the last one.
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
    exponential_decay_length_penalty: list[Any] = field(default_factory=list)  # If any, its start and its factor.
    stop_strings: list[str] = field(default_factory=list)

    def stray_tokens(self, vocab_size: int) -> list[Any]:
        """What the rules name as a token, and is none."""
        words = [*self.bad_words_ids, *(ids for ids, _ in self.sequence_bias)]
        named = [self.forced_bos_token_id, self.forced_eos_token_id, *self.suppress_tokens, *self.begin_suppress_tokens]
        named += [token for word in words for token in word]
        return [n for n in named if n is not None and not (type(n) is int and 0 <= n < vocab_size)]

    def most_new_tokens(self, prompt_length: int) -> int | None:
        """The checkpoint's own limit. A `max_length` that the prompt already reaches sets none."""
        if self.max_new_tokens is None and self.max_length is not None and self.max_length > prompt_length:
            return self.max_length - prompt_length
        return self.max_new_tokens
