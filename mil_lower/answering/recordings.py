"""The tasks that read a recording with one call for each window: letters, classes and features."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from mil_lower.answering.listening import pieces_of, samples_of
from mil_lower.answering.options import number
from mil_lower.answering.scores import ranked, ranking_lines
from mil_lower.answering.spelling import letters_of, text_of_letters, words_of
from mil_lower.answering.task import Out, Task
from mil_lower.answering.transcribing import transcript_lines
from mil_lower.graph import dims
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.audio import Audio, FrameFeatures, Letters, time_last
from mil_lower.workflow.meanings import ClassScores
from mil_lower.workflow.overlaps import FrameStream, frame_stream, mean_of_windows
from mil_lower.workflow.rows import longest
from mil_lower.workflow.stages import Frames

_SHOWN = 5  # Classes that `mil-lower run` prints.

_log = logging.getLogger("mil_lower")


class _Listener(Task[Audio, Out]):
    @property
    def type(self) -> Type:
        return time_last(self.interpreter.input_type(self.input))

    def samples(self, audio: Any) -> Array:
        self.medium.check(samples := samples_of(audio, self.medium.rate))
        return samples

    def result(self, window: Array) -> Array:
        return np.asarray(self.run({self.input: window})[self.output])


class Classifier(_Listener[ClassScores]):
    @property
    def applies(self) -> bool:
        """Several rows of a model that is not a checkpoint may be channels, which a mix would not fill rightly."""
        is_mono = all(dims.bounds(size)[0] == 1 for size in self.type.shape[:-1])
        return bool(self.meaning.labels) and (is_mono or self.workflow.windows is not None)

    def answer(self, audio: Any, *, top_k: int | None = None, function_to_apply: Any = None) -> list[dict[str, Any]]:
        def scores(window: Array) -> Array:
            return self.result(window).ravel()[: len(self.meaning.labels)]

        mean = mean_of_windows(scores, self.samples(audio), longest(self.type))
        return ranked(mean, self.meaning, top_k, function_to_apply)

    def lines(self, answer: Any) -> list[str]:
        return ranking_lines(answer[:_SHOWN])


class FrameReader(_Listener[Out]):
    @property
    def applies(self) -> bool:
        return bool(self.workflow.windows and self.workflow.windows.frames)

    @property
    def frames(self) -> Frames:
        assert self.workflow.windows is not None and self.workflow.windows.frames is not None
        return self.workflow.windows.frames

    def stream_of_frames(self, chunk_length_s: Any = None, stride_length_s: Any = None) -> FrameStream:
        """No frame of padding is among them."""
        assert self.workflow.windows is not None
        if self.workflow.windows.chunks and (chunk_length_s, stride_length_s) != (None, None):
            raise InvalidError("this model reads chunk after chunk, so chunk_length_s and stride_length_s do not apply")
        asked = 0.0 if chunk_length_s is None else self._steps("chunk_length_s", chunk_length_s)
        length = round(asked) if asked else None
        if length and length > (most := longest(self.type) // self.frames.step):
            seconds = most * self.frames.step / self.medium.rate
            _log.warning("chunk_length_s was cut to %g, the package's longest", seconds)
        strides = None
        if stride_length_s is not None:
            pair = stride_length_s if isinstance(stride_length_s, list | tuple) else [stride_length_s] * 2
            if len(pair) != 2:
                raise InvalidError(f"stride_length_s is {stride_length_s!r}, not a number or a pair of them")
            strides = [round(self._steps("stride_length_s", seconds)) for seconds in pair]
        return frame_stream(self.interpreter, length, strides, self.run)

    def rows(self, audio: Any, chunk_length_s: Any, stride_length_s: Any) -> Iterator[Array]:
        """[frames, width], a window's at a time."""
        return self.stream_of_frames(chunk_length_s, stride_length_s).of(pieces_of(audio, self.medium.rate))

    def _steps(self, name: str, seconds: Any) -> float:
        samples = number(name, seconds, "a number of seconds from 0") * self.medium.rate
        return min(samples / self.frames.step, dims.UNBOUNDED)


class Speller(FrameReader[Letters]):
    @property
    def applies(self) -> bool:
        return super().applies and bool(self.meaning.letters)

    def answer(
        self, audio: Any, *, return_timestamps: Any = None, chunk_length_s: Any = None, stride_length_s: Any = None
    ) -> dict[str, Any]:
        if return_timestamps not in (None, False, "word", "char"):
            raise InvalidError(f"return_timestamps is {return_timestamps!r}, but for this model it is 'word' or 'char'")
        if return_timestamps == "word" and not self.meaning.space:
            raise InvalidError("this model writes no spaces between words: pass return_timestamps='char'")
        logits = self.rows(audio, chunk_length_s, stride_length_s)
        letters = letters_of((best for rows in logits for best in rows.argmax(-1)), self.meaning)
        answer: dict[str, Any] = {"text": text_of_letters(letters, self.meaning)}
        if return_timestamps:
            step, rate = self.frames.step, self.medium.rate
            answer["chunks"] = [
                {"text": text, "timestamp": (start * step / rate, end * step / rate)}
                for text, start, end in (words_of(letters, self.meaning) if return_timestamps == "word" else letters)
            ]
        return answer

    def lines(self, answer: Any) -> list[str]:
        return transcript_lines(answer)


class FeatureReader(FrameReader[FrameFeatures]):
    def answer(self, audio: Any, *, chunk_length_s: Any = None, stride_length_s: Any = None) -> Array:
        return np.concatenate(list(self.rows(audio, chunk_length_s, stride_length_s)))[None]

    def lines(self, answer: Any) -> list[str]:
        _, count, width = answer.shape
        return [f"{count:,} frames of {width:,} features, {1000 * self.frames.step / self.medium.rate:g} ms apart"]


TASKS: dict[type, type[Task[Any, Any]]] = {ClassScores: Classifier, Letters: Speller, FrameFeatures: FeatureReader}
