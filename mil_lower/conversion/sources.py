"""Whatever a user gives as a model, as graphs."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mil_lower.conversion.options import Options
from mil_lower.conversion.recurrence import keep_as_state
from mil_lower.converters.checkpoint.files import is_checkpoint
from mil_lower.graph.binding import bind, open_dims
from mil_lower.graph.core import Node, Origin, nested
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.verifier import verify


@dataclass
class Source:
    functions: dict[str, Graph]  # The first is the default. A single one is called "main".
    facts: dict[str, Any] = field(default_factory=dict)  # JSON data for the package's metadata.
    unsupported: list[str] = field(default_factory=list)
    keep_fp32: Callable[[Node], str | None] = lambda node: None  # Why precision "auto" leaves a node in fp32.

    @property
    def open_dims(self) -> list[str]:
        return [line for graph in self.functions.values() for line in open_dims(graph)]


def survey(model: Any, options: Options) -> Source:
    """Read a model as far as it goes. What keeps it from converting is in the result."""
    if isinstance(model, os.PathLike):
        model = Path(model)
    if is_checkpoint(model):
        return _checkpoint(model, options)
    source = _single_graph(model, options)
    if options.context is not None:
        raise InvalidError(
            "--context is for language-model checkpoints. Bound this model's length with --dim NAME=1..N"
        )
    if not source.unsupported and not source.open_dims:  # Else the graph may lack outputs.
        source.functions["main"] = keep_as_state(source.functions["main"], options.state)
    return source


def _checkpoint(model: str | Path, options: Options) -> Source:
    from mil_lower.converters.checkpoint.forward import needs_range
    from mil_lower.converters.checkpoint.model import import_checkpoint

    flags = {"--shape": options.shapes, "--dim": options.dims, "--fix": options.fix, "--state": options.state}
    if given := [flag for flag, value in flags.items() if value]:
        raise InvalidError(f"{given[0]} does not apply to a checkpoint, whose inputs and state follow from --context")
    checkpoint = import_checkpoint(model, options.context)
    return Source(checkpoint.functions, {"decoder": checkpoint.facts}, keep_fp32=needs_range)


def _single_graph(model: Any, options: Options) -> Source:
    if isinstance(model, Graph):
        verify(model)
        return Source({"main": _labelled(bind(model, options.bindings))})
    import onnx

    from mil_lower.converters.onnx_import.model import import_model

    if not isinstance(model, onnx.ModelProto | str | Path):
        raise InvalidError(f"a model is a Graph, an onnx.ModelProto or a path, not {type(model).__name__}")
    imported = import_model(model if isinstance(model, onnx.ModelProto) else Path(model), options.bindings)
    return Source({"main": imported.graph}, unsupported=imported.unsupported)


def read_source(model: Any, options: Options) -> Source:
    """Read a model, or raise one error that lists everything in the way."""
    source = survey(model, options)
    if faults := source.unsupported + source.open_dims:
        message = faults[0] if len(faults) == 1 else "it cannot be converted:" + "".join(f"\n  {f}" for f in faults)
        if source.unsupported:
            raise UnsupportedError(f"{message}\nExport the model without these, or register an importer for the op.")
        raise InvalidError(message)
    for graph in source.functions.values():
        verify(graph)
    return source


def _labelled(graph: Graph) -> Graph:
    """Name the nodes of a fresh copy of a hand-built graph, so that messages and the package can refer to them."""
    for index, node in enumerate(nested(graph.nodes)):
        node.origin = node.origin or Origin(node.op.name, f"{node.op.name}_{index}")
        for position, value in enumerate(node.outputs):
            value.name = value.name or f"{node.op.name}_{index}" + f"_{position}" * (position > 0)
    return graph
