"""Whatever a user gives as a model, as graphs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mil_lower.conversion.options import Options
from mil_lower.graph.binding import bind, open_dims
from mil_lower.graph.core import Origin, nested
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.verifier import verify


@dataclass
class Source:
    functions: dict[str, Graph]  # The first is the default. A single one is called "main".
    facts: dict[str, Any] = field(default_factory=dict)  # JSON data for the package's metadata.
    unsupported: list[str] = field(default_factory=list)

    @property
    def open_dims(self) -> list[str]:
        return [line for graph in self.functions.values() for line in open_dims(graph)]


def survey(model: Any, options: Options) -> Source:
    """Read a model as far as it goes. What keeps it from converting is in the result."""
    if isinstance(model, Graph):
        verify(model)
        return Source({"main": _labelled(bind(model, options.bindings))})
    import onnx

    from mil_lower.converters.onnx_import.model import import_model

    if not isinstance(model, onnx.ModelProto | str | os.PathLike):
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


@contextmanager
def about(model: Any) -> Iterator[None]:
    """Errors raised inside name the model's file, if it has one."""
    try:
        yield
    except Error as error:
        if isinstance(model, str | os.PathLike) and not str(error).startswith(os.fspath(model)):
            error.args = (f"{os.fspath(model)}: {error}",)
        raise


def _labelled(graph: Graph) -> Graph:
    """Name the nodes of a fresh copy of a hand-built graph, so that messages and the package can refer to them."""
    for index, node in enumerate(nested(graph.nodes)):
        node.origin = node.origin or Origin(node.op.name, f"{node.op.name}_{index}")
        for position, value in enumerate(node.outputs):
            value.name = value.name or f"{node.op.name}_{index}" + f"_{position}" * (position > 0)
    return graph
