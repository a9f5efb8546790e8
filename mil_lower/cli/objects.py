"""What a detector found, as a list and as boxes on the picture."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mil_lower.answering.detecting import THRESHOLD, corners_in_photo, object_line
from mil_lower.answering.drawing import Drawing
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.package.packing import input_types
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import record_of, signature_of
from mil_lower.package.stages import (
    CONFIDENCE,
    CONFIDENCE_THRESHOLD,
    COORDINATES,
    IOU_THRESHOLD,
    THRESHOLDS,
    labels_of,
    split_thresholds,
    suppression_of,
)
from mil_lower.samples.pictures import PICTURE_SUFFIXES, open_picture
from mil_lower.simulator.ops.detection import survivors
from mil_lower.workflow.keypoints import Keypoints
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.segments import Segments


class Found(NamedTuple):
    label: str
    class_index: int
    confidence: float
    box: tuple[float, ...]  # Left, top, right and bottom, in the picture's pixels.


class Seen(NamedTuple):
    photo: Image.Image
    objects: list[Found]


def thresholds_given(
    package: SavedPackage, function: str | None, confidence: float | None, iou: float | None
) -> dict[str, float]:
    """The flags' values, checked, under the names of the package's inputs."""
    found, meanings = {}, record_of(package, function).workflow.outputs.values()
    if any(isinstance(meaning, Segments | Keypoints) for meaning in meanings):  # The task applies it.
        confidence = None
    for flag, value in (("confidence", confidence), ("iou", iou)):
        if value is not None:
            if not (name := getattr(suppression_of(package.spec), f"{flag}ThresholdInputFeatureName", "")):
                raise InvalidError(f"--{flag} is for a detector that takes this threshold, and the package is none")
            found[name] = value
    return split_thresholds(package.spec, found)[1]


def at_thresholds(package: SavedPackage, outputs: Mapping[str, Any], given: Mapping[str, float]) -> Mapping[str, Any]:
    """What a detector returns for these thresholds, from the call for its answer, whose own may let more through."""
    if suppression_of(package.spec) is None:
        return outputs
    thresholds = {**THRESHOLDS, **given}
    boxes, scores = (np.asarray(outputs[name], np.float64) for name in (COORDINATES, CONFIDENCE))
    with np.errstate(all="ignore"):
        kept = survivors(boxes, scores, thresholds[IOU_THRESHOLD], thresholds[CONFIDENCE_THRESHOLD], len(boxes), True)
    return {name: rows[kept] for name, rows in outputs.items()}


def find_objects(
    package: SavedPackage, outputs: Mapping[str, Any], files: Sequence[str], arrays: Mapping[str, Array]
) -> Seen | None:
    """None unless the package is a detector that takes an image. It looked at one of `files`, or else of `arrays`."""
    if (suppression := suppression_of(package.spec)) is None:
        return None
    signature = signature_of(package)
    if (port := next((port for port in signature.inputs if port.image), None)) is None or port.image is None:
        return None
    paths = (Path(os.path.expanduser(file)) for file in files)
    if path := next((p for p in paths if p.is_file() and (p.suffix.lower() in PICTURE_SUFFIXES or not arrays)), None):
        photo, picture = open_picture(path), record_of(package).workflow.media(Picture)[port.name]
    else:
        photo = Image.fromarray(port.image.picture(port.image.nearest_planes(arrays[port.name])))
        picture = Picture("stretch", layout=port.image.layout)
    coordinates, labels = outputs[suppression.coordinatesOutputFeatureName], dict(enumerate(labels_of(suppression)))
    boxes, objects = corners_in_photo(coordinates, photo.size, picture, input_types(signature)[port.name]), []
    for scores, box in zip(outputs[suppression.confidenceOutputFeatureName], boxes.tolist(), strict=True):
        if scores.any():  # Other rows are padding.
            index = int(scores.argmax())
            objects.append(Found(labels.get(index, str(index)), index, float(scores[index]), tuple(box)))
    return Seen(photo, objects)


def object_lines(objects: Sequence[Found], answer: Sequence[str] | None, confidence: float | None) -> list[str]:
    """The lines of the answer, if there is one, and then the objects that it has too high a threshold for."""
    if answer is not None:
        objects = [found for found in objects if confidence is None and found.confidence <= THRESHOLD]
    lines = [object_line(found.confidence, found.label, *found.box) for found in objects]
    heading = [f"Less sure than {THRESHOLD}:"] if answer and lines else []
    return [*(answer or ()), *heading, *lines] or ["No object reaches the threshold. --confidence lowers it."]


def draw_objects(photo: Image.Image, objects: Sequence[Found]) -> Image.Image:
    drawing = Drawing(photo)
    for found in reversed(objects):  # The best is drawn on top.
        drawing.box(found.box, found.class_index, f"{found.label} {found.confidence:.2f}")
    return drawing.picture
