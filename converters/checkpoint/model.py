"""A checkpoint of the Llama family as the functions of a decoder."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from mil_lower.converters.checkpoint.adapters.folder import TunedFiles
from mil_lower.converters.checkpoint.adapters.tuned import TunedTensors
from mil_lower.converters.checkpoint.config import read_config
from mil_lower.converters.checkpoint.facts import (
    DEFAULT_CONTEXT,
    decoder_stage,
    decoder_workflow,
    read_settings,
    token_count,
)
from mil_lower.converters.checkpoint.files import CONFIG, Files
from mil_lower.converters.checkpoint.forward import ForwardPass
from mil_lower.converters.checkpoint.generation import generation_notes, generation_settings
from mil_lower.converters.checkpoint.tensors import Tensors
from mil_lower.converters.reference import SHARED_IMPORTER, GraphReference, Reference
from mil_lower.converters.source import Presets, Request, Source
from mil_lower.converters.torch_extra import require_extra
from mil_lower.graph.errors import Error, UnsupportedError
from mil_lower.graph.function import Graph


def read_checkpoint(model: str | Path | Files, request: Request) -> Source:
    files = model if isinstance(model, Files) else Files.of(model)
    request.refuse_shapes()
    config = read_config(read_settings(files))
    if tuned := TunedTensors(files, config.tied) if isinstance(files, TunedFiles) else None:
        config = replace(config, vocab_size=tuned.vocab_size or config.vocab_size)
    stage = decoder_stage(
        files, request, config.vocab_size, token_count(request.context, config.rotary.reach, DEFAULT_CONTEXT)
    )
    tensors = tuned or Tensors(files, config.tied)
    functions = {each.name: ForwardPass(config, tensors, stage, each).graph for each in stage.functions}
    if tuned:
        tuned.check_all_used()
    # Older checkpoints store the RoPE frequencies, which transformers also computes afresh.
    spare = [name for name in tensors.unread if not name.endswith("rotary_emb.inv_freq")]
    # Within the layers they point to a wrong config. Elsewhere they are another head, which transformers ignores too.
    if not request.verifying and (within := [name for name in spare if name.startswith("model.layers.")]):
        raise UnsupportedError(f"tensor {_no_place(within)}")
    notes = [f"Tensor {_no_place(spare)}."] if spare else []
    return Source(
        functions,
        partial(_reference, files, request, stage.context, functions),
        workflow=decoder_workflow(config.model_type, stage, functions),
        presets=Presets(notes=notes + generation_notes(generation_settings(files))),
    )


def _reference(files: Files, request: Request, context: int, functions: dict[str, Graph]) -> Reference:
    try:
        require_extra("a comparison with transformers", "torch", "transformers")
        from mil_lower.converters.hub.families.decoders import open_reference

        return open_reference(files, request, context, functions)
    except Error as error:
        return GraphReference(functions, [f"{SHARED_IMPORTER[:-1]}, and {error}."])


def _no_place(names: list[str]) -> str:
    more = f" and {len(names) - 1} more have" if len(names) > 1 else " has"
    return f"'{names[0]}'{more} no place in the model that {CONFIG} describes"
