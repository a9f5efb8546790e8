"""Putting a package on disk."""

from __future__ import annotations

import errno
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mil_lower.apple import Model_pb2
from mil_lower.checks import broken_rules
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.package.reading import TOKENIZER_ITEM, SavedPackage
from mil_lower.package.stages import as_pipeline
from mil_lower.package.targets import SPECIFICATION_VERSIONS
from mil_lower.saving.weights import WEIGHTS_FILE, WeightFile

_AUTHOR = "com.apple.CoreML"
_MODEL, _WEIGHTS = f"{_AUTHOR}/model.mlmodel", f"{_AUTHOR}/weights"
_ITEMS = {_MODEL: "CoreML Model Specification", _WEIGHTS: "CoreML Model Weights"}  # By their paths, author/name.


@contextmanager
def weight_file(folder: Path, ios: int) -> Iterator[WeightFile]:
    """Starts a package in an empty folder. Lower the program and call `write_package` inside this block."""
    (home := folder / "Data" / _AUTHOR / "weights").mkdir(parents=True)
    with closing(WeightFile(home / WEIGHTS_FILE, SPECIFICATION_VERSIONS[ios])) as weights:
        yield weights


def write_package(
    folder: Path,
    program: Any,
    weights: WeightFile,
    description: Any,
    ios: int,
    tokenizer_files: Mapping[str, bytes] | None = None,
    detects: Sequence[str] = (),
) -> SavedPackage:
    """Finishes the package, as a detector if it `detects` some classes. One that would not load is refused."""
    data = folder / "Data" / _AUTHOR
    spec = Model_pb2.Model(specificationVersion=SPECIFICATION_VERSIONS[ios], description=description)
    try:
        spec.mlProgram.CopyFrom(weights.export(program))
    except (RuntimeError, ValueError):
        _require_room(weights.path)
        raise
    weights.close()
    spec = as_pipeline(spec, detects) if detects else spec
    package = SavedPackage(folder, spec, data / "weights")
    try:
        package.check_weights()
    except InvalidError:
        _require_room(weights.path)
        raise OSError(errno.ENOSPC, "the weights were cut short") from None
    if findings := broken_rules(package.program, weights.path.stat().st_size):
        listed = "".join(f"\n  {f.source}: {f.message} (rule {f.rule})" for f in findings[:10])
        raise UnsupportedError(f"Core ML would not load the result:{listed}")
    (data / "model.mlmodel").write_bytes(spec.SerializeToString(deterministic=True))
    items = dict(_ITEMS)
    if tokenizer_files:
        items[TOKENIZER_ITEM] = "Tokenizer, chat template and generation settings"
        for name, content in tokenizer_files.items():
            (file := folder / "Data" / TOKENIZER_ITEM / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    _write_index(folder, items)
    return package


def _write_index(folder: Path, items: Mapping[str, str]) -> None:
    """coremltools' ModelPackage would copy the weights, and make up new identifiers on every run."""
    keys = {path: str(uuid.uuid5(uuid.NAMESPACE_URL, path)).upper() for path in items}
    entries = {
        keys[path]: {"author": Path(path).parent.name, "description": text, "name": Path(path).name, "path": path}
        for path, text in items.items()
    }
    index = {"fileFormatVersion": "1.0.0", "itemInfoEntries": entries, "rootModelIdentifier": keys[_MODEL]}
    (folder / "Manifest.json").write_text(json.dumps(index, indent=4) + "\n", encoding="utf-8")


def _require_room(path: Path) -> None:
    """coremltools' blob writer hides why a write failed, or that it did. One more write brings out the OSError."""
    with path.open("ab") as file:
        file.write(bytes(2**16))
