"""The text of a recording, from a model that generates it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from mil_lower.generation.sampling import Sampler, Sampling
from mil_lower.generation.text import TextStream
from mil_lower.generation.writer import Transcript, Writer
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.doubts import Thresholds
from mil_lower.workflow.interpreter import Choose, likeliest
from mil_lower.workflow.windows import Transcription

_FALLBACK = (0.2, 0.4, 0.6, 0.8, 1.0)  # Temperatures, after the likeliest tokens.
_CONTEXT = 4  # Tokens before a segment that can change its text.


def transcribe(
    writer: Writer,
    audio: Iterable[Array],
    language: str | None = None,
    task: str | None = None,
    timestamps: bool = False,
    thresholds: Thresholds | None = None,
    fallback: Sequence[float] | None = None,
    most_in_window: int | None = None,
) -> Iterator[str]:
    """A segment's text at a time. Once it has ended, `writer.last` holds the `Transcript`.

    `fallback` has the temperatures at which a window that fails the thresholds is tried again. `most_in_window` limits
    the tokens of each window, and `writer.max_tokens` those of all.
    """
    tokenizer, stage = writer.tokenizer, writer.interpreter.stage
    assert tokenizer is not None
    if fallback is None:
        fallback = _FALLBACK if writer.choose is likeliest else ()
    attempts: list[Choose] = [writer.choose, *(Sampler(Sampling(temperature)) for temperature in fallback)]
    work = Transcription(writer.interpreter, language, attempts, writer.rules, thresholds)
    work.most_in_window = most_in_window
    if task is not None and (stage.languages or task != "transcribe"):
        work.task = tokenizer.special_token(f"<|{task}|>")
        if work.task is None or task not in ("transcribe", "translate") or not stage.languages:
            raise InvalidError(f"the model has no task {task!r}")
    writer.last = found = Transcript()
    stream = TextStream(tokenizer, [])
    for segment in work.segments(audio, writer.max_tokens, timestamps):
        stream.forget(_CONTEXT)
        piece = "".join(map(stream.add, segment.ids))
        yield piece if found.ids else piece.lstrip()
        found.ids += segment.ids
        found.segments.append({"start": segment.start, "end": segment.end, "text": piece.strip()})
    yield stream.finish()
    found.text, found.language = tokenizer.decode(found.ids).strip(), work.language or "en"
    found.stopped = work.stopped
    if work.stopped == "context":
        limit = f"the context of {stage.context} tokens"
        if most_in_window is not None and most_in_window < stage.context:
            limit = f"its {most_in_window} max_new_tokens"
        writer.remark(f"\nWords are missing: a window filled {limit}.")
