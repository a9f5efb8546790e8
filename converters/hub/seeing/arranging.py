"""Working out how a processor rearranges a picture that it does not resize, as into patches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from mil_lower.converters.hub.processor import image_settings
from mil_lower.graph.types import Array
from mil_lower.workflow.picture import Size

_TOLERANCE = 0.05  # In levels of a pixel.


@dataclass
class Arrangement:
    """From a normalised picture, [1, 3, height, width], to the processor's tensor."""

    shape: tuple[int, ...]
    sources: Array | None = None  # For each element, its place in the picture. After that come those of `padding`.
    padding: Array | None = None

    def __call__(self, picture: torch.Tensor) -> torch.Tensor:
        if self.sources is None:
            return picture.reshape(self.shape)
        if self.padding is None and (axes := _strided(self.sources, picture.numel())):
            order = sorted(range(len(axes)), key=lambda axis: -axes[axis][1])
            split = picture.reshape([axes[axis][0] if axes[axis][1] else 1 for axis in order])
            return split.permute(np.argsort(order).tolist()).expand([size for size, _ in axes]).reshape(self.shape)
        flat = picture.ravel() if self.padding is None else torch.cat([picture.ravel(), torch.from_numpy(self.padding)])
        return flat[torch.from_numpy(self.sources)].reshape(self.shape)


def find_arrangement(process: Callable[[Image.Image], Array], size: Size) -> tuple[Arrangement, dict[str, Any]] | None:
    """With the settings of the image input. None unless each element is one pixel's level, scaled, or a constant.

    Three pictures spell the place of each pixel, a byte at a time. One of noise then shows whether that was all.
    """
    places = np.arange(3 * size[0] * size[1]).reshape(3, size[1], size[0])

    def run(planes: Array) -> Array:
        return process(Image.fromarray(planes.transpose(1, 2, 0).astype(np.uint8))).astype(float)

    black, white = run(0 * places), run(0 * places + 255)
    if black.shape != white.shape or not (is_pixel := white != black).any():
        return None

    def levels(planes: Array) -> Array:
        return np.asarray(255 * (run(planes) - black)[is_pixel] / (white - black)[is_pixel])

    found = sum(np.rint(levels(places >> bits & 255)).astype(int) << bits for bits in (0, 8, 16))
    noise, found = np.random.default_rng(0).integers(256, size=places.shape), np.asarray(found)
    if found.min() < 0 or found.max() >= places.size or np.abs(levels(noise) - noise.ravel()[found]).max() > _TOLERANCE:
        return None
    channels = found // (size[0] * size[1])
    ends = [[np.unique(end[is_pixel][channels == channel]) for channel in range(3)] for end in (black, white)]
    if any(len(levels) != 1 for end in ends for levels in end):
        return None
    padding, which = np.unique(black[~is_pixel], return_inverse=True)
    sources = np.empty(black.shape, int)
    sources[is_pixel], sources[~is_pixel] = found, places.size + which
    arrangement = Arrangement(black.shape, sources.ravel(), padding.astype(np.float32) if padding.size else None)
    return arrangement, image_settings("RGB", *map(np.concatenate, ends))


def _strided(sources: Array, count: int) -> list[tuple[int, int]] | None:
    """The size and stride of each axis, if the sources are a transposed view of `count` elements, with repeats."""
    axes, rest = list[tuple[int, int]](), sources
    while len(rest) > 1:
        stride = int(rest[1] - rest[0])
        size = int(np.append(np.diff(rest) != stride, True).argmax()) + 1
        if len(rest) % size or (rest.reshape(-1, size) - rest[::size, None] != stride * np.arange(size)).any():
            return None
        axes, rest = [(size, stride), *axes], rest[::size]
    step = 1
    for size, stride in sorted((axis for axis in axes if axis[1]), key=lambda axis: axis[1]):
        step = step * size if stride == step else 0
    return axes if step == count else None
