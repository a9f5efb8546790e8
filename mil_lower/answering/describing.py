"""The tasks that write about a picture: a caption or the text in it, and a chat with pictures."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from PIL import Image

from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.answering.options import unnested
from mil_lower.answering.writing import TextWriter, is_chat, writer_for
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.phrases import counted
from mil_lower.runtime.model import Model
from mil_lower.workflow.meanings import TokenScores
from mil_lower.workflow.sight import Encoded

_KEPT_PICTURES = 8  # Encoded ones, beside those of the last prompt.
_SOURCES = ("image", "url", "path")  # The keys under which transformers takes a message's picture.


class Captioner(PictureTask[TokenScores]):
    def answer(self, picture: Any, **options: Any) -> list[dict[str, str]]:
        return [{"generated_text": "".join(self.stream(picture, **options))}]

    def stream(self, picture: Any, *, text: str | None = None, **options: Any) -> Iterator[str]:
        """The text, piece by piece. It goes on from `text`, such as "a photo of", or from a token for a task."""
        if not isinstance(text, str | None):
            raise InvalidError(f"text must be a text, not {type(text).__name__}")
        writer = writer_for(self, unnested("generate_kwargs", options))
        given = self.tokenizer.encode(text, add_special_tokens=False) if text else []
        self.interpreter.run({self.input: image_of(picture).convert(self.pixels.mode)})
        start = [] if given and self.tokenizer.is_special(given[0]) else self.interpreter.stage.start
        return filter(None, itertools.chain([self.tokenizer.decode(given)], writer.continuation([*start, *given])))

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        if len(texts) > 1:
            raise InvalidError(f"this package goes on from one text, not {len(texts)}")
        return super().from_command([], file, **options, **({"text": texts[0]} if texts else {}))

    def lines(self, answer: Any) -> list[str]:
        return str(answer[0]["generated_text"]).splitlines()


class PictureChat(TextWriter):
    """A picture is encoded once. In the next turn of a chat, its tokens are in the memories already."""

    def __init__(self, model: Model, function: str | None = None) -> None:
        super().__init__(model, function)
        assert self.workflow.sight is not None
        self._sight = self.workflow.sight
        self._encoded: dict[bytes, Encoded] = {}  # The last to be used is last.

    def __call__(self, inputs: Any = None, text: Any = None, **options: Any) -> Any:
        images = options.pop("images", inputs)
        if isinstance(images, Mapping):
            images, text = images.get("images", images.get("image")), images.get("text")
        if text is None and isinstance(images, list | tuple) and images and all(map(is_chat, images)):
            images, text = None, images
        if isinstance(text, list | tuple) and not is_chat(text):
            if images is not None and (not isinstance(images, list | tuple) or len(images) != len(text)):
                raise InvalidError(f"there are {len(text)} texts, so images must be a list with an item for each")
            return [self(*pair, **options) for pair in zip(images or [None] * len(text), text, strict=True)]
        options.pop("timeout", None)  # It is for URLs.
        prompt, options = self._prompt(images, text, unnested("generate_kwargs", options))
        return [{"input_text": text, **found} for found in self.answer(prompt, **self.checked(options))]

    def stream(self, prompt: Any = None, text: Any = None, **options: Any) -> Iterator[str]:
        prompt, options = self._prompt(options.pop("images", prompt), text, options)
        options.pop("return_full_text", None)
        return super().stream(prompt, **options)

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        if len(texts) > 1:
            raise InvalidError(f"this package reads one text, not {len(texts)}")
        found = self([] if file is None else file, "".join(texts), return_full_text=False, **options)
        return [{"generated_text": found[0]["generated_text"]}]

    def _prompt(self, images: Any, text: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A chat or a text, and the options that go with it. Pictures beside a text without markers are a question."""
        if text is None and is_chat(images):
            images, text = None, images
        if images is None and text is None:
            raise InvalidError("give it a chat, or pictures and a text")
        if is_chat(text):
            if images is not None:
                raise InvalidError('put a chat\'s pictures in its messages, as {"type": "image", "image": picture}')
            return text, dict(options)
        if not isinstance(text := "" if text is None else text, str):
            raise InvalidError(f"the text must be a text or a list of messages, not {type(text).__name__}")
        pictures = [] if images is None else list(images) if isinstance(images, list | tuple) else [images]
        if images is None or self._sight.marker in text:
            return text, {"pictures": pictures, **options}
        if self.tokenizer.chat_template is None:
            usual = self._sight.usual_prompt if not text and len(pictures) == 1 else ""
            marked = usual or self._sight.marker * len(pictures) + text
            return marked, {"pictures": pictures, "return_full_text": False, **options}
        content = [{"type": "image", "image": picture} for picture in pictures]
        content += [{"type": "text", "text": text}] if text else []
        return [{"role": "user", "content": content}], {"return_full_text": False, **options}

    def _start(self, prompt: Any, *, pictures: Sequence[Any] = (), **options: Any) -> Any:
        images = [image_of(picture) for picture in (_pictures_of(prompt) if is_chat(prompt) else pictures)]
        return self._start_with(partial(self._ids_of, images), prompt, **options)

    def _ids_of(self, images: Sequence[Image.Image], text: str, add_special_tokens: bool) -> list[int]:
        if (count := text.count(marker := self._sight.marker)) != len(images):
            raise InvalidError(
                f"the prompt has {marker} {counted(count, 'time')} for {counted(len(images), 'picture')}: "
                "it stands for a picture, so write it once for each"
            )
        encoded = list(map(self._encode, images))
        self._encoded = dict(list(self._encoded.items())[-_KEPT_PICTURES - len(encoded) :])
        tokenize = partial(self.tokenizer.encode, add_special_tokens=add_special_tokens)
        ids, shown = self._sight.prompt(text, encoded, tokenize)
        self.interpreter.show(shown)
        return ids

    def _encode(self, image: Image.Image) -> Encoded:
        key = hashlib.sha256(f"{image.mode}{image.size}".encode() + image.tobytes()).digest()
        self._encoded[key] = (
            self._encoded.pop(key) if key in self._encoded else self.interpreter.see(image.convert("RGB"))
        )
        return self._encoded[key]


def _pictures_of(messages: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
    for content in (one.get("content") for one in messages):
        for part in content if isinstance(content, list | tuple) else ():
            if (kind := part.get("type") if isinstance(part, Mapping) else None) == "image_url":
                yield url.get("url") if isinstance(url := part.get(kind), Mapping) else url
            elif kind == "image":
                if not (given := [part[key] for key in _SOURCES if key in part]):
                    raise InvalidError(f"a picture in a message has none of the keys {', '.join(_SOURCES)}")
                yield given[0]
            elif kind != "text":
                raise InvalidError(
                    f"a message has a part of the type {kind!r}, but this package reads text and pictures"
                )
