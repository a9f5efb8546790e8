"""What a caller needs to know of an encoder-decoder: how to call its three functions, and which tokens may follow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mil_lower.converters.decoder import CACHES, DECODED_TOKENS
from mil_lower.converters.passed_cache import spread, spread_state
from mil_lower.converters.reference import GraphReference, Step
from mil_lower.converters.token_rules import TokenRules
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT16, FLOAT32, INT32, Array

ENCODE, PREFILL, DECODE = "encode", "prefill", "decode"
SELF_CACHE, CROSS_CACHE, NEW_ROWS = "self_cache", "cross_cache", "new_rows"


@dataclass(frozen=True)
class Speech:
    """Whisper's audio and prompt. A model that knows only English has neither languages nor a task."""

    rate: int
    timestamp_samples: int  # From one timestamp to the next.
    no_timestamps: int  # The timestamps are the tokens after this one.
    latest_start: int | None = None  # How many timestamps into a window its first segment may begin.
    languages: dict[str, int] = field(default_factory=dict)  # The token for each code.
    language: str | None = None  # If the checkpoint was tuned for one.
    task: int | None = None


@dataclass(frozen=True)
class EncoderDecoder:
    architecture: str
    vocab_size: int  # The decoder's.
    source_vocab_size: int  # The encoder's, if it reads tokens.
    source_length: int  # Tokens, or samples of speech, in a call of `encode`.
    context: int  # The most tokens that the decoder reads.
    chunk: int  # Tokens in a call of `prefill`.
    start_token: int
    end_tokens: list[int]
    pad_token: int
    rules: TokenRules
    speech: Speech | None = None
    cache: str = "state"
    cache_shape: list[int] = field(default_factory=list)  # Of the self-attention's: [rows, heads, slots, head size].

    @classmethod
    def from_json(cls, facts: Any) -> EncoderDecoder:
        speech = Speech(**facts["speech"]) if facts.get("speech") else None
        found = cls(**{**facts, "rules": TokenRules(**facts["rules"]), "speech": speech})
        sizes = [found.vocab_size, found.source_vocab_size, found.source_length, found.context, found.chunk]
        sizes += [*found.cache_shape, *((speech.rate, speech.timestamp_samples) if speech else ())]
        if not all(type(size) is int and size > 0 for size in sizes) or found.stray_tokens():
            raise ValueError("the record of the encoder-decoder has a size or a token out of range")
        if found.cache not in CACHES or len(found.cache_shape) != 4:
            raise ValueError(f"the cache is {found.cache!r}, of shape {found.cache_shape}")
        return found

    def stray_tokens(self) -> list[Any]:
        """What the record names as a token, and is none."""
        speech = self.speech
        named: list[Any] = [self.start_token, *self.end_tokens, *self.rules.stray_tokens(self.vocab_size)]
        named += [speech.no_timestamps, speech.task, *speech.languages.values()] if speech else []
        return [n for n in named if n is not None and not (type(n) is int and 0 <= n < self.vocab_size)]

    def check(self, function: str, inputs: Mapping[str, Array]) -> None:
        """Core ML would read or write outside its tables without an error (rule B16)."""
        self.check_tokens(inputs.get("input_ids", ()), function)
        if function != ENCODE and not 0 <= (position := inputs["position"].item()) <= self.last_position(function):
            raise InvalidError(f"'{function}' takes positions from 0 to {self.last_position(function)}, not {position}")

    def check_tokens(self, ids: Any, function: str = DECODE) -> None:
        size = self.source_vocab_size if function == ENCODE else self.vocab_size
        if outside := [token for token in np.ravel(ids) if not 0 <= token < size]:
            raise InvalidError(f"token id {outside[0]} is outside the vocabulary, 0 to {size - 1}")

    def tokens_in(self, function: str) -> int:
        return self.chunk if function == PREFILL else 1

    def last_position(self, function: str) -> int:
        return self.context - self.tokens_in(function)

    @property
    def word_tokens(self) -> int:
        """How many of Whisper's tokens are text. Its end token is the first of the others."""
        return min(self.end_tokens, default=self.speech.no_timestamps if self.speech else self.vocab_size)

    def prompt(self, language: str | None = None, timestamps: bool = False) -> list[int]:
        """The tokens that the decoder starts from."""
        if (speech := self.speech) is None:
            return [self.start_token]
        spoken = [speech.languages[language]] if language else []
        task = [] if speech.task is None else [speech.task]
        return [self.start_token, *spoken, *task, *[speech.no_timestamps] * (not timestamps)]

    def encoding(self, source: Array | Sequence[int]) -> dict[str, Array]:
        """The inputs of `encode` for a row of tokens or samples, which is padded."""
        if not len(source):
            raise InvalidError("the audio has no samples" if self.speech else "the prompt has no tokens")
        if (spare := self.source_length - len(source)) < 0:
            if self.speech:
                raise InvalidError(f"the audio has {len(source)} samples, but a window holds {self.source_length}")
            raise InvalidError(
                f"the prompt has {len(source)} tokens, but the package's encoder takes {self.source_length}: "
                "shorten it, or convert with a larger --dim sequence=N"
            )
        if self.speech:
            return {"audio": np.pad(np.asarray(source, FLOAT32), (0, spare))[None]}
        ids, mask = [*source, *[self.pad_token] * spare], [1] * len(source) + [0] * spare
        self.check_tokens(ids, ENCODE)
        return {"input_ids": np.array([ids], INT32), "attention_mask": np.array([mask], INT32)}

    def decoding(self, function: str, ids: Array | Sequence[int], position: int) -> dict[str, Array]:
        """Too few ids are repeated. No real token sees that padding, and each one that follows overwrites a slot."""
        padded = np.resize(np.array(ids, INT32), (1, self.tokens_in(function)))
        return {"input_ids": padded, "position": np.array([position], INT32)}

    @property
    def probe_length(self) -> int:
        """Of an answer that fills one call of `prefill`, and leaves a few tokens to decode."""
        return min(self.chunk + DECODED_TOKENS, self.context)

    def steps(
        self, label: str, source: Array, answer: Array, graphs: Mapping[str, Graph], skips: bool = False
    ) -> Iterator[Step]:
        """A call of each function. Caches that are passed in hold what the `graphs` returned for earlier steps.

        With `skips`, the answer goes on from its first chunk to the last one of the context, and the cache between them
        holds copies of the first one's rows.
        """
        self.check_tokens(answer)
        ids = np.resize(answer, self.context if skips else self.probe_length)
        calls = [(PREFILL, at) for at in sorted({0, len(ids) - self.probe_length})]
        calls += [(DECODE, at) for at in range(len(ids))[-DECODED_TOKENS:]]
        steps = [Step(f"{label}, {ENCODE}", ENCODE, self.encoding(source))]
        steps += [Step(f"{label}, {name} at {at}", name, self.decoding(name, ids[at:], at), True) for name, at in calls]
        if self.cache == "state":
            if skips:
                steps[:3] = [replace(steps[2], continues=False, state=spread_state(graphs, steps[:2]))]
            yield from steps
            return
        caches = PassedCaches(self.cache_shape)
        for step in steps:
            if skips and step is steps[2]:
                caches.spread()
            held = {name: array.copy() for name, array in caches.inputs(step.function).items()}
            yield (whole := Step(step.label, step.function, {**step.inputs, **held}))
            with np.errstate(all="ignore"):
                caches.store(step.inputs, next(GraphReference(graphs).run([whole])))


class PassedCaches:
    """The two caches, when the caller holds them."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._arrays = {SELF_CACHE: np.zeros(shape, FLOAT16)}

    def inputs(self, function: str) -> dict[str, Array]:
        return {} if function == ENCODE else self._arrays

    def spread(self) -> None:
        self._arrays[SELF_CACHE] = spread(self._arrays[SELF_CACHE])

    def store(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        if CROSS_CACHE in outputs:
            self._arrays[CROSS_CACHE] = outputs[CROSS_CACHE]
        else:
            rows, position = outputs[NEW_ROWS], inputs["position"].item()
            self._arrays[SELF_CACHE][:, :, position : position + rows.shape[2]] = rows
