"""Models that read a picture: what all of them share, and those that give classes, features or boxes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.framing import SIDE, Framing
from mil_lower.converters.hub.heads import TaskModule
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.processor import PictureProcessor, load_image_processor
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.data import Meaning, Workflow
from mil_lower.workflow.picture import Boxes, Picture, PictureFeatures

PREVIEW = "com.apple.coreml.model.preview"  # Of the metadata that Xcode's preview reads.
_WIDEST = 4  # A picture up to this many times as wide as it is high, or the reverse, keeps its proportions.
_PHOTOS = [(width, 1440) for width in (1440, 1920, 2160, 2560)]  # 1:1, 4:3, 3:2 and 16:9.
_UNSCALED_SIDE = 480  # The shorter side, if the processor leaves a photo as large as it is.


class PictureModule(TaskModule):
    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.outputs(pixel_values=pixel_values)


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    processor = processor_of(model, files)
    outputs: dict[str, Meaning] = {} if task is tasks.IMAGE_CLASSES else {task.outputs[0]: PictureFeatures()}
    if task is tasks.OBJECTS:
        outputs = {"logits": Boxes(suppressed=False, top_k=_top_k(processor.processor, model.config))}
    # Listed sizes would suit the Neural Engine, but 30 pixels more of width already change what DETR finds.
    return picture_recipe(PictureModule(model, task), processor, outputs, lists=False)


def processor_of(model: Any, files: Files) -> PictureProcessor:
    """If a mask hides the padding from the model, the package needs neither."""
    processor = PictureProcessor(load_image_processor(files), model.config)
    results = processor.results(np.random.default_rng(0).integers(256, size=(SIDE // 2, SIDE, 3)))
    hides = not np.asarray(results.get("pixel_mask", [1])[0]).all()
    if not hides or "pixel_mask" not in inspect.signature(model.forward).parameters:
        return processor
    pixels, mask = (torch.as_tensor(results[name][0])[None] for name in ("pixel_values", "pixel_mask"))
    with blaming("transformers cannot run it"):
        unpads = not torch.equal(model(pixels, pixel_mask=mask)[0], model(pixels)[0])
    return PictureProcessor(processor.processor, model.config, unpads=unpads)


def tried(model: Any, shape: tuple[int, ...]) -> Any:
    """The model's results for one blank picture."""
    with blaming("transformers cannot run it"):
        return model(pixel_values=torch.zeros(1, *shape))


def picture_recipe(
    module: torch.nn.Module,
    processor: PictureProcessor,
    outputs: Mapping[str, Meaning],
    framing: Framing | None = None,
    lists: bool = True,
) -> Recipe:
    """For a module that takes `pixel_values`. If a photo keeps its proportions, the sides are lists or else ranges."""
    channels, height, width = processor.flat(0).shape
    settings, (picture, is_exact) = processor.image_settings(), framing or processor.framing()
    sizes = {"height": Size(height), "width": Size(width)}
    if picture.fit == "keep" and lists:
        sizes = _listed_sizes(picture)
    elif picture.fit == "keep" and picture.shortest:
        most, least = picture.own_size((_WIDEST * SIDE, SIDE))
        sizes = dict.fromkeys(sizes, Size(height, unit="pixels", others=range(least, (picture.longest or most) + 1)))
    inputs = {"pixel_values": (FLOAT32, (1, channels, "height", "width"))}
    found = Recipe(module, inputs, sizes, Workflow(inputs={"pixel_values": picture}, outputs=dict(outputs)))
    found.presets.images["pixel_values"] = settings
    if not is_exact:
        found.presets.notes.append(processor.warning)
    return found


def _listed_sizes(picture: Picture) -> dict[str, Size]:
    """Those of a camera's usual formats, in landscape and in portrait."""
    scale = 1 if picture.shortest or picture.target else _UNSCALED_SIDE / _PHOTOS[0][1]
    photos = [(round(width * scale), round(height * scale)) for width, height in _PHOTOS]
    widths, heights = zip(*map(picture.own_size, [*photos, *(photo[::-1] for photo in photos)]), strict=True)
    why = "That is for photos of 1:1, 4:3, 3:2 and 16:9. One size suits the Neural Engine better."
    height, width = (Size(one[0], unit="pixels", others=sorted(set(one) - {one[0]})) for one in (heights, widths))
    # At the size that it was trained at, a model skips the resizing of its position embeddings.
    return {"height": height, "width": width._replace(why=why, traced=widths[1])}


def _top_k(processor: Any, config: Any) -> int | None:
    """How many objects the processor finds if every class of every box is sure. Under a softmax, none can be."""
    queries, classes = getattr(config, "num_queries", 1), max(config.num_labels, 2)
    sure = SimpleNamespace(logits=torch.full((1, queries, classes), 9.0), pred_boxes=torch.full((1, queries, 4), 0.5))
    with suppress(AttributeError):  # The checkpoint has a processor that is not a detector's.
        return len(processor.post_process_object_detection(sure, 0.9, [(1, 1)])[0]["scores"]) or None
    return None
