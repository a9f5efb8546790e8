"""Between text and tokens."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mil_lower.converters.checkpoint.files import TOKENIZER, Files, download, is_hub_id, parse_json
from mil_lower.converters.checkpoint.tokenizer_files import (
    CHAT_TEMPLATE,
    TOKENIZER_CONFIG,
    load_with_transformers,
    parse_tokenizer,
    tokenizer_files,
)
from mil_lower.graph.errors import InvalidError
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import record_of
from mil_lower.workflow.text import Text

_ADVICE = f"pass --tokenizer with a {TOKENIZER}, its folder or a Hugging Face id, or give the prompt as --ids"


class Tokenizer:
    """Runs on the tokenizers library if there is a tokenizer.json, and otherwise on transformers."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self.config = parse_json(files.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
        self.chat_template = files[CHAT_TEMPLATE].decode(errors="replace") if CHAT_TEMPLATE in files else None
        self._backend: Any
        if TOKENIZER in files:
            self._backend = parse_tokenizer(files[TOKENIZER])
            # The file may hold settings for batches, which would cut or pad a prompt.
            self._backend.no_truncation()
            self._backend.no_padding()
        else:
            with tempfile.TemporaryDirectory() as folder:
                for name, data in files.items():
                    (Path(folder) / name).write_bytes(data)
                self._backend = load_with_transformers(Path(folder))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            encoded = self._backend.encode(text.encode().decode(), add_special_tokens=add_special_tokens)
        except UnicodeError:
            raise InvalidError("the prompt is not UTF-8 text") from None
        except Exception as error:  # The library raises nothing narrower.
            raise InvalidError(f"the tokenizer cannot encode the prompt: {error}") from None
        return list(getattr(encoded, "ids", encoded))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def special_token(self, name: str) -> int | None:
        backend = self._backend
        token = backend.token_to_id(name) if TOKENIZER in self.files else backend.get_vocab().get(name)
        return token if token is not None and self.is_special(token) else None

    def is_special(self, token: int) -> bool:
        return self.decode([token]) != self.decode([token], skip_special_tokens=False)


def find_tokenizer(
    package: SavedPackage, given: str | None = None, function: str | None = None, advice: str = _ADVICE
) -> Tokenizer:
    """The tokenizer that the user names, or the package's own, or the one whose place its workflow records."""
    record = record_of(package, function)
    recorded = next((text.tokenizer for text in record.workflow.media(Text).values()), None)
    if given is None and TOKENIZER_CONFIG in (own := package.tokenizer_files(record.name)):
        return Tokenizer(own)
    place = recorded if given is None else {"id": given} if is_hub_id(given) else {"path": given}
    if not place:
        raise InvalidError(f"the package holds no tokenizer: {advice}")
    try:
        return Tokenizer(_read(place))
    except InvalidError as error:
        raise InvalidError(f"{error}: {advice}") from None


def _read(place: Mapping[str, str]) -> dict[str, bytes]:
    if "id" in place:
        return tokenizer_files(Files(download(place["id"], place.get("revision"), [TOKENIZER]), place["id"]))
    path = Path(place["path"]).expanduser()
    if not path.exists():
        raise InvalidError(f"there is no tokenizer at {path}")
    if path.is_dir() or path.name == TOKENIZER:
        return tokenizer_files(Files(path if path.is_dir() else path.parent))
    parse_tokenizer(data := path.read_bytes(), path)
    return {TOKENIZER: data}


class TextStream:
    """The text that tokens add to a prompt. One may hold part of a character, or a space that shows only mid-text."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool = True) -> None:
        self._tokenizer, self._ids, self._skips = tokenizer, list(prompt), skip_special_tokens
        self._shown = len(self._whole())

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._ids.append(token)
        return self._advance(self._whole())

    def finish(self) -> str:
        """What was held back in case a later token completed it."""
        return self._advance(self._tokenizer.decode(self._ids, self._skips))

    def _whole(self) -> str:
        return self._tokenizer.decode(self._ids, self._skips).rstrip("\ufffd")

    def _advance(self, text: str) -> str:
        new, self._shown = text[self._shown :], max(self._shown, len(text))
        return new


class StopStrings:
    """Tells when a token completes one of the strings. It may begin in the prompt, and hold special tokens."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._strings, self._stream = strings, TextStream(tokenizer, prompt, skip_special_tokens=False)
        self._text = tokenizer.decode(prompt, skip_special_tokens=False).rstrip("\ufffd")

    def __call__(self, token: int) -> bool:
        old = len(self._text)
        self._text += self._stream.add(token)
        return any(string in self._text[max(old + 1 - len(string), 0) :] for string in self._strings)
