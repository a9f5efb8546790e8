"""Decodes a program's constants, from the protobuf and from the weight file."""

from __future__ import annotations

import math
import mmap
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.graph.errors import UnsupportedError
from mil_lower.package.program import Blob, Literal
from mil_lower.package.reading import Extent, SavedPackage, damaged
from mil_lower.simulator.tensors import SUB_BYTE_BITS, Array, TensorType, tensor_type, unpack_bits
from mil_lower.simulator.weights import Rows


class Constants:
    """Decodes a package's literals into arrays.

    A weight that needs no decoding is a view of the mapped file. With `keep_mapped=False`, each decoding gives the
    pages that were read so far back to the system.
    """

    def __init__(self, package: SavedPackage, keep_mapped: bool = True) -> None:
        self.package = package
        self._keep_mapped = keep_mapped
        self._files: dict[Path, mmap.mmap] = {}

    def decode(self, literal: Literal, rows: Rows | None = None) -> Any:
        """A read-only array, or a tuple of them for a list. `rows` picks among the first axis."""
        if literal.items is not None:
            return tuple(self.decode(item) for item in literal.items)
        declared = tensor_type(literal.type)
        if declared is None:
            raise UnsupportedError("The simulator has no constants other than tensors and lists of tensors.")
        shape = tuple(dim for dim in declared.shape or () if dim is not None)
        if shape != declared.shape:
            raise damaged(self.package.path, "a constant has no fixed shape")
        try:
            array = self._elements(literal, declared, shape, rows)
        except (ValueError, OverflowError) as error:
            raise damaged(self.package.path, f"a constant does not match its type: {error}") from error
        if declared.name == "fp16":
            array = declared.hold(array)
        if literal.blob is not None and not self._keep_mapped:
            self._mapped(self._extents[literal.blob].path).madvise(mmap.MADV_DONTNEED)
        array.flags.writeable = False
        return array

    def _elements(self, literal: Literal, declared: TensorType, shape: tuple[int, ...], rows: Rows | None) -> Array:
        if literal.blob is not None:
            extent = self._extents[literal.blob]
            flat = np.frombuffer(self._mapped(extent.path), np.uint8, extent.size, extent.start)
        elif isinstance(elements := literal.elements(), bytes):
            flat = np.frombuffer(elements, np.uint8)
        else:
            return _pick(np.array(elements, declared.dtype).reshape(shape), rows)
        if not (bits := SUB_BYTE_BITS.get(declared.name)):
            return _pick(flat.view(declared.dtype).reshape(shape), rows)
        if rows is not None and math.prod(shape[1:]) * bits % 8 == 0:
            picked = flat.reshape(shape[0], -1)[rows]
            flat, shape, rows = picked.ravel(), (len(picked), *shape[1:]), None
        return _pick(unpack_bits(flat, bits, math.prod(shape), signed=declared.dtype.kind == "i").reshape(shape), rows)

    @cached_property
    def _extents(self) -> dict[Blob, Extent]:
        return self.package.check_weights()

    def _mapped(self, path: Path) -> mmap.mmap:
        if path not in self._files:
            try:
                with path.open("rb") as file:
                    self._files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise damaged(self.package.path, f"{path.name} cannot be read ({error.strerror})") from error
        return self._files[path]


def _pick(array: Array, rows: Rows | None) -> Array:
    return array if rows is None else array[rows]
