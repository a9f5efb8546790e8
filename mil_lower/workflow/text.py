"""Text as an input, and the outputs that only a text has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.meanings import ClassScores
from mil_lower.workflow.rows import check_tokens, longest, padded


@dataclass(frozen=True)
class Text:
    """Token ids, as [batch, tokens]."""

    vocab_size: int | None = None
    pad: int = 0
    mask: str | None = None  # The input that has 1 for each real token.
    tokenizer: dict[str, str] | None = None  # Where it is, unless in the package: an "id" and "revision", or a "path".

    def check(self, ids: Any) -> None:
        if self.vocab_size:
            check_tokens(ids, self.vocab_size)

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Array]:
        """The inputs for the row of ids that is `given` under `name`."""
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
        return found | ({self.mask: padded(np.ones(len(ids)), types[self.mask])} if self.mask else {})


TextMeaning: TypeAlias = ClassScores
