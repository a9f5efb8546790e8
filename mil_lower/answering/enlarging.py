"""Super-resolution of a picture of any size, in tiles of the size that the package takes."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.progress import meter
from mil_lower.workflow.picture import Enlarged

_MARGIN = 16  # Pixels at a tile's inner edges that only give the others their surroundings.


class Upscaler(PictureTask[Enlarged]):
    is_framed = False

    def answer(self, picture: Any) -> Image.Image:
        image, scale, multiple = image_of(picture).convert(self.pixels.mode), self.meaning.scale, self.meaning.multiple
        width, height = ((side // multiple + 1) * multiple for side in image.size)
        tile = self.medium.input_size((width, height), self.interpreter.input_type(self.input))
        more = [(0, max(height, tile[1]) - image.height), (0, max(width, tile[0]) - image.width), (0, 0)]
        padded = Image.fromarray(np.pad(pixels := np.asarray(image), more[: pixels.ndim], "symmetric"))
        places = list(itertools.product(*(_tiles(*sides, multiple) for sides in zip(padded.size, tile, strict=True))))
        whole = Image.new(image.mode, (image.width * scale, image.height * scale))
        with meter(len(places), "Enlarging", None) as advance:
            for (left, skipped_across), (top, skipped_down) in places:
                made = self.look(padded.crop((left, top, left + tile[0], top + tile[1])))[self.output]
                kept = made.crop((skipped_across * scale, skipped_down * scale, *made.size))
                whole.paste(kept, ((left + skipped_across) * scale, (top + skipped_down) * scale))
                advance(1)
        return whole


def _tiles(length: int, tile: int, multiple: int) -> list[tuple[int, int]]:
    """Where each starts, and how much of it is left to the one before. The model's windows lie alike in all."""
    margin = min(_MARGIN, tile // 4)
    step = (tile - 2 * margin) // multiple * multiple or tile - 2 * margin
    return [(start, margin if start else 0) for start in (*range(0, length - tile, step), length - tile)]
