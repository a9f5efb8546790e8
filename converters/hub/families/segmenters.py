"""Models that segment a picture: with a map for each class, or with a class and a mask for each query."""

from __future__ import annotations

import json
import warnings
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.families.pictures import PREVIEW, PictureModule, picture_recipe, processor_of, tried
from mil_lower.converters.hub.heads import LABELS_KEY, labels_of
from mil_lower.converters.hub.processor import PictureProcessor
from mil_lower.converters.hub.recipe import Recipe
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.workflow.maps import Canvas
from mil_lower.workflow.meanings import Values
from mil_lower.workflow.segments import SUBTASKS, Segments, Thresholds

_QUERIES = (("class_queries_logits", "masks_queries_logits"), ("logits", "pred_masks"))  # transformers' names.
_USUAL_GRID = [384, 384]
_PHOTO, _LEAST = (200, 200), Thresholds(0.5, 0.5, 0.2)
_SAME = 0.005  # The share of a trial's pixels that may differ.


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    processor, labels = processor_of(model, files), labels_of(model.config)
    results = tried(model, processor.flat(0).shape)
    names = next((pair for pair in _QUERIES if set(pair) <= results.keys()), task.outputs)
    meaning, is_exact = Segments(labels), True
    if len(names) > 1:
        meaning, is_exact = _of_queries(processor, labels, names[0], names[1], results[names[0]].shape[-1])
    outputs = dict.fromkeys(names, Values()) | {names[0]: meaning}
    found = picture_recipe(PictureModule(model, task._replace(outputs=names)), processor, outputs)
    found.presets.metadata[LABELS_KEY] = json.dumps(labels)
    if meaning.masks is None:
        found.presets.metadata[f"{PREVIEW}.type"] = "imageSegmenter"
        found.presets.metadata[f"{PREVIEW}.params"] = json.dumps({"labels": labels})
    if not is_exact:
        found.presets.notes.append(f"Warning: {processor.name} makes masks in a way of its own. The nearest is used.")
    return found


def _of_queries(
    processor: PictureProcessor, labels: list[str], classes: str, masks: str, count: int
) -> tuple[Segments, bool]:
    """The meaning that is nearest to what the processor makes of random outputs, and whether it is the same."""
    rng, chosen = np.random.default_rng(0), np.arange(6) % len(labels)
    scores = np.eye(count)[chosen] * np.linspace(9, 6, len(chosen))[:, None] + (0 if count > len(labels) else -5)
    arrays = {classes: scores[None].astype(np.float32), masks: rng.normal(-2, 6, (1, 6, 5, 5)).astype(np.float32)}
    methods: dict[str, Any] = {
        name: getattr(processor.processor, f"post_process_{name}_segmentation", None) for name in SUBTASKS
    }
    plain = Segments(labels, masks, [name for name, method in methods.items() if method] or list(SUBTASKS))
    outputs = SimpleNamespace(**{name: torch.from_numpy(array) for name, array in arrays.items()})
    settings = dict(zip(("threshold", "mask_threshold", "overlap_mask_area_threshold"), _LEAST, strict=True))

    def theirs(subtask: str) -> Any:
        """The class of each pixel."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of the settings that it has no use for.
                found = methods[subtask](outputs, target_sizes=[_PHOTO], **settings)[0]
        except Exception:  # transformers' own pipeline cannot do this subtask.
            return None
        return sum(
            (found["segmentation"] == one["id"]).numpy() * (one["label_id"] + 1) for one in found["segments_info"]
        )

    def error(meaning: Segments, subtask: str) -> float:
        found = meaning.find(arrays[classes], arrays, Canvas(_PHOTO), subtask, _LEAST)
        return float(np.mean(sum(one.mask * (one.label + 1) for one in found) != wanted[subtask]))

    wanted = {name: want for name in SUBTASKS[:2] if (want := theirs(name)) is not None}
    grids = (None, _USUAL_GRID, list(processor.flat(0).shape[:0:-1]))
    nearest = min(
        (replace(plain, grid=grid, trims=trims) for grid in grids for trims in (False, True)),
        key=lambda meaning: error(meaning, next(iter(wanted))) if wanted else 0,
    )
    if "instance" in wanted and error(competing := replace(nearest, instances_compete=True), "instance") == 0:
        nearest = competing
    return nearest, bool(wanted) and error(nearest, next(iter(wanted))) < _SAME
