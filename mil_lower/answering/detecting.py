"""Object detection: from the rows that a detector's package returns to objects in the photo's own pixels."""

from __future__ import annotations

from typing import Any

import numpy as np

from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.answering.options import number
from mil_lower.graph.types import Array, Type
from mil_lower.package.stages import CONFIDENCE, CONFIDENCE_THRESHOLD, COORDINATES, IOU_THRESHOLD, THRESHOLDS
from mil_lower.workflow.picture import Boxes, Picture, Size

THRESHOLD = 0.5  # As in transformers.
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class ObjectDetector(PictureTask[Boxes]):
    def answer(self, picture: Any, *, threshold: float = THRESHOLD, iou: float | None = None) -> list[dict[str, Any]]:
        """The best is first. Of two boxes of one class that overlap by more than `iou`, only the better is kept."""
        usual_iou = THRESHOLDS[IOU_THRESHOLD] if self.meaning.suppressed else 1
        threshold = number("threshold", threshold, "one number in 0..1")
        iou = number("iou", usual_iou if iou is None else iou, "one number in 0..1", most=1)
        # A weaker box never suppresses a better one, so this call also holds what the package's default would give.
        thresholds = {CONFIDENCE_THRESHOLD: min(threshold, THRESHOLDS[CONFIDENCE_THRESHOLD]), IOU_THRESHOLD: iou}
        outputs = self.look(image := image_of(picture), **thresholds)
        scores = np.asarray(outputs[CONFIDENCE])
        boxes = corners_in_photo(outputs[COORDINATES], image.size, self.medium, self.interpreter.input_type(self.input))
        is_object = (scores > threshold) & np.isfinite(boxes).all(1, keepdims=True)
        if self.meaning.top_k is None:
            is_object &= np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        best = sorted(np.argwhere(is_object).tolist(), key=lambda pair: -scores[tuple(pair)])[: self.meaning.top_k]
        return [
            {
                "score": float(scores[row, label]),
                "label": self.meaning.labels[label],
                "box": dict(zip(_CORNERS, map(int, boxes[row]), strict=True)),
            }
            for row, label in best
        ]

    def lines(self, answer: Any) -> list[str]:
        return [object_line(found["score"], found["label"], *found["box"].values()) for found in answer]


def corners_in_photo(coordinates: Array, photo: Size, picture: Picture, type: Type) -> Array:
    """From rows of a centre and a size in 0..1 of the input, to left, top, right and bottom in the photo's pixels."""
    size = picture.input_size(photo, type)
    placed, rows = picture.place(photo, size), np.asarray(coordinates, np.float64)
    corners = np.stack([rows[:, :2] - rows[:, 2:] / 2, rows[:, :2] + rows[:, 2:] / 2], 1)
    return np.reshape((corners * size - placed[:2]) / placed[2:] * photo, (-1, 4))


def object_line(score: float, label: str, left: float, top: float, right: float, bottom: float) -> str:
    return f"{score:.4f}  {label}  at ({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})"
