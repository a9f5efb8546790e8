"""Opening an ONNX model."""

from __future__ import annotations

import copy
import itertools
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from mil_lower.converters.onnx_import.external_data import DataFiles
from mil_lower.converters.onnx_import.formats import other_format
from mil_lower.converters.onnx_import.wire import without_weights
from mil_lower.converters.stored_file import StoredFile
from mil_lower.graph import limits
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError

_FREE_TEXT = ("doc_string", "producer_name", "producer_version")


def open_model(model: onnx.ModelProto | Path) -> tuple[ir.Model, DataFiles]:
    """The model without its large weights, and the files in which they are left."""
    proto, file = read_proto(model) if isinstance(model, Path) else (model, None)
    if not proto.HasField("graph") or not proto.opset_import:
        raise InvalidError("it is not a whole ONNX model: it has no graph or no opset")
    _check_size(proto)
    if file is not None:  # The proto is our own then. Rules infer every type, and these would take a third of the time.
        proto.graph.ClearField("value_info")
    try:
        return ir.serde.deserialize_model(_without_map_types(proto)), DataFiles(file)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidError(f"it is not a valid ONNX model: {cause}") from None


def _without_map_types(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model without the types of its maps, which onnx-ir cannot hold. A map as an input is refused."""

    def maps(values: Iterable[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
        return [v for v in values if v.type.HasField("map_type") or v.type.sequence_type.elem_type.HasField("map_type")]

    if found := maps(proto.graph.input):
        raise UnsupportedError(f"input '{found[0].name}' is a map: export the model for a tensor of features")
    if maps((*proto.graph.output, *proto.graph.value_info)):
        proto = copy.deepcopy(proto)
        for value in maps((*proto.graph.output, *proto.graph.value_info)):
            value.ClearField("type")
    return proto


def read_proto(path: Path) -> tuple[onnx.ModelProto, StoredFile]:
    """The model in a file. A large tensor that the file itself holds is external data at `wire.THIS_FILE`."""
    if not os.path.exists(path):
        is_bare = len(path.parts) == 1 and not path.suffix
        hint = ". A Hugging Face id has the form owner/name" if is_bare else ""
        raise InvalidError(f"there is no such file{hint}")
    try:
        if not path.is_file():
            raise InvalidError("it is not a regular file: give an .onnx file")
        file = StoredFile.of(path)
        if not file.size:
            raise InvalidError("the file is empty: export or download it again")
        try:
            with file.unchanged():
                return _parse_text(path) if path.suffix.lower() == ".onnxtxt" else _parse_binary(file), file
        except InvalidError:
            file.check()
            if other := other_format(path):
                raise InvalidError(f"it is {other}") from None
            raise
    except OSError as error:
        raise InvalidError(f"it cannot be read: {error.strerror}") from None


def _parse_binary(file: StoredFile) -> onnx.ModelProto:
    try:
        with file.path.open("rb") as stream:
            data = without_weights(stream, file.size)
        _strict_model().FromString(data)
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
        if proto.HasField("graph") and proto.opset_import:
            return proto
    except Error:
        raise
    except (DecodeError, ValueError, IndexError) as error:
        if "depth" in str(error).lower():
            limits.check_nesting(limits.MOST_NESTING + 1)
    raise InvalidError("it is not an ONNX model, or it is damaged or cut short: export or download it again")


@cache
def _strict_model() -> Any:
    """A proto3 version of ModelProto, used to check that names are UTF-8.

    ONNX's own class is proto2, whose parser accepts any name and hands a bad one on as bytes.
    """
    file = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    for field in (field for message in file.message_type for field in message.field if field.name in _FREE_TEXT):
        field.type = field.TYPE_BYTES
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(onnx.ModelProto.DESCRIPTOR.full_name))


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InvalidError("it is not UTF-8 text: save it as UTF-8, or name it .onnx if it is binary") from None
    # The parser recurses in C++, where too deep a stack ends the process.
    brackets = re.findall(r"[(){}]", re.sub(r'"(?:\\.|[^"\\])*"|#.*', "", text))
    limits.check_nesting(max(itertools.accumulate(1 if b in "({" else -1 for b in brackets), default=0) - 2)
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise InvalidError(f"it is not valid ONNX text: {' '.join(cause.split())[:500]}") from None


def _check_size(proto: onnx.ModelProto) -> None:
    """Count the nodes as they will be once functions are inlined, since a few nested calls can stand for billions."""
    functions = {(function.domain, function.name, function.overload): function for function in proto.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Any, callers: Iterable[tuple[str, str, str]], depth: int) -> int:
        limits.check_nesting(depth)
        limits.check_nodes(total := len(nodes))
        for node in nodes:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    total += count(attribute.g.node, callers, depth + 1)
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key in callers:
                    raise InvalidError(f"its functions form a cycle: '{node.op_type}' calls itself without limit")
                if key not in counts:
                    counts[key] = count(functions[key].node, [*callers, key], depth + 1)
                total += counts[key]
        limits.check_nodes(total)
        return total

    count(proto.graph.node, [], 0)
