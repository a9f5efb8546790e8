"""Running a loop for the terminal: its text is shown as it comes, and kept with the reason why it stopped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from mil_lower.generation.text import StopStrings, TextStream


@dataclass
class Answer:
    ids: list[int]  # The new tokens, with the end token.
    text: str | None  # None without a tokenizer.
    prompt_ids: list[int]
    stopped: str  # "end_token", "stop_string", "max_tokens" or "context".


def collect(
    tokens: Iterator[int],
    prompt: list[int],
    stream: TextStream | None,
    end_tokens: Collection[int],
    stops: StopStrings | None,
    max_tokens: int | None,
    show: Callable[[str], None],
) -> Answer:
    """`tokens` ends by itself at `max_tokens`. Without a `stream`, ids are shown in place of text."""
    new: list[int] = []
    pieces, stopped = [], None
    for token in tokens:
        pieces.append(stream.add(token) if stream else f",{token}" if new else str(token))
        new.append(token)
        show(pieces[-1])
        if token in end_tokens or (stops and stops(token)):
            stopped = "end_token" if token in end_tokens else "stop_string"
            break
    if stream:
        pieces.append(stream.finish())
        show(pieces[-1])
    stopped = stopped or ("max_tokens" if len(new) == max_tokens else "context")
    return Answer(new, "".join(pieces) if stream else None, prompt, stopped)
