"""A picture as an input, and the outputs that only a picture has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from mil_lower.graph.types import Type
from mil_lower.workflow.meanings import JudgedAs


@dataclass(frozen=True)
class Picture:
    """How a picture of any size is made to fit. The input's `Pixels` say how it then becomes a tensor."""

    stretched: bool = False  # Otherwise it is cut to its centre.

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Any]:
        return {name: given[name]}


@dataclass(frozen=True)
class Boxes:
    """A detector's scores for its candidates."""

    judged_as: ClassVar[JudgedAs] = "values"


PictureMeaning: TypeAlias = Boxes
