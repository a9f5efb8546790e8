"""A transcript as subtitles, in SubRip or WebVTT."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mil_lower.package.destination import scratch_beside

SUBTITLE_SUFFIXES = (".srt", ".vtt")
_WIDTH, _LINES, _LONGEST, _PAUSE = 42, 2, 7.0, 1.0  # Of a cue that is made of words, in characters and seconds.


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def is_subtitle_file(name: str | None) -> bool:
    return name is not None and Path(name).suffix.lower() in SUBTITLE_SUFFIXES


def cues_of(chunks: Iterable[Mapping[str, Any]], are_words: bool) -> list[Cue]:
    """Words are joined until a sentence ends, a pause comes or the cue is full."""
    cues: list[Cue] = []
    for chunk in (chunk for chunk in chunks if chunk["text"].strip()):
        new = Cue(chunk["timestamp"][0], chunk["timestamp"][1], chunk["text"].strip())
        if are_words and cues and not (old := cues[-1]).text.endswith(tuple(".?!。")) and new.start - old.end < _PAUSE:
            joined = Cue(old.start, new.end, f"{old.text} {new.text}")
            if joined.end - joined.start <= _LONGEST and len(_lines(joined.text)) <= _LINES:
                cues[-1] = joined
                continue
        cues.append(new)
    return cues


def save_subtitles(path: Path, cues: Iterable[Cue]) -> None:
    is_web = path.suffix.lower() == ".vtt"
    blocks = ["WEBVTT\n\n"] if is_web else []
    for number, cue in enumerate(cues, 1):
        start, end = (_clock(seconds, "." if is_web else ",") for seconds in (cue.start, cue.end))
        text = "\n".join(_lines(cue.text))
        text = html.escape(text, quote=False) if is_web else text.replace("-->", "->")
        blocks.append(f"{number}\n" * (not is_web) + f"{start} --> {end}\n{text}\n\n")
    with scratch_beside(path) as scratch:
        (scratch / "new").write_text("".join(blocks), encoding="utf-8")
        (scratch / "new").replace(path)


def _lines(text: str) -> list[str]:
    """None is blank, since that would end a cue."""
    return textwrap.wrap(" ".join(text.split()), _WIDTH, break_long_words=False, break_on_hyphens=False)


def _clock(seconds: float, mark: str) -> str:
    minutes, thousandths = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{thousandths // 1000:02}{mark}{thousandths % 1000:03}"
