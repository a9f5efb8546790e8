"""A model that is stored as a folder of packages, which are called in turn."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mil_lower.apple import Model_pb2
from mil_lower.package.manifest import KEY

INDEX = "parts.json"  # The parts' names in order, and the metadata of the whole.
PART_KEY = f"{KEY}.part"


def folders_for(package: Path) -> tuple[Path, ...]:
    """Where the parts of `NAME.mlpackage` go. The second is for when NAME is taken, as by the checkpoint's folder."""
    if package.suffix != ".mlpackage":
        return ()
    beside = package.with_name(f"{package.stem}-parts")
    return (package.with_suffix(""), beside) if package.stem.strip(".") else (beside,)


def parts_for(package: Path) -> list[Path]:
    """The folders that hold its parts now. `NAME-parts` may also be that of another package, `NAME-parts.mlpackage`."""
    return [
        folder
        for folder in folders_for(package)
        if has_parts(folder) and (folder.name == package.stem or not (folder / part_name(folder.name, 1)).exists())
    ]


def part_name(stem: str, number: int) -> str:
    return f"{stem}_{number}.mlpackage"


def has_parts(folder: Path) -> bool:
    try:
        return KEY in json.loads((folder / INDEX).read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def part_mark(number: int, count: int, stored: str) -> str:
    """A part's own metadata. It ends in a checksum of the whole's metadata, which does not cover the weights."""
    return f"{number} of {count}, {zlib.crc32(stored.encode())}"


def write_index(folder: Path, names: Sequence[str], stored: str) -> None:
    (folder / INDEX).write_text(json.dumps({"parts": names, KEY: json.loads(stored)}) + "\n", encoding="utf-8")


def read_index(folder: Path) -> tuple[list[str], str]:
    """Raises ValueError if it is damaged."""
    match json.loads((folder / INDEX).read_bytes()):
        case {"parts": [*names], "mil_lower": {"functions": dict()} as stored} if {*map(type, names)} == {str}:
            return names, json.dumps(stored, separators=(",", ":"))
    raise ValueError("it lists no parts")


def joined_spec(specs: Sequence[Any], stored: str) -> Any:
    """The description of the whole, without code. Raises ValueError if the parts do not fit together."""
    whole = Model_pb2.Model(specificationVersion=max(spec.specificationVersion for spec in specs))
    description, functions = whole.description, list(json.loads(stored)["functions"])
    description.metadata.CopyFrom(specs[0].description.metadata)
    description.metadata.userDefined.pop(PART_KEY, None)
    description.metadata.userDefined[KEY] = stored
    if not any(spec.description.functions for spec in specs):
        _join(description, [spec.description for spec in specs])
        return whole
    description.defaultFunctionName = next(iter(functions), "")
    for name in functions:
        own = [entry for spec in specs for entry in spec.description.functions if entry.name == name]
        _join(description.functions.add(name=name), own)
    return whole


def _join(whole: Any, entries: Sequence[Any]) -> None:
    inputs, outputs, passed = dict[str, Any](), dict[str, Any](), set[str]()
    for entry in entries:
        for feature in entry.input:
            if (made := outputs.get(feature.name)) is None:
                inputs[feature.name] = feature
            elif made.type.multiArrayType.dataType != feature.type.multiArrayType.dataType:
                raise ValueError(f"its parts give '{feature.name}' two different types")
            else:
                passed.add(feature.name)
        outputs |= {feature.name: feature for feature in entry.output}
        whole.state.extend(entry.state)
        if entry.predictedFeatureName:
            whole.predictedFeatureName = entry.predictedFeatureName
            whole.predictedProbabilitiesName = entry.predictedProbabilitiesName
    whole.input.extend(inputs.values())
    whole.output.extend(feature for name, feature in outputs.items() if name not in passed)
