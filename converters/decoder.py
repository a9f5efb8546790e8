"""What a caller needs to know of a language model: its functions, and which of them to call for each token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from mil_lower.converters.passed_cache import PassedCache, spread_state
from mil_lower.converters.reference import GraphReference, Step
from mil_lower.converters.token_rules import TokenRules
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array

CACHES = ("state", "io")
DECODED_TOKENS = 3  # At the end of a sample prompt.
PADDING = -1  # The id that fills the end of a short chunk, for a recurrent model.
_SHORTEST_REACH = 256  # Rule N17.
_SHORTEST_PROBE = 16


@dataclass(frozen=True)
class DecoderFunction:
    name: str
    tokens: int  # In one call.
    logits: bool = True
    reach: int | None = None  # If it attends over only the first slots of the cache, how many.


def decoder_functions(context: int, chunk: int) -> list[DecoderFunction]:
    """Each one lengthens the conversion. `fill` is called only once for each chunk, so it has one short form."""
    reaches = [_SHORTEST_REACH << n for n in range(context.bit_length()) if _SHORTEST_REACH << n < context]
    return [
        DecoderFunction("prefill", chunk),
        DecoderFunction("decode", 1),
        DecoderFunction("fill", chunk, logits=False),
        *(DecoderFunction(f"fill_{reach}", chunk, logits=False, reach=reach) for reach in reaches[:1]),
        *(DecoderFunction(f"decode_{reach}", 1, reach=reach) for reach in reaches),
    ]


class Call(NamedTuple):
    function: DecoderFunction
    position: int
    ids: Sequence[int]
    marks_padding: bool = False

    @property
    def inputs(self) -> dict[str, Array]:
        """Too few ids are repeated. No real token sees that padding, and each one that follows overwrites a slot."""
        ids = np.resize(np.array(self.ids, np.int32), (1, self.function.tokens))
        if self.marks_padding:
            ids[:, len(self.ids) :] = PADDING
        return {"input_ids": ids, "position": np.array([self.position], np.int32)}


@dataclass(frozen=True)
class Decoder:
    architecture: str
    vocab_size: int
    context: int
    chunk: int  # Tokens in one call of prefill.
    end_tokens: list[int]
    functions: list[DecoderFunction]
    cache: str = "state"
    cache_shape: list[int] | None = None  # [layers, key heads, slots, head size]
    # Some state sums up all tokens so far. It cannot be rewound, except to position 0, and padding must be `PADDING`.
    recurrent: bool = False
    tokenizer: Mapping[str, str] | None = None  # In older packages: a Hub "id" and "revision", or a "path".
    rules: TokenRules = field(default_factory=TokenRules)

    @classmethod
    def from_json(cls, facts: Any) -> Decoder:
        """A record without `functions` is of a package that has only `prefill` and `decode`, with state."""
        try:
            known = {each.name: facts[each.name] for each in fields(cls) if each.name in facts}
            pair = [{"name": "prefill", "tokens": facts["chunk"]}, {"name": "decode", "tokens": 1}]
            known["functions"] = [DecoderFunction(**function) for function in known.get("functions", pair)]
            known["rules"] = TokenRules(**known.get("rules", {}))
            decoder = cls(**known)
            decoder._check_record()
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidError(f"the package's record of its language model is damaged: {error!r}") from None
        return decoder

    def _check_record(self) -> None:
        if self.functions[:2] != [DecoderFunction("prefill", self.chunk), DecoderFunction("decode", 1)]:
            raise ValueError("the first functions are not prefill and decode")
        sizes = [n for function in self.functions for n in (function.tokens, function.reach) if n is not None]
        if not all(type(n) is int and n > 0 for n in [*sizes, *(self.cache_shape or ())]):
            raise ValueError("a size is not a whole number from 1")
        if self.cache not in CACHES or (self.cache == "io" and len(self.cache_shape or ()) != 4):
            raise ValueError(f"the cache is {self.cache!r}, of shape {self.cache_shape}")
        if self.rules.stray_tokens(self.vocab_size):
            raise ValueError("a rule names a token that is out of range")

    @property
    def probe_length(self) -> int:
        """Of a prompt that fills one call of prefill, and leaves a few tokens to decode."""
        return min(max(self.chunk + DECODED_TOKENS, _SHORTEST_PROBE), self.context)

    def function(self, name: str) -> DecoderFunction:
        for function in self.functions:
            if function.name == name:
                return function
        raise InvalidError(f"the package's record of its language model has no function '{name}'")

    def last_position(self, function: DecoderFunction) -> int:
        """The highest `position` that a function takes."""
        return self.context - 1 if function.reach is None else function.reach - function.tokens

    def check(self, ids: Any, position: int, function: str = "prefill") -> None:
        """Core ML would read or write outside its tables without an error (rule B16)."""
        if not 0 <= position < self.context:
            raise InvalidError(
                f"position {position} is outside the context of {self.context} tokens: "
                "start again from position 0, or convert with a larger --context"
            )
        if position > (last := self.last_position(called := self.function(function))):
            fitting = self._cheapest(position, called.tokens, called.logits).name
            raise InvalidError(f"'{function}' takes positions up to {last}, not {position}: call '{fitting}'")
        ids = list(ids)
        if self.recurrent and len(ids) == called.tokens:
            while len(ids) > 1 and ids[-1] == PADDING:
                ids.pop()
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise InvalidError(f"token id {outside[0]} is outside the vocabulary, 0 to {self.vocab_size - 1}")

    def filling(self, ids: Sequence[int], function: DecoderFunction | None = None, start: int = 0) -> list[Call]:
        """The calls that put `ids[start:]` into the cache: of `function`, or else of the cheapest ones."""
        size = self.chunk
        return [
            Call(function or self._cheapest(at, size, logits=False), at, ids[at : at + size], self.recurrent)
            for at in range(start, len(ids), size)
        ]

    def decoding(self, token: int, position: int) -> Call:
        """The cheapest call that scores the token after this one."""
        return Call(self._cheapest(position, 1, logits=True), position, [token])

    def by_cost(self, tokens: int, logits: bool) -> list[DecoderFunction]:
        """The functions that take this many tokens, and give logits if those are needed. The cheapest is first."""
        able = [f for f in self.functions if f.tokens == tokens and f.logits >= logits]
        return sorted(able, key=lambda function: (function.logits, function.reach or self.context))

    def _cheapest(self, position: int, tokens: int, logits: bool) -> DecoderFunction:
        return next(function for function in self.by_cost(tokens, logits) if position <= self.last_position(function))

    def new_cache(self) -> PassedCache | None:
        """An empty cache for the caller to hold, unless the package keeps it as state."""
        return PassedCache(self.cache_shape or ()) if self.cache == "io" else None

    def steps(self, sample: Mapping[str, Array], graphs: Mapping[str, Graph]) -> Iterator[Step]:
        """The calls for a sample, which is one prompt: prefill for all but the last few tokens, then decode."""
        decodes = [self.function("decode")] * DECODED_TOKENS
        return self._steps(self._prompt(sample).tolist(), self.function("prefill"), decodes, graphs)

    def other_runs(self, first: Step, graphs: Mapping[str, Graph]) -> Iterator[list[Step]]:
        """Runs from an empty cache that together call every function that `steps` does not.

        They reuse the tokens of the `first` of those steps. In each, one function fills the cache, and the last tokens
        are then decoded, which shows what it wrote.
        """
        ids = first.inputs["input_ids"][first.inputs["input_ids"] != PADDING]
        filled = self.chunk - self.chunk // 4 if self.recurrent else self.chunk  # Padding must not reach the state.
        short = [function for function in self.functions if function.logits and function.reach]
        for fill in (function for function in self.functions if not function.logits):
            decodes = [*(short if fill.reach else ()), self.function("decode")]
            prompt = np.resize(ids, min(filled + len(decodes), self.context))
            yield list(self._steps(prompt.tolist(), fill, decodes, graphs))

    def closing_steps(self, ids: Sequence[int], graphs: Mapping[str, Graph], skips: bool) -> Iterator[Step]:
        """As `steps`, for a prompt of the whole context, of which only the end is scored.

        With `skips`, the steps are only the last few, and the cache before them holds copies of the first chunk's rows.
        """
        end = max(self.context - DECODED_TOKENS, 1)
        start = max(end - self.chunk, 0)
        calls = self.filling(ids[:start], start=start - self.chunk if skips else 0)
        calls += self.filling(ids[:end], self.function("prefill"), start)
        calls += [self.decoding(ids[at], at) for at in range(end, self.context)]
        cache, state = self.new_cache(), {}
        if skips:
            opening = list(self._as_steps(ids, self.filling(ids[: self.chunk]), graphs, cache))
            state = spread_state(graphs, opening) if cache is None else {}
        if skips and cache:
            cache.spread()
        for number, step in enumerate(self._as_steps(ids, calls, graphs, cache)):
            yield step if number else replace(step, continues=False, state=state)

    def _steps(
        self, ids: list[int], fill: DecoderFunction, decodes: list[DecoderFunction], graphs: Mapping[str, Graph]
    ) -> Iterator[Step]:
        filled = max(len(ids) - len(decodes), 1)
        calls = [Call(decode, at, [ids[at]]) for at, decode in zip(range(filled, len(ids)), decodes, strict=False)]
        return self._as_steps(ids, self.filling(ids[:filled], fill) + calls, graphs, self.new_cache())

    def _as_steps(
        self, ids: Sequence[int], calls: Sequence[Call], graphs: Mapping[str, Graph], cache: PassedCache | None
    ) -> Iterator[Step]:
        """A cache that is passed in holds what the source's `graphs` returned for the earlier steps."""
        for call in calls:
            name, at = call.function.name, call.position
            inputs = (call if self.recurrent else call._replace(ids=ids[at:])).inputs
            held = {key: view.copy() for key, view in cache.inputs(call.function.reach).items()} if cache else {}
            yield (step := Step(f"{name} at {at}", name, inputs | held, continues=at > 0 and not cache))
            if cache:
                with np.errstate(all="ignore"):
                    cache.store(next(GraphReference(graphs).run([step])), at)

    def _prompt(self, arrays: Mapping[str, Array]) -> Array:
        ids = arrays.get("input_ids", np.empty(0))
        if set(arrays) != {"input_ids"} or ids.dtype.kind not in "iu" or ids.ndim == 0 or ids.size != ids.shape[-1]:
            given = ", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in arrays.items())
            raise InvalidError(f"a language model's sample is one prompt, input_ids: int[1, tokens], not ({given})")
        if not 0 < ids.size <= self.context:
            raise InvalidError(f"input_ids has {ids.size} tokens, expected 1..{self.context}")
        if (outside := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise InvalidError(f"input_ids holds {outside[0]}, expected 0..{self.vocab_size - 1}")
        return ids.ravel()
