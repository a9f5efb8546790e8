"""Reading an ONNX file's protobuf without its weights.

Protobuf libraries parse a message whole. This copies it field by field instead, and turns each large tensor's data
into a reference to where it lies in the file.
"""

from __future__ import annotations

import mmap

import onnx

from mil_lower.graph import limits

THIS_FILE = ":self:"  # The external-data location of such a reference.
_LARGE = 4096

# The fields that lead from each kind of message to tensors, by their numbers in onnx.proto.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
    "tensor": {},
}
_NODE, _RAW_DATA = 1, 9


def without_weights(file: mmap.mmap) -> bytes:
    """The serialized model. Raises ValueError or IndexError if the file is not well-formed protobuf."""
    return _copy(file, 0, len(file), "model")


def _copy(file: mmap.mmap, at: int, end: int, kind: str) -> bytes:
    parts, nodes = [], 0
    while at < end:
        start = at
        tag, at = _read_varint(file, at)
        number, wire_type, length = tag >> 3, tag & 7, 0
        if wire_type in (0, 2):
            value, at = _read_varint(file, at)
            length = value if wire_type == 2 else 0
        elif wire_type in (1, 5):
            length = 8 if wire_type == 1 else 4
        else:
            raise ValueError("unknown wire type")
        if at + length > end:
            raise ValueError("a field runs past the end")
        if (kind, number) == ("graph", _NODE):
            limits.check_nodes(nodes := nodes + 1)
        if length > _LARGE and number in _ROUTES[kind]:
            inner = _copy(file, at, at + length, _ROUTES[kind][number])
            parts += [_varint(tag), _varint(len(inner)), inner]
        elif length > _LARGE and (kind, number) == ("tensor", _RAW_DATA):
            place = {"location": THIS_FILE, "offset": str(at), "length": str(length)}
            entries = [onnx.StringStringEntryProto(key=key, value=text) for key, text in place.items()]
            # Last, so that it overrides a data_location that the file spells out.
            rest = _copy(file, at + length, end, kind)
            reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL, external_data=entries)
            return b"".join([*parts, rest, reference.SerializeToString()])
        else:
            parts.append(file[start : at + length])
        at += length
    return b"".join(parts)


def _read_varint(file: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (file[at + index] & 0x7F) << 7 * index
        if file[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("an integer is too long")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
