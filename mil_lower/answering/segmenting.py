"""Image segmentation: semantic, of instances, and panoptic."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from mil_lower.answering.drawing import Drawing
from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.answering.options import choice, number
from mil_lower.workflow.segments import Segments, Thresholds

_USUAL = Thresholds()


class Segmenter(PictureTask[Segments]):
    def answer(
        self,
        picture: Any,
        *,
        subtask: str | None = None,
        threshold: float = _USUAL.score,
        mask_threshold: float = _USUAL.mask,
        overlap_mask_area_threshold: float = _USUAL.overlap,
    ) -> list[dict[str, Any]]:
        """Each mask is a grey picture of 0 and 255. A semantic segment has no score."""
        subtask = choice("subtask", subtask or self.meaning.subtasks[0], self.meaning.subtasks)
        least = Thresholds(
            number("threshold", threshold, "one number in 0..1", most=1),
            number("mask_threshold", mask_threshold, "one number in 0..1", most=1),
            number("overlap_mask_area_threshold", overlap_mask_area_threshold, "one number in 0..1", most=1),
        )
        outputs = self.look(image := image_of(picture))
        return [
            {"score": score, "label": self.meaning.labels[label], "mask": Image.fromarray(mask * np.uint8(255))}
            for label, score, mask in self.meaning.find(
                outputs[self.output], outputs, self.canvas(image), subtask, least
            )
        ]

    def brief(self, answer: Any) -> list[dict[str, Any]]:
        return [found | {"mask": mask_brief(found["mask"])} for found in answer]

    def lines(self, answer: Any) -> list[str]:
        lines = [f"{np.mean(np.asarray(found['mask']) != 0):6.1%} of the picture  {_name(found)}" for found in answer]
        return lines or ["No segment reaches the threshold. --confidence lowers it."]

    def draw(self, photo: Image.Image, answer: Any) -> Image.Image:
        drawing = Drawing(photo)
        drawing.masks([found["mask"] for found in answer], list(map(_name, answer)))
        return drawing.picture


def mask_brief(mask: Any) -> dict[str, int]:
    """The size of an image or an array, and how many of its pixels are not 0."""
    height, width = (pixels := np.asarray(mask)).shape
    return {"width": width, "height": height, "area": int(np.count_nonzero(pixels))}


def _name(found: dict[str, Any]) -> str:
    return str(found["label"]) if found["score"] is None else f"{found['label']} {found['score']:.2f}"
