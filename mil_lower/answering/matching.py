"""Pictures and texts in one space: their embeddings, and a picture's classes by any labels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np

from mil_lower.answering.looking import PictureTask
from mil_lower.answering.reading import texts_in
from mil_lower.answering.scores import ranked, ranking_lines
from mil_lower.answering.text_classes import hypothesis
from mil_lower.answering.text_vectors import TextEmbedder, in_brief
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.runtime.model import Model
from mil_lower.samples.pictures import PICTURE_SUFFIXES
from mil_lower.workflow.meanings import ClassScores, SharedSpace
from mil_lower.workflow.text import Text

_TEMPLATE = "This is a photo of {}."  # transformers' default.
_KEPT_TEXTS = 4096


class Matcher(PictureTask[SharedSpace]):
    def __init__(self, model: Model, function: str | None = None) -> None:
        super().__init__(model, function)
        self._texts = texts = TextEmbedder(model, function)
        (texts.input, texts.medium), texts.output = next(iter(self.workflow.media(Text).items())), self.meaning.text
        self._label_vector = lru_cache(_KEPT_TEXTS)(texts.answer)  # Many pictures are matched with the same labels.

    def __call__(self, inputs: Any = None, candidate_labels: Any = None, **options: Any) -> Any:
        """With labels, a picture's classes. Otherwise the embedding of a picture or a text, or a matrix for a list.

        A string is a text unless it is a URL or a file's name. `text=` and `images=` leave no doubt.
        """
        named = {name: options.pop(name) for name in ("image", "images", "text") if name in options}
        if len(given := [one for one in (inputs, *named.values()) if one is not None]) != 1:
            raise InvalidError("give either pictures or texts. To score texts for a picture, pass candidate_labels")
        inputs = list(given[0]) if isinstance(given[0], Iterator) else given[0]
        if candidate_labels is not None:
            return super().__call__(inputs, candidate_labels=candidate_labels, **options)
        self.checked(options, self._embed)
        is_text = None if not any(one is not None for one in named.values()) else named.get("text") is not None
        if isinstance(inputs, list | tuple):
            return np.array([self._embed(one, is_text) for one in inputs], FLOAT32)
        return self._embed(inputs, is_text)

    def answer(
        self, picture: Any, *, candidate_labels: Any, hypothesis_template: Any = _TEMPLATE
    ) -> list[dict[str, Any]]:
        if not (labels := texts_in("candidate_labels", candidate_labels)):
            raise InvalidError("candidate_labels is empty")
        sentences = [hypothesis(hypothesis_template, label) for label in labels]
        rows, space = np.atleast_2d(self._embed(picture, False)), self.meaning
        cosines = (rows @ np.transpose([self._label_vector(sentence) for sentence in sentences])).max(0)
        return ranked(space.scale * cosines + space.bias, ClassScores(labels, space.activation), None)

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        """Beside a picture, the texts are scored as they are."""
        if texts and "candidate_labels" in options:
            raise InvalidError("give --label for a word or --text for a whole sentence, and not both")
        if file is None or file.lower().endswith(".txt"):
            vector = self._texts.from_command(texts, file, **options)
            self.first_outputs = self._texts.first_outputs
            return vector
        options |= {"candidate_labels": texts, "hypothesis_template": "{}"} if texts else {}
        return super().from_command((), file, **options)

    def lines(self, answer: Any) -> list[str]:
        return ranking_lines(answer) if isinstance(answer, list) else [in_brief(row) for row in np.atleast_2d(answer)]

    def _embed(self, given: Any, is_text: bool | None) -> Array:
        if is_text is None:
            is_text = isinstance(given, str) and not _names_picture(given)
        return self._texts.answer(given) if is_text else np.asarray(self.look(given)[self.output][0], FLOAT32)


def _names_picture(given: str) -> bool:
    """A word stays a text although some file has that name."""
    suffix, is_url = PurePath(given).suffix.lower(), re.fullmatch(r"(?i)https?://\S+", given)
    return suffix in PICTURE_SUFFIXES or bool(is_url or (suffix and os.path.isfile(os.path.expanduser(given))))
