"""Opens a saved .mlpackage without changing it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

from mil_lower.apple import Model_pb2
from mil_lower.graph.errors import InvalidError


@dataclass(frozen=True, eq=False)
class SavedPackage:
    """An ML program on disk. `weights_dir` need not exist if the program has no large constant."""

    path: Path
    spec: Model_pb2.Model = field(repr=False)
    weights_dir: Path

    def weight_file(self, name: str) -> Path:
        """The file that the program calls `name`, such as "@model_path/weights/weight.bin"."""
        return _inside(self.path, self.weights_dir.parent / name.removeprefix("@model_path/"))


def read_package(path: str | os.PathLike[str]) -> SavedPackage:
    """Reads the program of the package at `path`. Weights stay on disk."""
    package = Path(path)
    if not package.exists():
        raise InvalidError(f"{package} does not exist. Give the path of an .mlpackage folder.")
    if not (package / "Manifest.json").is_file():
        raise InvalidError(f"{package} has no Manifest.json, so it is not a package. Give an .mlpackage folder.")

    model_file = _model_file(package)
    try:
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
    return SavedPackage(package, spec, model_file.parent / "weights")


def damaged(package: Path, cause: str) -> InvalidError:
    return InvalidError(f"{package} is damaged: {cause}. Copy or convert it again.")


def _model_file(package: Path) -> Path:
    manifest_file = _inside(package, package / "Manifest.json")
    try:
        manifest = json.loads(manifest_file.read_bytes())
        model_file: Path = package / "Data" / manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
    except (OSError, ValueError) as error:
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
