"""Text as an input, and the outputs that only a text has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.meanings import JudgedAs
from mil_lower.workflow.rows import check_tokens, longest, padded


@dataclass(frozen=True)
class Wording:
    """What an embedder does to a text before its tokenizer sees it."""

    prompts: dict[str, str] = field(default_factory=dict)  # By name, what may go before the text.
    default_prompt: str = ""
    strips: bool = False  # The white space at each end.
    lowers: bool = False
    # The text is a user's message for the chat template, and the prompt a system's. Its content is a string, or a list.
    chat: Literal["flat", "structured"] | None = None


@dataclass(frozen=True)
class Text:
    """Token ids, as [batch, tokens]. Padding goes after them, so that each has the position that it has without any."""

    vocab_size: int | None = None
    pad: int = 0
    mask: str | None = None  # The input that has 1 for each real token.
    tokenizer: dict[str, str] | None = None  # Where it is, unless in the package: an "id" and "revision", or a "path".
    types: str | None = None  # The input that has the tokenizer's type of each token.
    limit: int | None = None  # How many tokens the checkpoint's own library keeps. The package may take more or fewer.
    keeps_end: bool = False  # A text that is too long loses its start.
    feels_padding: bool = False  # Padding changes the model's results, despite the mask.
    wording: Wording = Wording()

    def check(self, ids: Any) -> None:
        if self.vocab_size:
            check_tokens(ids, self.vocab_size)

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Array]:
        """The inputs for the row of ids that is `given` under `name`, and any row of token types beside it."""
        ids, most = given[name], longest(types[name])
        if not len(ids):
            raise InvalidError("the prompt has no tokens")
        if len(ids) > most:
            raise InvalidError(
                f"the prompt has {len(ids)} tokens, but the package's encoder takes {most}: "
                "shorten it, or convert with a larger --dim sequence=N"
            )
        self.check(ids)
        found = {name: padded(ids, types[name], self.pad)}
        if self.mask and self.mask in types:
            found[self.mask] = padded(np.ones(len(ids)), types[self.mask])
        elif self.mask and found[name].shape[-1] > len(ids):
            raise InvalidError(f"the text needs padding, which nothing hides: convert without --fix {self.mask}")
        if self.types:
            found[self.types] = padded(given.get(self.types, np.zeros(len(ids))), types[self.types])
        return found


@dataclass(frozen=True)
class TokenFeatures:
    """A vector for each token."""

    judged_as: ClassVar[JudgedAs] = "embedding"


@dataclass(frozen=True)
class TokenClasses:
    """For each token, the logits of its classes. A label that starts with B- begins an entity, and I- continues it."""

    judged_as: ClassVar[JudgedAs] = "classes"
    labels: list[str]
    unknown: int | None = None  # The token for text that the vocabulary cannot spell.
    marks_subwords: bool = False  # A token that continues a word has a prefix, such as BERT's ##.


@dataclass(frozen=True)
class MaskedWords:
    """For each token, the logits of what was there before it was masked."""

    judged_as: ClassVar[JudgedAs] = "classes"
    mask_token: int | None = None
    tidies: bool = False  # Decoded text loses the space before punctuation and English contractions.


@dataclass(frozen=True)
class AnswerStarts:
    """For each token of a question and its context, the logit that the answer starts there."""

    judged_as: ClassVar[JudgedAs] = "classes"
    ends: str  # The output with the logits that it ends there.
    window: int  # The tokens that are read at once, unless the package takes fewer.
    no_answer: int | None = None  # The token at which the model points if the context has no answer.
    context_first: bool = False


TextMeaning: TypeAlias = TokenFeatures | TokenClasses | MaskedWords | AnswerStarts
