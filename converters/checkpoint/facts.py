"""What both routes for decoders read from the user's options and the checkpoint's settings."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral
from typing import Any

from mil_lower.converters.checkpoint.files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Files
from mil_lower.converters.checkpoint.generation import generation_settings, read_rules
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.onnx_import.formats import other_format
from mil_lower.converters.remembering import memories_of
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.meanings import TokenScores
from mil_lower.workflow.stages import IDS, LOGITS, Generate, Reader
from mil_lower.workflow.text import Text

DEFAULT_CONTEXT, DEFAULT_ANSWER = 2048, 512  # The second is for a model that has an encoder.
CHUNK = 64  # Tokens in one call of prefill.
_SHORTEST_REACH = 256  # Rule N17.


def read_settings(files: Files) -> dict[str, Any]:
    """config.json, unless the checkpoint is such that no route can take it."""
    if (settings := files.read_json(CONFIG)) is None:
        if other := other_format(files.folder):
            raise InvalidError(f"it is {other}")
        raise InvalidError(
            f"it has no {CONFIG}: give an ONNX file, or a folder with {CONFIG} and safetensors{files.onnx_hint()}"
        )
    refuse_altered(files, settings)
    return settings


def refuse_altered(files: Files, settings: dict[str, Any]) -> None:
    """Refuse a checkpoint whose tensors are not the model's plain weights."""
    if (files.folder / ADAPTER_CONFIG).is_file():
        raise UnsupportedError(f"its adapter is in a subfolder, {files.folder.name}: merge that into the weights first")
    if sign := quantization_of(settings):
        raise quantized(sign)


def quantization_of(settings: dict[str, Any]) -> str | None:
    """What shows that a checkpoint is quantized."""
    for part in (settings, settings.get("text_config")):
        for name in ("quantization_config", "quantization"):  # The second is MLX's.
            if isinstance(part, dict) and (given := part.get(name)):
                method = given.get("quant_method") if isinstance(given, dict) else None
                return f"{CONFIG} has '{name}'" + (f" ({method})" if method else "")
    return None


def quantized(sign: str) -> UnsupportedError:
    return UnsupportedError(
        f"{sign}, so the checkpoint is quantized: convert the one that it was made from, "
        "and pass --weights to compress that"
    )


def token_count(asked: Any, most: int | None, default: int, flag: str = "--context", least: int = 1) -> int:
    if asked is None:
        return min(default, most or default)
    if isinstance(asked, bool) or not isinstance(asked, Integral) or int(asked) < least:
        raise InvalidError(f"{flag} must be one whole number, from {least}, not {asked!r}")
    if most and int(asked) > most:
        fitting = f"{flag}={most}" if " " in flag else f"{flag} {most}"
        raise InvalidError(f"{flag} is {asked}, but the model takes at most {most} positions: pass {fitting} or less")
    return int(asked)


def dim_count(request: Request, name: str, most: int | None, default: int, least: int = 1) -> int:
    """A dim that a family reads itself, and that takes neither a list nor a range."""
    asked = request.bindings.dims.get(name)
    asked = int(asked) if isinstance(asked, str) and asked.isdecimal() else asked
    return token_count(asked, most, default, f"--dim {name}", least)


def decoder_functions(context: int, chunk: int) -> list[Reader]:
    """Each one lengthens the conversion. `fill` is called only once for each chunk, so it has one short form."""
    reaches = [_SHORTEST_REACH << n for n in range(context.bit_length()) if _SHORTEST_REACH << n < context]
    return [
        Reader("prefill", chunk),
        Reader("decode", 1),
        Reader("fill", chunk, logits=False),
        *(Reader(f"fill_{reach}", chunk, logits=False, reach=reach) for reach in reaches[:1]),
        *(Reader(f"decode_{reach}", 1, reach=reach) for reach in reaches),
    ]


def decoder_stage(files: Files, request: Request, vocab_size: int, context: int, chunk: int = CHUNK) -> Generate:
    stage = Generate(decoder_functions(context, min(chunk, context)), context, vocab_size, _end_tokens(files))
    if request.verifying:  # The package has its rules.
        return stage
    return replace(stage, rules=read_rules(generation_settings(files), stage.end_tokens, vocab_size))


def decoder_workflow(architecture: str, stage: Generate, functions: dict[str, Graph]) -> Workflow:
    text = Text(stage.vocab_size)
    return Workflow([stage], {IDS: text}, memories_of(functions), {LOGITS: TokenScores()}, architecture)


def _end_tokens(files: Files) -> list[int]:
    generation, config = files.read_json(GENERATION_CONFIG), files.read_json(CONFIG) or {}
    places = [(generation, GENERATION_CONFIG), (config, CONFIG), (config.get("text_config"), CONFIG)]
    for settings in (Settings(values, name) for values, name in places if isinstance(values, dict)):
        if (given := settings.get("eos_token_id")) is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(type(token) is int for token in tokens):
                raise settings.invalid("eos_token_id", "a token id or a list of them")
            return tokens
    return []
