"""Putting the Swift package together."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2

from mil_lower.answering.opening import task_of
from mil_lower.generation.text import Tokenizer, find_tokenizer
from mil_lower.graph.errors import InvalidError
from mil_lower.package.destination import scratch_beside
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import record_of
from mil_lower.package.swift import literal
from mil_lower.package.targets import oldest_systems
from mil_lower.runtime.model import Model
from mil_lower.swift_package.description import describe
from mil_lower.swift_package.faces import TENSORS, Face, face_of
from mil_lower.swift_package.tokenizer import for_swift, word_tokenizer

_HERE = Path(__file__).parent
LIBRARY = _HERE / "library" / "Sources" / "MilLower"


@dataclass
class SwiftPackage:
    module: str
    face: Face
    example: str  # Swift that loads the model and calls it.
    files: dict[str, bytes]  # By relative path.
    notes: list[str]


def swift_package(package: SavedPackage) -> SwiftPackage:
    """The library's sources are put into the model's own module, so that an app can have several such packages."""
    sources = {f"Library/{path.relative_to(LIBRARY)}": path.read_bytes() for path in sorted(LIBRARY.rglob("*.swift"))}
    functions = dict.fromkeys([package.program.default_function, *package.program.descriptions])
    records = [record_of(package, name) for name in functions]
    workflows = {record.name or record.workflow.functions[0]: record.workflow for record in records}
    classes: dict[str, list[tuple[str, int]]] = {}
    faces, notes = [], []
    for number, (function, workflow) in enumerate(workflows.items(), 1):
        tokenizer = _tokenizer(package, function)
        ported = for_swift(tokenizer.files) if tokenizer else None
        if tokenizer and ported and ported.obstacle and (words := word_tokenizer(tokenizer.files)):
            sources[f"Models/{number}/words.json"] = words
        elif ported and ported.obstacle:
            notes.append(f"On Apple's systems, only the methods that take token ids will work, as {ported.obstacle}.")
        elif ported:
            sources |= {f"Models/{number}/Tokenizer/{file}": data for file, data in ported.files.items()}
        task = task_of(Model(package, "simulator"), function) if workflow.inputs else None
        sources[f"Models/{number}/model.json"] = describe(package, workflow, task, tokenizer)
        faces.append(face_of(task, bool(tokenizer and tokenizer.chat_template), workflow.stream is not None))
        for kind in dict.fromkeys((faces[-1].name, TENSORS.name)):
            classes.setdefault(kind, []).append((literal(function), number))

    name, face = package.path.resolve().name.removesuffix(".mlpackage"), faces[0]
    module, (ios, macos) = _module_name(name, face.generates), oldest_systems(package.spec.specificationVersion)
    commands = {"predict": f"[{', '.join(f'{kind}.self' for kind in classes)}]"}
    commands |= {"generate": f"{face.name}.self"} if face.generates else {}
    values: dict[str, object] = {
        "module": module,
        "face": face,
        "classes": classes,
        "commands": commands,
        "notes": notes,
        "has_parts": bool(package.parts),
    }
    values |= {"ios": max(int(ios.removeprefix("iOS")), 16), "macos": max(int(macos.removeprefix("macOS")), 13)}
    values |= {"resource": literal(name), "needs_tokenizer": any("/Tokenizer/" in path for path in sources)}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    values["example"] = example = environment.get_template("Example.swift.jinja").render(values).rstrip()
    paths = ("Package.swift", "README.md", f"Sources/{module}/Face.swift")
    files = {path: environment.get_template(f"{Path(path).name}.jinja").render(values).encode() for path in paths}
    for command, tasks in commands.items():
        main = f"import {module}\n\nawait Command.{command}(with: {tasks})\n"
        files[f"Sources/{command}/main.swift"] = main.encode()
    files |= {f"Sources/{module}/{path}": data for path, data in sources.items()}
    return SwiftPackage(module, face, example, files, notes)


def write_folder(files: dict[str, bytes], folder: Path, package: Path) -> None:
    """The folder appears whole or not at all. It is the user's to edit, so one that holds anything is not replaced."""
    if folder.resolve().is_relative_to(package.resolve()):
        raise InvalidError(f"{folder} is inside the package: give a folder outside {package}")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InvalidError(f"{folder} exists and is not an empty folder: give a new one, or delete it first")
    with scratch_beside(folder) as scratch:
        for path, data in files.items():
            (file := scratch / "new" / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        if not folder.exists():
            (scratch / "new").rename(folder.resolve())
            return
        for entry in (scratch / "new").iterdir():  # The empty folder stays, since a shell may be in it.
            entry.rename(folder / entry.name)


def _tokenizer(package: SavedPackage, function: str) -> Tokenizer | None:
    with suppress(InvalidError):
        return find_tokenizer(package, function=function)
    return None


def _module_name(stem: str, generates: bool) -> str:
    """smol-135m gives Smol135mGeneration. The ending keeps it apart from keywords, Apple's modules and our classes."""
    name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", stem))
    return (name if name[:1].isalpha() else f"Model{name}") + ("Generation" if generates else "Prediction")
