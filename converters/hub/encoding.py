"""An encoder-decoder checkpoint as `encode`, `prefill` and `decode`. Its family says what the encoder reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mil_lower.converters.checkpoint.files import CONFIG, GENERATION_CONFIG, Files
from mil_lower.converters.checkpoint.generation import generation_notes, generation_settings, read_rules
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.hub.caching.caches import remembering
from mil_lower.converters.hub.caching.encoder_forward import DecoderForward, EncoderForward, encoded_by
from mil_lower.converters.hub.families.table import ENCODERS
from mil_lower.converters.hub.loading import blaming, load_config, quietly
from mil_lower.converters.hub.recipe import Encoder
from mil_lower.converters.hub.reference import TransformersReference, check_tracing
from mil_lower.converters.hub.streaming import stream_model
from mil_lower.converters.hub.tasks import GENERATION
from mil_lower.converters.remembering import SOURCE, ReaderGraph, memories_of, memory_name, recall, replace_memory
from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_import.tracer import Tracer
from mil_lower.graph import ops
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, INT32, INT64, Array, Type, with_dim
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.meanings import TokenScores
from mil_lower.workflow.stages import LOGITS, Call, Generate, Reader

_ENCODE, _CHUNK = "encode", 32
_BY_HAND = "load it yourself and give its parts to mil_lower.convert as modules"


def read_encoder_decoder(files: Files, request: Request) -> Source:
    with quietly():
        config, settings = load_config(files), generation_settings(files)
        config._attn_implementation = "eager"  # Every model has it, and the graph's passes recognise it.
        if (family := next(filter(None, (read(files, config, request) for read in ENCODERS)), None)) is None:
            raise UnsupportedError(
                f"the encoder-decoders that convert read a text, a recording or a picture, and "
                f"'{config.model_type}' reads more than one, or another kind: {_BY_HAND}"
            )
        request.refuse_shapes(family.dims)
        model = family.prepare(stream_model(files, config, family.model_class, GENERATION)[0])
        stages = family.stages(Call(_ENCODE), _generate(model, settings, family.context))
        stage = Workflow(stages).generate
        assert stage is not None
        if stray := stage.stray_tokens() + [
            token for token in stage.end_tokens if token not in range(stage.vocab_size)
        ]:
            raise InvalidError(
                f"{settings.where} names the token {stray[0]!r}, but ids are 0 to {stage.vocab_size - 1}"
            )
        try:
            graphs = _functions(model, family, stage)
            media, outputs = dict(family.media(model)), {LOGITS: TokenScores()}
            workflow = Workflow(stages, media, memories_of(graphs), {**outputs}, config.model_type)
            reference = TransformersReference(model, graphs, partial(_score, model), partial(_encode, model, family))
            check_tracing(reference, workflow)
        except Error as error:
            raise UnsupportedError(
                f"{family.model_class.__name__} cannot be converted with a cache: {error}\n"
                f"To do without one, {_BY_HAND}"
            ) from error
    answer = f"up to {stage.context} tokens (--context), starting with token {stage.start[0]}"
    notes = [f"Call encode on {family.reads}. Then decode {answer}.", *generation_notes(settings, family.not_applied)]
    presets = replace(family.presets, notes=[*notes, *family.presets.notes])
    return Source(graphs, lambda: reference, workflow=workflow, presets=presets)


def _generate(model: Any, settings: Settings, context: int) -> Generate:
    def token(name: str) -> Any:
        return settings.get(name, getattr(model.config, name, None))

    start, end = token("decoder_start_token_id"), token("eos_token_id")
    if (start := token("bos_token_id") if start is None else start) is None:
        raise InvalidError(f"neither {GENERATION_CONFIG} nor {CONFIG} has a decoder_start_token_id")
    with blaming("transformers cannot tell its vocabulary"):
        size = len(model.get_output_embeddings().weight)
    ends = [] if end is None else end if isinstance(end, list) else [end]
    functions = [Reader("prefill", min(_CHUNK, context), reach=context), Reader("decode", 1, reach=context)]
    return Generate(functions, context, size, ends, read_rules(settings, ends, size), start=[start])


def _encode(model: Any, family: Encoder, inputs: Mapping[str, Array]) -> dict[str, Any]:
    given = family.process(inputs)
    encoded = encoded_by(model, given["source"], given.get("mask"))
    return {"encoder_outputs": encoded} | ({"attention_mask": given["mask"]} if "mask" in given else {})


def _score(model: Any, ids: Sequence[int], **source: Any) -> Any:
    return model(decoder_input_ids=torch.tensor([ids]), use_cache=False, **source).logits


def _functions(model: Any, family: Encoder, stage: Generate) -> dict[str, Graph]:
    """`encode` remembers the source's keys and values, and any mask in one more row. The decoder needs nothing else."""
    encode, decoder = Graph(_ENCODE), Tracer(DecoderForward(model, stage.context))
    inputs = family.declare(encode)
    encoded, mask = Tracer(EncoderForward(model))(inputs)["encoded"], inputs.get("mask")

    def note(role: str, layer: int, new: Value) -> Value:
        if role == SOURCE:
            replace_memory(encode, memory_name(role, layer), new)
        return Value(Type(new.dtype, new.shape if role == SOURCE else with_dim(new.shape, 2, stage.context)))

    # The decoder's layers project the source into keys and values. Nothing reads the rest of this call.
    unread = {"ids": Type(INT64, (1, 1)), "position": Type(INT32, (1,))}
    unread |= {} if mask is None else {"mask": Type(FLOAT32, mask.shape)}
    decoder({name: Value(type) for name, type in unread.items()} | {"encoded": encoded}, remembering(note))
    if not encode.states:
        raise UnsupportedError("its decoder does not cache the keys and values of its source")
    mask_row, shape = memory_name(SOURCE, len(encode.states)), next(iter(encode.states.values())).shape
    if mask is not None:
        with located(Origin("Cache", mask_row)):
            column = ops.reshape(ops.where(ops.not_equal(mask, 0), 1.0, 0.0), (1, 1, -1, 1))
            replace_memory(encode, mask_row, ops.broadcast_to(column, shape))

    def decode(function: Reader) -> Graph:
        reader, source = ReaderGraph(stage, function), Value(encoded.type)

        def remember(role: str, layer: int, new: Value) -> Value:
            if role == SOURCE:
                return recall(reader.graph, memory_name(role, layer), new.shape)
            return reader.append(role, layer, new)

        with located(Origin("Inputs", "inputs")):
            given = {"ids": ops.cast(reader.ids, INT64), "position": reader.position}
            if mask is not None:
                given["mask"] = ops.reshape(recall(reader.graph, mask_row, shape)[:, :1, :, :1], (1, -1))
        graph = reader.finish(decoder(given | {"encoded": source}, remembering(remember))["logits"])
        if any(value is source for node in graph.nodes for value in node.operands):
            raise UnsupportedError("its decoder reads the encoder's output other than through the cache")
        return graph

    return {_ENCODE: encode} | {function.name: decode(function) for function in stage.functions}
