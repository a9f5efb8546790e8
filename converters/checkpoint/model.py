"""A checkpoint of the Llama family as the functions of a decoder."""

from __future__ import annotations

from pathlib import Path

from mil_lower.converters.checkpoint.config import read_config
from mil_lower.converters.checkpoint.facts import choose_cache, choose_context, describe_decoder, read_settings
from mil_lower.converters.checkpoint.files import CONFIG, Files
from mil_lower.converters.checkpoint.forward import ForwardPass
from mil_lower.converters.checkpoint.generation import generation_notes, generation_settings
from mil_lower.converters.checkpoint.tensors import Tensors
from mil_lower.converters.reference import GraphReference
from mil_lower.converters.source import Hints, Presets, Request, Source
from mil_lower.graph.errors import UnsupportedError


def read_checkpoint(model: str | Path | Files, request: Request) -> Source:
    files = model if isinstance(model, Files) else Files.of(model)
    config = read_config(read_settings(files, request))
    context, cache = choose_context(request, config.rotary.reach), choose_cache(request)
    stored = (len(config.windows), config.kv_heads, config.head_dim)
    decoder = describe_decoder(files, config.model_type, config.vocab_size, context, cache, stored)
    tensors = Tensors(files)
    functions = {each.name: ForwardPass(config, tensors, decoder, each).graph for each in decoder.functions}
    # Older checkpoints store the RoPE frequencies, which transformers also computes afresh.
    spare = [name for name in tensors.unread if not name.endswith("rotary_emb.inv_freq")]
    # Within the layers they point to a wrong config. Elsewhere they are another head, which transformers ignores too.
    if not request.verifying and (within := [name for name in spare if name.startswith("model.layers.")]):
        raise UnsupportedError(f"tensor {_no_place(within)}")
    notes = [f"Tensor {_no_place(spare)}."] if spare else []
    hints, presets = Hints(private_state=True), Presets(notes=notes + generation_notes(generation_settings(files)))
    return Source(functions, lambda: GraphReference(functions), decoder=decoder, hints=hints, presets=presets)


def _no_place(names: list[str]) -> str:
    more = f" and {len(names) - 1} more have" if len(names) > 1 else " has"
    return f"'{names[0]}'{more} no place in the model that {CONFIG} describes"
