"""Models that continue a text. Nothing here knows an architecture, so each model is checked once it is traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from mil_lower.converters.checkpoint.facts import CHUNK, DEFAULT_CONTEXT, decoder_stage, decoder_workflow, token_count
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.generation import generation_notes, generation_settings
from mil_lower.converters.hub.caching.caches import NeedsSingleTokens, NotingCache, Piece, remembering
from mil_lower.converters.hub.caching.checkpoint import Checkpoint
from mil_lower.converters.hub.caching.forward import Forward, Showing, logits_of
from mil_lower.converters.hub.loading import blaming, quietly
from mil_lower.converters.hub.reference import TransformersReference, check_tracing
from mil_lower.converters.hub.tasks import GENERATION
from mil_lower.converters.remembering import RECURRENT, ReaderGraph, memory_name, recall, replace_memory
from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_import.eval_mode import evaluating
from mil_lower.converters.torch_import.tracer import Tracer
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.errors import Error, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, INT32, INT64, Array, with_dim
from mil_lower.workflow.picture import PictureFeatures
from mil_lower.workflow.sight import FEATURES, LEFT, POSITIONS, Sight
from mil_lower.workflow.stages import Generate, Reader

_NOTED_TOKENS = 7


class Eyes(NamedTuple):
    """What a decoder needs to take pictures."""

    sight: Sight
    look: Reader
    encoder: Graph
    see: Callable[[Mapping[str, Array]], dict[str, Array]]  # The encoder, in PyTorch.
    showing: Showing


def read_causal(checkpoint: Checkpoint, request: Request) -> Source:
    request.refuse_shapes()
    # Positions that leave room for every slot of the cache, for a model that counts the padding's too.
    roomy = max(checkpoint.positions - checkpoint.positions % 32 - CHUNK + 1, 1)
    most = checkpoint.positions if checkpoint.takes_positions else roomy
    context, model = token_count(request.context, most, DEFAULT_CONTEXT), checkpoint.load()
    try:
        source = trace_decoder(model, checkpoint.files, request, context)
    except Error as error:
        try:
            source = trace_decoder(model, checkpoint.files, request, min(context, roomy), newest_last=True)
        except Error:
            raise UnsupportedError(
                f"{type(model).__name__} cannot be converted with a cache: {error}\n"
                "docs/architectures.md lists the architectures that can. To convert this one without a cache, "
                "load it yourself and give the module to mil_lower.convert"
            ) from error
        token_count(request.context, roomy, DEFAULT_CONTEXT)
        checkpoint.notes.append(
            "It takes its newest keys to be last, so each layer moves its cache before it reads it."
        )
    return with_decoder_notes(source, model, checkpoint)


def with_decoder_notes(source: Source, model: Any, checkpoint: Checkpoint) -> Source:
    notes = [f"Traced from transformers' {type(model).__name__}.", *checkpoint.notes]
    if (stage := source.workflow.generate) and stage.recurrent:
        padding = ", and a short chunk must be padded with the id -1" if stage.chunk > 1 else ""
        notes.append(f"Its state is recurrent: a call can go back only to position 0{padding}.")
    notes += generation_notes(generation_settings(checkpoint.files))
    return replace(source, presets=replace(source.presets, notes=notes))


def open_reference(
    files: Files, request: Request, context: int, functions: Mapping[str, Graph]
) -> TransformersReference:
    """For functions that were built without transformers."""
    with quietly():
        model = Checkpoint(files, replace(request, task=GENERATION)).load()
    return TransformersReference(model, functions, partial(_score, model, context))


def _score(model: Any, context: int, ids: Sequence[int], cache: NotingCache | None = None) -> Any:
    """Tokens past the context are padding, and repeat its last position."""
    others = {"position_ids": torch.arange(len(ids)).clamp(max=context - 1)[None]} if len(ids) > context else {}
    return logits_of(model, NotingCache(model.config) if cache is None else cache, torch.tensor([ids]), **others)


def trace_decoder(
    model: Any, files: Files, request: Request, context: int, newest_last: bool = False, eyes: Eyes | None = None
) -> Source:
    """With `newest_last`, the model is shown its keys moved up, like those of a sequence with padding before it."""
    vocabulary, count = model.get_input_embeddings().weight.shape[0], min(_NOTED_TOKENS, context)
    with blaming("transformers cannot run it"), evaluating(model):
        noted = NotingCache(model.config)
        scored = _score(model, context, [vocabulary // 2] * count, noted).shape[-1]
    pieces = noted.piece_shapes(count)
    varies = noted.rows and context > 256 and not newest_last
    forward = Tracer(Forward(model, list(pieces), newest_last, eyes and eyes.showing), {"slots": 1} if varies else {})

    def build(chunk: int) -> tuple[Generate, dict[str, Graph]]:
        stage = decoder_stage(files, request, min(vocabulary, scored), context, chunk)
        stage = replace(
            stage, functions=[f for f in stage.functions if noted.rows or not f.reach], recurrent=bool(pieces)
        )
        if eyes:
            look = eyes.look if chunk > 1 else replace(eyes.look, tokens=1)
            stage = replace(stage, functions=[*stage.functions, look], sight=eyes.sight)
        width = int(eyes.encoder.outputs[FEATURES].shape[-1]) if eyes else 0
        return stage, {
            f.name: _function(forward, stage, f, pieces, bool(noted.rows), newest_last, width) for f in stage.functions
        }

    try:
        stage, functions = build(CHUNK)
    except NeedsSingleTokens:
        stage, functions = build(1)
    reference = TransformersReference(model, functions, partial(_score, model, context))
    workflow = decoder_workflow(model.config.model_type, stage, functions)
    if eyes:
        functions[eyes.sight.encoder], workflow.outputs[FEATURES] = eyes.encoder, PictureFeatures()
        reference = replace(reference, see=eyes.see, showing=eyes.showing)
    check_tracing(reference, workflow)
    return Source(functions, lambda: reference, workflow=workflow)


def _function(
    forward: Tracer,
    stage: Generate,
    function: Reader,
    pieces: Mapping[Piece, tuple[int, ...]],
    attends: bool,
    newest_last: bool,
    width: int,
) -> Graph:
    """`width` is that of a picture's features."""
    reader, count = ReaderGraph(stage, function), function.tokens
    ids, position, slots = reader.ids, reader.position, reader.seen if attends else count
    marks_padding = stage.recurrent and count > 1
    with located(Origin("Inputs", "inputs")):
        real = ops.cast(ids >= 0, FLOAT32) if marks_padding else constant(np.ones((1, count)))
        # Padding may lie past the context, and so past the end of a table of positions (rule B16).
        positions = ops.minimum(ops.arange(count) + position, stage.context - 1)
        seen = ops.arange(slots)[None] >= slots - count - position if newest_last else constant(np.ones((1, slots)))
        inputs = {
            "input_ids": ops.cast(ops.maximum(ids, 0) if marks_padding else ids, INT64),
            "position": ops.cast(ops.reshape(position, ()), INT64),
            "places": ops.cast(ops.reshape(positions, (1, count)), INT64),
            "slots": ops.cast(seen, INT64),
            "real": real,
        }
        continues = position > 0  # A call at position 0 starts from zeros, whatever is remembered.
    if function.looks:
        inputs[FEATURES] = reader.graph.input(FEATURES, FLOAT32, (1, count, width))
        inputs[LEFT] = reader.graph.input(LEFT, INT32, (1, count))
    if stage.sight and stage.sight.has_grid_positions:
        inputs[POSITIONS] = reader.graph.input(POSITIONS, INT32, (3, count))
    names = {piece: memory_name(RECURRENT, piece.layer, piece) for piece in pieces}
    for piece, name in names.items():
        with located(Origin("Cache", name)):
            inputs[str(piece)] = ops.where(continues, recall(reader.graph, name, pieces[piece]), 0)

    def append(role: str, layer: int, new: Value) -> Value:
        held = reader.append(role, layer, ops.reshape(new, with_dim(new.shape, 2, count)))
        if not newest_last:
            return held
        padded = ops.pad(held, [(0, 0), (0, 0), (slots - count, 0), (0, 0)])
        return ops.strided_slice(padded, (0, 0, reader.start, 0), held.shape)

    outputs = forward(inputs, remembering(append))
    for piece, name in names.items():
        with located(Origin("Cache", name)):
            replace_memory(reader.graph, name, ops.reshape(outputs[str(piece)], pieces[piece]))
    with located(Origin("Outputs", "logits")):
        # A model that takes a range of positions gives their count as a formula.
        logits = ops.reshape(ops.cast(outputs["logits"], FLOAT32), (1, count, outputs["logits"].shape[-1]))
        return reader.finish(logits * real[..., None] if marks_padding else logits)
