"""Pose estimation: the keypoints of the subject in each box."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.answering.drawing import Drawing
from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.answering.options import number
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.keypoints import Box, Keypoints, cut_out, region_around


class PoseEstimator(PictureTask[Keypoints]):
    is_framed = False

    def answer(self, picture: Any, *, boxes: Any = None, threshold: float | None = None) -> list[dict[str, Any]]:
        """A pose for each box, which is (left, top, width, height) or a detector's. By default it is the picture."""
        least = -np.inf if threshold is None else number("threshold", threshold, "one number from 0")
        image, poses = image_of(picture).convert(self.pixels.mode), []
        size = self.medium.input_size(image.size, self.interpreter.input_type(self.input))
        for left, top, width, height in [(0, 0, *image.size)] if boxes is None else _boxes(boxes):
            region = region_around((left, top, width, height), size)
            heatmaps = self.look(cut_out(image, region, size, self.meaning.fades))[self.output]
            points, scores = self.meaning.find(np.asarray(heatmaps[0], np.float32), region)
            kept, corners = np.flatnonzero(scores > least), np.array([left, top, left + width, top + height], float)
            names = [self.meaning.labels[index] for index in kept]
            poses.append(
                {"keypoints": points[kept], "scores": scores[kept], "labels": kept, "names": names, "bbox": corners}
            )
        return poses

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        if "boxes" in options:  # The command takes corners.
            options["boxes"] = [
                (left, top, right - left, bottom - top) for left, top, right, bottom in options["boxes"]
            ]
        return super().from_command(texts, file, **options)

    def lines(self, answer: Any) -> list[str]:
        lines = []
        for pose in answer:
            lines.append("In ({:.0f}, {:.0f}) to ({:.0f}, {:.0f}):".format(*pose["bbox"]))
            points = zip(pose["scores"], pose["names"], pose["keypoints"], strict=True)
            lines += [f"  {score:.4f}  {name}  at ({x:.0f}, {y:.0f})" for score, name, (x, y) in points]
        return lines

    def draw(self, photo: Image.Image, answer: Any) -> Image.Image:
        drawing = Drawing(photo)
        for colour, pose in enumerate(answer):
            points = dict(zip(pose["labels"].tolist(), pose["keypoints"].tolist(), strict=True))
            drawing.box(pose["bbox"], colour)
            for start, end in (edge for edge in self.meaning.edges if set(edge) <= points.keys()):
                drawing.line(points[start], points[end], colour)
            drawing.points(points.values(), colour)
        return drawing.picture


def _boxes(given: Any) -> list[Box]:
    def sides(box: Any) -> Any:
        if not isinstance(box, Mapping):
            return box
        box = box.get("box", box)
        return box["xmin"], box["ymin"], box["xmax"] - box["xmin"], box["ymax"] - box["ymin"]

    try:
        rows = np.array([sides(box) for box in given], float)
        rows = rows[0] if rows.ndim == 3 and len(rows) == 1 else rows  # transformers has a list for each picture.
        listed = np.atleast_2d(rows).tolist() if rows.size else []
        boxes = [(left, top, width, height) for left, top, width, height in listed]
    except (TypeError, ValueError, KeyError):
        raise InvalidError("boxes must be a list of (left, top, width, height), or of a detector's objects") from None
    if not np.isfinite(boxes).all() or any(min(box[2:]) <= 0 for box in boxes):
        raise InvalidError("each box must be finite, with a width and a height above 0")
    return boxes
