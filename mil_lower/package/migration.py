"""Reading the metadata of format 1. No other code knows of it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mil_lower.converters.checkpoint.files import GENERATION_CONFIG, parse_json
from mil_lower.converters.checkpoint.generation import read_rules
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.package.digits import OF_INTEGER
from mil_lower.package.stages import labels_of, suppression_of
from mil_lower.package.stored_json import to_data

if TYPE_CHECKING:
    from mil_lower.package.manifest import Port
    from mil_lower.package.reading import SavedPackage

Json = dict[str, Any]

_READING, _AIM = ("shapes", "dims", "fix", "state", "context", "task"), ("weights", "max_size")
_DEFAULT_LENGTH = re.compile(r"(?:(\w+): )?No --dim was given for '(\w+)', so it is fixed at (\d+)")
_STRETCHED = ("processor, stretch a picture", "processor keeps a picture's proportions")
_TRIMMED = re.compile(r"trims the edges, to keep the middle (\d+)% of each side")
_WRITTEN_TO = {
    "key_cache": "new_keys",
    "value_cache": "new_values",
    "self_cache": "new_rows",
    "cross_cache": "cross_cache",
}


def from_format_1(old: Json, package: SavedPackage) -> Json:
    """The JSON of format 2. Changes `old`."""
    source, options = old.pop("source"), old.pop("options")
    models = []
    for name, own in (options.pop("parts", None) or {None: options}).items():
        functions = {name: old["functions"][name]} if name else old["functions"]
        if facts := source.get("decoder"):
            workflow = _decoder(facts, package)
        elif facts := source.get("encoder_decoder"):
            workflow = _encoder_decoder(facts)
        else:
            workflow = _one_call(functions, package, _notes_of(name, old))
        workflow["memories"] = _memories(functions) if facts else {}
        reading, aim = ({key: own.pop(key) for key in keys if key in own} for keys in (_READING, _AIM))
        for found in filter(None, map(_DEFAULT_LENGTH.match, old.get("notes", []))):
            if found[1] == name:  # The defaults have changed since.
                reading.setdefault("dims", {})[found[2]] = int(found[3])
        if "The task is" in _notes_of(name, old) and not reading.get("shapes"):  # No note named a picture's size.
            for port in (port for one in functions.values() for port in one["inputs"]):
                if port["name"] == "pixel_values":
                    sides = dict(zip(("height", "width"), port["shape"][2:], strict=True))
                    reading["dims"] = sides | reading.get("dims", {})
        models.append({"workflow": workflow, "reading": reading, "aim": aim, "name": name, "arguments": own})
    for signature in old["functions"].values():
        signature.pop("sample_rate", None)
        for port in (*signature["inputs"], *signature["outputs"]):
            (port.get("image") or {}).pop("stretched", None)
        for port in (port for port in signature["outputs"] if not port.get("ranges")):  # They were added later.
            sizes = {key: ["?" if "(" in str(n) else str(n) for n in port[key]] for key in ("shape", "carried")}
            port["ranges"] = {key: shown for key, shown in sizes.items() if "?" in shown}
    return old | {"format": 2, "models": models, "repairs": source.get("repairs", [])}


def with_state_types(ports: list[Port], states: Mapping[str, Value]) -> list[Port]:
    """Format 1 recorded a module's integer and bool buffers as the floats that hold them. The model tells which."""

    def upgraded(port: Port, value: Value | None) -> Port:
        if value is None or value.dtype.kind not in "iub" or port.dtype != "float32":
            return port
        if value.dtype.kind == "b":
            return replace(port, dtype="bool")
        is_split = port.shape[-1:] == [OF_INTEGER]
        return replace(port, dtype=value.dtype.name, shape=port.shape[:-1], digits=OF_INTEGER) if is_split else port

    return [upgraded(port, states.get(port.name)) for port in ports]


def _notes_of(name: str | None, old: Json) -> str:
    prefix = f"{name}: " if name else ""
    return " ".join(note for note in old.get("notes", []) if note.startswith(prefix))


def _one_call(functions: Mapping[str, Json], package: SavedPackage, notes: str) -> Json:
    ((function, signature),) = functions.items()
    inputs, outputs = {}, dict[str, Json]()
    for port in signature["inputs"]:
        if image := port.get("image"):
            inputs[port["name"]] = _picture(image, notes)
        elif (rate := signature.get("sample_rate")) and port["dtype"].startswith("float"):
            inputs[port["name"]] = {"kind": "Audio", "rate": rate}
    if classifier := signature.get("classifier"):
        (op,) = (op for op in package.program.functions[function].ops if op.type == "classify")
        listed, activation = op.inputs["classes"][0].literal, "softmax" if classifier["softmax"] else "none"
        labels = [item.elements()[0] for item in (listed and listed.items) or ()]
        outputs[classifier["scores"]] = {
            "kind": "ClassScores",
            "labels": _repeated(list(map(str, labels))),
            "activation": activation,
        }
    if (detector := signature.get("detector")) and (suppression := suppression_of(package.spec)) is not None:
        scores, is_detr = signature["outputs"][0], "The task is object-detection." in notes
        top_k = scores["shape"][0] if is_detr and detector["scoring"] == "sigmoid" else None
        outputs[scores["name"]] = {"kind": "Boxes", "labels": labels_of(suppression), "suppressed": not is_detr}
        outputs[scores["name"]]["top_k"] = top_k if isinstance(top_k, int) else None
    if "feature-extraction." in notes and any(port.get("image") for port in signature["inputs"]):
        outputs.setdefault(signature["outputs"][0]["name"], {"kind": "PictureFeatures"})
    outputs |= {port["name"]: {"kind": "NewPicture"} for port in signature["outputs"] if port.get("image")}
    return {"stages": [{"kind": "Call", "function": function}], "inputs": inputs, "outputs": outputs}


def _picture(image: Json, notes: str) -> Json:
    """Only the summary's note told how a checkpoint's processor frames a picture, and it did not name the filter."""
    is_stretched = image.get("stretched") or any(words in notes for words in _STRETCHED)
    picture = {"kind": "Picture", "fit": "stretch" if is_stretched else "crop", "layout": image["layout"]}
    if trimmed := _TRIMMED.search(notes):
        percent = int(trimmed[1])  # The note rounded the usual share, 224 of 256.
        picture["share"] = [224 / 256 if percent in (87, 88) else percent / 100] * 2
    if "cut a picture to its centre" in notes:
        picture = {"share": [1.0, 1.0]} | picture | {"fit": "crop"}
    return picture


def _repeated(labels: list[str]) -> list[str]:
    """As the model had them: the second "crane" was stored as "crane (2)"."""
    numbered = (re.fullmatch(r"(.*) \([1-9]\d*\)", label) for label in labels)
    return [n[1] if n and n[1] in labels[:at] else labels[at] for at, n in enumerate(numbered)]


def _generating(facts: Json, stages: list[Json], inputs: Json) -> Json:
    outputs = {"logits": {"kind": "TokenScores"}}
    return {"stages": stages, "inputs": inputs, "outputs": outputs, "architecture": facts["architecture"]}


def _stage(facts: Json, reach: int | None) -> Json:
    pair = [
        {"name": "prefill", "tokens": facts["chunk"], "reach": reach},
        {"name": "decode", "tokens": 1, "reach": reach},
    ]
    kept = {
        key: facts[key] for key in ("functions", "context", "vocab_size", "end_tokens", "recurrent") if key in facts
    }
    return {"kind": "Generate", "functions": pair} | kept


def _decoder(facts: Json, package: SavedPackage) -> Json:
    stage = _stage(facts, None)
    with suppress(InvalidError):  # The rules are in the checkpoint's settings, which nothing has checked.
        stored = parse_json(package.tokenizer_files().get(GENERATION_CONFIG, b"{}"), GENERATION_CONFIG)
        stage["rules"] = to_data(read_rules(Settings(stored, ""), facts["end_tokens"], facts["vocab_size"]))
    text = {"kind": "Text", "vocab_size": facts["vocab_size"], "tokenizer": facts.get("tokenizer")}
    return _generating(facts, [stage], {"input_ids": text})


def _encoder_decoder(facts: Json) -> Json:
    encode, stage = {"kind": "Call", "function": "encode"}, _stage(facts, facts["context"])
    stage |= {"rules": facts["rules"], "start": [facts["start_token"]]}
    if not (speech := facts.get("speech")):
        text = {"kind": "Text", "vocab_size": facts["source_vocab_size"], "pad": facts["pad_token"]}
        return _generating(facts, [encode, stage], {"input_ids": text | {"mask": "attention_mask"}})
    stage["start"] += [] if speech["task"] is None else [speech["task"]]
    stage |= {"languages": speech["languages"], "language": speech["language"]}
    timestamps = {"off": speech["no_timestamps"], "samples": speech["timestamp_samples"]}
    windows = {
        "kind": "Windows",
        "stages": [encode, stage],
        "timestamps": timestamps | {"latest_start": speech["latest_start"]},
    }
    return _generating(facts, [windows], {"audio": {"kind": "Audio", "rate": speech["rate"]}})


def _memories(functions: Mapping[str, Json]) -> Json:
    prefill = functions["prefill"]
    passed = [port for port in prefill["inputs"] if port["name"] in _WRITTEN_TO]
    return {
        port["name"]: {
            "shape": port["shape"],
            "appends": port["name"] not in ("cross_cache", "recurrent_state"),
            "output": _WRITTEN_TO[port["name"]] if passed else None,
        }
        for port in passed or prefill["states"]
    }
