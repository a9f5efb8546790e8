"""Decodes a program's constants, from the protobuf and from the weight file."""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mil_lower.apple import MIL_pb2
from mil_lower.graph.errors import UnsupportedError
from mil_lower.package.reading import SavedPackage, damaged
from mil_lower.simulator.tensors import SUB_BYTE_BITS, Array, TensorType, tensor_type, unpack_bits

# A blob's header holds a sentinel, a data type, the size in bytes and the offset of the data.
_HEADER = struct.Struct("<IIQQ")
_SENTINEL = 0xDEADBEEF
_BLOB_TYPES = {
    "float16": 1, "float32": 2, "uint8": 3, "int8": 4, "int16": 6, "uint16": 7, "int4": 8,
    "uint1": 9, "uint2": 10, "uint4": 11, "uint3": 12, "uint6": 13, "int32": 14, "uint32": 15,
}  # fmt: skip

_DECODED: WeakKeyDictionary[SavedPackage, dict[Hashable, Any]] = WeakKeyDictionary()


class Constants:
    """A package's constants. All readers of one SavedPackage share `decoded`, so its functions share their weights."""

    def __init__(self, package: SavedPackage) -> None:
        self.package = package
        self.decoded = _DECODED.setdefault(package, {})
        self._files: dict[str, mmap.mmap] = {}

    def shared(self, value: MIL_pb2.Value) -> Any:
        key = value.SerializeToString()
        if key not in self.decoded:
            self.decoded[key] = self.decode(value)
        return self.decoded[key]

    def decode(self, value: MIL_pb2.Value) -> Any:
        """A read-only array, or a tuple of them for a list."""
        if value.immediateValue.HasField("list"):
            return tuple(self.decode(item) for item in value.immediateValue.list.values)
        declared = tensor_type(value.type)
        if declared is None:
            raise UnsupportedError(f"The simulator has no constants of {value.type.WhichOneof('type')}.")
        shape = tuple(dim for dim in declared.shape or () if dim is not None)
        if shape != declared.shape:
            raise damaged(self.package.path, "a constant has no fixed shape")
        try:
            array = self._elements(value, declared, math.prod(shape)).reshape(shape)
        except (ValueError, OverflowError) as error:
            raise damaged(self.package.path, f"a constant does not match its type: {error}") from error
        array = array.astype(declared.held_as, copy=False)
        array.flags.writeable = False
        return array

    def _elements(self, value: MIL_pb2.Value, declared: TensorType, count: int) -> Array:
        if value.HasField("blobFileValue"):
            raw = self._blob(value.blobFileValue.fileName, value.blobFileValue.offset, declared)
        else:
            tensor = value.immediateValue.tensor
            field = tensor.WhichOneof("value")
            if field != "bytes":
                return np.array(list(getattr(tensor, field).values) if field else [], declared.dtype)
            raw = np.frombuffer(tensor.bytes.values, np.uint8)
        if declared.name in SUB_BYTE_BITS:
            return unpack_bits(raw, SUB_BYTE_BITS[declared.name], count, signed=declared.dtype.kind == "i")
        return raw.view(declared.dtype)

    def _blob(self, name: str, offset: int, declared: TensorType) -> Array:
        file, short = self._file(name), name.removeprefix("@model_path/")
        if offset + _HEADER.size > len(file):
            raise damaged(self.package.path, f"{short} is cut short: it ends before the weight at byte {offset}")
        sentinel, blob_type, size, start = _HEADER.unpack_from(file, offset)
        if sentinel != _SENTINEL or blob_type != _BLOB_TYPES.get(declared.name):
            raise damaged(self.package.path, f"{short} has no {declared.name} weight at byte {offset}")
        if start + size > len(file):
            raise damaged(
                self.package.path, f"{short} is cut short: it has {len(file)} bytes of {start + size} or more"
            )
        return np.frombuffer(file, np.uint8, size, start)

    def _file(self, name: str) -> mmap.mmap:
        if name not in self._files:
            path = self.package.weight_file(name)
            if not path.is_file() or path.stat().st_size == 0:
                raise damaged(self.package.path, f"its weight file {path.name} is missing or empty")
            try:
                with path.open("rb") as file:
                    self._files[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise damaged(self.package.path, f"{path.name} cannot be read ({error.strerror})") from error
        return self._files[name]
