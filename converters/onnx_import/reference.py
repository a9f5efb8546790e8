"""ONNX Runtime as the reference for an ONNX model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from mil_lower.converters.onnx_import.class_names import Classes
from mil_lower.converters.onnx_import.external_data import DataFiles
from mil_lower.converters.onnx_import.repaired_model import with_repaired_phases
from mil_lower.converters.reference import Step, Watch, state_key
from mil_lower.converters.source import Request
from mil_lower.converters.stored_file import StoredFile
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array

_REPAIRED = (
    "ONNX Runtime ran a copy of the model with the importer's repair: atan2 in place of PyTorch's exported formula, "
    "and exact zeros from any forward DFT or STFT."
)


class OnnxReference:
    name = "ONNX Runtime"
    notes: Sequence[str]
    independent = True

    def __init__(self, model: Any, graph: Graph, request: Request, classes: Classes, repaired: bool = False) -> None:
        """With `repaired`, it runs a copy of the model that has the importer's repairs of phases."""
        if set(graph.states) != set(request.state):
            raise InvalidError("ONNX Runtime does not know the model's state")
        self.model = model if isinstance(model, onnx.ModelProto) else Path(model)
        self.graph, self.request, self.classes, self.repaired = graph, request, classes, repaired
        self.notes = [_REPAIRED] if repaired else []
        self.session = self._open(())

    def _open(self, extra: Collection[str]) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.enable_cpu_mem_arena = False
        settings.add_session_config_entry("session.disable_prepacking", "1")
        try:
            model = self.model
            files = DataFiles(StoredFile.of(model) if isinstance(model, Path) else None)
            if isinstance(model, Path) and (extra or self.repaired or model.suffix.lower() == ".onnxtxt"):
                folder = str(model.absolute().parent)
                settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
                model = _load(model)
            if isinstance(model, Path):
                return onnxruntime.InferenceSession(str(model), settings, ["CPUExecutionProvider"])
            if self.repaired:
                model = with_repaired_phases(model, files)
            known = {name for node in model.graph.node for name in node.output} - {v.name for v in model.graph.output}
            # Protobuf merges messages that are joined, which adds the outputs without changing the caller's model.
            more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in extra if name in known])
            data = model.SerializeToString() + onnx.ModelProto(graph=more).SerializeToString()
            return onnxruntime.InferenceSession(data, settings, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no common base.
            raise InvalidError(f"ONNX Runtime cannot load the model ({_brief(error)})") from None

    def run(self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None) -> Iterator[Any]:
        session = self._open(names) if watch else self.session
        zeros = {name: np.zeros(value.shape, value.dtype) for name, value in self.graph.states.items()}
        outputs, state = [output.name for output in session.get_outputs()], zeros
        for step in steps:
            state = (state if step.continues else zeros) | dict(step.state)
            feeds = {name: np.asarray(array, order="C") for name, array in {**step.inputs, **state}.items()}
            try:
                found = dict(zip(outputs, session.run(None, feeds | self._fixed(session)), strict=True))
            except Exception as error:
                raise InvalidError(f"ONNX Runtime cannot run the model on these inputs ({_brief(error)})") from None
            state = {past: found[present] for past, present in self.request.state.items()}
            for name in names if watch else ():
                if watch and isinstance(found.get(name), np.ndarray) and found[name].dtype != object:
                    watch(name, found[name])
            results = {name: self.classes.as_array(name, found[name]) for name in self.graph.outputs}
            yield results | {state_key(k): v for k, v in state.items()}

    def _fixed(self, session: Any) -> dict[str, Array]:
        feeds = {}
        for given in session.get_inputs():
            if given.name in self.request.bindings.fix:
                element = onnx.TensorProto.DataType.Value(given.type.removeprefix("tensor(").rstrip(")").upper())
                array = np.asarray(self.request.bindings.fix[given.name], onnx.helper.tensor_dtype_to_np_dtype(element))
                shape = [size if isinstance(size, int) else 1 for size in given.shape]
                feeds[given.name] = array if array.ndim else np.full(shape, array)
        return feeds


def _load(path: Path) -> onnx.ModelProto:
    if path.suffix.lower() == ".onnxtxt":
        return onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    return onnx.load(path, format="protobuf", load_external_data=False)


def _brief(error: Exception) -> str:
    text = " ".join(str(error).rpartition(" : ")[2].split()).rstrip(".")
    return text if len(text) <= 240 else f"{text[:80]} ... {text[-150:]}"
