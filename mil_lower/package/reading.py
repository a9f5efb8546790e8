"""Opens a saved .mlpackage without changing it."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

from mil_lower.apple import MIL_pb2, Model_pb2
from mil_lower.graph.errors import InvalidError, about
from mil_lower.package.manifest import Manifest

_BLOB_HEADER = struct.Struct("<IIQQ")  # A sentinel, the data type, the size in bytes and the offset of the data.
_SENTINEL = 0xDEADBEEF


@dataclass(frozen=True, eq=False)
class SavedPackage:
    """An ML program on disk. `weights_dir` need not exist if the program has no large constant."""

    path: Path
    spec: Model_pb2.Model = field(repr=False)
    weights_dir: Path

    def weight_file(self, name: str) -> Path:
        """The file that the program calls `name`, such as "@model_path/weights/weight.bin"."""
        return _inside(self.path, self.weights_dir.parent / name.removeprefix("@model_path/"))

    def check_weights(self) -> None:
        """Raises unless the weight files hold every blob that the program refers to."""
        offsets: dict[str, set[int]] = {}
        for op in operations(self.spec):
            for value in _literals(op):
                if value.HasField("blobFileValue"):
                    offsets.setdefault(value.blobFileValue.fileName, set()).add(value.blobFileValue.offset)
        for name, places in offsets.items():
            if not (path := self.weight_file(name)).is_file():
                raise damaged(self.path, f"its weight file {path.name} is missing")
            length = path.stat().st_size
            with path.open("rb") as file:
                for offset in sorted(places):
                    header = os.pread(file.fileno(), _BLOB_HEADER.size, min(offset, length))
                    sentinel, _, size, start = _BLOB_HEADER.unpack(header.ljust(_BLOB_HEADER.size, b"\xff"))
                    if sentinel != _SENTINEL or start + size > length:
                        raise damaged(self.path, f"{path.name} is cut short, or lacks the weight at byte {offset}")


def operations(spec: Model_pb2.Model) -> Iterator[MIL_pb2.Operation]:
    """Every op of every function, with those inside branches and loops."""

    def walk(block: MIL_pb2.Block) -> Iterator[MIL_pb2.Operation]:
        for op in block.operations:
            yield op
            for inner in op.blocks:
                yield from walk(inner)

    for _, function in sorted(spec.mlProgram.functions.items()):
        yield from walk(function.block_specializations.get(function.opset, MIL_pb2.Block()))


def _literals(op: MIL_pb2.Operation) -> Iterator[MIL_pb2.Value]:
    yield from op.attributes.values()
    if op.type.startswith("constexpr_"):
        yield from (bound.value for argument in op.inputs.values() for bound in argument.arguments)


def read_package(path: str | os.PathLike[str]) -> SavedPackage:
    """Reads the program of the package at `path`. Weights stay on disk."""
    package = Path(path)
    if not os.path.exists(package):
        raise InvalidError(f"{package} does not exist. Give the path of an .mlpackage folder.")
    if not (package / "Manifest.json").is_file():
        raise InvalidError(f"{package} has no Manifest.json, so it is not a package. Give an .mlpackage folder.")

    model_file = _model_file(package)
    try:
        if model_file.exists() and not model_file.is_file():
            raise damaged(package, f"{model_file.name} is not a file")
        spec = Model_pb2.Model.FromString(model_file.read_bytes())
    except OSError as error:
        raise damaged(package, f"{model_file.name} cannot be read ({error.strerror})") from error
    except DecodeError as error:
        raise damaged(package, f"{model_file.name} is cut short or is not a Core ML model") from error

    kind = spec.WhichOneof("Type")
    if kind is None:
        raise damaged(package, f"{model_file.name} holds no model")
    if kind != "mlProgram":
        raise InvalidError(f'{package} holds a {kind}, not an ML program. Convert it with convert_to="mlprogram".')
    with about(package):
        Manifest.of(spec)
    return SavedPackage(package, spec, model_file.parent / "weights")


def damaged(package: Path, cause: str) -> InvalidError:
    return InvalidError(f"{package} is damaged: {cause}. Copy or convert it again.")


def _model_file(package: Path) -> Path:
    manifest_file = _inside(package, package / "Manifest.json")
    try:
        manifest = json.loads(manifest_file.read_bytes())
        model_file: Path = package / "Data" / manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(package, f"Manifest.json cannot be read ({error})") from error
    except (KeyError, TypeError) as error:
        raise damaged(package, "Manifest.json names no root model") from error
    return _inside(package, model_file)


def _inside(package: Path, file: Path) -> Path:
    try:
        resolved = file.resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise damaged(package, f"{str(file)!r} is not a usable path") from error
    if not resolved.is_relative_to(package.resolve()):
        raise InvalidError(
            f"{package} refers to {resolved}, outside its folder. If it holds links, copy it with `cp -RL`."
        )
    return resolved
