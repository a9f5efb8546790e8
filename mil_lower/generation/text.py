"""Between text and tokens."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from mil_lower.converters.checkpoint.files import TOKENIZER, Files, download, is_hub_id, parse_json
from mil_lower.converters.checkpoint.tokenizer_files import (
    CHAT_TEMPLATE,
    TOKENIZER_CONFIG,
    load_with_transformers,
    parse_tokenizer,
    tokenizer_files,
)
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import record_of
from mil_lower.workflow.text import Text

_ADVICE = f"pass --tokenizer with a {TOKENIZER}, its folder or a Hugging Face id, or give the prompt as --ids"


class Token(NamedTuple):
    id: int
    type: int
    text: int | None  # Which text of a pair it is from. None if the tokenizer added it.
    word: int | None = None  # Its number in that text.
    start: int = 0  # In that text's code points.
    end: int = 0


def checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise InvalidError(f"this pipeline reads a text, not {type(text).__name__}")
    return text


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
            self._backend.encode_special_tokens = self.config.get("split_special_tokens") is True
        else:
            with tempfile.TemporaryDirectory() as folder:
                for name, data in files.items():
                    (Path(folder) / name).write_bytes(data)
                self._backend = load_with_transformers(Path(folder))

    @property
    def has_offsets(self) -> bool:
        """Whether its tokens tell their word, start and end."""
        return TOKENIZER in self.files

    def require_offsets(self, purpose: str) -> None:
        if not self.has_offsets:
            raise UnsupportedError(f"{purpose} needs each token's place in the text, which only a {TOKENIZER} tells")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with _encoding("prompt", text):
            encoded = self._backend.encode(text, add_special_tokens=add_special_tokens)
        return list(getattr(encoded, "ids", encoded))

    def tokens(self, text: Any, pair: Any = None, add_special_tokens: bool = True) -> list[Token]:
        """Of one text or two, uncut."""
        texts = [checked_text(text), *([checked_text(pair)] if pair not in (None, "") else [])]
        with _encoding("text", *texts):
            if self.has_offsets:
                return _tokens(self._backend.encode(*texts, add_special_tokens=add_special_tokens))
            asked = {"return_special_tokens_mask": True, "return_token_type_ids": True, "verbose": False}
            found = self._backend(*texts, add_special_tokens=add_special_tokens, **asked)
            in_first = len(self._backend.tokenize(text))
        added = found["special_tokens_mask"]
        rows = zip(found["input_ids"], found["token_type_ids"], added, accumulate(1 - a for a in added), strict=True)
        return [Token(id, type, None if is_added else int(seen > in_first)) for id, type, is_added, seen in rows]

    def tokens_of_words(self, words: Sequence[str]) -> list[Token]:
        """Each token's start and end are within its word."""
        with _encoding("text", *words):
            return _tokens(self._backend.encode(list(words), is_pretokenized=True))

    def spelling(self, token: int) -> str:
        """As the vocabulary has it, with any marks such as ##."""
        return str(self._backend.id_to_token(token) if self.has_offsets else self._backend.convert_ids_to_tokens(token))

    def id_of(self, spelling: str) -> int | None:
        with _encoding("token", spelling):
            token = self._backend.token_to_id(spelling) if self.has_offsets else self._backend.get_vocab().get(spelling)
        return None if token is None else int(token)

    def join(self, spellings: list[str]) -> str:
        """The text of some tokens."""
        if not self.has_offsets:
            return str(self._backend.convert_tokens_to_string(spellings))
        return str(self._backend.decoder.decode(spellings)) if self._backend.decoder else " ".join(spellings)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def special_token(self, name: str) -> int | None:
        token = self.id_of(name)
        return token if token is not None and self.is_special(token) else None

    def is_special(self, token: int) -> bool:
        return self.decode([token]) != self.decode([token], skip_special_tokens=False)


@contextmanager
def _encoding(what: str, *texts: str) -> Iterator[None]:
    try:
        "".join(texts).encode()
        yield
    except UnicodeError:
        raise InvalidError(f"the {what} is not UTF-8 text") from None
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidError(f"the tokenizer cannot encode the {what}: {error}") from None


def _tokens(found: Any) -> list[Token]:
    texts = [None if added else text for added, text in zip(found.special_tokens_mask, found.sequence_ids, strict=True)]
    rows = zip(found.ids, found.type_ids, texts, found.word_ids, found.offsets, strict=True)
    return [Token(id, type, text, word, *offsets) for id, type, text, word, offsets in rows]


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

    def forget(self, kept: int) -> None:
        """All but the last few tokens, so that a long text takes no more time for each than a short one."""
        shown, ids = self._whole(), self._ids
        self._ids = ids[-kept:]
        if (own := self._whole()) and shown.endswith(own):  # They start with a whole character.
            self._shown = len(own)
        else:
            self._ids = ids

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
