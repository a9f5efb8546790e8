"""Models that give a heatmap for each keypoint of a person who was cut out of a photo."""

from __future__ import annotations

import json
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.families.pictures import PictureModule, picture_recipe
from mil_lower.converters.hub.framing import SIDE, Framing
from mil_lower.converters.hub.heads import LABELS_KEY, labels_of
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.processor import PictureProcessor, load_image_processor
from mil_lower.converters.hub.recipe import Recipe
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.workflow.keypoints import Keypoints, region_around
from mil_lower.workflow.picture import Picture

_BOX = (SIDE * 7 / 16, SIDE * 7 / 16, SIDE / 8, SIDE / 8)  # With its margin, it lies within the test pictures.
_BLURS = (Keypoints(), Keypoints(blur=2.0, fades=True))  # transformers' own, and MMPose's.
_SAME = 0.01  # In pixels.


class PoseModule(PictureModule):
    def run_model(self, **inputs: torch.Tensor) -> Any:
        """A model with an expert for each of its data sets uses the first."""
        has_experts = getattr(getattr(self.model.config, "backbone_config", None), "num_experts", 1) > 1
        return self.model(**inputs, **({"dataset_index": torch.zeros(1, dtype=torch.long)} if has_experts else {}))


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    processor = PictureProcessor(load_image_processor(files), model.config, {"boxes": [[list(_BOX)]]})
    labels, edges = labels_of(model.config), [list(edge) for edge in getattr(model.config, "edges", None) or ()]
    error, nearest = min(((_error(one, processor), one) for one in _BLURS), key=lambda pair: pair[0])
    meaning, framing = replace(nearest, labels=labels, edges=edges), Framing(Picture("pad", "bilinear"), error < _SAME)
    found = picture_recipe(PoseModule(model, task), processor, {task.outputs[0]: meaning}, framing)
    found.presets.metadata[LABELS_KEY] = json.dumps(labels)
    found.presets.notes.append(
        "The model reads one person. `pipeline`, `run` and Swift cut out each box that they get."
    )
    return found


def _error(meaning: Keypoints, processor: PictureProcessor) -> float:
    """How far the processor puts two lopsided peaks from where this meaning does."""
    heatmaps = np.zeros((2, 24, 24), np.float32)
    heatmaps[0, 8:10, 9:11] = heatmaps[1, 14:16, 13:15] = [[0.9, 0.6], [0.3, 0.5]]
    outputs, (_, height, width) = SimpleNamespace(heatmaps=torch.from_numpy(heatmaps)[None]), processor.flat(0).shape
    with blaming(f"its {processor.name} finds no keypoints"):
        want = processor.processor.post_process_pose_estimation(outputs, boxes=[[list(_BOX)]])[0][0]["keypoints"]
    return float(np.abs(meaning.find(heatmaps, region_around(_BOX, (width, height)))[0] - want.numpy()).max())
