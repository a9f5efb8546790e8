"""What a front end hands on: a model's graphs, and all else that later steps need to know of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mil_lower.converters.reference import Adapted, Reference, Step
from mil_lower.graph.binding import Bindings, open_dims
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.data import Workflow


@dataclass(frozen=True)
class Request:
    """The user's options for reading a model. A front end refuses those that do not apply to it."""

    bindings: Bindings = field(default_factory=Bindings)
    state: Mapping[str, str] = field(default_factory=dict)  # From an input to the output that feeds it.
    context: int | None = None
    inputs: Any = None  # The user's samples as they were given, for a model that must be traced on them.
    input_types: Mapping[str, Type] = field(default_factory=dict)  # What a package takes, to trace on without samples.
    task: str | None = None  # For a checkpoint.
    ios: int | None = None  # The target, if one was asked for.
    shares_base: bool = False  # Other models are in the package, so an adapter leaves its base's weights as they are.
    stream: Mapping[str, int] = field(default_factory=dict)  # The dim that is time, and a chunk's size.
    verifying: bool = False  # The package exists already, so only what cannot be read at all is refused.

    def refuse_shapes(self, dims: Sequence[str] = ()) -> None:
        """For a model that generates tokens. It may have some `dims` to set."""
        flags = {"--stream": self.stream, "--shape": self.bindings.shapes, "--fix": self.bindings.fix}
        flags |= {"--state": self.state}
        others = [f"--dim {name}" for name in self.bindings.dims if name not in dims]
        if given := [flag for flag, value in flags.items() if value] + others:
            sizes = " and ".join(["--context", *(f"--dim {name}=N" for name in dims)])
            raise InvalidError(f"{given[0]} does not apply to this checkpoint, whose inputs follow from {sizes}")

    def refuse_context(self) -> None:
        """For a model that generates no tokens."""
        if self.context is not None:
            raise InvalidError(
                "--context is for language-model checkpoints. Bound this model's length with --dim NAME=1..N"
            )


@dataclass
class Presets:
    """How the model's own files say that an app should call it. The user's options take precedence."""

    images: dict[str, dict[str, object]] = field(default_factory=dict)  # These four are as `convert`'s arguments.
    labels: Sequence[str] = ()
    classifier: str | None = None
    detector: str | None = None
    detector_labels: Sequence[str] = ()  # Labels that are used only if the user asks for a detector.
    final_scores: Sequence[str] = ()  # Outputs that a classifier must take as they are, with no softmax.
    precision: str = "auto"  # What the default stands for.
    # Under "auto", the nodes that stay in fp32, as patterns for FUNCTION:NAME, each with the reason.
    exact: Mapping[str, str] = field(default_factory=dict)
    uncompressed: Sequence[str] = ()  # Beside those that the user names.
    metadata: dict[str, str] = field(default_factory=dict)  # User-defined entries for the package.
    notes: list[str] = field(default_factory=list)  # For the summary.


@dataclass
class Source:
    functions: dict[str, Graph]  # The first is the default.
    open_reference: Callable[[], Reference]  # A call, because loading a runtime is slow and often not needed.
    samples: Sequence[Mapping[str, Array]] = ()  # Example inputs of the first function that came with the model.
    workflow: Workflow = field(default_factory=Workflow)  # What it leaves open is guessed from the graphs.
    tokenizer: Path | bytes | None = None  # A tokenizer.json, with which real text becomes the model's tokens.
    traced: bool = False  # It needs sample tensors, so one for an image input may be noise that no picture gives.
    repairs: list[str] = field(default_factory=list)  # A line for each exporter's idiom that was given another meaning.
    open_unrepaired_reference: Callable[[], Reference] | None = None  # The model as written, if repairs change results.
    unsupported: list[str] = field(default_factory=list)  # A line for each reason. If any, the graphs are not whole.
    flaws: list[str] = field(default_factory=list)  # Where whole graphs are known to differ from the model.
    as_samples: Callable[[Any], Any] = lambda inputs: inputs  # Brings a framework's own form of `inputs` to ours.
    presets: Presets = field(default_factory=Presets)
    default_dims: Mapping[str, Any] = field(
        default_factory=dict
    )  # Those that the user left to us, as `dims=` has them.
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)  # For the package to hold, by name.
    clips: Graph | None = None  # If it is read as a stream, the graph for whole clips.

    @property
    def open_dims(self) -> list[str]:
        return [line for graph in self.functions.values() for line in open_dims(graph)]

    def adapted(
        self,
        functions: dict[str, Graph],
        results: Callable[[Step, dict[str, Array]], dict[str, Array]] = lambda _, x: x,
    ) -> Source:
        """With other functions in place of its own, in their order. `results` makes theirs of the reference's."""
        names, unrepaired = dict(zip(functions, self.functions, strict=True)), self.open_unrepaired_reference
        return replace(
            self,
            functions=functions,
            open_reference=lambda: Adapted(self.open_reference(), names, results),
            open_unrepaired_reference=unrepaired and (lambda: Adapted(unrepaired(), names, results)),
        )
