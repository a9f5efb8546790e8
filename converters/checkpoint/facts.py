"""What both routes for decoders read from the user's options and the checkpoint's settings."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from mil_lower.converters.checkpoint.cache import cache_slots, cache_width
from mil_lower.converters.checkpoint.files import CONFIG, GENERATION_CONFIG, Files
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.decoder import CACHES, Decoder, decoder_functions
from mil_lower.converters.onnx_import.formats import other_format
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError, UnsupportedError

DEFAULT_CONTEXT = 2048
CHUNK = 64  # Tokens in one call of prefill.


def read_settings(files: Files, request: Request) -> dict[str, Any]:
    """config.json, unless the checkpoint or the options are such that no route can take them."""
    bindings = request.bindings
    flags = {"--shape": bindings.shapes, "--dim": bindings.dims, "--fix": bindings.fix, "--state": request.state}
    if given := [flag for flag, value in flags.items() if value]:
        raise InvalidError(f"{given[0]} does not apply to a checkpoint, whose inputs and state follow from --context")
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
    if (files.folder / "adapter_config.json").is_file():
        raise UnsupportedError("it holds an adapter (adapter_config.json): merge that into the weights first")
    for part in (settings, settings.get("text_config")):
        for name in ("quantization_config", "quantization"):  # The second is MLX's.
            if isinstance(part, dict) and (given := part.get(name)):
                method = given.get("quant_method") if isinstance(given, dict) else None
                raise quantized(f"{CONFIG} has '{name}'" + f" ({method})" * bool(method))


def quantized(sign: str) -> UnsupportedError:
    return UnsupportedError(
        f"{sign}, so the checkpoint is quantized: convert the one that it was made from, "
        "and pass --weights to compress that"
    )


def choose_context(request: Request, positions: int) -> int:
    if (asked := request.context) is None:
        return min(DEFAULT_CONTEXT, positions)
    if isinstance(asked, bool) or not isinstance(asked, Integral) or int(asked) < 1:
        raise InvalidError(f"the context must be a whole number of tokens, from 1, not {asked!r}")
    if int(asked) > positions:
        raise InvalidError(
            f"a context of {asked} is more than the {positions} positions that the model can take "
            f"(max_position_embeddings): pass --context {positions} or less"
        )
    return int(asked)


def choose_cache(request: Request) -> str:
    if (cache := "state" if request.cache is None else request.cache) not in CACHES:
        raise InvalidError(f"the cache is {cache!r}, not one of {', '.join(CACHES)}")
    return cache


def describe_decoder(
    files: Files,
    architecture: str,
    vocab_size: int,
    context: int,
    cache: str,
    stored: tuple[int, int, int],
    chunk: int = CHUNK,
) -> Decoder:
    """`stored` is the layers, heads and head size of the keys. A model that stores none has 0 layers."""
    (layers, heads, head_size), chunk = stored, min(chunk, context)
    shape = [layers, heads, cache_slots(cache, context, chunk), cache_width(cache, head_size)]
    return Decoder(
        architecture=architecture,
        vocab_size=vocab_size,
        context=context,
        chunk=chunk,
        end_tokens=_end_tokens(files),
        functions=[function for function in decoder_functions(context, chunk) if layers or not function.reach],
        cache=cache,
        cache_shape=shape if layers else None,
    )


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
