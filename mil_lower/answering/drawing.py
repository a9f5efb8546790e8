"""Drawing an answer on its photo, for `mil-lower run -o out.png`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont

from mil_lower.graph.types import Array

_GOLDEN_ANGLE = 137.5  # Hues that are this far apart stay distinct the longest.
_TINT = 128  # Of 255: how much of a mask's colour covers the photo.
_COARSE = 64  # The side of the grid on which a place for a mask's label is found.


class Drawing:
    """Colours are given by number. Lines and letters grow with the photo."""

    def __init__(self, photo: Image.Image) -> None:
        self.picture, self._line = photo.convert("RGB"), max(max(photo.size) // 300, 1)
        self._pen, self._font = ImageDraw.Draw(self.picture), ImageFont.load_default(max(7 * self._line, 10))

    def box(self, corners: Sequence[float], colour: int, text: str = "") -> None:
        (left, right), (top, bottom) = (
            sorted(min(side - 1, max(0, end)) for end in corners[axis::2])
            for axis, side in enumerate(self.picture.size)
        )
        self._pen.rectangle((left, top, right, bottom), outline=_rgb(colour), width=self._line)
        self._write((left + self._line, top + self._line), text, colour, "lt")

    def masks(self, masks: Sequence[Any], texts: Sequence[str]) -> None:
        """Each is an image or an array of the photo's size, and is not 0 where it covers the photo."""
        places = []
        for colour, mask in enumerate(masks):
            tint = Image.fromarray((np.asarray(mask) != 0) * np.uint8(_TINT))
            self.picture.paste(_rgb(colour), mask=tint)
            coarse = Image.new("L", (_COARSE + 2, _COARSE + 2))
            coarse.paste(tint.resize((_COARSE, _COARSE), Image.Resampling.BOX), (1, 1))
            depth = np.asarray(coarse.filter(ImageFilter.GaussianBlur(_COARSE / 8)), int) * np.asarray(coarse)
            y, x = (np.array(np.unravel_index(depth.argmax(), depth.shape)) - 0.5) / _COARSE
            places.append((x * tint.width, y * tint.height) if depth.any() else None)
        for colour, (place, text) in enumerate(zip(places, texts, strict=True)):
            if place:
                self._write(place, text, colour, "mm")

    def points(self, points: Iterable[Sequence[float]], colour: int) -> None:
        for x, y in filter(self._is_near, points):
            self._pen.circle((x, y), 2 * self._line + 1, _rgb(colour), "black")

    def line(self, start: Sequence[float], end: Sequence[float], colour: int) -> None:
        if self._is_near(start) and self._is_near(end):
            self._pen.line((*start, *end), _rgb(colour), self._line + 1)

    def _is_near(self, point: Sequence[float]) -> bool:
        return all(-side <= at <= 2 * side for at, side in zip(point, self.picture.size, strict=True))

    def _write(self, place: tuple[float, float], text: str, colour: int, anchor: str) -> None:
        if text := " ".join(text.split()):
            self._pen.rectangle(self._pen.textbbox(place, text, self._font, anchor=anchor), _rgb(colour))
            self._pen.text(place, text, "black", self._font, anchor=anchor)


def in_grey(values: Array) -> Image.Image:
    """Black where they are lowest, and white where they are highest."""
    shares = np.nan_to_num((values - values.min()) / (np.ptp(values) or 1))
    return Image.fromarray((shares * 255).astype(np.uint8))


def _rgb(colour: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsv({colour * _GOLDEN_ANGLE % 360:.0f}, 70%, 100%)")
