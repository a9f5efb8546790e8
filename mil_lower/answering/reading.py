"""What the tasks that read a text in one call share."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from mil_lower.answering.cutting import cut
from mil_lower.answering.options import count
from mil_lower.answering.task import Out, Task, text_of
from mil_lower.generation.text import Token
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.rows import longest, shortest_fitting
from mil_lower.workflow.text import Text

_ONLY = {"only_first": 0, "only_second": 1}
_log = logging.getLogger("mil_lower")


class TextTask(Task[Text, Out]):
    _pads = False  # The call asks for padding to the package's length.

    def checked(self, options: Mapping[str, Any], method: Any = None) -> dict[str, Any]:
        self._pads = options.get("padding") == "max_length"
        return super().checked({name: value for name, value in options.items() if name != "padding"}, method)

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        return self(text_of(texts, file, most=1)[0], **options)

    @property
    def longest(self) -> int:
        """The most tokens that the package takes."""
        return longest(self.interpreter.input_type(self.input))

    def most_tokens(self, length: int, limit: int | None) -> int:
        """Where to cut `length` tokens. Warns if the package keeps fewer than `limit` and the checkpoint would."""
        if self.longest < min(length, limit or self.medium.limit or length):
            message = (
                "a text of %d tokens is cut to the package's %d: convert with a larger --dim sequence to read more"
            )
            _log.warning(message, length, self.longest)
        return min(self.longest, limit or length)

    def limit(self, truncation: Any = True, max_length: Any = None) -> int | None:
        """Where transformers' tokenizers cut, given these options."""
        if truncation not in (None, False, True, "do_not_truncate", "longest_first", *_ONLY):
            raise InvalidError(f"truncation is {truncation!r}, not True, False, longest_first, {' or '.join(_ONLY)}")
        if truncation in (False, "do_not_truncate"):
            return None
        return count("max_length", max_length) if max_length is not None else self.medium.limit if truncation else None

    def fitted(self, tokens: Sequence[Token], truncation: Any = True, max_length: Any = None) -> list[Token]:
        """Cut as the options say, and in any case to what the package takes."""
        most = self.most_tokens(len(tokens), self.limit(truncation, max_length))
        return cut(tokens, most, self.medium.keeps_end, _ONLY.get(truncation))

    def outputs_for(self, tokens: Sequence[Token]) -> Mapping[str, Any]:
        if not tokens:
            raise InvalidError("the text has no tokens")
        length = shortest_fitting(self.interpreter.input_type(self.input).shape[-1], len(tokens))
        if self.medium.feels_padding and length > len(tokens) and not self._pads:
            raise InvalidError(
                f"the text has {len(tokens)} tokens, and padding it to the package's {length} would change this "
                'model\'s results. If it was trained on padded texts, call the pipeline with padding="max_length"'
            )
        types = {self.medium.types: [token.type for token in tokens]} if self.medium.types else {}
        return self.run({self.input: [token.id for token in tokens], **types})

    def rows_for(self, tokens: Sequence[Token]) -> Array:
        """The first output's row for each token."""
        rows: Array = self.outputs_for(tokens)[self.output][0, : len(tokens)]
        return rows


def tokenizer_options(name: str, given: Any) -> dict[str, Any]:
    """The options for `fitted`, from a mapping that transformers would pass to its tokenizer."""
    if given is not None and not (isinstance(given, Mapping) and set(given) <= {"truncation", "max_length"}):
        raise InvalidError(f"{name} is {given!r}, but may hold only truncation and max_length")
    return {"truncation": None, **(given or {})}


def texts_in(name: str, given: Any) -> list[str]:
    """An option that is a text, or a list of them."""
    found = [given] if isinstance(given, str) else list(given) if hasattr(given, "__iter__") else [given]
    if not all(isinstance(item, str) for item in found):
        raise InvalidError(f"{name} is {given!r}, not a text or a list of texts")
    return found
