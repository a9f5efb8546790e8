"""The task that generates the text of a recording, as Whisper and Moonshine do."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Real
from typing import Any

from mil_lower.answering.listening import pieces_of
from mil_lower.answering.options import count, number, unnested
from mil_lower.answering.task import Task
from mil_lower.answering.writing import writer_for
from mil_lower.generation.transcripts import transcribe
from mil_lower.generation.writer import Transcript, Writer
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.doubts import Thresholds
from mil_lower.workflow.meanings import TokenScores

_NOT_FOR_SPEECH = ("max_length", "stop_strings", "eos_token_id", "condition_on_prev_tokens")

_log = logging.getLogger("mil_lower")


class Transcriber(Task[Audio, TokenScores]):
    def checked(self, options: Mapping[str, Any], method: Any = None) -> dict[str, Any]:
        return super().checked(unnested("generate_kwargs", options), method)

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        return super().from_command(texts, file, max_tokens=options.pop("max_new_tokens", None), **options)

    def answer(
        self, audio: Any, *, return_timestamps: Any = False, return_language: bool = False, **options: Any
    ) -> dict[str, Any]:
        if return_timestamps not in (None, False, True):
            raise InvalidError(f"return_timestamps is {return_timestamps!r}, but this model times only whole segments")
        writer, pieces = self._start(audio, bool(return_timestamps), **options)
        "".join(pieces)
        found = writer.last
        assert isinstance(found, Transcript)
        chunks: list[dict[str, Any]] = [
            {"text": f" {one['text']}"}
            | ({"timestamp": (one["start"], one["end"])} if return_timestamps else {})
            | ({"language": found.language} if return_language else {})
            for one in found.segments
        ]
        text = self.tokenizer.decode(found.ids)
        return {"text": text, "chunks": chunks} if return_timestamps or return_language else {"text": text}

    def stream(self, audio: Any, **options: Any) -> Iterator[str]:
        """The text, a window's segments at a time."""
        return filter(None, self._start(audio, False, **self.checked(options))[1])

    def lines(self, answer: Any) -> list[str]:
        return transcript_lines(answer)

    def _start(
        self, audio: Any, timestamps: bool, /, max_tokens: Any = None, **options: Any
    ) -> tuple[Writer, Iterator[str]]:
        """As in transformers, `max_new_tokens` is for each window. `max_tokens` is for all."""
        if refused := [name for name in _NOT_FOR_SPEECH if options.pop(name, False) not in (None, False)]:
            raise InvalidError(f"{refused[0]} does not apply to a transcript, whose windows are each read to their end")
        language, task = (options.pop(name, None) for name in ("language", "task"))
        given = {
            one.name: _threshold(one.name, options.pop(one.name)) for one in fields(Thresholds) if one.name in options
        }
        assert self.workflow.windows is not None
        thresholds, fallback = replace(self.workflow.windows.thresholds, **given), None
        if (temperature := options.get("temperature")) is not None:
            several = temperature if isinstance(temperature, Sequence) and temperature else [temperature]
            options["temperature"], *fallback = (number("temperature", one, "a number from 0") for one in several)
        writer, samples = writer_for(self, options), pieces_of(audio, self.medium.rate)
        in_window, in_all = writer.max_tokens, None if max_tokens is None else count("max_tokens", max_tokens, 0)
        writer = replace(writer, max_tokens=in_all, remark=lambda line: _log.warning("%s", line.strip()))
        return writer, transcribe(writer, samples, language, task, timestamps, thresholds, fallback, in_window)


def transcript_lines(answer: Mapping[str, Any]) -> list[str]:
    """With times, a line for each chunk."""
    timed = [(*chunk["timestamp"], chunk["text"].strip()) for chunk in answer.get("chunks", ())]
    return [f"{start:7.2f} {end:7.2f}  {text}" for start, end, text in timed] or [answer["text"].strip()]


def _threshold(name: str, value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value)):
        raise InvalidError(f"{name} is {value!r}, not a number or None")
    return None if value is None else float(value)
