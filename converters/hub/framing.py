"""Working out how an image processor frames a picture: which `Picture` gives the pixels that it gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np
from PIL import Image

from mil_lower.graph.types import Array
from mil_lower.workflow.picture import FILTERS, ROUNDINGS, Anchor, Picture, Size

Process: TypeAlias = Callable[[Image.Image], Array]  # To [height, width] levels in 0..255, of a grey picture.

SIDE = 512  # Of a square test picture.
_SIZES = ((523, 331), (167, 250), (1210, 437))  # Wide, small and tall, and long enough to meet a limit.
_MORE_SIZES = [(640 - 67 * n, 190 + 71 * n) for n in range(7)]  # Among them, each way of rounding a side shows.
_ROUNDINGS = (None, *ROUNDINGS)
_GRAIN = 4  # Noise this coarse tells filters apart, and still shows which of two wrong framings is nearer.
SAME = 0.5  # A mean difference in levels. torchvision's filters round a little differently from Pillow's.


class Framing(NamedTuple):
    picture: Picture
    is_exact: bool


def find_framing(process: Process, sizes: Any, fill: int | None = None) -> Framing:
    """`sizes` is the processor's own setting `size`, which only suggests what to try. `fill` is that of any padding."""
    trials = _trials(process, _SIZES)
    sizes, keeps = dict(sizes) if hasattr(sizes, "get") else {}, len({result.shape for _, result in trials}) > 1

    def error(picture: Picture) -> float:
        differences = (np.asarray(picture.frame(image, _size(result))) - result for image, result in trials)
        return max(float(np.abs(difference).mean()) for difference in differences)

    def size_error(picture: Picture) -> int:
        return int(np.abs(np.subtract(list(map(picture.own_size, resized)), list(resized.values()))).max())

    size, resized = _size(trials[0][1]), {image.size: _size(result) for image, result in trials}
    if keeps:
        resized |= {photo: _size(process(Image.new("L", photo))) for photo in _MORE_SIZES}
        found = min(_keeping(sizes, list(resized.values())), key=size_error)
    else:
        found = min(_fixed(process, size) if fill is None else _padding(sizes, fill), key=error)
    found = min((replace(found, filter=name) for name in FILTERS), key=error)
    if found.fit in ("crop", "pad", "unscaled"):  # In these pictures, a cut or a side falls on half a pixel.
        width, height = found.scaled_size(size)
        odd = [(2 * width, height // 4 * 4 + n) if found.fit == "pad" else (width + n, height) for n in range(4)]
        trials += _trials(process, odd)
        others = [found] if fill is None else _padding(sizes, fill)
        tried = (replace(one, filter=found.filter, rounding=rounding) for one in others for rounding in _ROUNDINGS)
        found = min(tried, key=error)
    return Framing(found, error(found) < SAME and not (keeps and size_error(found)))


def _size(result: Array) -> Size:
    return result.shape[1], result.shape[0]


def noise(size: Size, seed: int = 0, grain: int = 6) -> Image.Image:
    """A test picture that is coarse enough to survive resizing."""
    levels = np.random.default_rng(seed).integers(256, size=(size[1] // grain + 1, size[0] // grain + 1, 3))
    return Image.fromarray(levels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def _trials(process: Process, sizes: Iterable[Size]) -> list[tuple[Image.Image, Array]]:
    return [(image := noise(size, grain=_GRAIN).getchannel(0), process(image)) for size in sizes]


def _keeping(sizes: Mapping[str, Any], results: list[Size]) -> Iterator[Picture]:
    longest = sizes.get("longest_edge") or sizes.get("max_width")
    shortest = sizes.get("shortest_edge") or sizes.get("height") or longest
    for multiple, rounding in itertools.product((1, math.gcd(*itertools.chain(*results))), _ROUNDINGS):
        yield (plain := Picture("keep", multiple=multiple, rounding=rounding))
        yield replace(plain, shortest=shortest, longest=longest)
        if sizes.get("width") and sizes.get("height"):
            yield replace(plain, target=[sizes["width"], sizes["height"]])


def _padding(sizes: Mapping[str, Any], fill: int) -> Iterator[Picture]:
    yield Picture("unscaled", fill=[fill] * 3)
    for anchor in get_args(Anchor):
        yield (plain := Picture("pad", fill=[fill] * 3, anchor=anchor))
        if sizes.get("shortest_edge"):
            yield replace(plain, shortest=sizes["shortest_edge"], longest=sizes.get("longest_edge"))


def _fixed(process: Process, size: Size) -> Iterator[Picture]:
    """The framings that give one size. The share that is kept is measured to within a pixel."""
    ramp = np.broadcast_to(np.linspace(0, 255, SIDE).round().astype(np.uint8), (SIDE, SIDE))
    lines = process(Image.fromarray(ramp)).mean(0), process(Image.fromarray(ramp.T)).mean(1)
    scaled = [round(255 / max(_slope(line), 255 / (16 * len(line)))) for line in lines]
    near = [sorted({max(guess + step, side) for step in (-1, 0, 1)}) for guess, side in zip(scaled, size, strict=True)]
    for across, down in itertools.product(*near):
        share = [size[0] / across, size[1] / down]
        for rounding in (None, "nearest"):
            yield Picture("stretch", share=None if (across, down) == size else share, rounding=rounding)
            yield Picture("crop", share=share, rounding=rounding)
            if size[0] != size[1]:  # To cover an oblong, a square is scaled to its longer side.
                yield Picture("crop", share=[max(share)] * 2, rounding=rounding)
    yield Picture("unscaled")


def _slope(line: Array) -> float:
    """In levels for each pixel. A ramp has its ends at the centres of its outer pixels."""
    return float(np.polyfit(np.arange(len(line)), line, 1)[0]) * (SIDE - 1) / SIDE
