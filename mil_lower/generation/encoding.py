"""The loop of an encoder-decoder: encode the source once, and decode token by token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mil_lower.converters.encoder_decoder import DECODE, ENCODE, PREFILL, EncoderDecoder, PassedCaches
from mil_lower.generation.rules import Limits
from mil_lower.generation.sampling import Choose, finite
from mil_lower.graph.types import Array
from mil_lower.runtime.model import Model


class Encoded:
    """A source that has been through the encoder. Any number of answers can be decoded from it, one at a time."""

    def __init__(self, model: Model, facts: EncoderDecoder, source: Array | Sequence[int]) -> None:
        self._model, self._facts, self._source = model, facts, [] if facts.speech else list(source)
        self._caches = PassedCaches(facts.cache_shape) if facts.cache == "io" else None
        self._state = None if self._caches else model.make_state()
        self._call(ENCODE, facts.encoding(source))

    def logits(self, ids: Sequence[int], position: int) -> Array:
        """For the token after `ids`, which follow the first `position` tokens of the calls before."""
        function = PREFILL if len(ids) > 1 else DECODE
        outputs = self._call(function, self._facts.decoding(function, ids, position))
        return finite(outputs["logits"][0, len(ids) - 1], position)

    def tokens(self, prompt: Sequence[int], choose: Choose, max_tokens: int | None = None) -> Iterator[int]:
        """The tokens after `prompt`, each computed when asked for, up to an end token or a full context."""
        facts, ids, held = self._facts, list(prompt), 0
        limits = Limits.of(facts.rules, facts.end_tokens, len(ids), facts.context, max_tokens, self._source)
        while len(ids) < limits.most_tokens:
            scores, held = limits.apply(self.logits(ids[held:], held), ids), len(ids)
            ids.append(token := choose(scores, ids))
            yield token
            if token in facts.end_tokens:
                return

    def _call(self, function: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        passed = self._caches.inputs(function) if self._caches else {}
        outputs = self._model.predict({**inputs, **passed}, self._state, function=function)
        if self._caches:
            self._caches.store(inputs, outputs)
        return outputs
