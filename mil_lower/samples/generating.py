"""Arrays that look like use, for one call of a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.dims import Symbol
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array, DType
from mil_lower.package.manifest import Port, Signature
from mil_lower.samples import recordings
from mil_lower.samples.audio import time_axis
from mil_lower.samples.guessing import Kind, channel_axis
from mil_lower.samples.indices import index_limits
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.text import Text

_SPEECH_PEAK = 0.9
_PIXEL_MEAN, _PIXEL_STD = 0.45, 0.225  # About ImageNet's, by which most vision models normalise.
_SPECIAL = 4  # Tokens at each end of a vocabulary that are taken to be special.


class Style(NamedTuple):
    """One way to fill all of a model's inputs. "real" falls back on noise or on frequent tokens."""

    floats: Literal["real", "noise", "positive", "sparse", "zeros"] = "real"
    tokens: Literal["real", "any", "special", "zeros"] = "real"
    integers: int | None = None  # What other integers are, if not drawn at random.
    padding: float = 0.25  # The share at the end of a sequence that its mask hides.
    hides_a_row: bool = False
    mirrors: bool = False  # The photo.
    excerpt: recordings.Excerpt | None = None  # Of the photo, the speech or a longer text.
    call: int | None = None  # Its number in a stream, which goes on through the speech.


@dataclass
class Generator:
    graph: Graph
    signature: Signature
    kinds: Mapping[str, Kind]
    tokenizer: Path | bytes | None
    workflow: Workflow

    def inputs(self, style: Style, sizes: Mapping[Symbol, int], rng: np.random.Generator) -> dict[str, Array]:
        shapes = {name: dims.substitute(value.shape, sizes) for name, value in self.graph.inputs.items()}
        tables, found = index_limits(self.graph, sizes), {}
        padding = style.padding if Kind.MASK in self.kinds.values() else 0
        length = min((shape[-1] for shape in shapes.values() if len(shape) > 1), default=1)
        for port in self.signature.inputs:
            kind, shape, dtype = self.kinds[port.name], shapes[port.name], np.dtype(port.dtype)
            count = max(min(tables[port.name], np.iinfo(dtype).max), 1) if port.name in tables else 0
            if kind is Kind.TOKENS:
                array = _padded_tokens(style, shape, padding, count, self.tokenizer, rng)
                if text := self.workflow.media(Text).get(port.name):
                    array[..., _unpadded(shape[-1], padding) :] = text.pad
            elif kind is Kind.INDICES:
                array = _indices(port.name, style, shape, count, rng)
            elif kind is Kind.MASK:
                array = _mask(style, shape)
            elif kind is Kind.PICTURE:
                array = _picture(port, self.graph, style, shape, rng)
            elif kind in (Kind.AUDIO, Kind.FEATURES):
                axis = time_axis(self.graph.inputs[port.name].type) if kind is Kind.AUDIO else None
                audio = self.workflow.media(Audio).get(port.name)
                array = _signal(style, shape, dtype, axis, audio.rate if audio else None, rng)
            else:
                array = _small_input(kind, style, shape, dtype, length, rng)
            found[port.name] = np.array(array, dtype, order="C")
        return found


def tokens(
    style: Style, count: int, vocabulary: int, tokenizer: Path | bytes | None, rng: np.random.Generator
) -> Array:
    """A sequence of `count` token ids."""
    if style.tokens in ("any", "zeros"):
        return rng.integers(vocabulary if style.tokens == "any" else 1, size=count)
    text = recordings.text_tokens(tokenizer, count, style.excerpt) if tokenizer and style.tokens == "real" else None
    if text is not None and text.max() < vocabulary:
        return text
    # Vocabularies list their commonest tokens first, and a token's frequency falls as 1/rank.
    ids: Array = (vocabulary ** rng.random(count)).astype(np.int64) - 1
    ends = np.arange(-_SPECIAL, _SPECIAL) % vocabulary
    if style.tokens == "special":
        ids[::2] = np.resize(np.roll(ends, _SPECIAL), len(ids[::2]))
    return ids


def _padded_tokens(
    style: Style,
    shape: tuple[int, ...],
    padding: float,
    vocabulary: int,
    tokenizer: Path | bytes | None,
    rng: np.random.Generator,
) -> Array:
    ids, kept = np.zeros(shape, np.int64), _unpadded(shape[-1], padding)
    for number, row in enumerate(ids.reshape(-1, shape[-1])):
        row[:kept] = tokens(style, kept, vocabulary, None if number else tokenizer, rng)
    return ids


def _unpadded(length: int, padding: float) -> int:
    return length - int(length * padding)


def _indices(name: str, style: Style, shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Array:
    if "pos" in name.lower() and shape and style.tokens != "any":
        return np.broadcast_to(np.arange(shape[-1]) % count, shape)
    return np.asarray(rng.integers(1 if style.tokens == "zeros" else count, size=shape))


def _mask(style: Style, shape: tuple[int, ...]) -> Array:
    mask = np.broadcast_to(np.arange(shape[-1]) < _unpadded(shape[-1], style.padding), shape).copy()
    if style.hides_a_row:
        mask.reshape(-1, shape[-1])[-1] = False
    return mask


def _picture(port: Port, graph: Graph, style: Style, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    axis = channel_axis(graph.inputs[port.name].type)
    layout = port.image.layout if port.image else "NCHW" if axis == 1 else "NHWC"
    sizes = dict(zip(layout, shape, strict=True))
    pixels = recordings.photo(sizes["H"], sizes["W"], sizes.get("C", 1), style.excerpt)
    pixels = pixels[:, ::-1] if style.mirrors else pixels
    if style.floats == "noise":
        pixels = np.asarray(rng.integers(256, size=pixels.shape), np.uint8)
    elif style.floats in ("sparse", "zeros"):
        pixels = pixels * ((rng.random((*pixels.shape[:2], 1)) < 0.1) & (style.floats == "sparse"))
    if port.image:
        return port.image.tensor(port.image.planes(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels, ""), float)
    if port.dtype != "uint8":
        unit = pixels / np.float32(255)
        pixels = (unit - _PIXEL_MEAN) / _PIXEL_STD if style.floats in ("real", "noise") else unit
    return np.ascontiguousarray(np.broadcast_to(np.moveaxis(pixels, 2, 0) if axis == 1 else pixels, shape))


def _signal(
    style: Style, shape: tuple[int, ...], dtype: DType, time: int | None, rate: int | None, rng: np.random.Generator
) -> Array:
    """Features, or audio if `time` is its axis of samples."""

    def draw() -> Array:
        if style.floats == "positive":
            return np.asarray(rng.uniform(0.05, 0.95, shape))
        noise = np.asarray(rng.standard_normal(shape))
        return noise if time is None else noise / 10

    if style.floats == "zeros":
        return np.zeros(shape)
    array = draw() + 1j * draw() if dtype.kind == "c" else draw()
    if time is not None and style.floats in ("real", "sparse"):
        start = None if style.call is None else style.call * shape[time]
        samples = recordings.speech(shape[time], rate, style.excerpt, start) * _SPEECH_PEAK
        if style.floats == "sparse":
            samples[len(samples) // 3 :] = 0  # Padding, as after a short clip.
        return np.broadcast_to(samples.reshape(-1, *[1] * (len(shape) - time - 1)), shape)
    if style.floats == "sparse" and array.size > 1:
        array = array * (rng.random(shape) < 0.25)
        if len(rows := array.reshape(-1, shape[-1])) > 1:
            rows[-1] = 0
    return array


def _small_input(
    kind: Kind, style: Style, shape: tuple[int, ...], dtype: DType, length: int, rng: np.random.Generator
) -> Array:
    if kind is Kind.SETTINGS:
        return np.asarray(rng.uniform(0.6, 1, shape))
    if kind is Kind.FLAGS:
        flags = np.asarray(rng.random(shape) < 0.5)
        return flags & _mask(style._replace(padding=0), shape) if shape else flags
    if style.integers is not None or kind is Kind.LENGTHS:
        return np.full(shape, length if style.integers is None else style.integers)
    return np.asarray(rng.integers(256, size=shape) if dtype == np.uint8 else rng.integers(1, 10, size=shape))
