"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mil_lower.graph.errors import InvalidError

CONFIG, GENERATION_CONFIG, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
MODULES = "modules.json"  # Of sentence-transformers.
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # Of peft.

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".onnx", ".onnxtxt", ".mlpackage", ".mlmodel", ".safetensors", ".json", ".bin", ".pt", ".pth", ".npz")


def is_hub_id(text: str) -> bool:
    """Whether `text` reads as owner/name, and not as a path."""
    return bool(_HUB_ID.fullmatch(text)) and not text.lower().endswith(_FILE_SUFFIXES) and not os.path.exists(text)


def is_checkpoint(model: object) -> bool:
    if isinstance(model, str) and is_hub_id(model):
        return True
    if not isinstance(model, str | Path):
        return False
    path = Path(model)
    return os.path.isdir(path) or (
        os.path.isfile(path) and (path.name in (CONFIG, INDEX, ADAPTER_CONFIG) or path.suffix == ".safetensors")
    )


@dataclass(frozen=True)
class Files:
    folder: Path
    hub_id: str | None = None  # If files that the folder lacks can be downloaded into it.
    head: str = ""  # If an adapter says which class was tuned, the end of its name.

    @classmethod
    def of(cls, model: str | Path) -> Files:
        if isinstance(model, str) and is_hub_id(model):
            return cls.on_hub(model)
        path = Path(model)
        if path.is_file() and path.name not in (CONFIG, WEIGHTS, INDEX, ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            raise InvalidError(f"a checkpoint is a folder with {CONFIG} and {WEIGHTS}, or its shards: give the folder")
        return cls(path if path.is_dir() else path.parent)

    @classmethod
    def on_hub(cls, hub_id: str, revision: str | None = None) -> Files:
        """Downloads only the settings, so that a model can be refused before its weights arrive."""
        return cls(download(hub_id, revision, [CONFIG, GENERATION_CONFIG, INDEX, MODULES, ADAPTER_CONFIG]), hub_id)

    @property
    def stored(self) -> Files:
        """Where the weights lie."""
        return self

    def fetch(self, names: list[str]) -> None:
        """Download those of these files that the repository has. A name may be a pattern."""
        if self.hub_id and names:
            download(self.hub_id, self.folder.name, names)

    def onnx_hint(self) -> str:
        """A sentence to add to an error, if the folder is not a checkpoint but holds an ONNX model."""
        found = sorted(self.folder.glob("*.onnx")) or sorted(self.folder.glob("onnx/*.onnx"))
        return f". To convert the ONNX model in it, name that file: {found[0]}" if found else ""

    def read_json(self, name: str) -> dict[str, Any] | None:
        return parse_json((self.folder / name).read_bytes(), name) if (self.folder / name).is_file() else None


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    try:
        found = json.loads(data)
    except ValueError as error:
        raise InvalidError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise InvalidError(f"{name} must hold a JSON object")
    return found


class _LateBar(tqdm):  # type: ignore[misc]
    """Shows only on a terminal, and only once a download has taken a while."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1, "leave": False, "disable": None})


def download(hub_id: str, revision: str | None, names: list[str]) -> Path:
    """The cache folder that holds those of the named files that the repository has."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        if revision:  # A commit never changes, so what the cache holds of it is enough.
            cached = [try_to_load_from_cache(hub_id, name, revision=revision) for name in names]
            if all(isinstance(path, str) for path in cached):
                return Path(str(cached[0])).parent
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=names, tqdm_class=_LateBar))
    except Exception as error:  # Its HTTP client's errors share no base, and the client changes between versions.
        reason = " ".join(str(error).split())
        raise InvalidError(
            f"there is no such file or folder, and '{hub_id}' could not be fetched from Hugging Face. "
            f"Check the name, and run `hf auth login` if the model is gated. ({reason})"
        ) from error
