"""The other end of the Swift library's pipe. Off Apple's systems it runs the package, tokenizes, and reads files.

A message is a line of JSON, and then the bytes of the `values` that it lists. Pipe/Server.swift is the client.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from mil_lower.generation.chat import Conversation
from mil_lower.generation.text import Tokenizer, find_tokenizer
from mil_lower.graph.errors import Error, InvalidError, about
from mil_lower.package.manifest import KEY
from mil_lower.package.reading import SavedPackage, read_package
from mil_lower.package.signatures import record_of
from mil_lower.samples.audio import read_blocks, read_recording
from mil_lower.samples.pictures import open_picture
from mil_lower.simulator import Simulator, State

Json = dict[str, Any]


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Until the client closes its end."""
    server = _Server()
    for line in requests:
        request = json.loads(line)
        given = {header["name"]: _read(header, requests) for header in request.get("values", ())}
        try:
            reply, values = server.answer(request, given)
        except Error as error:
            reply, values = {"error": str(error)}, {}
        parts = {name: _written(value) for name, value in values.items()}
        reply["values"] = [{"name": name, **header} for name, (header, _) in parts.items()]
        replies.writelines([json.dumps(reply).encode(), b"\n", *(data for _, data in parts.values())])
        replies.flush()


class _Server:
    def answer(self, request: Json, given: Json) -> tuple[Json, Mapping[str, Any]]:
        match request:
            case {"op": "open", "text": path, "name": function}:
                self._function = function
                self._package, self._units = read_package(path), next(iter(request.get("texts", ())), None)
                self._simulators: dict[tuple[SavedPackage, str], Simulator] = {}
                self._states: dict[SavedPackage, State] = {}
                return {"text": self._package.spec.description.metadata.userDefined.get(KEY)}, {}
            case {"op": "call", "name": function, "ids": part}:
                package = self._package.parts[part[0]] if part else self._package
                if (package, function) not in self._simulators:
                    self._simulators[package, function] = Simulator(package, function, self._units)
                simulator = self._simulators[package, function]
                if package not in self._states:
                    self._states[package] = simulator.make_state()
                return {}, simulator.predict(given, self._states[package])
            case {"op": "reset"}:
                self._states.clear()
                return {}, {}
            case {"op": "audio", "text": path, "ids": [rate]}:
                with about(path):
                    return {}, {"audio": read_recording(Path(path), rate)}
            case {"op": "channels", "text": path, "ids": [rate]}:
                with about(path):
                    return {}, {"audio": np.concatenate([x for x, _ in read_blocks(Path(path), rate or None)]).T}
            case {"op": "picture", "text": path}:
                with about(path):
                    return {}, {"picture": open_picture(Path(path))}
        return self._tokenize(request), {}

    def _tokenize(self, request: Json) -> Json:
        match request:
            case {"op": "encode", "text": text, "flag": add_special_tokens}:
                return {"ids": self._tokenizer.encode(text, add_special_tokens)}
            case {"op": "chat", "texts": texts, "ids": counts}:
                messages = list(map(_message, texts[::2], texts[1::2], counts))
                conversation = Conversation(
                    self._tokenizer, sight=record_of(self._package, self._function).workflow.sight
                )
                return {"ids": self._tokenizer.encode(conversation.text_of(messages), add_special_tokens=False)}
            case {"op": "decode", "ids": ids, "flag": skip_special_tokens}:
                return {"text": self._tokenizer.decode(ids, skip_special_tokens)}
            case {"op": "tokens", "ids": ids}:
                return {"texts": list(map(self._tokenizer.spelling, ids))}
            case {"op": "id", "text": token}:
                return {"ids": [] if (found := self._tokenizer.id_of(token)) is None else [found]}
        raise InvalidError(f"this mil-lower does not know the request {request.get('op')!r}: write the Swift again")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return find_tokenizer(self._package, function=self._function)


def _message(role: str, text: str, pictures: int) -> Json:
    parts = [{"type": "image"}] * pictures + ([{"type": "text", "text": text}] if text else [])
    return {"role": role, "content": parts if pictures else text}


def _read(header: Json, stream: IO[bytes]) -> Any:
    if "shape" not in header:
        return float(header["number"]) if "number" in header else header["text"]
    dtype, shape = np.dtype(header["dtype"]), header["shape"]
    array = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    return array[..., 0] if dtype == np.uint8 and shape[2] == 1 else array


def _written(value: Any) -> tuple[Json, bytes]:
    if isinstance(value, dict):
        return {"scores": {str(key): x if math.isfinite(x) else str(x) for key, x in value.items()}}, b""
    is_picture = isinstance(value, Image.Image) and value.mode != "F"
    array = np.atleast_3d(np.asarray(value, np.uint8)) if is_picture else np.asarray(value)
    if array.dtype.kind == "U" or not array.ndim:
        return {"text" if array.dtype.kind == "U" else "number": array.item()}, b""
    array = array.astype(np.int32) if array.dtype.kind == "i" else array
    return {"dtype": array.dtype.name, "shape": array.shape}, array.tobytes()
