"""Opening an ONNX model."""

from __future__ import annotations

import mmap
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from mil_lower.converters.onnx_import.wire import without_weights
from mil_lower.graph.errors import InvalidError


def open_model(model: onnx.ModelProto | Path) -> ir.Model:
    """The model, with large weights left in their files."""
    proto = _parse(model) if isinstance(model, Path) else model
    if not proto.HasField("graph") or not proto.opset_import:
        raise InvalidError("it is not an ONNX model: it has no graph or no opset")
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidError(f"it is not a valid ONNX model: {cause}") from None


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.suffix.lower() == ".onnxtxt":
            return onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return onnx.ModelProto.FromString(without_weights(mapped))
    except OSError as error:
        raise InvalidError(f"it cannot be read: {error.strerror}") from None
    except onnx.parser.ParseError as error:
        raise InvalidError(f"it is not valid ONNX text: {error}") from None
    except (DecodeError, ValueError, IndexError):
        raise InvalidError("it is not an ONNX model, or it is cut short") from None
