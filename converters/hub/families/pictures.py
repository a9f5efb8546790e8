"""Models that read a picture.

There are dozens of image processors, each with flags of its own. So we do not read the flags: we run the processor
on test pictures, work out from its results what it does, and refuse it if an image input cannot do the same.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.heads import TaskModule
from mil_lower.converters.hub.loading import blaming, load_processor, refuse_own_code
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import FLOAT32, Array

PROCESSOR = "preprocessor_config.json"
_SIDE = 512  # Of the test pictures.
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
    found = Recipe(
        PictureModule(model, task),
        {"pixel_values": (FLOAT32, (1, channels, "height", "width"))},
        {"height": Size(height), "width": Size(width)},
    )
    found.presets.images["pixel_values"] = processor.image_settings()
    found.presets.notes.append(processor.framing())
    return found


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

    def flat(self, colour: Any, height: int = _SIDE, width: int = _SIDE) -> Array:
        return self.run(np.broadcast_to(colour, (height, width, 3)))

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"an image input cannot do what its {self.name} does: {reason}. "
            "Load the model yourself and give the module to mil_lower.convert"
        )

    def levels(self, tensor: Array) -> Array:
        """The processor's result, back in 0..255."""
        black, white = (self.flat(level)[:, :1, :1] for level in (0, 255))
        return np.asarray(255 * (tensor - black) / (white - black))

    def image_settings(self) -> dict[str, Any]:
        """The colour order, and the mean and std with which the result is (pixel / 255 − mean) / std."""
        black, white = (self.flat(level)[:, 0, 0] for level in (0, 255))
        if not (white > black).all():
            raise self.refusal(_NOT_LINEAR)
        colour = np.array([200, 90, 30] if self.mode == "RGB" else [90, 90, 90])
        orders = {"RGB": colour, "BGR": colour[::-1]} if len(black) == 3 else {"GRAY": colour[:1]}
        # A wide picture shows any padding.
        found = self.levels(self.flat(colour, width=2 * _SIDE))
        fitting = [order for order, want in orders.items() if np.abs(found.T - want).max() < _TOLERANCE]
        if not fitting:
            raise self.refusal(_NOT_LINEAR)
        std = 1 / (white - black)
        return {"order": fitting[0], "scale": 1 / 255, "mean": _rounded(-black * std), "std": _rounded(std)}

    def framing(self) -> str:
        """How the processor fits a picture to the model's size, which is left to the app."""
        _, height, width = self.flat(0).shape
        if self.flat(0, width=2 * _SIDE).shape[1:] != (height, width):
            return f"The checkpoint's processor keeps a picture's proportions. It makes a square one {width}x{height}."
        square, wide = self._kept_share(_SIDE), self._kept_share(2 * _SIDE)
        fit = "stretch a picture" if wide > 0.75 * square else "cut a picture to its centre, and scale that"
        margin = f" It first trims the edges, to keep the middle {square:.0%} of each side." * (square < 0.98)
        return f"To match the checkpoint's processor, {fit} to {width}x{height}.{margin}"

    def _kept_share(self, width: int) -> float:
        """How much of its width is left of a picture that brightens from left to right."""
        ramp = np.broadcast_to(np.linspace(0, 255, width).round()[:, None], (_SIDE, width, 3))
        row = self.levels(self.run(ramp))[0].mean(0)
        return float(np.polyfit(np.arange(len(row)) / len(row), row, 1)[0] / 255)


def _rounded(numbers: Array) -> list[float]:
    return [float(f"{number:.{_DIGITS}g}") + 0.0 for number in numbers]
