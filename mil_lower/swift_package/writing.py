"""Putting the Swift package together."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2

from mil_lower.generation.chat import Conversation
from mil_lower.generation.sampling import stored_settings
from mil_lower.generation.text import Tokenizer, find_tokenizer
from mil_lower.graph.errors import InvalidError
from mil_lower.package.destination import scratch_beside
from mil_lower.package.packing import input_types
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import record_of, signature_of
from mil_lower.package.swift import literal
from mil_lower.package.targets import oldest_systems
from mil_lower.swift_package.facts import Fact, facts_source, sampling_fact, workflow_facts
from mil_lower.swift_package.tokenizer import for_swift
from mil_lower.workflow.rows import longest

_DATA = resources.files("mil_lower.swift_package") / "data"
_SHARED = ["Functions", "Limits", "PassedCache", "Sampling", "Text"]
_SOURCES = {  # By the class that an app uses.
    "LanguageModel": [*_SHARED, "LanguageModel"],
    "TextToTextModel": [*_SHARED, "EncoderDecoder", "TextToTextModel"],
    "SpeechModel": [*_SHARED, "EncoderDecoder", "Audio", "Timestamps", "SpeechModel"],
}


@dataclass
class SwiftPackage:
    module: str
    model: str  # The class.
    files: dict[str, bytes]  # By relative path.
    notes: list[str]


def swift_package(package: SavedPackage) -> SwiftPackage:
    workflow = record_of(package).workflow
    if (stage := workflow.generate) is None:
        raise InvalidError(
            f"{package.path} was not converted from a checkpoint that generates text, so there is no Swift package "
            "to write. Leave out the folder, and --swift prints the code that calls it"
        )
    tokenizer, length = _tokenizer(package), longest(input_types(signature_of(package))[next(iter(workflow.inputs))])
    model = "SpeechModel" if workflow.windows else "TextToTextModel" if workflow.calls else "LanguageModel"
    facts = [*workflow_facts(workflow, stage, length), sampling_fact(stored_settings(package))]
    facts += [] if workflow.calls else [Fact("chatEndTokens", "[Int]", _chat_end_tokens(tokenizer))]
    ported = for_swift(tokenizer.files if tokenizer else package.tokenizer_files())
    facts += [Fact("hasTokenizer", "Bool", not ported.obstacle), Fact("letterToken", "Int?", ported.letter)]
    notes = [f"Only the methods that take token ids will work, as {ported.obstacle}."] * bool(ported.obstacle)

    name = package.path.resolve().stem
    module, (ios, macos) = _module_name(name), oldest_systems(package.spec.specificationVersion)
    values = {"module": module, "model": model, "notes": notes, "resource": literal(name)}
    values |= {"ios": ios.removeprefix("iOS"), "macos": macos.removeprefix("macOS")}
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    has_chat = bool(tokenizer and tokenizer.chat_template and not workflow.calls)
    files = {}
    for path in ("Package.swift", "README.md", "Sources/generate/main.swift"):
        template = environment.from_string((_DATA / f"{Path(path).name}.jinja").read_text(encoding="utf-8"))
        files[path] = template.render(values, has_chat=has_chat).encode()
    library = {f"{source}.swift": (_DATA / f"{source}.swift").read_bytes() for source in _SOURCES[model]}
    library["Facts.swift"] = facts_source(facts).encode()
    library |= {f"Tokenizer/{file}": data for file, data in ported.files.items()}
    return SwiftPackage(module, model, files | {f"Sources/{module}/{path}": library[path] for path in library}, notes)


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


def _tokenizer(package: SavedPackage) -> Tokenizer | None:
    with suppress(InvalidError):
        return find_tokenizer(package)
    return None


def _chat_end_tokens(tokenizer: Tokenizer | None) -> list[int]:
    with suppress(InvalidError):  # There is no template, or it fails.
        return Conversation(tokenizer).end_tokens if tokenizer else []
    return []


def _module_name(stem: str) -> str:
    """smol-135m gives Smol135mGeneration. The ending keeps it apart from keywords, Apple's modules and our classes."""
    name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", stem))
    return f"{name if name[:1].isalpha() else f'Model{name}'}Generation"
