"""An ONNX model as a graph."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from mil_lower.converters.graph_file import GraphNotes
from mil_lower.converters.onnx_import.branches import settle
from mil_lower.converters.onnx_import.class_names import Classes, number_classes
from mil_lower.converters.onnx_import.driver import Importer, Scope
from mil_lower.converters.onnx_import.files import open_model
from mil_lower.converters.onnx_import.overlap import recognize_overlap_add
from mil_lower.converters.onnx_import.presets import read_presets
from mil_lower.converters.onnx_import.tensors import dtype_of
from mil_lower.converters.refusals import MISSING
from mil_lower.converters.source import Presets
from mil_lower.graph import dims, limits
from mil_lower.graph.binding import Bindings, open_dims
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import DType

OLDEST_OPSET, NEWEST_OPSET = 7, 29


@dataclass
class Imported:
    graph: Graph  # It lacks some outputs if anything is unsupported.
    unsupported: list[str]  # A line for each reason, with the nodes that it applies to.
    repairs: list[str]  # A line for each kind of repair.
    has_atan2: bool  # Whether a formula was replaced by atan2, which changes results.
    classes: Classes
    presets: Presets
    # An error that stopped the import early. It is held back if open dims or unsupported nodes may have caused it.
    fault: InvalidError | None = None


def import_model(source: onnx.ModelProto | Path, bindings: Bindings, verifying: bool = False) -> Imported:
    """Dims that `bindings` leaves open stay unbounded symbols."""
    model, files = open_model(source)
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in model.opset_imports.items()}
    if opsets.get("", NEWEST_OPSET) > NEWEST_OPSET:
        raise UnsupportedError(f"it uses opset {opsets['']}: export it for opset {NEWEST_OPSET} or older")
    if not all(0 <= version < 2**31 for version in opsets.values()):
        raise InvalidError(f"its opsets are not valid: {opsets}")
    notes = GraphNotes.read(model.metadata_props)

    # Old exporters list their weights as inputs too.
    inputs = {value.name or "": value for value in model.graph.inputs if value.const_value is None}
    declared = {name: _declared(value, notes) for name, value in inputs.items()}
    graph = Graph(model.graph.name or "main")
    values, _ = bindings.declare(graph, {name: type for name, type in declared.items() if name not in notes.states})
    for name in notes.states:
        if name not in declared:
            raise InvalidError(f"its metadata names a state '{name}' that is not an input")
        values[name] = graph.state(name, declared[name][0], declared[name][1] or ())

    limits.check_tensors((), values.values())

    classes, importer = number_classes(model.graph), Importer(model, files, verifying)
    results, fault = [], None
    try:
        results = importer.run(model.graph, Scope({inputs[name]: v for name, v in values.items()}, opsets, {}))
    except InvalidError as error:
        if not importer.refusals and not open_dims(graph):  # Otherwise those may be the cause, and are reported first.
            raise
        fault = error
    updated = {output: state for state, output in notes.states.items()}
    for value, result in zip(model.graph.outputs, results, strict=False):
        name = value.name or ""
        (result,) = importer.refusals.attempt(Origin("output", name), 1, lambda item: [settle(item)], result)
        if result is MISSING:
            continue
        if not isinstance(result, Value):
            raise UnsupportedError(f"output '{name}' is a sequence or an optional, which Core ML cannot carry")
        if name in updated:
            graph.update(updated[name], result)
        elif name not in graph.outputs:
            graph.output(name, result)
    if not importer.refusals and not fault:
        graph = recognize_overlap_add(graph, importer.repairs)
    has_atan2, presets = bool(importer.phases.formulas), read_presets(model, graph, classes)
    return Imported(graph, importer.refusals.lines(), importer.repairs.lines(), has_atan2, classes, presets, fault)


def _declared(value: ir.Value, notes: GraphNotes) -> tuple[DType, Shape | None]:
    with located(Origin("input", value.name or "")):
        # An optional input becomes a required one.
        type = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        if not isinstance(type, ir.TensorType):
            raise UnsupportedError("it is not a tensor, and Core ML carries nothing else")
        dtype = dtype_of(type.dtype)
    if value.shape is None:
        return dtype, None
    shape = []
    for axis, size in enumerate(value.shape):
        name = None if isinstance(size, int) else size.value
        if isinstance(size, int) and size >= 0:
            shape.append(size)
        elif name in (None, "", "?", "-1", "None"):  # Placeholders that say nothing of which dims are equal.
            shape.append(dims.dim(f"{value.name}_dim{axis}"))
        else:
            shape.append(notes.dim(str(name)))
    return dtype, tuple(shape)
