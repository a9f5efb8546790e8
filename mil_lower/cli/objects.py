"""What a detector found, as a list and as boxes on the picture."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageColor, ImageDraw, ImageFont

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import signature_of
from mil_lower.package.stages import labels_of
from mil_lower.samples.pictures import PICTURE_SUFFIXES, open_picture

_GOLDEN_ANGLE = 137.5  # Hues that are this far apart stay distinct the longest.


class Found(NamedTuple):
    label: str
    class_index: int
    confidence: float
    box: tuple[float, ...]  # Left, top, right and bottom, in the picture's pixels.

    def __str__(self) -> str:
        left, top, right, bottom = (round(end) if math.isfinite(end) else end for end in self.box)
        return f"{self.confidence:.4f}  {self.label}  at ({left}, {top}) to ({right}, {bottom})"


def thresholds_given(suppression: Any | None, confidence: float | None, iou: float | None) -> dict[str, float]:
    """The flags' values, under the names of the package's inputs."""
    found = {}
    for flag, value in (("confidence", confidence), ("iou", iou)):
        if value is not None:
            if not (name := getattr(suppression, f"{flag}ThresholdInputFeatureName", "")):
                raise InvalidError(f"--{flag} is for a detector that takes this threshold, and the package is none")
            found[name] = value
    return found


def picture_given(package: SavedPackage, files: Sequence[str], inputs: Mapping[str, Array]) -> Image.Image | None:
    """What a detector looked at, in the size of its file if it came from one. None if it takes no image."""
    for port in signature_of(package).inputs:
        if port.image:
            for path in map(Path, map(os.path.expanduser, files)):
                if path.suffix.lower() in PICTURE_SUFFIXES and os.path.isfile(path):
                    return open_picture(path)
            return Image.fromarray(port.image.picture(port.image.nearest_planes(inputs[port.name])))
    return None


def list_objects(suppression: Any, outputs: Mapping[str, Any], size: tuple[int, int]) -> list[Found]:
    """Rows without any confidence are padding."""
    labels, (width, height), found = dict(enumerate(labels_of(suppression))), size, []
    rows = outputs[suppression.confidenceOutputFeatureName], outputs[suppression.coordinatesOutputFeatureName].tolist()
    for scores, (x, y, across, down) in zip(*rows, strict=True):
        if scores.any():
            index = int(scores.argmax())
            box = (x - across / 2) * width, (y - down / 2) * height, (x + across / 2) * width, (y + down / 2) * height
            found.append(Found(labels.get(index, str(index)), index, float(scores[index]), box))
    return found


def draw_objects(picture: Image.Image, objects: Sequence[Found]) -> Image.Image:
    picture = picture.convert("RGB")
    pen, line = ImageDraw.Draw(picture), max(max(picture.size) // 300, 1)
    font = ImageFont.load_default(max(7 * line, 10))
    for found in reversed(objects):  # The best is drawn on top.
        colour = ImageColor.getrgb(f"hsv({found.class_index * _GOLDEN_ANGLE % 360:.0f}, 70%, 100%)")
        (left, right), (top, bottom) = (
            sorted(min(side - 1, max(0, end)) for end in found.box[axis::2]) for axis, side in enumerate(picture.size)
        )
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        corner, text = (left + line, top + line), f"{' '.join(found.label.split())} {found.confidence:.2f}"
        pen.rectangle(pen.textbbox(corner, text, font, anchor="lt"), fill=colour, outline=colour, width=line)
        pen.text(corner, text, "black", font, anchor="lt")
    return picture
