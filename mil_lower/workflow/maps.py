"""Maps, which have a number for each place in a picture, and bringing them to a photo's size as PyTorch would."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.meanings import JudgedAs
from mil_lower.workflow.picture import Picture, Size

Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic"]
Span: TypeAlias = tuple[float, float]  # A start and an end, in 0..1 of a side.

_FARTHEST = 1e4  # Of a depth that is a reciprocal.


class Canvas(NamedTuple):
    """A size to bring maps to, and the part of them that is shown on it."""

    size: Size
    across: Span = (0, 1)
    down: Span = (0, 1)

    @classmethod
    def of(cls, photo: Size, picture: Picture, size: Size) -> Canvas:
        """For a photo that was framed for an input of `size`. Padding is left out."""
        left, top, width, height = picture.place(photo, size)
        across = max(left / size[0], 0), min((left + width) / size[0], 1)
        return cls(photo, across, (max(top / size[1], 0), min((top + height) / size[1], 1)))

    def show(self, values: Array, how: Interpolation = "bilinear", aligns_corners: bool = False) -> Array:
        """One map, as float32 [height, width]."""
        values = np.asarray(values, FLOAT32)
        for axis, count, span in ((1, self.size[0], self.across), (0, self.size[1], self.down)):
            values = read_at(values, axis, *_taps(values.shape[axis], count, span, how, aligns_corners))
        return values

    def best(self, maps: Array) -> Array:
        """For each pixel, the index of the highest map. One that is nowhere near the highest is not resized."""
        padded = np.pad(maps, [(0, 0), (0, 1), (0, 1)], "edge")
        corners = [padded[:, :-1, :-1], padded[:, 1:, :-1], padded[:, :-1, 1:], padded[:, 1:, 1:]]
        may_win = (np.maximum.reduce(corners) >= np.minimum.reduce(corners).max(0)).any((1, 2))
        highest, found = np.full(self.size[::-1], -np.inf, FLOAT32), np.zeros(self.size[::-1], np.int32)
        for index in np.flatnonzero(may_win):
            shown = self.show(maps[index])
            found[shown > highest], highest = index, np.maximum(highest, shown)
        return found


def read_at(values: Array, axis: int, places: Array, weights: Array) -> Array:
    """Weighted sums along an axis. `places` and `weights` are [terms, results]."""
    weights = weights.astype(FLOAT32).reshape(*weights.shape, *[1] * (values.ndim - axis - 1))
    return np.asarray(sum(values.take(at, axis) * weight for at, weight in zip(places, weights, strict=True)))


def _taps(length: int, count: int, span: Span, how: Interpolation, aligns_corners: bool) -> tuple[Array, Array]:
    start, end = (round(share * length, 6) for share in span)
    steps, step = np.arange(count), (end - start) / count
    if how == "nearest":  # It turns on the last bit of float32.
        places, weights = np.floor(start + steps.astype(FLOAT32) * np.float32(step))[None], np.ones((1, count))
    else:
        centres = np.linspace(start, end - 1, count) if aligns_corners else start + (steps + 0.5) * step - 0.5
        places = np.floor(centres) + np.array([0, 1] if how == "bilinear" else [-1, 0, 1, 2])[:, None]
        x = np.abs(places - centres)
        cubic = np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
        weights = 1 - x if how == "bilinear" else cubic
    return places.clip(math.floor(start), math.ceil(end) - 1).astype(int), weights


@dataclass(frozen=True)
class Depth:
    """A map of distances, or of their reciprocals, in the model's own units."""

    judged_as: ClassVar[JudgedAs] = "values"
    interpolation: Interpolation = "bicubic"
    aligns_corners: bool = False
    inverts: bool = False  # The answer is the reciprocal of the map.

    def on(self, canvas: Canvas, values: Array) -> Array:
        shown = canvas.show(values, self.interpolation, self.aligns_corners)
        return 1 / shown.clip(1 / _FARTHEST, _FARTHEST) if self.inverts else shown
