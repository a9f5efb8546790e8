"""Opens a saved .mlpackage without changing it."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from google.protobuf.message import DecodeError

from mil_lower.apple import Model_pb2
from mil_lower.graph.errors import InvalidError, UnsupportedError, about
from mil_lower.package.manifest import Manifest, read_manifest
from mil_lower.package.names import identifier
from mil_lower.package.parts import INDEX, PART_KEY, joined_spec, part_mark, parts_for, read_index
from mil_lower.package.program import Blob, Function, Literal, Program
from mil_lower.package.stages import is_readable

TOKENIZER_ITEM = "mil-lower/tokenizer"  # A folder under Data. Its author is not Core ML (rule D14).
_BLOB_HEADER = struct.Struct("<IIQQ")  # A sentinel, the data type, the size in bytes and the offset of the data.
_SENTINEL = 0xDEADBEEF
_BLOB_TYPES = {
    "fp16": 1, "fp32": 2, "uint8": 3, "int8": 4, "int16": 6, "uint16": 7, "int4": 8,
    "uint1": 9, "uint2": 10, "uint4": 11, "uint3": 12, "uint6": 13, "int32": 14, "uint32": 15,
}  # fmt: skip


@dataclass(frozen=True)
class Extent:
    """The bytes of a weight: `size` of them, from `start` in the file at `path`."""

    path: Path
    start: int
    size: int


@dataclass(frozen=True, eq=False)
class SavedPackage:
    """An ML program on disk. `weights_dir` need not exist if the program has no large constant.

    For a folder of `parts`, the spec only describes the whole, and the program is theirs, one after another.
    """

    path: Path
    spec: Model_pb2.Model = field(repr=False)
    weights_dir: Path
    parts: Sequence[SavedPackage] = field(default=(), repr=False)

    @cached_property
    def program(self) -> Program:
        return Program(self.spec, [part.program for part in self.parts])

    @property
    def each(self) -> Sequence[SavedPackage]:
        """The packages that Core ML loads."""
        return self.parts or [self]

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for part in self.each for file in part.weights_dir.glob("*"))

    def parts_with(self, function: str | None) -> list[SavedPackage]:
        """Those of `each` that a call of the function goes through."""
        name, _ = self.program.describe(function)
        return [part for part in self.each if name in part.program.descriptions]

    @cached_property
    def manifest(self) -> Manifest | None:
        """None if another tool made the package."""
        return read_manifest(self)

    def function(self, name: str | None = None) -> Function:
        """The code of a function that the package offers. `None` stands for the default function."""
        name, _ = self.program.describe(name)
        if name not in self.program.functions:
            raise damaged(self.path, f"its program lacks the function {name!r}")
        return self.program.functions[name]

    def tokenizer_files(self, model: str | None = None) -> dict[str, bytes]:
        """The tokenizer, chat template and generation settings, by file name. `model` names one of several."""
        paths = sorted(
            (self.each[0].path / "Data" / TOKENIZER_ITEM / (identifier(model) if model else "")).glob("[!.]*")
        )
        return {path.name: _inside(self.path, path).read_bytes() for path in paths if path.is_file()}

    def check_weights(self) -> dict[Blob, Extent]:
        """Raises unless the weight files hold every weight that the program refers to. Returns where each one is.

        For a folder of parts, it only checks them.
        """
        for part in self.parts:
            part.check_weights()
        by_file: dict[str, list[Literal]] = {}
        for function in self.program.functions.values():
            for weight in function.weights:
                assert weight.blob is not None
                by_file.setdefault(weight.blob.file, []).append(weight)
        extents: dict[Blob, Extent] = {}
        for name, weights in by_file.items():
            # The program's name for a file is like "@model_path/weights/weight.bin".
            path = _inside(self.path, self.weights_dir.parent / name.removeprefix("@model_path/"))
            try:
                extents |= self._read_headers(path, weights)
            except OSError as error:
                raise damaged(self.path, f"{path.name} cannot be read ({error.strerror})") from error
        return extents

    def _read_headers(self, path: Path, weights: list[Literal]) -> dict[Blob, Extent]:
        if not path.is_file() or (length := path.stat().st_size) == 0:
            raise damaged(self.path, f"its weight file {path.name} is missing or empty")
        extents = {}
        with path.open("rb") as file:
            for weight in weights:
                assert weight.blob is not None
                offset, dtype = weight.blob.offset, weight.type.dtype or "such"
                if offset + _BLOB_HEADER.size > length:
                    raise damaged(self.path, f"{path.name} is cut short: it ends before the weight at byte {offset}")
                sentinel, code, size, start = _BLOB_HEADER.unpack(os.pread(file.fileno(), _BLOB_HEADER.size, offset))
                if sentinel != _SENTINEL or code != _BLOB_TYPES.get(dtype, code):
                    raise damaged(self.path, f"{path.name} has no {dtype} weight at byte {offset}")
                if start + size > length:
                    raise damaged(self.path, f"{path.name} is cut short: it has {length} of {start + size} bytes")
                extents[weight.blob] = Extent(path, start, size)
        return extents


def read_package(path: str | os.PathLike[str], *, takes_part: bool = False) -> SavedPackage:
    """Reads the program of a package, or of the folder of parts that was written in its place. Weights stay on disk."""
    package = Path(path)
    if not os.path.exists(package):
        package = next(iter(parts_for(package)), package)
    if (package / INDEX).is_file():
        return _read_parts(package)
    saved = _read_one(package)
    if (mark := saved.spec.description.metadata.userDefined.get(PART_KEY)) and not takes_part:
        raise InvalidError(f"{package} is only part {mark.partition(',')[0]} of a model: give the folder of all parts")
    return saved


def joined(folder: Path, parts: Sequence[SavedPackage], stored: str) -> SavedPackage:
    return SavedPackage(folder, joined_spec([part.spec for part in parts], stored), folder / "weights", parts)


def _read_parts(folder: Path) -> SavedPackage:
    try:
        names, stored = read_index(folder)
        if missing := [name for name in names if not _inside(folder, folder / name).exists()]:
            raise damaged(folder, f"it lacks its part {missing[0]}")
        parts = [_read_one(folder / name) for name in names]
        for number, part in enumerate(parts, 1):
            if part.spec.description.metadata.userDefined.get(PART_KEY) != part_mark(number, len(parts), stored):
                raise damaged(folder, f"{part.path.name} is not part {number} of the model that {INDEX} describes")
        whole = joined(folder, parts, stored)
    except InvalidError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{INDEX} cannot be read ({error})") from error
    with about(folder):
        _ = whole.manifest
    return whole


def _read_one(package: Path) -> SavedPackage:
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
    if kind == "pipeline" and not is_readable(spec):
        kinds = ", ".join(str(stage.WhichOneof("Type")) for stage in spec.pipeline.models) or "nothing"
        raise UnsupportedError(
            f"{package} holds a pipeline of {kinds}, not an ML program or a detector that is made of one."
        )
    if kind not in ("mlProgram", "pipeline"):
        raise InvalidError(f'{package} holds a {kind}, not an ML program. Convert it with convert_to="mlprogram".')
    saved = SavedPackage(package, spec, model_file.parent / "weights")
    with about(package):
        _ = saved.manifest  # Damage is reported at once.
    return saved


def damaged(package: Path, cause: str) -> InvalidError:
    """The error to raise for a package whose files are broken or contradict each other."""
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
    """The real path of `file`. Raises if links or ".." lead out of the package."""
    try:
        resolved = file.resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise damaged(package, f"{str(file)!r} is not a usable path") from error
    if not resolved.is_relative_to(package.resolve()):
        raise InvalidError(
            f"{package} refers to {resolved}, outside its folder. If it holds links, copy it with `cp -RL`."
        )
    return resolved
