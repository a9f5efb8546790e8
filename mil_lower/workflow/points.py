"""Taps and a box on a picture as an input, and the masks that they ask for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.meanings import JudgedAs
from mil_lower.workflow.rows import longest, padded

EMPTY = -1  # The label of a slot with no point.


class Prompt(NamedTuple):
    """In the pixels of the model's picture input."""

    points: Sequence[Sequence[float]] = ()  # Each is x and y.
    labels: Sequence[int] = ()  # 1 for a point on the object, and 0 for one off it.
    box: Sequence[float] = (0, 0, 0, 0)  # Left, top, right and bottom. Zeros stand for none.


@dataclass(frozen=True)
class Points:
    """Slots for points, as [1, slots, 2]."""

    labels: str  # The input with each slot's label, as [1, slots].
    box: str  # The input with the box, as [1, 4].

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Array]:
        prompt: Prompt = given[name]
        if (count := len(prompt.points)) > (most := longest(types[self.labels])):
            raise InvalidError(
                f"there are {count} points, but the package takes {most}: convert with a larger --dim points=N"
            )
        labels = padded(prompt.labels, types[self.labels], EMPTY)
        points = np.zeros((*labels.shape, 2), types[name].dtype)
        points[:, :count] = np.reshape(prompt.points, (count, 2))
        return {name: points, self.labels: labels, self.box: np.array([prompt.box], types[self.box].dtype)}


@dataclass(frozen=True)
class Masks:
    """Logits, as [1, masks, height, width] over the whole picture input. The object is where they are above 0."""

    judged_as: ClassVar[JudgedAs] = "values"
    scores: str  # The output with the model's estimate of each mask's overlap with the object.
