"""The weight file. While the program is still being lowered, one thread loads each weight and another writes it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.apple import Var
from mil_lower.apple.internals import BlobWriter, belongs_in_weight_file, export_program
from mil_lower.graph.types import Array
from mil_lower.graph.weights import Weight, flattened
from mil_lower.progress import meter

WEIGHTS_FILE = "weight.bin"
_SAMPLED = 64


class WeightFile:
    """Weights are written in the order in which they are added, and equal ones are stored once."""

    def __init__(self, path: Path, specification_version: int) -> None:
        self.path, self._version = path, specification_version
        self._writer = BlobWriter(path)
        self._loading, self._writing = (ThreadPoolExecutor(1, f"mil-lower-{job}") for job in ("load", "write"))
        self._last: Future[int] | None = None
        self._weights: dict[Var, Weight] = {}
        self._pending: dict[tuple[Weight, Any], Future[int]] = {}  # Offsets, by weight and MIL dtype.
        self._offsets: dict[Hashable, int] = {}  # By content.
        self._unhashed: dict[Hashable, list[tuple[Callable[[], Array], int]]] = {}  # By a sample of the content.

    def add(self, var: Var, weight: Weight) -> None:
        """Starts to write the numbers for which the MIL constant `var` is a stand-in."""
        self._weights[var] = weight
        if (
            belongs_in_weight_file(weight.dtype, weight.shape, self._version)
            and (weight, var.dtype) not in self._pending
        ):
            self._pending[weight, var.dtype] = self._start(weight.load, var.dtype)

    def export(self, program: Any) -> Any:
        """The program as protobuf, once all of its weights are written. Raises what loading a weight raised."""
        offsets: list[Future[int]] = []

        def store(var: Var) -> int | Array | None:
            # An offset is not known until the weight is written, so the exporter is given its place in `offsets`.
            if (weight := self._weights.get(var)) is not None:
                if (weight, var.dtype) not in self._pending:
                    return weight.load()
                offsets.append(self._pending[weight, var.dtype])
            elif isinstance(array := var.val, np.ndarray) and belongs_in_weight_file(
                array.dtype, array.shape, self._version
            ):
                offsets.append(self._start(lambda: array, var.dtype))
            else:
                return None
            return len(offsets) - 1

        proto = export_program(program, self._version, f"@model_path/weights/{WEIGHTS_FILE}", store)
        sizes = {offset: weight.size * weight.dtype.itemsize for (weight, _), offset in self._pending.items()}
        with meter(sum(sizes.values()), "Writing weights") as advance:
            for offset, size in sizes.items():
                offset.result()
                advance(size)
        for function in proto.functions.values():
            for blob in _blobs(function.block_specializations[function.opset]):
                blob.offset = offsets[blob.offset].result()
        return proto

    def close(self) -> None:
        self._loading.shutdown(cancel_futures=True)
        self._writing.shutdown(cancel_futures=True)
        self._writer.close()

    def _start(self, load: Callable[[], Array], mil_dtype: Any) -> Future[int]:
        previous = self._last
        loaded: list[Array] = []  # A future would keep the array after it is written.

        def load_ahead() -> None:
            loaded.append(flattened(load()))
            if previous is not None:
                previous.exception()  # Waits, so that at most two weights are in memory.

        def write() -> int:
            loading.result()
            return self._write(loaded.pop(), mil_dtype, load)

        loading = self._loading.submit(load_ahead)
        self._last = self._writing.submit(write)
        return self._last

    def _write(self, flat: Array, mil_dtype: Any, load: Callable[[], Array]) -> int:
        """Hashing takes as long as writing, so it waits until a second weight looks like an earlier one."""
        sample = (mil_dtype, flat.size, flat[:: flat.size // _SAMPLED | 1].tobytes())
        if (earlier := self._unhashed.get(sample)) is None:
            self._unhashed[sample] = [(load, offset := self._writer.write(flat, mil_dtype))]
            return offset
        self._offsets |= {(mil_dtype, _digest(reload())): offset for reload, offset in earlier}
        earlier.clear()
        if (key := (mil_dtype, _digest(flat))) not in self._offsets:
            self._offsets[key] = self._writer.write(flat, mil_dtype)
        return self._offsets[key]


def _digest(array: Array) -> bytes:
    return hashlib.sha256(flattened(array).view(np.uint8).data).digest()


def _blobs(block: Any) -> Iterator[Any]:
    """The references to the weight file in a block's protobuf."""
    for op in block.operations:
        if op.type.startswith("const"):
            values = [
                *op.attributes.values(),
                *(each.value for given in op.inputs.values() for each in given.arguments),
            ]
            yield from (value.blobFileValue for value in values if value.HasField("blobFileValue"))
        for inner in op.blocks:
            yield from _blobs(inner)
