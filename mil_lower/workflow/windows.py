"""The interpreter's part for a `Windows` stage: a recording of any length, through an input of bounded length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.doubts import Thresholds, is_still, until_pause
from mil_lower.workflow.interpreter import Choose, Interpreter
from mil_lower.workflow.rows import longest
from mil_lower.workflow.rules import TokenRules
from mil_lower.workflow.stages import Timestamps
from mil_lower.workflow.timestamps import Span, whole_segments, with_timestamp_rules


@dataclass
class Segment:
    start: float  # In seconds.
    end: float
    ids: list[int]  # Of the words alone.


def opening(workflow: Workflow, language: str | None, timestamps: bool = False, task: int | None = None) -> list[int]:
    """The tokens that an answer starts from. `task` takes the place of those after the language."""
    stage = workflow.generate
    assert stage is not None
    marks = workflow.windows.timestamps if workflow.windows and not timestamps else None
    spoken = [stage.languages[language]] if language else []
    return [*stage.start[:1], *spoken, *(stage.start[1:] if task is None else [task]), *([marks.off] if marks else [])]


def word_tokens(workflow: Workflow) -> int:
    """How many tokens are text. Where there are timestamps, the end token is the first of the others."""
    stage = workflow.generate
    assert stage is not None
    marks = workflow.windows.timestamps if workflow.windows else None
    return min([*stage.end_tokens, marks.off]) if marks else stage.vocab_size


def choose_language(workflow: Workflow, asked: str | None) -> str | None:
    """From a code or a name. None if it is to be detected, or if the model cannot be told one."""
    stage, names = workflow.generate, workflow.windows.language_names if workflow.windows else {}
    assert stage is not None
    if asked is None:
        return stage.language
    spelled = str(asked).lower().strip("<|>")
    if (code := names.get(spelled, spelled)) not in (stage.languages or ["en"]):
        known = f"Its codes are {', '.join(sorted(stage.languages))}" if stage.languages else "It knows only one"
        raise InvalidError(f"the model has no language '{asked}'. {known}")
    return code if stage.languages else None


class Transcription:
    """Audio that fits in one window needs no timestamps. For longer audio they say where to go on from.

    A model that has none gets windows that end in pauses.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        language: str | None,
        attempts: Sequence[Choose],
        rules: TokenRules,
        thresholds: Thresholds | None = None,
    ) -> None:
        """Each of the `attempts` decodes a window if the one before it failed the thresholds."""
        workflow = interpreter.workflow
        assert workflow.windows is not None
        self._interpreter, self._attempts, self._timestamps = interpreter, attempts, workflow.windows.timestamps
        self._words, self._rules = word_tokens(workflow), rules
        self._thresholds = thresholds or workflow.windows.thresholds
        ((self._input, self._medium),) = workflow.media(Audio).items()
        self.language = choose_language(workflow, language)  # If None, that of the first window with words.
        self.task: int | None = None
        self.most_in_window: int | None = None  # Tokens.
        self.stopped = "end_token"  # Or "max_tokens", or "context" if words were lost because a window was full.

    def segments(
        self, pieces: Iterable[Array], max_tokens: int | None = None, timestamps: bool = False
    ) -> Iterator[Segment]:
        """`pieces` are of one channel at the model's rate. `max_tokens` counts the tokens of all windows."""
        interpreter, rate, least, left = self._interpreter, self._medium.rate, self._medium.least, max_tokens
        length, rest, start = longest(interpreter.input_type(self._input)), iter(pieces), 0
        self._medium.check(audio := _filled(np.zeros(0, FLOAT32), rest, length + least))
        marks = self._timestamps if timestamps or len(audio) > length else None
        while len(audio := _filled(audio, rest, length + least)) and self.stopped != "max_tokens":
            window = audio[:length]
            if marks is None and length < len(audio):
                window = window[: min(until_pause(window, rate), len(audio) - least)]
            if (tokens := self._decode(window, marks, left)) is None:
                # The first words after a long pause may be cut off here, so the next window hears the last third again.
                is_over = len(window) == len(audio) or self._is_still(window, is_doubted=True)
                step = len(window) - (0 if is_over else len(window) // 3)
                audio, start = audio[step:], start + step
                continue
            left = None if left is None else left - len(tokens)
            ended = bool(tokens) and tokens[-1] in interpreter.stage.end_tokens
            spans, step = [Span(0, len(window), tokens[: len(tokens) - ended])], len(window)
            if marks:
                spans, step = whole_segments(spans[0].tokens, marks, len(window))
            if left == 0 and not (ended and step == len(audio)):
                self.stopped = "max_tokens"
            elif not ended and step == len(window):
                self.stopped = "context"
            for span in (span for span in spans if not self._is_still(window[span.start : span.end])):
                words = [token for token in span.tokens if token < self._words]
                yield Segment((start + span.start) / rate, (start + span.end) / rate, words)
            audio, start = audio[step:], start + step

    def _is_still(self, samples: Array, is_doubted: bool = False) -> bool:
        return self._thresholds.no_speech_threshold is not None and is_still(samples, self._medium.rate, is_doubted)

    def _decode(self, window: Array, marks: Timestamps | None, max_tokens: int | None) -> list[int] | None:
        """The tokens of the first attempt that passes, or else of the first of all. None if nobody speaks."""
        interpreter, stage, thresholds = self._interpreter, self._interpreter.stage, self._thresholds
        if self._is_still(window):
            return None
        interpreter.run({self._input: window})
        if self._timestamps is None:  # The thresholds were found for Whisper.
            return self._attempt(stage.start, self._attempts[0], None, max_tokens)[0]
        opened = _log_softmax(interpreter.scores(stage.start[:1]))
        is_doubted = thresholds.doubts_speech(math.exp(opened[self._timestamps.no_speech]))
        if is_doubted and self._is_still(window, is_doubted):
            return None
        language = self.language or max(stage.languages, key=lambda code: opened[stage.languages[code]], default=None)
        prompt, tried = opening(interpreter.workflow, language, marks is not None, self.task), []
        for choose in self._attempts:
            tokens, logprob = self._attempt(prompt, choose, marks, max_tokens)
            if is_doubted and thresholds.is_unlikely(logprob):
                return None
            tried.append(tokens)
            passes = not (thresholds.is_unlikely(logprob) or thresholds.is_repetitive(tokens))
            if passes or len(tokens) == max_tokens:
                break
        self.language = language
        return tried[-1 if passes else 0]

    def _attempt(
        self, prompt: list[int], choose: Choose, marks: Timestamps | None, max_tokens: int | None
    ) -> tuple[list[int], float]:
        """The tokens, and the mean of their log probabilities."""
        logprobs: list[float] = []

        def in_form(scores: Array, ids: Sequence[int]) -> int:
            scores = with_timestamp_rules(scores, ids[len(prompt) :], marks, self._words) if marks else scores
            logprobs.append(_log_softmax(scores)[token := choose(scores, ids)])
            return token

        most = min((limit for limit in (max_tokens, self.most_in_window) if limit is not None), default=None)
        tokens = list(self._interpreter.tokens(prompt, in_form, most, rules=self._rules))
        return tokens, sum(logprobs) / max(len(logprobs), 1)


def _filled(held: Array, pieces: Iterator[Array], count: int) -> Array:
    """With further pieces, until it has so many samples or there are no more."""
    parts, total = [held], len(held)
    while total < count and (piece := next(pieces, None)) is not None:
        parts.append(piece.copy())  # The caller may fill it again.
        total += len(piece)
    return np.concatenate(parts) if len(parts) > 1 else held


def _log_softmax(scores: Array) -> Array:
    shifted = scores.astype(np.float64) - scores.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
