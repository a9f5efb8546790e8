"""A real photo, real speech and real text, cut or repeated to the size that an input takes."""

from __future__ import annotations

from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from mil_lower.graph.types import Array
from mil_lower.samples.audio import read_recording

_DATA = resources.files("mil_lower.samples") / "data"

Excerpt: TypeAlias = tuple[float, float]  # From one share of a recording's length, or a photo's width, to another.


def photo(height: int, width: int, channels: int, excerpt: Excerpt | None = None) -> Array:
    """Pixels in 0..255, as [height, width, channels] with one or three channels."""
    with (_DATA / "photo.jpg").open("rb") as file, Image.open(file) as image:
        left, right = (round(share * image.width) for share in excerpt or (0, 1))
        part = image.crop((left, 0, right, image.height))
        fitted = ImageOps.fit(part.convert("L" if channels == 1 else "RGB"), (width, height))
    return np.atleast_3d(np.asarray(fitted))


def printed() -> Image.Image:
    """A line of black text on white. Much of such a picture is one colour, unlike a photo."""
    line = Image.new("RGB", (640, 96), "white")
    ImageDraw.Draw(line).text((16, 20), "Invoice 4071: 12 pears, $8.35", fill="black", font_size=44)
    return line


def speech(samples: int, rate: int | None = None, excerpt: Excerpt | None = None, start: int | None = None) -> Array:
    """At `rate`, or else at 16 kHz, with a peak of 1."""
    recording = _speech(rate)
    if excerpt:
        return np.resize(recording[round(excerpt[0] * len(recording)) : round(excerpt[1] * len(recording))], samples)
    if start is not None:
        return recording.take(np.arange(start, start + samples) % len(recording))
    start = len(recording) // 4 if samples < len(recording) // 2 else 0  # It begins with a pause.
    return np.resize(recording[start:], samples)


@cache
def _speech(rate: int | None) -> Array:
    with resources.as_file(_DATA / "speech.flac") as path:
        samples = read_recording(path, rate)
    return np.asarray(samples / np.abs(samples).max())


def text_tokens(tokenizer: Path | bytes, count: int, excerpt: Excerpt | None = None) -> Array | None:
    """`count` token ids, with the special ones that the tokenizer adds at each end. None if it cannot be used."""
    text = passages() if excerpt else read("text.txt")
    text = text[round(excerpt[0] * len(text)) : round(excerpt[1] * len(text))] if excerpt else text
    found = encoded(tokenizer, text * (1 + count // 100), count)
    return np.resize(found.ids, count) if found and found.ids else None


def passages() -> str:
    """About a thousand tokens of English, on many subjects."""
    return read("passages.txt")


def read(name: str) -> str:
    return (_DATA / name).read_text(encoding="utf-8")


def encoded(tokenizer: Path | bytes, text: str, most: int | None = None, adds_special_tokens: bool = True) -> Any:
    """The library's `Encoding`, or None if the tokenizer cannot be used."""
    from tokenizers import Tokenizer

    try:
        loaded = Tokenizer.from_buffer(tokenizer if isinstance(tokenizer, bytes) else tokenizer.read_bytes())
        loaded.no_padding()
        loaded.no_truncation() if most is None else loaded.enable_truncation(most)
        return loaded.encode(text, add_special_tokens=adds_special_tokens)
    except Exception:  # The library raises nothing narrower.
        return None
