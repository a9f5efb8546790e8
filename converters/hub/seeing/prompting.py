"""A checkpoint's whole processor, which turns a text and a picture into the model's inputs."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import transformers
from PIL import Image

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.loading import SMALL_FILES, blaming, load_processor, refuse_own_code
from mil_lower.converters.hub.processor import PROCESSOR
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.workflow.picture import Size

Batch = dict[str, Any]  # The processor's results, as tensors.

QUESTION = "What does this picture show, and where was it taken?"
_MARKERS = ("image_token", "boi_token", "image_start_token")
_GRAIN = 6


def noise(size: Size) -> Image.Image:
    """Coarse enough to survive resizing."""
    levels = np.random.default_rng(0).integers(256, size=(size[1] // _GRAIN + 1, size[0] // _GRAIN + 1, 3))
    return Image.fromarray(levels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


class Prompter:
    def __init__(self, files: Files, config: Any) -> None:
        self._named: Any = getattr(config, "image_token_id", None)
        files.fetch([*SMALL_FILES, "chat_template.*"])
        if not any((files.folder / name).is_file() for name in (PROCESSOR, "processor_config.json")):
            raise InvalidError(f"it has no {PROCESSOR}, which says how a picture enters its prompt")
        refuse_own_code(files, PROCESSOR)
        refuse_own_code(files, "processor_config.json")
        with ExitStack() as undo:  # Video processors need torchvision, and a package reads no video.
            loaders = {"video_processor": mock.Mock(**{"from_pretrained.return_value": None})}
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

    def batch(self, text: str, image: Image.Image, **keywords: Any) -> Batch:
        with blaming(f"its {self.name} fails"):
            return dict(self.processor(text=[text], images=[[image]], return_tensors="pt", **keywords))

    @cached_property
    def chat(self) -> str | None:
        """A question about a picture, as the chat template writes it."""
        if not self.processor.chat_template:
            return None
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        with blaming("its chat template fails"):
            return str(self.processor.apply_chat_template([message], add_generation_prompt=True))

    @cached_property
    def marker(self) -> str:
        named = (str(token) for name in _MARKERS if (token := getattr(self.processor, name, None)))
        if marker := next((text for text in named if not self.chat or self.chat.count(text) == 1), None):
            return marker
        raise UnsupportedError(f"its {self.name} has no token that stands for a picture in a text")

    @cached_property
    def token(self) -> int:
        """The id that stands for one of a picture's vectors."""
        ids = self.batch(self.marker, noise((448, 448)))["input_ids"][0].tolist()
        return int(self._named if self._named in ids else Counter(ids).most_common(1)[0][0])

    def question(self, image: Image.Image, as_chat: bool, **keywords: Any) -> tuple[str, Batch]:
        """A prompt, and what transformers' pipeline makes of it."""
        text = self.chat if as_chat and self.chat else f"{self.marker}{QUESTION}"
        if as_chat and self.chat and text.startswith(self.tokenizer.bos_token or "\0"):
            keywords["add_special_tokens"] = False
        return text, self.batch(text, image, **keywords)

    def expansion(self, image: Image.Image, **keywords: Any) -> tuple[str, Batch]:
        """The text that the processor gives its tokenizer in place of a marker."""
        kind, texts = type(self.tokenizer), list[str]()
        tokenize = kind.__call__

        def noting(tokenizer: Any, text: Any = None, *rest: Any, **options: Any) -> Any:
            texts.extend([text] if isinstance(text, str) else text or ())
            return tokenize(tokenizer, text, *rest, **options)

        with mock.patch.object(kind, "__call__", noting):
            batch = self.batch(self.marker, image, **keywords)
        return max((text for text in texts if isinstance(text, str)), key=len, default=""), batch
