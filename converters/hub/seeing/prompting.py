"""A checkpoint's whole processor, which turns a text and a picture into the model's inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.framing import noise
from mil_lower.converters.hub.loading import SMALL_FILES, blaming, load_processor, refuse_own_code
from mil_lower.converters.hub.processor import load_image_processor
from mil_lower.graph.errors import Error, UnsupportedError

Batch = dict[str, Any]  # The processor's results, as tensors.

QUESTION = "What does this picture show, and where was it taken?"
_OTHER = "Who"  # For an example. An encoder that reads the text too must not pass for one that does not.
_MARKERS = ("image_placeholder_token", "image_token", "boi_token", "image_start_token")
_SIZE = (448, 448)


class Prompter:
    def __init__(self, files: Files, config: Any) -> None:
        self._named: Any = getattr(config, "image_token_id", None)
        files.fetch([*SMALL_FILES, "chat_template.*"])
        refuse_own_code(files, "processor_config.json")
        with ExitStack() as undo:  # A package reads no video and no sound, whose processors need further libraries.
            loaders = dict.fromkeys(("audio_processor", "feature_extractor"), _loader_of(None))
            loaders["video_processor"] = _loader_of(load_image_processor(files))
            table = transformers.processing_utils.MODALITY_TO_AUTOPROCESSOR_MAPPING
            others = {name: table[name] for name in table.keys() - loaders.keys()}
            undo.enter_context(
                mock.patch.object(transformers.processing_utils, "MODALITY_TO_AUTOPROCESSOR_MAPPING", others | loaders)
            )
            undo.enter_context(mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"))
            self.processor = load_processor("AutoProcessor", files.folder, "processor")
        self.name = type(self.processor).__name__
        if not all(hasattr(self.processor, part) for part in ("image_processor", "tokenizer")):
            raise UnsupportedError(f"its {self.name} does not read both pictures and text")
        self.images, self.tokenizer = self.processor.image_processor, self.processor.tokenizer
        self.tokenizer.chat_template = self.processor.chat_template or self.tokenizer.chat_template
        self.processor.chat_template = self.tokenizer.chat_template

    def batch(self, text: str | None, *images: Image.Image, **keywords: Any) -> Batch:
        """`text` has a marker for each picture."""
        return self._batch(text.replace(self.marker, "") if text and self._adds_markers else text, images, keywords)

    def _batch(self, text: str | None, images: Sequence[Image.Image], keywords: Mapping[str, Any]) -> Batch:
        process = partial(self.processor, text=None if text is None else [text], return_tensors="pt", **keywords)
        with blaming(f"its {self.name} fails"):
            try:
                found = process(images=[list(images)])
            except ValueError:
                found = process(images=list(images))
        floats = {name: x.float() for name, x in found.items() if torch.is_tensor(x) and x.is_floating_point()}
        return {name: value for name, value in found.items() if name != "labels"} | floats

    @cached_property
    def _adds_markers(self) -> bool:
        """Whether the processor puts a picture's tokens first, whatever the text has."""
        with suppress(Error):
            without, beside = (self._batch(text, [noise(_SIZE)], {}) for text in (QUESTION, self.marker + QUESTION))
            return bool(0 < (without["input_ids"] == self._named).sum() < (beside["input_ids"] == self._named).sum())
        return False

    def _chat(self, pictures: int) -> str:
        """A question, as the chat template writes it."""
        message = {"role": "user", "content": [*[{"type": "image"}] * pictures, {"type": "text", "text": QUESTION}]}
        with blaming("its chat template fails"):
            render = transformers.ProcessorMixin.apply_chat_template  # A processor's own may ask for that of video.
            return str(render(self.processor, [message], add_generation_prompt=True))

    @cached_property
    def marker(self) -> str:
        chat = self.processor.chat_template and self._chat(1)
        named = (str(token) for name in _MARKERS if (token := getattr(self.processor, name, None)))
        if marker := next((text for text in named if not chat or chat.count(text) == 1), None):
            return marker
        raise UnsupportedError(f"its {self.name} has no token that stands for a picture in a text")

    @cached_property
    def token(self) -> int:
        """The id that stands for one of a picture's vectors."""
        ids = self.batch(self.marker, noise(_SIZE))["input_ids"][0].tolist()
        return int(self._named if self._named in ids else Counter(ids).most_common(1)[0][0])

    def question(self, images: Sequence[Image.Image], as_chat: bool, **keywords: Any) -> tuple[str, Batch]:
        """A prompt, and what transformers' pipeline makes of it."""
        as_chat = as_chat and bool(self.processor.chat_template)
        text = self._chat(len(images)) if as_chat else self.marker * len(images) + QUESTION
        if as_chat and text.startswith(self.tokenizer.bos_token or "\0"):
            keywords["add_special_tokens"] = False
        return text, self.batch(text, *images, **keywords)

    def expansion(self, image: Image.Image, **keywords: Any) -> tuple[str, Batch]:
        """The text that the processor puts in place of a marker."""
        text, batch = self._spelled(self.marker + _OTHER, image, keywords)
        return text.rpartition(_OTHER)[0], batch

    @cached_property
    def ending(self) -> str:
        """What it puts after a prompt."""
        return self._spelled(self.marker + QUESTION, noise(_SIZE), {})[0].partition(QUESTION)[2]

    @cached_property
    def usual_prompt(self) -> str:
        """What it writes for a picture that comes without a text, if no chat template does."""
        with suppress(Error):
            own, text = self.expansion(noise(_SIZE))[0], self._spelled(None, noise(_SIZE), {})[0]
            if not self.processor.chat_template and own != text and text.count(own) == 1:
                return text.replace(own, self.marker).removesuffix(self.ending)
        return ""

    def _spelled(self, text: str | None, image: Image.Image, keywords: Mapping[str, Any]) -> tuple[str, Batch]:
        """The text that the processor gives its tokenizer."""
        kind, texts = type(self.tokenizer), list[str]()
        tokenize, is_in_parts = kind.__call__, self._adds_markers

        def noting(tokenizer: Any, text: Any = None, *rest: Any, **options: Any) -> Any:
            texts.extend([text] if isinstance(text, str) else text or ())
            return tokenize(tokenizer, text, *rest, **options)

        with mock.patch.object(kind, "__call__", noting):
            batch = self.batch(text, image, **keywords)
        if is_in_parts and text:
            return str(self.tokenizer.decode(batch["input_ids"][0])), batch
        return max((text for text in texts if isinstance(text, str)), key=len, default=""), batch


def _loader_of(part: Any) -> Any:
    return mock.Mock(**{"from_pretrained.return_value": part})
