"""Probes for a model that hears subwords or speaks. Each is a recording of the interpreter, run on the reference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.recording import input_types
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.samples import recordings
from mil_lower.samples.generating import Style, tokens
from mil_lower.samples.probes import Draft, Prober
from mil_lower.workflow.audio import Audio, Subwords
from mil_lower.workflow.interpreter import Interpreter
from mil_lower.workflow.overlaps import frame_stream
from mil_lower.workflow.rows import longest
from mil_lower.workflow.stages import Transduce, Vocode
from mil_lower.workflow.text import Text
from mil_lower.workflow.transducing import transduced
from mil_lower.workflow.voice import Noise, Speech, spoken

_LOUD, _QUIET, _SHORT_SECONDS, _STREAM_SECONDS, _SHORT_TEXT = 0.9, 0.03, 2.1, 8.1, 25
_DECODED_FRAMES, _DECODED_TOKENS, _SPOKEN_WINDOWS = 48, 6, 2
_LONGEST_TOKEN = 32  # Frames.
_KEPT = 2  # Of an encoder's calls, so many at each end. A call has all that it needs as inputs.


def has_speech_loop(source: Source) -> bool:
    return isinstance(next(iter(source.workflow.outputs.values()), None), Subwords | Speech)


def recorded(source: Source, label: str, row: Array) -> list[Step]:
    """The calls for samples or tokens. Only as many are read as fill a window, or the memories of a stream."""
    workflow, reference, steps = source.workflow, source.open_reference(), list[Step]()

    def engine(function: str, inputs: Mapping[str, Any]) -> dict[str, Array]:
        number = sum(step.function == function for step in steps) + 1
        steps.append(Step(f"{label}, {function} {number}", function, inputs))
        found = next(reference.run(steps[-1:]))
        if isinstance(workflow.calls[-1], Vocode) and "durations" in found:  # One token should not fill a window.
            return found | {"durations": np.fmin(found["durations"], _LONGEST_TOKEN)}
        return found

    interpreter, last = Interpreter(workflow, input_types(source.functions), engine), workflow.calls[-1]
    meaning, row = next(iter(workflow.outputs.values())), row[: _longest(source)]
    if isinstance(last, Vocode) and isinstance(meaning, Speech):
        speaker = len(row) % max(meaning.speakers, 1)
        list(islice(spoken(interpreter, last, row.tolist(), Noise(len(row)), speaker), _SPOKEN_WINDOWS))
        return steps
    frames = np.concatenate(list(frame_stream(interpreter).of([row.astype(FLOAT32)])))
    encoded = len(steps)
    if isinstance(last, Transduce) and isinstance(meaning, Subwords):
        list(islice(transduced(interpreter, last, meaning.blank, [frames[:_DECODED_FRAMES]]), _DECODED_TOKENS))
    return steps[:_KEPT] + steps[max(_KEPT, encoded - _KEPT) :]


def _longest(source: Source) -> int:
    workflow = source.workflow
    ((name, medium),) = workflow.inputs.items()
    length = longest(source.functions[workflow.functions[0]].inputs[name].type)
    streams = isinstance(medium, Audio) and workflow.windows and workflow.windows.chunks
    return length + round(_STREAM_SECONDS * getattr(medium, "rate", 0)) if streams else length


class SpeechProber(Prober):
    def _generated(self, more: int) -> Iterator[Draft]:
        (medium,), most = self._source.workflow.inputs.values(), _longest(self._source)
        if isinstance(medium, Audio):
            short = round(_SHORT_SECONDS * medium.rate)
            yield self._draft("speech", _LOUD * recordings.speech(most, medium.rate))
            yield self._draft("a short and quiet clip", _QUIET * recordings.speech(short, medium.rate))
            # A bank that normalises makes its features of rounding alone.
            yield self._draft("silence", np.zeros(short), Demand.FINITE)
        else:
            yield self._draft("text", self._text(most, Style(excerpt=(0, 1))))
            yield self._draft("text, short", self._text(_SHORT_TEXT, Style()))
        yield from self._excerpts(0.6, 1, more)

    def _excerpt(self, style: Style, seed: int) -> Draft:
        (medium,), most = self._source.workflow.inputs.values(), _longest(self._source)
        length = most * (4 - seed % 3) // 4
        if isinstance(medium, Audio):
            return self._draft("speech", _LOUD / (1 + seed % 4) * recordings.speech(length, medium.rate, style.excerpt))
        return self._draft("text", self._text(length, style, seed))

    def _text(self, count: int, style: Style, seed: int = 0) -> Array:
        source, text = self._source, recordings.passages()
        (medium,), meaning = source.workflow.media(Text).values(), next(iter(source.workflow.outputs.values()))
        if isinstance(meaning, Speech) and meaning.letters:
            start = round((style.excerpt or (0, 1))[0] * len(text))
            if len(ids := meaning.spelled(text[start : start + count])) < count:  # It has another alphabet.
                ids = meaning.spelled("".join(np.random.default_rng(seed).choice(list(meaning.letters), count)))
            return np.resize(ids, count)
        return tokens(style, count, medium.vocab_size or 1, source.tokenizer, np.random.default_rng(seed))

    def _draft(self, label: str, row: Array, demand: Demand = Demand.FULL) -> Draft:
        return Draft(label, recorded(self._source, label, row), demand)
