"""Poses: cutting a person out of a photo, and reading points from the heatmaps that a model gives for that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import numpy as np
from PIL import Image

from mil_lower.graph.types import Array
from mil_lower.workflow.maps import read_at
from mil_lower.workflow.meanings import JudgedAs
from mil_lower.workflow.picture import Size

Box: TypeAlias = tuple[float, float, float, float]  # Left, top, width and height, in a photo's pixels.

_MARGIN = 1.25  # What is cut out is this many times as large as the box.
_REACH = 5  # Of the blur, in a heatmap's pixels.
_HEAT = (0.001, 50)  # Its limits before the logarithm.


@dataclass(frozen=True)
class Keypoints:
    """A heatmap for each point of the one subject that fills the picture."""

    judged_as: ClassVar[JudgedAs] = "values"
    labels: list[str] = field(default_factory=list)
    edges: list[list[int]] = field(default_factory=list)  # The pairs of points that a drawing joins.
    blur: float = 0.8  # The standard deviation of the Gaussian that smooths a heatmap.
    # As in MMPose, a photo and a heatmap fade to zeros at their edges, and a smoothed heatmap gets its peak back.
    fades: bool = False

    def find(self, heatmaps: Array, region: Box) -> tuple[Array, Array]:
        """Each point's x and y in the photo, and its score.

        One step of Newton's method on the logarithm finds a peak within a pixel (DARK, arXiv:1910.06278).
        """
        count, height, width = heatmaps.shape
        y, x = np.divmod(heatmaps.reshape(count, -1).argmax(1), width)
        logs = np.pad(np.log(self._blurred(heatmaps).clip(*_HEAT), dtype=float), [(0, 0), (1, 1), (1, 1)], "edge")

        def at(right: int, down: int) -> Array:
            return np.asarray(logs[np.arange(count), y + 1 + down, x + 1 + right])

        dx, dy = (at(1, 0) - at(-1, 0)) / 2, (at(0, 1) - at(0, -1)) / 2
        dxx, dyy = at(1, 0) - 2 * at(0, 0) + at(-1, 0), at(0, 1) - 2 * at(0, 0) + at(0, -1)
        dxy = (at(1, 1) - 2 * at(0, 0) + at(-1, -1) - dxx - dyy) / 2
        determinant = np.where(dxx * dyy == dxy**2, np.inf, dxx * dyy - dxy**2)
        points = np.stack([x - (dyy * dx - dxy * dy) / determinant, y - (dxx * dy - dxy * dx) / determinant], 1)
        return points / (width - 1, height - 1) * region[2:] + region[:2], heatmaps.max((1, 2))

    def _blurred(self, heatmaps: Array) -> Array:
        offsets = np.arange(-_REACH, _REACH + 1)[:, None]
        weights = np.exp(-((offsets / self.blur) ** 2) / 2)
        blurred = heatmaps
        for axis in (1, 2):
            places = offsets + (steps := np.arange(heatmaps.shape[axis]))
            mirrored = np.pad(steps, _REACH, "symmetric")[_REACH + places]
            blurred = read_at(
                blurred, axis, mirrored, weights / weights.sum() * ((mirrored == places) | (not self.fades))
            )
        if not self.fades:
            return blurred
        before, after = (maps.max((1, 2), keepdims=True) for maps in (heatmaps, blurred))
        return np.asarray(blurred * np.divide(before, after, out=np.ones_like(after), where=after > 0))


def region_around(box: Box, size: Size) -> Box:
    """The box with a margin, and with the proportions of an input of this size."""
    left, top, width, height = box
    scale = _MARGIN * max(width / size[0], height / size[1])
    return left + (width - scale * size[0]) / 2, top + (height - scale * size[1]) / 2, scale * size[0], scale * size[1]


def cut_out(photo: Image.Image, region: Box, size: Size, fades: bool) -> Image.Image:
    """The region's corners are the centres of the outer pixels. What lies outside the photo is black."""
    pixels = np.asarray(photo)
    for axis, start, side, count in ((0, region[1], region[3], size[1]), (1, region[0], region[2], size[0])):
        centres, last = start + np.arange(count) * (side / max(count - 1, 1)), pixels.shape[axis] - 1
        places = np.floor(centres) + np.array([[0], [1]])
        tested = places if fades else centres
        weights = (1 - np.abs(places - centres)) * ((tested >= 0) & (tested <= last))
        pixels = read_at(pixels, axis, places.clip(0, last).astype(int), weights)
    return Image.fromarray((pixels + 0.5).astype(np.uint8))
