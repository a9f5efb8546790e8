"""Models that give masks for taps and a box, such as SAM. `encode` reads the picture, and `decode` each prompt."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.families.pictures import picture_recipe, processor_of
from mil_lower.converters.hub.processor import PROCESSOR, PictureProcessor
from mil_lower.converters.hub.recipe import Function, Recipe, Size
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import FLOAT32, INT32
from mil_lower.workflow.data import Meaning
from mil_lower.workflow.meanings import Values
from mil_lower.workflow.points import EMPTY, Masks, Points
from mil_lower.workflow.stages import Call

_SLOTS = 16
_EMBEDDINGS, _INNER = "image_embeddings", "intermediate_embeddings"
_READ_TOKENS = ("self_attn", "cross_attn_image_to_token")  # The decoder's attentions whose keys are its tokens.
_HIDDEN = -1e4


class Encode(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        found = self.model.get_image_embeddings(pixel_values)
        if _INNER in self.names:  # Only the earliest of them is read.
            return {_EMBEDDINGS: found[0], _INNER: found[1][0]}
        return dict(zip(self.names, [found] if isinstance(found, Tensor) else found, strict=True))


class Decode(torch.nn.Module):
    """Every slot becomes a token. An empty one would change the masks, so attention is kept from seeing it."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.box_tokens = model.prompt_encoder(None, None, torch.zeros(1, 1, 4), None)[0].shape[2]

    def forward(self, input_points: Tensor, input_labels: Tensor, input_boxes: Tensor, **encoded: Tensor) -> Any:
        # Without a box, transformers puts one empty point after the others.
        points = torch.nn.functional.pad(input_points, (0, 0, 0, 1))
        labels = torch.nn.functional.pad(input_labels, (0, 1), value=EMPTY)
        has_box = input_boxes[:, 2:3] > 0
        is_seen = torch.cat([input_labels != EMPTY, ~has_box, has_box.expand(-1, self.box_tokens)], 1)

        def hide(module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            before = keywords["key"].shape[-2] - is_seen.shape[1]
            bias = torch.nn.functional.pad(torch.where(is_seen, 0.0, _HIDDEN), (before, 0))
            return arguments, keywords | {"attention_similarity": bias[:, None, None]}

        with ExitStack() as hooks:
            for name, module in self.model.mask_decoder.named_modules():
                if name.endswith(_READ_TOKENS):
                    hooks.enter_context(module.register_forward_pre_hook(hide, with_kwargs=True))
            prompt = {"input_points": points[None], "input_labels": labels[None], "input_boxes": input_boxes[None]}
            return self._masks(prompt, encoded)

    def without_slots(self, input_points: Tensor, input_labels: Tensor, input_boxes: Tensor, **encoded: Tensor) -> Any:
        used, prompt = input_labels[0] != EMPTY, dict[str, Tensor]()
        if used.any():
            prompt = {"input_points": input_points[None, :, used], "input_labels": input_labels[None, :, used]}
        return self._masks(prompt | ({"input_boxes": input_boxes[None]} if input_boxes[0, 2] > 0 else {}), encoded)

    def _masks(self, prompt: dict[str, Tensor], encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        maps = [encoded[name] for name in self.names if name != _INNER]
        inner = {_INNER: [encoded[_INNER]]} if _INNER in encoded else {}
        found = self.model(image_embeddings=maps if len(maps) > 1 else maps[0], **inner, **prompt)
        return {"pred_masks": found.pred_masks[0], "iou_scores": found.iou_scores[0]}


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    takes = inspect.signature(model.forward).parameters
    if not {_EMBEDDINGS, "input_points", "input_boxes"} <= takes.keys():
        raise UnsupportedError(f"{type(model).__name__} takes no points and boxes beside a picture's embeddings")
    finer = len(getattr(model, "backbone_feature_sizes", [()])) - 1  # Maps for the decoder's last layers.
    names = [*(f"high_res_features_{n}" for n in range(finer)), _EMBEDDINGS, *([_INNER] if _INNER in takes else [])]
    outputs: dict[str, Meaning] = {"pred_masks": Masks("iou_scores"), "iou_scores": Values()}
    found = picture_recipe(Encode(model, names), _processor(model, files), outputs)
    decode, points = Decode(model, names), Points("input_labels", "input_boxes")
    inputs = {
        "input_points": (FLOAT32, (1, "points", 2)),
        points.labels: (INT32, (1, "points")),
        points.box: (FLOAT32, (1, 4)),
    }
    stages: list[Any] = [Call("encode"), Call("decode", names)]
    found.presets.notes.append(
        "Call encode once for a picture, and decode for each prompt. Points and the box are in the pixels of "
        f"pixel_values. A point's label is 1 on the object, 0 off it and {EMPTY} in an empty slot. "
        "For no box, pass zeros."
    )
    return replace(
        found,
        sizes={**found.sizes, "points": Size(_SLOTS)},
        workflow=replace(found.workflow, stages=stages, inputs=found.workflow.inputs | {"input_points": points}),
        later={"decode": Function(decode, inputs, decode.without_slots)},
    )


def _processor(model: Any, files: Files) -> PictureProcessor:
    """Those since SAM 2 exist only for torchvision. They stretch a picture and normalise it, as ViT's does."""
    try:
        return processor_of(model, files)
    except InvalidError as error:
        settings = (files.read_json("processor_config.json") or {}).get("image_processor") or files.read_json(PROCESSOR)
        if "torchvision" not in str(error.__cause__).lower() or not settings or settings.get("do_pad"):
            raise
        return PictureProcessor(transformers.ViTImageProcessorPil.from_dict(settings), model.config)
