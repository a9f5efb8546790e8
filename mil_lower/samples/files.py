"""Sample inputs, from arrays or from files."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.feeds import check_feeds
from mil_lower.graph.types import Array, Type
from mil_lower.package.manifest import Signature
from mil_lower.package.packing import input_types, source_inputs
from mil_lower.package.pixels import Pixels
from mil_lower.package.reading import SavedPackage, read_package
from mil_lower.package.signatures import record_of, signature_of
from mil_lower.samples import audio, pictures
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Medium, Workflow
from mil_lower.workflow.picture import Picture

PathLike = str | os.PathLike[str]
Given = Mapping[str, Any] | PathLike | Sequence[PathLike]
_MOST_CHARACTERS = 2**20


class Sample(NamedTuple):
    inputs: dict[str, Array]
    state: dict[str, Array]  # To start from, where it was given.


def read_inputs(
    given: Given, package: PathLike | SavedPackage | Signature | None = None, function: str | None = None
) -> dict[str, Array]:
    return read_sample(given, package, function).inputs


def read_sample(
    given: Given,
    package: PathLike | SavedPackage | Signature | None = None,
    function: str | None = None,
    fixed: Mapping[str, Any] | None = None,
    states: Mapping[str, Type] | None = None,
    workflow: Workflow | None = None,
) -> Sample:
    """An array for each input, as the source model reads it.

    `given` maps names to arrays, pictures or paths, or is one or several of `in.npz`, `NAME=file`, and a bare file that
    only one input can take. With `package`, names, shapes and ranges are checked, and pictures and audio can be read.
    A sample of the source model may also hold the inputs that the conversion `fixed`, or made `states`.
    """
    if isinstance(package, str | os.PathLike):
        package = read_package(package)
    signature = signature_of(package, function) if isinstance(package, SavedPackage) else package
    types = input_types(signature) if signature else {}
    images = {port.name: port.image for port in signature.inputs if port.image} if signature else {}
    workflow = record_of(package, function).workflow if isinstance(package, SavedPackage) else workflow or Workflow()
    fixed, states = fixed or {}, states or {}

    found = dict(given) if isinstance(given, Mapping) else files_by_input(given, types, images)
    for name, item in found.items():
        if isinstance(item, str | os.PathLike) and (name in {*types, *fixed, *states} or signature is None):
            with about(item):
                found[name] = _read_file(Path(item), name, types.get(name), images.get(name), workflow.inputs.get(name))
    if signature is None:
        return Sample({name: np.asarray(item) for name, item in found.items()}, {})
    for name in fixed.keys() & found.keys() - types.keys():
        if not _is_same(item := found.pop(name), fixed[name]):
            raise InvalidError(f"input '{name}' is given as {item}, but the conversion fixed it at {fixed[name]}")
    held = {name: type for name, type in states.items() if name in found}
    state = check_feeds(held, {name: found.pop(name) for name in held})
    if isinstance(package, SavedPackage):  # Another tool's package may have inputs that can be left out.
        features = package.program.describe(function)[1].input
        absent = {feature.name for feature in features if feature.type.isOptional} - found.keys()
        signature = replace(signature, inputs=[port for port in signature.inputs if port.name not in absent])
    return Sample(source_inputs(signature, found), state)


def _is_same(given: Any, fixed: Any) -> bool:
    """Once `fixed` is rounded to the dtype that the input has."""
    try:
        array = np.asarray(given)
        rounding = float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0
        return bool(np.allclose(array, fixed, rtol=max(rounding, 1e-6) * (array.dtype.kind in "fc"), atol=0))
    except (ValueError, TypeError):
        return False


def read_text(path: Path, most: int | None = _MOST_CHARACTERS) -> str:
    """Its first `most` characters, or all for None. The default is as many as calibration can use."""
    require_file(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(most)
    except UnicodeDecodeError:
        raise InvalidError("it is not text in UTF-8") from None


def files_by_input(given: Any, types: Mapping[str, Type], images: Mapping[str, Pixels]) -> dict[str, Any]:
    arguments = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(argument, str | os.PathLike) for argument in arguments):
        raise InvalidError("inputs must be a mapping from names to arrays, or the paths of files")
    found: dict[str, Any] = {}
    bare = []
    for argument in arguments:
        name, _, file = argument.partition("=") if isinstance(argument, str) else ("", "", "")
        if file and (name in types or not os.path.exists(argument)):
            entries: Mapping[str, Any] = {name: Path(os.path.expanduser(file))}
        elif _suffix(argument) == ".npz":
            with about(argument):
                entries = _read_arrays(Path(argument))
        else:
            bare.append(Path(argument))
            continue
        if twice := [name for name in entries if name in found]:
            raise InvalidError(f"input '{twice[0]}' is given twice")
        found.update(entries)
    for path in bare:
        with about(path):
            found[_only_taker(path, {name: type for name, type in types.items() if name not in found}, images)] = path
    return found


def _only_taker(path: Path, free: Mapping[str, Type], images: Mapping[str, Pixels]) -> str:
    require_file(path)
    takers = list(free)
    if _suffix(path) in pictures.PICTURE_SUFFIXES:
        takers = [name for name in free if name in images] or takers
    elif _suffix(path) in audio.AUDIO_SUFFIXES:
        takers = [name for name, type in free.items() if audio.time_axis(type) is not None] or takers
    if len(takers) != 1:
        choice = f"it could be for {', '.join(map(repr, takers))}" if takers else "no input is left for it"
        raise InvalidError(f"{choice}: name each file's input, as in --inputs NAME={path.name}")
    return takers[0]


def _read_file(path: Path, name: str, type: Type | None, pixels: Pixels | None, medium: Medium | None) -> Array:
    require_file(path)
    if _suffix(path) in (".npy", ".npz"):
        arrays = _read_arrays(path)
        if name not in arrays and len(arrays) != 1:
            raise InvalidError(f"it has no array '{name}': it holds {', '.join(map(repr, arrays)) or 'none'}")
        return arrays[name] if name in arrays else arrays.popitem()[1]
    if type and pixels:
        picture = medium if isinstance(medium, Picture) else Picture(layout=pixels.layout)
        return pictures.read_picture(path, type, pixels, picture)
    if _suffix(path) in pictures.PICTURE_SUFFIXES:
        raise InvalidError(
            f"it is a picture, but input '{name}' is an array, and how to scale the pixels is not known: "
            "convert with --image, --mean and --std, or pass an .npy file"
        )
    if type and _suffix(path) in audio.AUDIO_SUFFIXES:
        return audio.read_audio(path, type, medium.rate if isinstance(medium, Audio) else None)
    raise InvalidError(f"input '{name}' cannot take it: pass an .npz or .npy file, a picture, or audio")


def _read_arrays(path: Path) -> dict[str, Array]:
    require_file(path)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (MemoryError, OverflowError):
        raise InvalidError("it declares an array over the limit of this machine's memory") from None
    except (ValueError, EOFError, OSError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error):
        raise InvalidError(
            "it is not a NumPy file of plain arrays, or it is cut short. Pickled objects are never read: "
            "save it with numpy.savez(file, NAME=array)"
        ) from None


def require_file(path: Path) -> None:
    if not os.path.isfile(path):
        raise InvalidError("it is not a file" if os.path.exists(path) else "there is no such file")
    if not os.access(path, os.R_OK):
        raise InvalidError("there is no permission to read it")


def _suffix(path: PathLike) -> str:
    return Path(path).suffix.lower()
