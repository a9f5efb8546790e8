"""What a package records of its language model, and the limits that follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mil_lower.graph.errors import InvalidError
from mil_lower.package.manifest import Manifest


@dataclass(frozen=True)
class Decoder:
    vocab_size: int
    context: int
    chunk: int  # Tokens in one call of prefill.
    end_tokens: list[int]
    tokenizer: Mapping[str, str] | None  # A Hugging Face "id" and "revision", or a "path".

    @classmethod
    def of(cls, manifest: Manifest | None) -> Decoder | None:
        if manifest is None or (facts := manifest.source.get("decoder")) is None:
            return None
        try:
            return cls(*(facts[field.name] for field in fields(cls)))
        except (KeyError, TypeError) as error:
            raise InvalidError(f"the package's record of its language model is damaged: {error!r}") from None

    def check(self, ids: Any, position: int) -> None:
        """Core ML would read or write outside its tables without an error (rule B16)."""
        if not 0 <= position < self.context:
            raise InvalidError(
                f"position {position} is outside the context of {self.context} tokens: "
                "start again from position 0, or convert with a larger --context"
            )
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise InvalidError(f"token id {outside[0]} is outside the vocabulary, 0 to {self.vocab_size - 1}")
