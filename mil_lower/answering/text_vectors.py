"""A text's embedding, as sentence-transformers gives it, and its tokens' features."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from mil_lower.answering.reading import TextTask, tokenizer_options
from mil_lower.generation.text import Token, checked_text
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.meanings import Embedding
from mil_lower.workflow.template import ChatTemplate
from mil_lower.workflow.text import TokenFeatures

_SHOWN = 4  # Numbers at each end of a vector.


class TextEmbedder(TextTask[Embedding]):
    def __call__(self, inputs: Any, **options: Any) -> Array:
        """A vector, or for a list of texts a matrix."""
        return np.asarray(super().__call__(inputs.tolist() if isinstance(inputs, np.ndarray) else inputs, **options))

    def answer(
        self,
        text: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        max_length: int | None = None,
    ) -> Array:
        tokens = self._tokens(checked_text(self._prompt(prompt_name) if prompt is None else prompt), checked_text(text))
        vector = np.asarray(self.outputs_for(self.fitted(tokens, True, max_length))[self.output][0], FLOAT32)
        return np.asarray(vector / (np.linalg.norm(vector) or 1), FLOAT32) if normalize_embeddings else vector

    def lines(self, answer: Any) -> list[str]:
        return [in_brief(answer)]

    def _prompt(self, name: str | None) -> str:
        wording = self.medium.wording
        prompts = {"query": "", "document": ""} | wording.prompts  # sentence-transformers always has these two.
        if name not in (None, *prompts):
            raise InvalidError(f"the model has no prompt {name!r}. It has {', '.join(prompts)}")
        return wording.default_prompt if name is None else prompts[name]

    def _tokens(self, prompt: str, text: str) -> list[Token]:
        wording = self.medium.wording
        if wording.lowers:
            prompt, text = prompt.lower(), text.lower()
        if not wording.chat:
            return self.tokenizer.tokens((prompt + text).strip() if wording.strips else prompt + text)
        # Pooling may read the template's closing tokens, so a cut must keep them.
        # They are found as the common ending of the chats for two different texts.
        chats = (self.as_chat(prompt, said) for said in (text, "a", "b"))
        tokens, one, other = (self.tokenizer.tokens(chat, add_special_tokens=False) for chat in chats)
        closing = next((n for n, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a.id != b.id), 0)
        return [token._replace(text=None) if at >= len(tokens) - closing else token for at, token in enumerate(tokens)]

    def as_chat(self, prompt: str, text: str) -> str:
        said = {"system": prompt, "user": text} if prompt else {"user": text}
        messages: list[Any] = [
            {"role": role, "content": one if self.medium.wording.chat == "flat" else [{"type": "text", "text": one}]}
            for role, one in said.items()
        ]
        return self._template.render(messages, for_reply=False)

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.tokenizer.chat_template is None:
            raise InvalidError("the model reads its texts as messages, but its tokenizer has no chat template")
        return ChatTemplate(self.tokenizer.chat_template, self.tokenizer.config)


class FeatureExtractor(TextTask[TokenFeatures]):
    def answer(
        self, text: Any, *, truncation: Any = None, tokenize_kwargs: Any = None, return_tensors: bool = False
    ) -> Any:
        """[1, tokens, width], as nested lists unless `return_tensors`."""
        options = tokenizer_options("tokenize_kwargs", tokenize_kwargs)
        options |= {} if truncation is None else {"truncation": truncation}
        features = np.asarray(self.rows_for(self.fitted(self.tokenizer.tokens(text), **options))[None], FLOAT32)
        return features if return_tensors else features.tolist()

    def lines(self, answer: Any) -> list[str]:
        return [in_brief(row) for row in answer[0]]


def in_brief(vector: Any) -> str:
    numbers = np.array2string(np.asarray(vector), 200, 4, True, ", ", threshold=2 * _SHOWN, edgeitems=_SHOWN)
    return f"{len(vector)} numbers: {numbers}"
