"""Models that read a picture.

There are dozens of image processors, each with flags of its own. So we do not read the flags: we run the processor
on test pictures, work out from its results what it does, and refuse it if an image input cannot do the same.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.framing import SIDE, Framing, find_framing
from mil_lower.converters.hub.heads import TaskModule
from mil_lower.converters.hub.loading import blaming, load_processor, refuse_own_code
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.data import Meaning, Workflow
from mil_lower.workflow.picture import Boxes, PictureFeatures

PROCESSOR = "preprocessor_config.json"
_WIDEST = 4  # A picture up to this many times as wide as it is high, or the reverse, keeps its proportions.
_DIGITS = 6  # The processor computes in float32.
_TOLERANCE = 0.05  # In levels of a pixel.
_NOT_LINEAR = "it pads the picture, or does more to a pixel than scale and shift it"


class PictureModule(TaskModule):
    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.outputs(pixel_values=pixel_values)


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    if not any((files.folder / name).is_file() for name in (PROCESSOR, "processor_config.json")):
        raise InvalidError(f"it has no {PROCESSOR}, which gives the size and the normalisation of its pictures")
    refuse_own_code(files, PROCESSOR)
    processor = _Processor(load_processor("AutoImageProcessor", files.folder, "image processor"), model.config)
    channels, height, width = processor.flat(0).shape
    settings, (picture, is_exact) = processor.image_settings(), processor.framing()
    sizes = {"height": Size(height), "width": Size(width)}
    # Listed sizes would suit the Neural Engine, but 30 pixels more of width already change what DETR finds.
    if picture.shortest:
        most, least = picture.own_size((_WIDEST * SIDE, SIDE))
        sizes = dict.fromkeys(sizes, Size(height, unit="pixels", others=range(least, (picture.longest or most) + 1)))
    found = Recipe(
        PictureModule(model, task),
        {"pixel_values": (FLOAT32, (1, channels, "height", "width"))},
        sizes,
        Workflow(inputs={"pixel_values": picture}, outputs=_meanings(model, task, processor.processor)),
    )
    found.presets.images["pixel_values"] = settings
    if not is_exact:
        found.presets.notes.append(
            f"Warning: {processor.name} frames a picture in a way of its own. The nearest framing was recorded."
        )
    return found


def _meanings(model: Any, task: Task, processor: Any) -> dict[str, Meaning]:
    if task is tasks.OBJECTS:
        return {"logits": Boxes(suppressed=False, top_k=_top_k(processor, model.config))}
    return {} if task is tasks.IMAGE_CLASSES else {task.outputs[0]: PictureFeatures()}


def _top_k(processor: Any, config: Any) -> int | None:
    """How many objects the processor finds if every class of every box is sure. Under a softmax, none can be."""
    queries, classes = getattr(config, "num_queries", 1), max(config.num_labels, 2)
    sure = SimpleNamespace(logits=torch.full((1, queries, classes), 9.0), pred_boxes=torch.full((1, queries, 4), 0.5))
    with suppress(AttributeError):  # The checkpoint has a processor that is not a detector's.
        return len(processor.post_process_object_detection(sure, 0.9, [(1, 1)])[0]["scores"]) or None
    return None


class _Processor:
    def __init__(self, processor: Any, config: Any) -> None:
        self.processor, self.name = processor, type(processor).__name__.removesuffix("Pil")
        self.mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"

    def run(self, pixels: Array) -> Array:
        """From [height, width, 3] to [channels, height, width]."""
        with blaming(f"its {self.name} fails"):
            results = self.processor(Image.fromarray(pixels.astype(np.uint8)).convert(self.mode))
        tensor = np.asarray(results.get("pixel_values", ()), np.float64)
        if np.all(np.asarray(results.get("pixel_mask", 0))):  # A mask that hides nothing is the model's default.
            del results["pixel_mask"]
        if set(results) != {"pixel_values"} or tensor.shape[:-2] not in ((1, 1), (1, 3)):
            raise self.refusal(f"it gives {', '.join(results)}, and not just one picture")
        return np.asarray(tensor[0])

    def flat(self, colour: Any, height: int = SIDE, width: int = SIDE) -> Array:
        return self.run(np.broadcast_to(colour, (height, width, 3)))

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"an image input cannot do what its {self.name} does: {reason}. "
            "Load the model yourself and give the module to mil_lower.convert"
        )

    @cached_property
    def black_and_white(self) -> tuple[Array, Array]:
        return self.flat(0)[:, 0, 0], self.flat(255)[:, 0, 0]

    def levels(self, tensor: Array) -> Array:
        """The processor's result, back in 0..255."""
        black, white = (level[:, None, None] for level in self.black_and_white)
        return np.asarray(255 * (tensor - black) / (white - black))

    def image_settings(self) -> dict[str, Any]:
        """The colour order, and the mean and std with which the result is (pixel / 255 − mean) / std."""
        black, white = self.black_and_white
        if not (white > black).all():
            raise self.refusal(_NOT_LINEAR)
        colour = np.array([200, 90, 30] if self.mode == "RGB" else [90, 90, 90])
        orders = {"RGB": colour, "BGR": colour[::-1]} if len(black) == 3 else {"GRAY": colour[:1]}
        # A wide picture shows any padding.
        found = self.levels(self.flat(colour, width=2 * SIDE))
        fitting = [order for order, want in orders.items() if np.abs(found.T - want).max() < _TOLERANCE]
        if not fitting:
            raise self.refusal(_NOT_LINEAR)
        std = 1 / (white - black)
        return {"order": fitting[0], "scale": 1 / 255, "mean": _rounded(-black * std), "std": _rounded(std)}

    def framing(self) -> Framing:
        def process(grey: Image.Image) -> Array:
            return np.asarray(self.levels(self.run(np.asarray(grey.convert("RGB"))))[0])

        return find_framing(process, getattr(self.processor, "size", None))


def _rounded(numbers: Array) -> list[float]:
    return [float(f"{number:.{_DIGITS}g}") + 0.0 for number in numbers]
