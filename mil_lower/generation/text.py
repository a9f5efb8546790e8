"""Between text and tokens."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from tokenizers import Tokenizer

from mil_lower.converters.checkpoint.files import TOKENIZER, download, is_hub_id
from mil_lower.graph.errors import InvalidError

_ADVICE = f"pass --tokenizer with a {TOKENIZER}, its folder or a Hugging Face id, or give the prompt as --ids"


def find_tokenizer(recorded: Mapping[str, str] | None, given: str | None = None) -> Tokenizer:
    """The tokenizer that the user names, or else the one that the conversion recorded."""
    place = recorded if given is None else {"id": given} if is_hub_id(given) else {"path": given}
    if not place:
        raise InvalidError(f"the checkpoint had no {TOKENIZER}: {_ADVICE}")
    if "id" in place:
        try:
            path = download(place["id"], place.get("revision"), [TOKENIZER])
        except InvalidError as error:
            raise InvalidError(f"the tokenizer was not found: {error} Otherwise {_ADVICE}") from error
    else:
        path = Path(place["path"]).expanduser()
    path = path / TOKENIZER if path.is_dir() else path
    if not path.is_file():
        raise InvalidError(f"there is no tokenizer at {place.get('id', path)}: {_ADVICE}")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidError(f"{path} is not a tokenizer ({error}): {_ADVICE}") from None
    # The file may hold settings for batches, which would cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class TextStream:
    """The text that tokens add to a prompt. One may hold part of a character, or a space that shows only mid-text."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer, self._ids = tokenizer, list(prompt)
        self._shown = len(self._whole())

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._ids.append(token)
        return self._advance(self._whole())

    def finish(self) -> str:
        """What was held back in case a later token completed it."""
        return self._advance(self._tokenizer.decode(self._ids))

    def _whole(self) -> str:
        return str(self._tokenizer.decode(self._ids)).rstrip("\ufffd")

    def _advance(self, text: str) -> str:
        new, self._shown = text[self._shown :], max(self._shown, len(text))
        return new
