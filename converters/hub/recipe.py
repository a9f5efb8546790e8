"""A module that does a task from the app's inputs to its outputs, with all that is needed to export it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from mil_lower.converters.source import Presets
from mil_lower.graph.types import DType


class Size(NamedTuple):
    """A dim of the inputs that the user may set."""

    default: int
    least: int = 1
    most: int | None = None
    unit: str = ""  # If it has one, the summary says that the default was chosen.


@dataclass
class Recipe:
    module: torch.nn.Module
    inputs: Mapping[str, tuple[DType, tuple[int | str, ...]]]  # A string names one of `sizes`.
    sizes: Mapping[str, Size]
    presets: Presets = field(default_factory=Presets)
    tokenizer: Path | bytes | None = None
    unrepaired: torch.nn.Module | None = None  # As transformers computes it, if that is right for a tokenizer's inputs.
