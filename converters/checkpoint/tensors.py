"""A checkpoint's safetensors, as constants that are read only when their numbers are needed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  # Teaches NumPy, and so safetensors, the name bfloat16.
from safetensors import SafetensorError, safe_open

from mil_lower.converters.checkpoint.files import INDEX, WEIGHTS, Files
from mil_lower.converters.onnx_import.formats import other_format
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.graph.weights import Weight

_DTYPES = ("BF16", "F16", "F32")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class _Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    def __init__(self, files: Files) -> None:
        self._entries: dict[str, _Entry] = {}
        self._constants: dict[str, Value] = {}
        for path in _shards(files):
            with _opened(path) as shard:
                for name in shard.keys():  # noqa: SIM118  # It is not a dict.
                    if name in self._entries:
                        raise InvalidError(
                            f"tensor '{name}' is in both {self._entries[name].path.name} and {path.name}"
                        )
                    view = shard.get_slice(name)
                    self._entries[name] = _Entry(path.absolute(), view.get_dtype(), tuple(view.get_shape()))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def unread(self) -> list[str]:
        return [name for name in self._entries if name not in self._constants]

    def read(self, name: str, *shape: int) -> Value:
        """The tensor as float32, which holds each stored dtype exactly."""
        if name not in self._entries:
            raise InvalidError(f"tensor '{name}' is missing, and config.json describes a model that needs it")
        entry = self._entries[name]
        if entry.dtype not in _DTYPES:
            raise UnsupportedError(f"tensor '{name}' is {entry.dtype}: use a checkpoint in bf16, fp16 or fp32")
        if entry.shape != shape:
            raise InvalidError(f"tensor '{name}' has shape {list(entry.shape)}, but config.json implies {list(shape)}")

        def load() -> Array:
            # Opened afresh each time: the pages of a file that stayed mapped would count as our memory.
            with _opened(entry.path) as shard:
                array: Array = shard.get_tensor(name)
            return array.astype(FLOAT32, copy=False)

        if name not in self._constants:
            self._constants[name] = constant(Weight(FLOAT32, shape, (entry.path, name), load))
            self._constants[name].name = name
        return self._constants[name]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as shard:
            yield shard
    except SafetensorError as error:
        if other := other_format(path):
            raise InvalidError(f"{path.name} is {other}") from None
        raise InvalidError(f"{path.name} is damaged or cut short ({error}): download it again") from None


def _shards(files: Files) -> list[Path]:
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
