"""The decode loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mil_lower.converters.decoder import Call, Decoder
from mil_lower.generation.rules import Limits
from mil_lower.generation.sampling import Choose, finite, likeliest
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.runtime.model import Model


def check_prompt(decoder: Decoder, prompt: Sequence[int]) -> None:
    if not prompt:
        raise InvalidError("the prompt has no tokens")
    if len(prompt) > decoder.context:
        raise InvalidError(
            f"the prompt has {len(prompt)} tokens, but the package's context is {decoder.context}: "
            "shorten it, or convert with a larger --context"
        )
    decoder.check(prompt, 0)


class Session:
    """A decoder with one cache. A prompt costs only its tokens that the cache does not hold from the calls before."""

    def __init__(self, model: Model, decoder: Decoder) -> None:
        self._model, self._decoder = model, decoder
        self._empty()

    def tokens(
        self,
        prompt: Sequence[int],
        choose: Choose = likeliest,
        end_tokens: Sequence[int] = (),
        max_tokens: int | None = None,
    ) -> Iterator[int]:
        """The tokens after `prompt`, computed on demand, up to an end token, `max_tokens` or a full context.

        `end_tokens` are in addition to the model's own.
        """
        decoder, ids = self._decoder, list(prompt)
        check_prompt(decoder, ids)
        # Only the last token's logits are needed, so the others just fill the cache (rule N18).
        for call in decoder.filling(ids[:-1], start=self._go_back(ids[:-1])):
            self._run(call)
        ends = [*decoder.end_tokens, *end_tokens]
        limits = Limits.of(decoder.rules, ends, len(ids), decoder.context, max_tokens, prompt)
        while len(ids) < limits.most_tokens:
            position = len(ids) - 1
            logits = finite(self._run(decoder.decoding(ids[-1], position))["logits"][0, 0], position)
            ids.append(token := choose(limits.apply(logits, ids), ids))
            yield token
            if token in ends:
                return

    def _empty(self) -> None:
        self._cache = self._decoder.new_cache()
        self._state = None if self._cache else self._model.make_state()
        self._held: list[int] = []

    def _go_back(self, ids: list[int]) -> int:
        """Drop from the cache what is not the start of `ids`. Returns how many tokens stay."""
        pairs = enumerate(zip(self._held, ids, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(self._held), len(ids)))
        if shared < len(self._held) and self._decoder.recurrent:
            self._empty()
        del self._held[shared:]
        return len(self._held)

    def _run(self, call: Call) -> dict[str, Array]:
        passed = self._cache.inputs(call.function.reach) if self._cache else {}
        outputs = self._model.predict(call.inputs | passed, self._state, function=call.function.name)
        if self._cache:
            self._cache.store(outputs, call.position)
        self._held += call.ids
        return outputs
