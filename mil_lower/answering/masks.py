"""Filling in the masked tokens of a text."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from mil_lower.answering.cutting import excerpt, length_of, room_for
from mil_lower.answering.options import count
from mil_lower.answering.reading import TextTask, texts_in, tokenizer_options
from mil_lower.answering.scores import softmax
from mil_lower.answering.spelling import tidied
from mil_lower.generation.text import Token
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.text import MaskedWords

_TOP = 5
_log = logging.getLogger("mil_lower")


class MaskFiller(TextTask[MaskedWords]):
    def __call__(self, inputs: Any, **options: Any) -> Any:
        answer = super().__call__(inputs, **options)
        return answer[0] if isinstance(inputs, list) and len(inputs) == 1 else answer  # As transformers does.

    def answer(self, text: Any, *, top_k: int | None = None, targets: Any = None, tokenizer_kwargs: Any = None) -> Any:
        """The likeliest tokens for the mask, or a list of those for each of several masks."""
        if (mask := self.meaning.mask_token) is None:
            raise InvalidError("the model's tokenizer has no mask token")
        top, allowed = _TOP if top_k is None else count("top_k", top_k), self._targets(targets)
        limit = self.limit(**tokenizer_options("tokenizer_kwargs", tokenizer_kwargs))
        tokens = self._around_masks(self.tokenizer.tokens(text), mask, limit)
        ids = [token.id for token in tokens]
        places = [at for at, token in enumerate(ids) if token == mask]
        found = []
        for at, scores in zip(places, softmax(self.rows_for(tokens)[places]), strict=True):
            candidates = np.arange(len(scores)) if allowed is None else allowed
            best = candidates[np.argsort(-scores[candidates], kind="stable")[:top]].tolist()
            found.append([self._filled(ids, at, token, float(scores[token]), len(places) == 1) for token in best])
        return found[0] if len(found) == 1 else found

    def lines(self, answer: Any) -> list[str]:
        masks = answer if isinstance(answer[0], list) else [answer]
        return [f"{one['score']:.4f}  {one['sequence']}" for candidates in masks for one in candidates]

    def _around_masks(self, tokens: list[Token], mask: int, limit: int | None) -> list[Token]:
        """A long text keeps its start, or if that would lose a mask, the stretch with the masks in its middle."""
        own = [token.id for token in tokens if token.text == 0]
        if not (places := [at for at, token in enumerate(own) if token == mask]):
            raise InvalidError(f"the text has no {self.tokenizer.spelling(mask)} to fill in")
        room = room_for(tokens, 0, most := self.most_tokens(len(tokens), limit))
        if (spare := room - (places[-1] + 1 - places[0])) < 0:
            raise InvalidError(f"the text's masks do not all fit in the {most} tokens that can be read at once")
        start = 0 if places[-1] < room else max(min(places[0] - spare // 2, length_of(tokens, 0) - room), 0)
        return excerpt(tokens, 0, start, room)

    def _targets(self, targets: Any) -> Array | None:
        if targets is None:
            return None
        found = set[int]()
        for target in texts_in("targets", targets):
            ids = self.tokenizer.encode(target, False) if (token := self.tokenizer.id_of(target)) is None else [token]
            if len(ids) > 1:
                _log.warning("the target %r is several tokens, so only its first is scored", target)
            found.update(ids[:1])
        if not found:
            raise InvalidError(f"targets is {targets!r}, which has no tokens")
        self.medium.check(sorted(found))
        return np.array(sorted(found))

    def _filled(self, ids: list[int], at: int, token: int, score: float, is_sole: bool) -> dict[str, Any]:
        """Among several masks, the special tokens stay in the sequence, since the other masks are some of them."""
        sequence = self._decoded([*ids[:at], token, *ids[at + 1 :]], skip_special_tokens=is_sole)
        return {"score": score, "token": token, "token_str": self._decoded([token], False), "sequence": sequence}

    def _decoded(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        text = self.tokenizer.decode(ids, skip_special_tokens)
        return tidied(text) if self.meaning.tidies else text
