"""Writes a kit: a folder with which anyone who has a Mac can check a package on real Core ML."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower import comparison
from mil_lower.comparison.judging import Judge
from mil_lower.compute_units import simulated_arithmetic
from mil_lower.device import validate_on_device as script
from mil_lower.device.predictions import predicted_plan, simulated_outputs
from mil_lower.graph.errors import InvalidError
from mil_lower.package.reading import SavedPackage, read_package

_JUDGE_MODULES = ("arrays", "parts", "judging", "objects")
_README = """\
This folder checks a Core ML model on your Mac. In Terminal, from this folder:

    python3.13 -m venv .venv
    .venv/bin/pip install coremltools numpy pillow
    .venv/bin/python validate_on_device.py

Python 3.10, 3.11 and 3.12 will do as well. For later ones coremltools 9.0 has no Mac wheel, and what pip builds in
its place cannot run a model. The script prints a table, and writes results.json and results-differences.md: please send
both back.
Add --help for the options, such as running on a connected iPhone.
"""


@dataclass(frozen=True)
class Case:
    """One prediction, under the package's own feature names and dtypes.

    An image is a PIL image or a uint8 array, `[height, width, 3]` in RGB order or `[height, width]`. A classifier's
    outputs are its label and its dict of probabilities. Outputs left out of `expected` are not compared. `function`
    defaults to the package's default. With `continues`, the case starts from the state that the previous one left,
    even if that ran another function. A detector's case has `thresholds`, and expects the candidates to choose from.
    An output has to reach the kit's `min_snr`, unless it has one of the `judges`. `noises` are as in a judge's `Case`.
    """

    inputs: Mapping[str, Any]
    expected: Mapping[str, Any]
    function: str | None = None
    continues: bool = False
    name: str = ""
    thresholds: Mapping[str, float] = field(default_factory=dict)
    judges: Mapping[str, Judge] = field(default_factory=dict)
    noises: Mapping[str, float] = field(default_factory=dict)


def check_kit_folder(folder: str | os.PathLike[str]) -> None:
    """Raises unless `folder` is absent, empty or an earlier kit. Call it early, since cases are slow to compute."""
    folder = Path(folder)
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            script.read_manifest(folder)
    except (OSError, ValueError) as error:
        raise InvalidError(f"{folder} exists and is not a kit. Give a new or empty folder.") from error


def write_kit(
    folder: str | os.PathLike[str],
    package: SavedPackage | str | os.PathLike[str],
    cases: Iterable[Case],
    *,
    min_snr: float,
) -> Path:
    """Writes the kit and returns its folder. In an earlier kit, only the kit's own files are replaced."""
    folder = Path(folder)
    package = package if isinstance(package, SavedPackage) else read_package(package)
    check_kit_folder(folder)
    if folder.resolve().is_relative_to(package.path.resolve()):
        raise InvalidError(f"{folder} is inside the package. Give a folder outside {package.path}.")
    if not math.isfinite(min_snr):
        raise InvalidError(f"A kit needs a finite minimum SNR, not {min_snr}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Write everything before replacing anything: a case may be refused, and the package may lie in the old kit.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as temporary:
            new = Path(temporary) / "new"
            _fill(new, package, cases, float(min_snr))
            for entry in sorted(new.iterdir(), key=lambda entry: entry.name != script.MANIFEST):
                if os.path.lexists(folder / entry.name):
                    (folder / entry.name).rename(Path(temporary) / entry.name)
                entry.rename(folder / entry.name)
    except OSError as error:
        raise InvalidError(f"The kit cannot be written to {folder}: {error}") from error
    return folder


def _fill(folder: Path, package: SavedPackage, cases: Iterable[Case], min_snr: float) -> None:
    (folder / "cases").mkdir(parents=True)
    cases = list(cases)
    entries = [_write_case(folder, package, number, case) for number, case in enumerate(cases, 1)]
    if not entries:
        raise InvalidError("A kit needs at least one case.")
    _write_predictions(folder, package, cases, entries)
    shutil.copytree(package.path, folder / script.PACKAGE if not package.parts else folder / script.PARTS)
    shutil.copy(script.__file__, folder)
    with zipfile.ZipFile(folder / script.JUDGE, "w") as archive:
        for name in ("mil_lower/__init__.py", "mil_lower/comparison/__init__.py"):
            archive.writestr(zipfile.ZipInfo(name), "")
        for name in _JUDGE_MODULES:
            source = Path(comparison.__file__).with_name(f"{name}.py").read_bytes()
            archive.writestr(zipfile.ZipInfo(f"mil_lower/comparison/{name}.py"), source)
    judges: list[dict[str, Any]] = []
    for case, entry in zip(cases, entries, strict=True):
        own = {
            name: {f.name: asdict(judge)[f.name] for f in fields(judge) if f.init}
            for name, judge in case.judges.items()
        }
        judges += [settings for settings in own.values() if settings not in judges]
        entry["judges"] = {name: judges.index(settings) for name, settings in own.items()}
        entry["noises"] = dict(case.noises)
    (folder / "README.txt").write_text(_README, encoding="utf-8")
    manifest = {
        "format": script.FORMAT,
        "version": script.VERSION,
        "min_snr": min_snr,
        "judges": judges,
        "cases": entries,
        "parts": {part.path.name: _calls(part) for part in package.parts},
    }
    (folder / script.MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _calls(part: SavedPackage) -> dict[str, Any]:
    described = part.program.descriptions.items()
    return {name: {"inputs": [f.name for f in own.input], "stateful": bool(own.state)} for name, own in described}


def _write_predictions(folder: Path, package: SavedPackage, cases: list[Case], entries: list[dict[str, Any]]) -> None:
    """Adds the estimated plan, and each case's outputs with fp32 sums and in the Neural Engine's arithmetic."""
    (folder / script.PLAN).write_text(json.dumps(predicted_plan(package)), encoding="utf-8")
    for units in ("CPU_AND_GPU", "CPU_AND_NE"):
        arithmetic = simulated_arithmetic(units)
        simulated = simulated_outputs(package, cases, units)
        for number, (entry, outputs) in enumerate(zip(entries, simulated, strict=True), 1):
            if outputs is not None:
                file = entry.setdefault("simulated", {})[arithmetic] = f"cases/{number:03}-{arithmetic}.npz"
                np.savez_compressed(folder / file, *(script.as_array(outputs[name]) for name in entry["output_names"]))


def _write_case(folder: Path, package: SavedPackage, number: int, case: Case) -> dict[str, Any]:
    name = case.name or f"case {number}"
    try:
        function, described = package.program.describe(case.function)
    except InvalidError as error:
        raise InvalidError(f"'{name}' cannot run: {error}.") from None
    if case.continues and number == 1:
        raise InvalidError(f"'{name}' is the first case, so it has no state to continue.")

    inputs = {feature.name: feature.type for feature in described.input}
    outputs = {feature.name: feature.type for feature in described.output}
    required = {key for key, declared in inputs.items() if not declared.isOptional}
    if not required <= case.inputs.keys() <= inputs.keys():
        raise InvalidError(f"'{name}' has the inputs {list(case.inputs)}, but the package takes {list(inputs)}.")
    if not case.expected.keys() <= outputs.keys():
        raise InvalidError(f"'{name}' expects {list(case.expected)}, but the package returns {list(outputs)}.")

    files = {side: f"cases/{number:03}-{side}.npz" for side in ("inputs", "expected")}
    for side, values in (("inputs", case.inputs), ("expected", case.expected)):
        # By position, because `savez` reserves some names for its own parameters.
        np.savez_compressed(folder / files[side], *map(script.as_array, values.values()))
    return {
        "name": name,
        "function": function if package.program.is_multifunction else None,
        "stateful": bool(described.state),
        "continues": case.continues,
        **({"thresholds": dict(case.thresholds)} if case.thresholds else {}),
        **files,
        "input_names": list(case.inputs),
        "output_names": list(case.expected),
        "images": [key for key, declared in inputs.items() if declared.HasField("imageType")],
        "arrays_only": all(
            declared.HasField("multiArrayType") and declared.multiArrayType.dataType != declared.multiArrayType.INT8
            for declared in (*inputs.values(), *outputs.values())
        ),
    }
