"""From a model's results to a package's outputs and labels."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.recipe import Recipe
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Presets
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.workflow.meanings import ClassScores

LABELS_KEY = "labels"  # In the package's user-defined metadata.
_CLASSIFIERS = (tasks.TEXT_CLASSES, tasks.IMAGE_CLASSES, tasks.AUDIO_CLASSES)


class TaskModule(torch.nn.Module):
    """The base of the modules that are exported. Each adds a `forward` that takes the package's inputs."""

    def __init__(self, model: Any, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def run_model(self, **inputs: torch.Tensor) -> Any:
        return self.model(**inputs)

    def outputs(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        results = self.run_model(**inputs)
        if lacking := [name for name in self.task.outputs if results.get(name) is None]:
            raise UnsupportedError(f"{type(self.model).__name__} gives no {lacking[0]}")
        outputs = {name: results[name] for name in self.task.outputs}
        if "pixel_values" in inputs and results.get("pooler_output") is not None:
            outputs["pooler_output"] = results["pooler_output"]
        if _is_multi_label(self.model.config, self.task):
            outputs["scores"] = outputs["logits"].sigmoid()
        return outputs


def add_labels(recipe: Recipe, config: Any, task: Task, *, one_row: bool) -> None:
    """Make the package a detector, or a classifier if Core ML's kind fits, or else list the labels in its metadata."""
    presets = recipe.presets
    has_classes = task in (*_CLASSIFIERS, tasks.TOKEN_CLASSES) and config.num_labels > 1
    if task in _CLASSIFIERS:
        scores = {"logits": ClassScores(labels_of(config), _activation(config, task))}
        recipe.workflow = replace(recipe.workflow, outputs=scores | recipe.workflow.outputs)
    if task is not tasks.OBJECTS and (not has_classes or config.problem_type == "regression"):
        return
    if set(config.id2label) != set(range(config.num_labels)):
        raise InvalidError(f"'id2label' in config.json must have the keys 0 to {config.num_labels - 1}")
    labels = labels_of(config)
    if task is tasks.OBJECTS:
        presets.labels, presets.detector = labels, "detr,boxes=pred_boxes,scores=logits"
    elif task in _CLASSIFIERS and one_row:
        presets.labels, presets.classifier = labels, "scores" if _is_multi_label(config, task) else "logits"
    else:
        list_labels(presets, labels)


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(index, "")) or str(index) for index in range(config.num_labels)]


def list_labels(presets: Presets, labels: Sequence[str | None]) -> None:
    presets.metadata[LABELS_KEY] = json.dumps(labels)
    presets.notes.append(f"The metadata '{LABELS_KEY}' names the {len(labels)} classes along the last axis of logits.")


def _activation(config: Any, task: Task) -> Literal["softmax", "sigmoid", "none"]:
    """What transformers' pipeline applies to the logits. The one for audio has no case for a single score."""
    if config.problem_type == "regression":
        return "none"
    is_single = config.num_labels == 1 and task is not tasks.AUDIO_CLASSES
    return "sigmoid" if is_single or _is_multi_label(config, task) else "softmax"


def _is_multi_label(config: Any, task: Task) -> bool:
    """Whether transformers' pipeline scores each class by its own sigmoid."""
    return task in _CLASSIFIERS and config.problem_type == "multi_label_classification"
