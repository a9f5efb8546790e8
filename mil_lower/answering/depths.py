"""Depth estimation."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from mil_lower.answering.drawing import in_grey
from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.workflow.maps import Depth


class DepthEstimator(PictureTask[Depth]):
    def answer(self, picture: Any) -> dict[str, Any]:
        """At the picture's size: the model's own numbers, and a grey picture that is white where they are highest."""
        found = np.asarray(self.look(image := image_of(picture))[self.output])
        depth = self.meaning.on(self.canvas(image), found.reshape(found.shape[-2:]))
        return {"predicted_depth": depth, "depth": in_grey(depth)}

    def brief(self, answer: Any) -> dict[str, Any]:
        depth, (width, height) = answer["predicted_depth"], answer["depth"].size
        numbers = {"min": float(depth.min()), "max": float(depth.max()), "mean": float(depth.mean(dtype=float))}
        return {"width": width, "height": height} | numbers

    def lines(self, answer: Any) -> list[str]:
        return ["depth at {width}x{height}: {min:.5g} to {max:.5g}, mean {mean:.5g}".format(**self.brief(answer))]

    def draw(self, photo: Image.Image, answer: Any) -> Image.Image:
        grey: Image.Image = answer["depth"]
        return grey
