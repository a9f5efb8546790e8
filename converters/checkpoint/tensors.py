"""A checkpoint's safetensors, as constants that are read only when their numbers are needed."""

from __future__ import annotations

import json
import math
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mil_lower.converters.checkpoint.files import INDEX, WEIGHTS, Files
from mil_lower.converters.onnx_import.formats import other_format
from mil_lower.converters.stored_file import StoredFile
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.graph.weights import Weight

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Entry(NamedTuple):
    """Where a tensor lies, and what it is."""

    file: StoredFile
    offset: int
    length: int
    dtype: str
    shape: tuple[int, ...]

    def load(self) -> Array:
        return self.load_range(0, math.prod(self.shape)).reshape(self.shape)

    def load_range(self, start: int, stop: int) -> Array:
        size = np.dtype(FLOATS[self.dtype]).itemsize
        stored: Array = self.file.read(self.offset + start * size, (stop - start) * size).view(FLOATS[self.dtype])
        return stored.astype(FLOAT32, copy=False)

    @property
    def weight(self) -> Weight:
        """As float32, which holds each of `FLOATS` exactly."""
        return Weight(FLOAT32, self.shape, self, self.load, load_range=self.load_range)


class Tensors:
    """The tensors of all shards by name, and the layers that they are the weights of."""

    def __init__(self, files: Files, tied: bool) -> None:
        self._entries = {full_name(name): entry for name, entry in read_entries(files).items()}
        self._unread = dict.fromkeys(self._entries)
        self._constants: dict[Weight, Value] = {}
        # A tied checkpoint may hold its one matrix under either name. If it has both, equal ones are stored once.
        for one, other in permutations((f"{EMBEDDING}.weight", f"{HEAD}.weight")):
            if tied and one in self._entries:
                self._entries.setdefault(other, self._entries[one])

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def unread(self) -> list[str]:
        return list(self._unread)

    def weight(self, name: str) -> Weight:
        if name not in self._entries:
            raise InvalidError(f"tensor '{name}' is missing, and config.json describes a model that needs it")
        if (entry := self._entries[name]).dtype not in FLOATS:
            raise UnsupportedError(f"tensor '{name}' is {entry.dtype}: use a checkpoint in bf16, fp16 or fp32")
        return entry.weight

    def read(self, name: str, *shape: int) -> Value:
        if (weight := self.weight(name)).shape != shape:
            raise InvalidError(f"tensor '{name}' has shape {list(weight.shape)}, but config.json implies {list(shape)}")
        self._unread.pop(name, None)
        return self.constant(weight, name)

    def constant(self, weight: Weight, name: str) -> Value:
        if weight not in self._constants:
            self._constants[weight] = constant(weight)
            self._constants[weight].name = name
        return self._constants[weight]

    def look_up(self, layer: str, ids: Value, *shape: int) -> Value:
        return ops.take(self.read(f"{layer}.weight", *shape), ids, wraps=False)

    def project(self, layer: str, x: Value, width: int) -> Value:
        return ops.linear(x, self.read(f"{layer}.weight", width, x.shape[-1]))


def full_name(name: str) -> str:
    """A model that is saved without its head leaves out the first word."""
    return f"model.{name}" if name.partition(".")[0] in ("embed_tokens", "layers", "norm") else name


def read_entries(files: Files) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for shard in [StoredFile.of(path) for path in shard_paths(files.stored)]:
        for name, entry in read_header(shard).items():
            if (other := entries.setdefault(name, entry)) is not entry:
                raise InvalidError(f"tensor '{name}' is in both {other.file.path.name} and {shard.path.name}")
    return entries


def read_header(shard: StoredFile) -> dict[str, Entry]:
    """The file is the length of a JSON header in 8 bytes, that header, and then the data that it describes."""
    with shard.unchanged():
        _check_layout(shard.path)
    length = int.from_bytes(shard.read(0, 8).tobytes(), "little")
    header = json.loads(shard.read(8, length).tobytes())
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in sorted(header.items()):
        start, end = fields["data_offsets"]
        entries[name] = Entry(shard, 8 + length + start, end - start, fields["dtype"], tuple(fields["shape"]))
    return entries


def _check_layout(path: Path) -> None:
    """Opening a file makes safetensors check its header against its size. It does not tell where the tensors lie."""
    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        if other := other_format(path):
            raise InvalidError(f"{path.name} is {other}") from None
        raise InvalidError(f"{path.name} is damaged or cut short ({error}): download it again") from None


def shard_paths(files: Files) -> list[Path]:
    # As in transformers, a single file wins over an index.
    index = None if (files.folder / WEIGHTS).is_file() else files.read_json(INDEX)
    names = [WEIGHTS]
    if index is not None:
        places = index.get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise InvalidError(f"{INDEX} needs a 'weight_map' from tensor names to file names")
        names = sorted(set(places.values()))
        if odd := [name for name in names if Path(name).name != name or not name.endswith(".safetensors")]:
            raise InvalidError(f"{INDEX} names '{odd[0]}', which is not a .safetensors file beside it")
    files.fetch(names)
    missing = [name for name in names if not (files.folder / name).is_file()]
    if missing and index is not None:
        raise InvalidError(f"{INDEX} lists shards that are missing: {', '.join(missing)}")
    if missing:
        pickles = sorted(path.name for path in files.folder.iterdir() if path.suffix in _PICKLES)
        found = f"{pickles[0]} is a pickle file, and those" if pickles else "Pickle files such as pytorch_model.bin"
        raise InvalidError(
            f"it has neither {WEIGHTS} nor {INDEX}. {found} can run code, so they are never loaded: "
            f"save the model as safetensors{files.onnx_hint()}"
        )
    return [files.folder / name for name in names]
