"""The front end for an ONNX model."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import onnx

from mil_lower.converters.checkpoint.files import TOKENIZER
from mil_lower.converters.onnx_import.model import import_model
from mil_lower.converters.recurrence import keep_as_state
from mil_lower.converters.reference import SHARED_IMPORTER, GraphReference, Reference
from mil_lower.converters.source import Request, Source
from mil_lower.graph.binding import open_dims
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.data import SOLE_FUNCTION


def read_onnx(model: onnx.ModelProto | Path, request: Request) -> Source:
    imported = import_model(model, request.bindings, request.verifying)
    request.refuse_context()
    graph = imported.graph
    if not imported.unsupported and not open_dims(graph):  # Else the graph may lack outputs.
        graph = keep_as_state(graph, request.state)

    def open_reference(repaired: bool) -> Reference:
        from mil_lower.converters.onnx_import.reference import OnnxReference  # It loads ONNX Runtime.

        try:
            return OnnxReference(model, graph, request, imported.classes, repaired)
        except InvalidError as error:
            return GraphReference({SOLE_FUNCTION: graph}, [f"{error}. {SHARED_IMPORTER}"])

    return Source(
        {SOLE_FUNCTION: graph},
        partial(open_reference, repaired=imported.has_atan2),
        tokenizer=_tokenizer_beside(model),
        repairs=imported.repairs,
        open_unrepaired_reference=partial(open_reference, repaired=False) if imported.has_atan2 else None,
        unsupported=imported.unsupported,
        presets=imported.presets,
    )


def _tokenizer_beside(model: onnx.ModelProto | Path) -> Path | None:
    """The tokenizer's file. Hugging Face's exporters put it beside the model, or above the folder `onnx`."""
    if not isinstance(model, Path):
        return None
    folders = [model.parent, model.parent.parent] if model.parent.name == "onnx" else [model.parent]
    return next((folder / TOKENIZER for folder in folders if os.path.isfile(folder / TOKENIZER)), None)
