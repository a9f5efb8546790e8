"""The task that reads a text aloud."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.answering.options import count, number, unnested
from mil_lower.answering.task import Task, text_of
from mil_lower.generation.text import checked_text
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.rows import longest
from mil_lower.workflow.stages import Vocode
from mil_lower.workflow.text import Text
from mil_lower.workflow.voice import Noise, Speech, spoken

_BREAKS = (r"[.?!。।\n]\s*", r"[,;:]\s*", r"\s+", r"(?s).")  # Where a long text is cut, from the best place on.

_log = logging.getLogger("mil_lower")


class Speaker(Task[Text, Speech]):
    def answer(self, text: Any, **options: Any) -> dict[str, Any]:
        pieces = [np.zeros(0, FLOAT32), *self.stream(text, **options)]
        return {"audio": np.concatenate(pieces, dtype=FLOAT32), "sampling_rate": self.meaning.rate}

    def stream(self, text: Any, **options: Any) -> Iterator[Array]:
        """The samples, piece by piece as they are computed."""
        return self._speak(checked_text(text), **self.checked(unnested("forward_params", options), self._speak))

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        return self(text_of(texts, file, most=1)[0], **options)

    def lines(self, answer: Any) -> list[str]:
        return [f"{len(answer['audio']) / self.meaning.rate:.2f} seconds of speech at {self.meaning.rate} Hz"]

    def _speak(
        self,
        text: str,
        *,
        speaker_id: Any = None,
        speaking_rate: Any = None,
        noise_scale: Any = None,
        noise_scale_duration: Any = None,
        seed: Any = 0,
    ) -> Iterator[Array]:
        given = {
            "speaking_rate": speaking_rate,
            "noise_scale": noise_scale,
            "noise_scale_duration": noise_scale_duration,
        }
        settings: Any = {name: number(name, one, "a number from 0") for name, one in given.items() if one is not None}
        stage = replace(next(call for call in self.workflow.calls if isinstance(call, Vocode)), **settings)
        speaker, noise = count("speaker_id", speaker_id or 0, 0), Noise(count("seed", seed, 0) % 2**64)
        if speaker >= (speakers := max(self.meaning.speakers, 1)):
            raise InvalidError(f"speaker_id is {speaker}, but the model's speakers are 0 to {speakers - 1}")
        if not stage.speaking_rate:
            raise InvalidError("speaking_rate is 0, not a number above 0")
        if not (parts := list(filter(None, self._parts(text, longest(self.interpreter.input_type(self.input)))))):
            raise InvalidError("the text has no letter that the model knows")
        known = {letter.lower() for letter in self.meaning.letters}
        if known and (lost := sorted({letter for letter in text.lower() if letter.isalnum()} - known)):
            _log.warning("the model does not know %s, which it leaves out: spell numbers as words", ", ".join(lost))
        return (piece for ids in parts for piece in spoken(self.interpreter, stage, ids, noise, speaker, self.run))

    def _parts(self, text: str, most: int) -> Iterator[list[int]]:
        """Its tokens, in parts that the encoder takes. A text that is too long is cut near its middle."""
        ids = self.meaning.spelled(text) if self.meaning.letters else self.tokenizer.encode(text)
        if len(ids) <= most or len(text) < 2:
            yield ids
            return
        places = ([found.end() for found in re.finditer(mark, text) if found.end() < len(text)] for mark in _BREAKS)
        cut = min(next(filter(None, places)), key=lambda place: abs(2 * place - len(text)))
        yield from self._parts(text[:cut], most)
        yield from self._parts(text[cut:], most)
