"""The interpreter's part for a `Windows` stage: a recording of any length, through an input of bounded length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.interpreter import Choose, Interpreter
from mil_lower.workflow.rows import longest
from mil_lower.workflow.rules import TokenRules
from mil_lower.workflow.stages import Generate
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


def choose_language(stage: Generate, asked: str | None) -> str | None:
    """None if it is to be detected, or if the model knows only English."""
    if asked is None:
        return stage.language
    if (code := str(asked).lower()) not in (stage.languages or ["en"]):
        known = f"Its codes are {', '.join(sorted(stage.languages))}" if stage.languages else "It knows only en"
        raise InvalidError(f"the model has no language '{asked}'. {known}")
    return code if stage.languages else None


class Transcription:
    """Audio that fits in one window needs no timestamps. For longer audio they say where to go on from."""

    def __init__(self, interpreter: Interpreter, language: str | None, choose: Choose, rules: TokenRules) -> None:
        workflow = interpreter.workflow
        assert workflow.windows is not None and workflow.windows.timestamps is not None
        self._interpreter, self._choose, self._timestamps = interpreter, choose, workflow.windows.timestamps
        self._words, self._rules = word_tokens(workflow), rules
        self.language = choose_language(interpreter.stage, language)  # Detected in the first window, if it is None.
        self.task: int | None = None
        self.stopped = "end_token"  # Or "max_tokens", or "context" if words were lost because that was full.

    def segments(self, audio: Array, max_tokens: int | None = None, timestamps: bool = False) -> Iterator[Segment]:
        """`audio` is one channel at the model's rate. `max_tokens` counts the tokens of all windows."""
        interpreter, start, left = self._interpreter, 0, max_tokens
        ((name, medium),) = interpreter.workflow.media(Audio).items()
        length = longest(interpreter.input_type(name))
        timestamps = timestamps or len(audio) > length
        while start < len(audio) and self.stopped != "max_tokens":
            interpreter.run({name: (window := audio[start : start + length])})
            tokens = self._decode(timestamps, left)
            left = None if left is None else left - len(tokens)
            ended = bool(tokens) and tokens[-1] in interpreter.stage.end_tokens
            spans, step = whole_segments(tokens[: len(tokens) - ended], self._timestamps, len(window))
            if not timestamps:
                spans, step = [Span(0, len(window), tokens)], len(window)
            if left == 0 and not (ended and start + step == len(audio)):
                self.stopped = "max_tokens"
            elif not ended and step == len(window):
                self.stopped = "context"
            for span in spans:
                words = [token for token in span.tokens if token < self._words]
                yield Segment((start + span.start) / medium.rate, (start + span.end) / medium.rate, words)
            start += step

    def _decode(self, timestamps: bool, max_tokens: int | None) -> list[int]:
        interpreter, stage = self._interpreter, self._interpreter.stage
        if self.language is None and stage.languages:
            logits = interpreter.scores(stage.start[:1])
            self.language = max(stage.languages, key=lambda code: logits[stage.languages[code]])
        prompt = opening(interpreter.workflow, self.language, timestamps, self.task)
        choose = partial(self._choose_in_form, len(prompt)) if timestamps else self._choose
        return list(interpreter.tokens(prompt, choose, max_tokens, rules=self._rules))

    def _choose_in_form(self, prompt_length: int, scores: Array, ids: Sequence[int]) -> int:
        return self._choose(with_timestamp_rules(scores, ids[prompt_length:], self._timestamps, self._words), ids)
