"""Working out how an image processor frames a picture: which `Picture` gives the pixels that it gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from mil_lower.graph.types import Array
from mil_lower.workflow.picture import FILTERS, Picture, Size

Process: TypeAlias = Callable[[Image.Image], Array]  # To [height, width] levels in 0..255, of a grey picture.

SIDE = 512  # Of a square test picture.
_SIZES = ((523, 331), (167, 250), (1210, 437))  # Wide, small and tall, and long enough to meet a limit.
_GRAIN = 4  # Noise this coarse tells filters apart, and still shows which of two wrong framings is nearer.
_SAME = 0.5  # A mean difference in levels. torchvision's filters round a little differently from Pillow's.


class Framing(NamedTuple):
    picture: Picture
    is_exact: bool


def find_framing(process: Process, sizes: Any) -> Framing:
    """`sizes` is the processor's own setting `size`, which only suggests what to try."""
    images = [_noise(size) for size in _SIZES]
    results = [process(image) for image in images]
    wanted: list[Size] = [(result.shape[1], result.shape[0]) for result in results]

    def error(picture: Picture) -> float:
        framed = (picture.frame(image, size) for image, size in zip(images, wanted, strict=True))
        return max(
            float(np.abs(np.asarray(ours) - theirs).mean()) for ours, theirs in zip(framed, results, strict=True)
        )

    def size_error(picture: Picture) -> int:
        return int(np.abs(np.subtract([picture.own_size(size) for size in _SIZES], wanted)).max())

    keeps = len(set(wanted)) > 1
    found = min(_keeping(sizes, wanted), key=size_error) if keeps else min(_fixed(process, wanted[0]), key=error)
    found = min((replace(found, filter=name) for name in FILTERS), key=error)
    return Framing(found, error(found) < _SAME and not (keeps and size_error(found)))


def _noise(size: Size) -> Image.Image:
    levels = np.random.default_rng(0).integers(256, size=(size[1] // _GRAIN, size[0] // _GRAIN), dtype=np.uint8)
    return Image.fromarray(levels).resize(size, Image.Resampling.BICUBIC)


def _keeping(sizes: Any, results: list[Size]) -> Iterator[Picture]:
    sizes = dict(sizes) if hasattr(sizes, "get") else {}
    longest = sizes.get("longest_edge") or sizes.get("max_width")
    shortest = sizes.get("shortest_edge") or sizes.get("height") or longest
    for multiple in (1, math.gcd(*itertools.chain(*results))):
        yield Picture("keep", multiple=multiple)
        yield Picture("keep", shortest=shortest, longest=longest, multiple=multiple)


def _fixed(process: Process, size: Size) -> Iterator[Picture]:
    """The framings that give one size. The share that is kept is measured to within a pixel."""
    ramp = np.broadcast_to(np.linspace(0, 255, SIDE).round().astype(np.uint8), (SIDE, SIDE))
    lines = process(Image.fromarray(ramp)).mean(0), process(Image.fromarray(ramp.T)).mean(1)
    scaled = [round(255 / max(_slope(line), 255 / (16 * len(line)))) for line in lines]
    near = [sorted({max(guess + step, side) for step in (-1, 0, 1)}) for guess, side in zip(scaled, size, strict=True)]
    for across, down in itertools.product(*near):
        share = [size[0] / across, size[1] / down]
        yield Picture("stretch", share=None if (across, down) == size else share)
        yield Picture("crop", share=share)
    yield Picture("unscaled")


def _slope(line: Array) -> float:
    """In levels for each pixel. A ramp has its ends at the centres of its outer pixels."""
    return float(np.polyfit(np.arange(len(line)), line, 1)[0]) * (SIDE - 1) / SIDE
