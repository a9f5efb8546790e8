"""model.json: what the Swift library needs to know of one model, as its `ModelDescription` decodes it."""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from mil_lower.answering.streaming import stream_of
from mil_lower.answering.task import Task
from mil_lower.answering.text_vectors import TextEmbedder
from mil_lower.generation.chat import Conversation
from mil_lower.generation.sampling import Sampling, stored_settings
from mil_lower.generation.text import Tokenizer
from mil_lower.graph import dims
from mil_lower.graph.binding import parse_dim
from mil_lower.graph.errors import InvalidError
from mil_lower.package.manifest import KEY
from mil_lower.package.packing import input_types
from mil_lower.package.parts import PART_KEY
from mil_lower.package.reading import SavedPackage
from mil_lower.package.signatures import declared, record_of, signature_of
from mil_lower.placement.loading import default_compute_units
from mil_lower.swift_package.tokenizer import tokenizer_facts
from mil_lower.workflow.audio import Audio, time_last
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.stages import Transduce, Vocode


def describe(
    package: SavedPackage, workflow: Workflow, task: Task[Any, Any] | None, tokenizer: Tokenizer | None
) -> bytes:
    """Every field is written, so that the defaults stand in Python alone."""
    metadata, stored = (
        package.spec.description.metadata.userDefined.get(KEY),
        stored_settings(package, workflow.functions[0]),
    )
    # The functions of one loaded model share a state, and another model must not read its cache.
    others = (
        []
        if workflow.memories
        else [name for name in package.program.descriptions if not record_of(package, name).workflow.memories]
    )
    recommended = Sampling.of(stored) if stored.get("do_sample") else Sampling(temperature=0)
    windows = asdict(workflow.windows) if workflow.windows else {}
    data: dict[str, Any] = {
        "fingerprint": metadata and str(zlib.crc32(metadata.encode())),
        "is_multifunction": package.program.is_multifunction,
        "compute_units": default_compute_units(package),
        "parts": list(map(_part, package.parts)),
        "functions": {name: _function(package, name) for name in (*workflow.functions, *others)},
        "calls": [call.function for call in workflow.calls],
        "generate": workflow.generate and asdict(workflow.generate),
        "windows": {key: value for key, value in windows.items() if key != "stages"} or None,
        "loop": next((asdict(call) for call in workflow.calls if isinstance(call, Transduce | Vocode)), None),
        "timestamps": windows.get("timestamps"),
        "stream": None if task else _stream(package, workflow),
        "memories": {name: asdict(memory) for name, memory in workflow.memories.items()},
        "input": _first(workflow.inputs),
        "second_input": _first(dict(list(workflow.inputs.items())[1:])),
        "output": _first(workflow.outputs),
        "recommended": asdict(recommended) | {"seed": None, "repetition_penalty": 1},
        "chat_end_tokens": _chat_end_tokens(tokenizer, workflow),
        "has_chat_template": tokenizer and tokenizer.chat_template is not None,
        "tokenizer": tokenizer and tokenizer_facts(tokenizer),
    }
    if task and isinstance(task.medium, Audio):
        type = task.interpreter.input_type(task.input)
        data["input"]["is_channel_last"] = time_last(type) != type
    if isinstance(task, TextEmbedder) and task.medium.wording.chat:
        data["input"]["wording"] |= _chat_wording(task)
    return as_json(data).encode()


def as_json(data: Any) -> str:
    """JSON has no infinity, which a token's bias may be, so it is written as a string."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda name: str(float(name))), indent=1)


def _stream(package: SavedPackage, workflow: Workflow) -> dict[str, Any] | None:
    if (stream := stream_of(package, workflow.functions[0])) is None:
        return None
    rates = {name: audio.rate for name, audio in workflow.media(Audio).items()}
    return asdict(stream) | {"is_converted": workflow.stream is not None, "rates": rates}


def _first(ends: dict[str, Any]) -> dict[str, Any] | None:
    return next(({**asdict(end), "name": name, "kind": type(end).__name__} for name, end in ends.items()), None)


def _function(package: SavedPackage, name: str) -> dict[str, Any]:
    signature, inputs = signature_of(package, name), []
    pictures = record_of(package, name).workflow.media(Picture)
    names = {port.feature: port.name for port in signature.inputs}
    for feature in package.program.describe(name)[1].input:
        if not feature.type.isOptional:
            dtype, sizes, image = declared(feature)
            known = {"name": names.get(feature.name, feature.name), "feature": feature.name}
            scalar = None if image else dtype if dtype.startswith("float") else "int32"
            if image and (picture := pictures.get(known["name"])):
                shape = dict(zip(picture.layout, input_types(signature)[known["name"]].shape, strict=True))
                known["framing"] = asdict(picture) | {"is_square": shape["W"] == shape["H"]}
            inputs.append(known | {"scalar": scalar, "shape": list(map(_size, sizes))})
    outputs = {port.feature: port.name for port in signature.outputs if port.feature != port.name}
    takes = next((call.takes for call in record_of(package, name).workflow.calls if call.function == name), None)
    return {"inputs": inputs, "outputs": outputs, "filler": signature.filler, "takes": takes}


def _part(part: SavedPackage) -> dict[str, Any]:
    return {
        "name": part.path.stem,
        "fingerprint": str(zlib.crc32(part.spec.description.metadata.userDefined[PART_KEY].encode())),
        "inputs": {name: [feature.name for feature in own.input] for name, own in part.program.descriptions.items()},
    }


def _size(spelled: str) -> dict[str, Any]:
    size = parse_dim("size", spelled)
    least, most = map(int, dims.bounds(size))
    return {"least": least, "most": most, "listed": list(getattr(size, "choices", ()))}


def _chat_wording(task: TextEmbedder) -> dict[str, Any]:
    """What the template puts around a text, and around a prompt and a text."""
    mark = "\ue000"
    strips = task.as_chat("", f" {mark} ") == task.as_chat("", mark)
    return {"chat": [task.as_chat(prompt, mark).split(mark) for prompt in ("", mark)], "strips": strips}


def _chat_end_tokens(tokenizer: Tokenizer | None, workflow: Workflow) -> list[int]:
    with suppress(InvalidError):  # There is no template, or it fails.
        return Conversation(tokenizer, sight=workflow.sight).end_tokens if tokenizer else []
    return []
