"""Models that enlarge or restore a picture. They take a tile of one size, which suits the Neural Engine."""

from __future__ import annotations

import math
from typing import Any

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.families.pictures import PictureModule, picture_recipe, processor_of, tried
from mil_lower.converters.hub.framing import Framing
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import UnsupportedError
from mil_lower.workflow.picture import Enlarged, Picture

_TILE = 128
_TRIED = (61, 67, 83)  # Sides with no common factor, so that any which they have afterwards comes from padding.


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    processor, (output,) = processor_of(model, files), task.outputs
    sides = [processor.flat(0, side, side).shape[-1] for side in _TRIED]
    multiple = math.gcd(*sides)
    if not all(side <= padded <= side + multiple for side, padded in zip(_TRIED, sides, strict=True)):
        raise UnsupportedError(f"its {processor.name} resizes a picture, so the model cannot be given tiles of one")
    scale = tried(model, processor.flat(0, 31, 31).shape)[output].shape[-1] // processor.flat(0, 31, 31).shape[-1]
    framing = Framing(Picture("unscaled"), is_exact=True)
    found = picture_recipe(PictureModule(model, task), processor, {output: Enlarged(scale, multiple)}, framing)
    found.sizes = dict.fromkeys(found.sizes, Size(math.ceil(_TILE / multiple) * multiple, unit="pixels"))
    found.presets.images[output] = found.presets.images["pixel_values"]
    found.presets.notes.append("`pipeline`, `run` and Swift take a picture of any size, in tiles that overlap.")
    return found
