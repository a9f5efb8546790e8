"""A checkpoint as the functions `prefill` and `decode`."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from mil_lower.converters.checkpoint.config import Config, read_config
from mil_lower.converters.checkpoint.files import CONFIG, GENERATION_CONFIG, Files
from mil_lower.converters.checkpoint.forward import ForwardPass, aligned
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.checkpoint.tensors import Tensors
from mil_lower.converters.onnx_import.formats import other_format
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph

DEFAULT_CONTEXT = 2048
CHUNK = 64  # Tokens in one call of prefill.


@dataclass
class Checkpoint:
    functions: dict[str, Graph]
    facts: dict[str, Any]  # What a caller needs to decode, as JSON data.


def import_checkpoint(model: str | Path, context: int | None = None) -> Checkpoint:
    files = Files.of(model)
    if (settings := files.read_json(CONFIG)) is None:
        if other := other_format(files.folder):
            raise InvalidError(f"it is {other}")
        raise InvalidError(
            f"it has no {CONFIG}: give an ONNX file, or a folder with {CONFIG} and safetensors{files.onnx_hint()}"
        )
    if (files.folder / "adapter_config.json").is_file():
        raise UnsupportedError("it holds an adapter (adapter_config.json): merge that into the weights first")
    config = read_config(settings)
    context = _context(config, context)
    chunk = min(CHUNK, context)
    facts = {
        "architecture": config.model_type,
        "vocab_size": config.vocab_size,
        "context": context,
        "chunk": chunk,
        "end_tokens": _end_tokens(files),
        "tokenizer": files.tokenizer_record(),
    }
    tensors, slots = Tensors(files), aligned(context + chunk - 1)
    functions = {
        name: ForwardPass(name, config, tensors, count, context, slots).graph
        for name, count in (("prefill", chunk), ("decode", 1))
    }
    # Older checkpoints store the RoPE frequencies, which transformers also computes afresh.
    if spare := [name for name in tensors.unread if not name.endswith("rotary_emb.inv_freq")]:
        more = f" and {len(spare) - 1} more have" if len(spare) > 1 else " has"
        raise UnsupportedError(f"tensor '{spare[0]}'{more} no place in the model that {CONFIG} describes")
    return Checkpoint(functions, facts)


def _context(config: Config, asked: object) -> int:
    reach = config.rotary.reach
    if asked is None:
        return min(DEFAULT_CONTEXT, reach)
    if isinstance(asked, bool) or not isinstance(asked, Integral) or int(asked) < 1:
        raise InvalidError(f"the context must be a whole number of tokens, from 1, not {asked!r}")
    if int(asked) > reach:
        raise InvalidError(
            f"a context of {asked} is more than the {reach} positions that the model was made for "
            f"(max_position_embeddings): pass --context {reach} or less"
        )
    return int(asked)


def _end_tokens(files: Files) -> list[int]:
    for name in (GENERATION_CONFIG, CONFIG):
        settings = Settings(files.read_json(name) or {}, name)
        if (given := settings.get("eos_token_id")) is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(type(token) is int for token in tokens):
                raise settings.invalid("eos_token_id", "a token id or a list of them")
            return tokens
    return []
