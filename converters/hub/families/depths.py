"""Models that estimate depth."""

from __future__ import annotations

import itertools
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.families.pictures import PREVIEW, PictureModule, picture_recipe, processor_of
from mil_lower.converters.hub.recipe import Recipe
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.workflow.maps import Canvas, Depth, Interpolation

_DEPTH, _ANGLE = "predicted_depth", "field_of_view"
_PHOTO = (23, 17)


class DepthModule(PictureModule):
    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        results = self.run_model(pixel_values=pixel_values)
        if (angle := results.get(_ANGLE)) is None:
            return {_DEPTH: results[_DEPTH]}
        # Such a model's depth is for a lens whose focal length is the picture's width.
        return {_DEPTH: results[_DEPTH] * (2 * torch.tan(angle * (torch.pi / 360))).reshape(-1, 1, 1), _ANGLE: angle}


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    processor = processor_of(model, files)
    found = picture_recipe(DepthModule(model, task), processor, {_DEPTH: _meaning(processor.processor)})
    found.presets.metadata[f"{PREVIEW}.type"] = "depthEstimation"
    return found


def _meaning(processor: Any) -> Depth:
    """The one that is nearest to what the processor makes of a random map."""
    values = np.random.default_rng(0).uniform(2, 3, (7, 9)).astype(np.float32)
    outputs = SimpleNamespace(predicted_depth=torch.from_numpy(values)[None], field_of_view=None)
    try:
        want = processor.post_process_depth_estimation(outputs, [_PHOTO[::-1]])[0][_DEPTH].numpy()
    except Exception:  # It is not made for depth, or needs torchvision for this.
        return Depth()
    meanings = itertools.starmap(Depth, itertools.product(get_args(Interpolation), (False, True), (False, True)))
    error, nearest = min(
        ((np.abs(one.on(Canvas(_PHOTO), values) - want).max(), one) for one in meanings), key=lambda pair: pair[0]
    )
    return nearest if error < 1e-3 else Depth(inverts=nearest.inverts)
