"""`mil_lower.save_graph` and `mil_lower.load_graph`."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import onnx

from mil_lower.converters.onnx_export.model import export_model
from mil_lower.converters.onnx_import.model import import_model
from mil_lower.graph.binding import Bindings
from mil_lower.graph.errors import InvalidError, UnsupportedError, about
from mil_lower.graph.function import Graph

_MOST_EMBEDDED = 2**30  # Bytes of weights. Protobuf stops at 2 GiB.


def save_graph(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a graph as `.onnx`, or as text to `.onnxtxt`. Weights of over 1 GiB go beside it, in `<name>.data`."""
    path = Path(path)
    if path.suffix.lower() not in (".onnx", ".onnxtxt"):
        raise InvalidError(f"{path}: a graph file's name ends in .onnx or .onnxtxt")
    model = export_model(graph)
    large = sum(tensor.ByteSize() for tensor in model.graph.initializer) > _MOST_EMBEDDED
    # The graph may still read its weights from the file that this replaces.
    with tempfile.TemporaryDirectory(prefix=".mil-lower-", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        if path.suffix.lower() == ".onnx":
            onnx.save_model(model, draft, "protobuf", save_as_external_data=large, location=f"{path.name}.data")
        else:
            draft.write_text(onnx.printer.to_text(model), encoding="utf-8")
        for file in sorted(Path(scratch).iterdir(), reverse=True):
            file.replace(path.parent / file.name)


def load_graph(path: str | os.PathLike[str]) -> Graph:
    """Read a saved graph, or any ONNX model. Large weights stay in the file until they are needed."""
    with about(path):
        imported = import_model(Path(path), Bindings())
        if imported.unsupported:
            raise UnsupportedError("it cannot be read:" + "".join(f"\n  {line}" for line in imported.unsupported))
        if imported.fault:
            raise imported.fault
    return imported.graph
