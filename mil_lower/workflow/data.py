"""A workflow: what a model's inputs mean, which calls are made, what is remembered, and what its outputs mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

from mil_lower.graph.streaming.schedule import Stream
from mil_lower.graph.types import Array
from mil_lower.workflow.audio import Audio, AudioMeaning
from mil_lower.workflow.keypoints import Keypoints
from mil_lower.workflow.maps import Depth
from mil_lower.workflow.meanings import ClassScores, Embedding, SharedSpace, TokenScores, Values
from mil_lower.workflow.picture import Picture, PictureMeaning
from mil_lower.workflow.points import Masks, Points
from mil_lower.workflow.segments import Segments
from mil_lower.workflow.sight import Sight
from mil_lower.workflow.stages import IDS, POSITION, Call, Generate, Stage, Windows
from mil_lower.workflow.text import Text, TextMeaning

T = TypeVar("T")
Medium: TypeAlias = Text | Picture | Audio | Points
_Map: TypeAlias = Depth | Segments | Keypoints | Masks
Meaning: TypeAlias = (
    Values | TokenScores | ClassScores | Embedding | SharedSpace | TextMeaning | PictureMeaning | AudioMeaning | _Map
)

SOLE_FUNCTION = "main"  # Core ML's name for the function of a package that has only one.


@dataclass(frozen=True)
class Memory:
    """A tensor that lasts from call to call. Only its effect on the outputs matters."""

    shape: list[int]
    appends: bool = False  # A call writes rows along axis 2, from its position on. Otherwise it replaces the whole.
    # If the host holds it and passes it in, the output with what a call writes. Otherwise it is Core ML's state.
    output: str | None = None
    # Unless each row is one layer's keys or values, where those are: a row, a first slot and a number of slots.
    spans: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if min(self.shape, default=1) < 1 or (self.appends and len(self.shape) != 4):
            raise ValueError(f"a memory has the shape {self.shape}")
        if not all(0 <= row < self.shape[0] and 0 <= at < at + n <= self.shape[2] for row, at, n in self.spans):
            raise ValueError(f"a memory of the shape {self.shape} has the spans {self.spans}")


@dataclass(frozen=True)
class Workflow:
    """Names are those of the source model. An input that is not listed is a plain tensor, or is filled by a medium."""

    stages: list[Stage] = field(default_factory=lambda: [Call(SOLE_FUNCTION)])
    inputs: dict[str, Medium] = field(default_factory=dict)
    memories: dict[str, Memory] = field(default_factory=dict)
    outputs: dict[str, Meaning] = field(default_factory=dict)  # The first makes the answer.
    architecture: str | None = None  # A checkpoint's model_type.
    stream: Stream | None = None  # If set, the one `Call` is made for each chunk of a clip.

    @property
    def calls(self) -> list[Call]:
        return [stage for stage in self._inner if isinstance(stage, Call)]

    @property
    def generate(self) -> Generate | None:
        return next((stage for stage in self._inner if isinstance(stage, Generate)), None)

    @property
    def windows(self) -> Windows | None:
        return next((stage for stage in self.stages if isinstance(stage, Windows)), None)

    @property
    def functions(self) -> list[str]:
        readers = [function.name for function in getattr(self.generate, "functions", ())]
        return [*(call.function for call in self.calls), *readers, *([self.sight.encoder] if self.sight else [])]

    @property
    def sight(self) -> Sight | None:
        return self.generate.sight if self.generate else None

    @property
    def _inner(self) -> list[Call | Generate]:
        return [one for stage in self.stages for one in (stage.stages if isinstance(stage, Windows) else [stage])]

    def with_stages(self, change: Callable[[Call | Generate], Call | Generate]) -> Workflow:
        """With each stage changed, also inside windows."""
        stages: list[Stage] = [
            replace(stage, stages=list(map(change, stage.stages))) if isinstance(stage, Windows) else change(stage)
            for stage in self.stages
        ]
        return replace(self, stages=stages)

    def media(self, kind: type[T]) -> dict[str, T]:
        return {name: medium for name, medium in self.inputs.items() if isinstance(medium, kind)}

    def meaning(self, output: str) -> Meaning:
        return self.outputs.get(output, Values())

    def check(self, function: str, inputs: Mapping[str, Array]) -> None:
        """Core ML would read or write outside its tables without an error (rule B16)."""
        if (stage := self.generate) and function in (reader.name for reader in stage.functions):
            stage.check_call(stage.function(function), inputs[IDS].ravel().tolist(), inputs[POSITION].item())
            return
        for name, text in self.media(Text).items():
            text.check(inputs.get(name, ()))
