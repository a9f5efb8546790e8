"""Running a model in ONNX Runtime without holding its weights in memory.

A session keeps all of a model's initializers. So the large ones become inputs, and are fed as views of the mapped file.
"""

from __future__ import annotations

import mmap
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import onnx
import onnx_ir as ir

from mil_lower.converters.onnx_import.external_data import DataFiles
from mil_lower.converters.stored_file import StoredFile
from mil_lower.graph.types import DTYPES, Array

_LARGE_BYTES = 1 << 16
_RESIDENT_BYTES = 32 << 20  # The pages of a model of up to this size are left in memory between runs.
_RUNTIME_DOMAIN = "com.microsoft"
_RELEASE_SECONDS = 0.004  # In this time a session reads some tens of MB.


class MappedWeights:
    """Takes the large initializers out of `model`, which was read without its weights. `feeds` stands for them.

    What cannot be fed is left for ONNX Runtime to read, from files under `folder`.
    """

    def __init__(self, model: onnx.ModelProto, files: DataFiles) -> None:
        self.feeds: dict[str, Array] = {}
        self._files = files
        self._maps: dict[StoredFile, mmap.mmap] = {}
        self._feed_initializers(model.graph)
        self.folder = self._locate_the_rest(model)
        _fuse_transposes(model, self.feeds)

    def _feed_initializers(self, graph: onnx.GraphProto) -> None:
        inputs = {value.name for value in graph.input}
        for index, proto in reversed(list(enumerate(graph.initializer))):
            tensor = _external(proto)
            if tensor is not None and tensor.nbytes >= _LARGE_BYTES and tensor.dtype.numpy() in DTYPES:
                mapped = self._map(self._files.holding(tensor))
                self.feeds[proto.name] = np.ndarray(tuple(proto.dims), tensor.dtype.numpy(), mapped, tensor.offset or 0)
                if proto.name not in inputs:
                    graph.input.append(onnx.helper.make_tensor_value_info(proto.name, proto.data_type, proto.dims))
                del graph.initializer[index]

    def _locate_the_rest(self, model: onnx.ModelProto) -> str:
        """Puts small tensors into the model, and gives the others their real paths: ONNX Runtime follows no links."""
        paths = []
        nodes = [node for holder in (model.graph, *model.functions) for node in holder.node]
        for proto in (*model.graph.initializer, *_tensors(nodes)):
            if (tensor := _external(proto)) is not None:
                file = self._files.holding(tensor)
                if tensor.nbytes >= _LARGE_BYTES:
                    paths += [(entry, file.path.resolve()) for entry in proto.external_data if entry.key == "location"]
                else:
                    proto.raw_data = file.read(tensor.offset or 0, tensor.nbytes).tobytes()
                    proto.ClearField("external_data")
                    proto.ClearField("data_location")
        folder = os.path.commonpath([path.parent for _, path in paths]) if paths else ""
        for entry, path in paths:
            entry.value = str(path.relative_to(folder))
        return folder

    def _map(self, file: StoredFile) -> mmap.mmap:
        if file not in self._maps:
            with file.unchanged(), file.path.open("rb") as stream:
                self._maps[file] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return self._maps[file]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds a run. The pages that it has read are handed back to the system as it goes."""
        with ExitStack() as stack:
            for file in self._maps:
                stack.enter_context(file.unchanged())
            if sum(map(len, self._maps.values())) > _RESIDENT_BYTES:
                done = threading.Event()
                releasing = threading.Thread(target=self._release_until, args=[done], name="mil-lower-release")
                releasing.start()
                stack.callback(releasing.join)
                stack.callback(done.set)
            yield

    def _release_until(self, done: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(_RELEASE_SECONDS)
            for mapped in self._maps.values():
                mapped.madvise(mmap.MADV_DONTNEED)


def _external(proto: onnx.TensorProto) -> ir.ExternalTensor | None:
    tensor = ir.serde.deserialize_tensor(proto) if proto.data_location == onnx.TensorProto.EXTERNAL else None
    return tensor if isinstance(tensor, ir.ExternalTensor) else None


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """The tensors among the nodes' attributes, and in their subgraphs."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from attribute.g.initializer
            yield from _tensors(attribute.g.node)


def _fuse_transposes(model: onnx.ModelProto, weights: dict[str, Array]) -> None:
    """Lets a MatMul read its weight transposed, as ONNX Runtime's own optimizer does. The products are the same.

    A language model's head is often the transpose of its embeddings, which would be copied in every run.
    """
    nodes = model.graph.node
    transposes = {
        node.output[0]: index
        for index, node in enumerate(nodes)
        if (node.domain, node.op_type) == ("", "Transpose")
        and (weight := weights.get(node.input[0])) is not None
        and (weight.dtype, weight.ndim) == (np.float32, 2)
        and all(attribute.ints == [1, 0] for attribute in node.attribute)
    }
    if not transposes:
        return
    reads, spared = Counter(_reads(model.graph)), []
    for node in nodes:
        if (node.domain, node.op_type) == ("", "MatMul") and node.input[1] in transposes and reads[node.input[1]] == 1:
            spared.append(index := transposes[node.input[1]])
            node.domain, node.op_type, node.input[1] = _RUNTIME_DOMAIN, "FusedMatMul", nodes[index].input[0]
            node.attribute.append(onnx.helper.make_attribute("transB", 1))
    for index in sorted(spared, reverse=True):
        del nodes[index]
    if all(opset.domain != _RUNTIME_DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=_RUNTIME_DOMAIN, version=1)


def _reads(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _reads(attribute.g)
