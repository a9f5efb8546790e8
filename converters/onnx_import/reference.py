"""ONNX Runtime as the reference for an ONNX model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from mil_lower.converters.onnx_import.class_names import Classes
from mil_lower.converters.onnx_import.external_data import DataFiles
from mil_lower.converters.onnx_import.files import read_proto
from mil_lower.converters.onnx_import.mapped_weights import MappedWeights
from mil_lower.converters.onnx_import.repaired_model import with_repaired_phases
from mil_lower.converters.reference import Step, Watch, state_key
from mil_lower.converters.source import Request
from mil_lower.graph.errors import Error, InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array

_REPAIRED = (
    "ONNX Runtime ran a copy of the model with the importer's repair: atan2 in place of PyTorch's exported formula, "
    "and exact zeros from any forward DFT or STFT."
)
_WATCHING_SESSIONS = 4  # Each holds the weights that are not mapped.


class OnnxReference:
    name = "ONNX Runtime"
    notes: Sequence[str]
    independent = True

    def __init__(self, model: Any, graph: Graph, request: Request, classes: Classes, repaired: bool = False) -> None:
        """With `repaired`, it runs a copy of the model that has the importer's repairs of phases."""
        if set(graph.states) != set(request.state):
            raise InvalidError("ONNX Runtime does not know the model's state")
        self.graph, self.request, self.classes = graph, request, classes
        self.notes = [_REPAIRED] if repaired else []
        with _failing_as("ONNX Runtime cannot load the model"):
            proto, file = (model, None) if isinstance(model, onnx.ModelProto) else read_proto(Path(model))
            files = DataFiles(file)
            self._model = with_repaired_phases(proto, files) if repaired else proto
            self._weights = MappedWeights(self._model, files) if file else None
        self._inner = {name for node in self._model.graph.node for name in node.output}
        self._inner -= {value.name for value in self._model.graph.output}
        self._session = self._open(frozenset())
        self._watching: dict[frozenset[str], Any] = {}

    def _open(self, extra: Collection[str]) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy needs the cores in between.
        if self._weights and (folder := self._weights.folder):
            settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        # Protobuf merges messages that are joined, which adds the outputs without changing the caller's model.
        more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in sorted(extra)])
        with _failing_as("ONNX Runtime cannot load the model"):
            data = self._model.SerializeToString() + onnx.ModelProto(graph=more).SerializeToString()
            return onnxruntime.InferenceSession(data, settings, ["CPUExecutionProvider"])

    def _showing(self, names: Collection[str]) -> Any:
        """A session that has these tensors among its outputs."""
        if not (extra := frozenset(self._inner.intersection(names))):
            return self._session
        session = self._watching.pop(extra, None) or self._open(extra)
        self._watching = dict([*self._watching.items(), (extra, session)][-_WATCHING_SESSIONS:])
        return session

    def run(self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None) -> Iterator[Any]:
        session = self._showing(names if watch else ())
        zeros = {name: np.zeros(value.shape, value.dtype) for name, value in self.graph.states.items()}
        outputs, state = [output.name for output in session.get_outputs()], zeros
        weights, fixed = self._weights.feeds if self._weights else {}, self._fixed(session)
        for step in steps:
            state = (state if step.continues else zeros) | dict(step.state)
            feeds = {name: np.asarray(array, order="C") for name, array in {**step.inputs, **state}.items()}
            in_use = self._weights.in_use() if self._weights else nullcontext()
            with in_use, _failing_as("ONNX Runtime cannot run the model on these inputs"):
                found = dict(zip(outputs, session.run(outputs, weights | feeds | fixed), strict=True))
            state = {past: found[present] for past, present in self.request.state.items()}
            for name in names if watch else ():
                if watch and isinstance(found.get(name), np.ndarray) and found[name].dtype != object:
                    watch(name, found[name])
            results = {name: self.classes.as_array(name, found[name]) for name in self.graph.outputs}
            del feeds, found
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


@contextmanager
def _failing_as(failure: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise InvalidError(f"{failure} ({_brief(error)})") from None


def _brief(error: Exception) -> str:
    text = " ".join(str(error).rpartition(" : ")[2].split()).rstrip(".")
    return text if len(text) <= 240 else f"{text[:80]} ... {text[-150:]}"
