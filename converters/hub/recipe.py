"""What a family says of a checkpoint: which module is traced, how it is called, and what goes in and comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Presets, Request
from mil_lower.graph.core import Value
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array, DType
from mil_lower.workflow.data import Medium, Workflow
from mil_lower.workflow.stages import Call, Generate, Stage


class Size(NamedTuple):
    """A dim of the inputs that the user may set."""

    default: int
    least: int = 1
    most: int | None = None
    unit: str = ""  # If it has one, the summary says that the default was chosen.
    others: Sequence[int] = ()  # Further sizes that the package takes by default: a rising list, or a `range`.
    why: str = ""  # A sentence for the summary, if those were taken.
    traced: int | None = None  # The size to trace at, if at the default the model may take a shortcut.


Inputs: TypeAlias = Mapping[str, tuple[DType, tuple[int | str, ...]]]  # A string names one of the recipe's `sizes`.


class Function(NamedTuple):
    """One of a recipe's functions. Inputs of the same name have the same type in all of them."""

    module: torch.nn.Module
    inputs: Inputs  # Those that its `Call` takes from an earlier one may be left out, if their shapes are fixed.
    # What transformers gives for the same arguments, if the module does not simply call it.
    reference: Callable[..., Mapping[str, torch.Tensor]] | None = None


@dataclass
class Recipe:
    """A module that goes from the package's inputs to its outputs, or the first of several that do."""

    module: torch.nn.Module
    inputs: Inputs
    sizes: Mapping[str, Size]
    workflow: Workflow = field(default_factory=Workflow)
    presets: Presets = field(default_factory=Presets)
    tokenizer: Files | None = None  # Where it is, if the package is to hold one.
    loaded_tokenizer: Any = None  # What transformers made of those files.
    unrepaired: torch.nn.Module | None = None  # As transformers computes it, if that is right for a tokenizer's inputs.
    later: Mapping[str, Function] = field(default_factory=dict)  # The workflow's functions after its first.
    reference: Callable[..., Mapping[str, torch.Tensor]] | None = None  # As a `Function` has.
    own_dims: Sequence[str] = ()  # That the family has read from the request, and that are no input's.

    @property
    def functions(self) -> dict[str, Function]:
        return {self.workflow.functions[0]: Function(self.module, self.inputs, self.reference), **self.later}

    @property
    def all_inputs(self) -> Inputs:
        return {name: type for function in self.functions.values() for name, type in function.inputs.items()}


@dataclass
class Encoder:
    """How an encoder-decoder reads its source. Its encoder takes the tensor "source", and perhaps a "mask"."""

    model_class: Any
    context: int
    media: Callable[[Any], Mapping[str, Medium]]  # Of the loaded model.
    declare: Callable[[Graph], dict[str, Value]]  # Adds the inputs of `encode`, and makes those tensors of them.
    process: Callable[[Mapping[str, Array]], dict[str, torch.Tensor]]  # The same, as transformers does it.
    reads: str  # For the summary.
    stages: Callable[[Call, Generate], list[Stage]] = lambda encode, generate: [encode, generate]
    dims: Sequence[str] = ()  # That the user may set.
    not_applied: Sequence[str] = ()  # Of the checkpoint's generation settings.
    presets: Presets = field(default_factory=Presets)
    prepare: Callable[[Any], Any] = lambda model: model  # From the loaded model to the one that is traced.


TaskFamily: TypeAlias = Callable[[Any, Task, Files, Request], Recipe]  # From a loaded model.
EncoderFamily: TypeAlias = Callable[[Files, Any, Request], Encoder | None]  # From a config. None if it is another's.
