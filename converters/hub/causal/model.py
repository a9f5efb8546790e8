"""The general route for decoders. Nothing here knows an architecture, so each model is checked once it is traced."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.converters.checkpoint.facts import CHUNK, choose_cache, choose_context, describe_decoder
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.generation import generation_notes, generation_settings
from mil_lower.converters.decoder import DECODED_TOKENS, Decoder
from mil_lower.converters.hub.causal.caches import NeedsSingleTokens
from mil_lower.converters.hub.causal.centring import centre_keys
from mil_lower.converters.hub.causal.forward import Forward
from mil_lower.converters.hub.causal.functions import build_function
from mil_lower.converters.hub.causal.loading import Checkpoint
from mil_lower.converters.hub.causal.reference import Reading, TransformersReference, read
from mil_lower.converters.hub.causal.storage import Layout
from mil_lower.converters.hub.loading import quietly
from mil_lower.converters.reference import GraphReference
from mil_lower.converters.source import Hints, Presets, Request, Source
from mil_lower.converters.torch_import.tensors import array_of
from mil_lower.converters.torch_import.tracer import Tracer
from mil_lower.graph.core import Value
from mil_lower.graph.errors import Error, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array

_CHECKED_TOKENS = CHUNK + 7 + DECODED_TOKENS  # A whole chunk, and one with padding.
_LARGEST_ERROR = 0.02  # Relative. Rounding the cache to fp16 gives about a twentieth of this.


def read_causal(files: Files, request: Request) -> Source:
    with quietly():
        checkpoint, cache = Checkpoint(files, request), choose_cache(request)
        # Positions that leave room for every slot of the cache, for a model that counts the padding's too.
        roomy = max(checkpoint.positions - checkpoint.positions % 32 - CHUNK + 1, 1)
        context = choose_context(request, checkpoint.positions if checkpoint.takes_positions else roomy)
        model, settings = checkpoint.load(), generation_settings(files)
        try:
            decoder, functions, centres = _trace(model, files, context, cache, newest_last=False)
        except Error as error:
            try:
                decoder, functions, centres = _trace(model, files, min(context, roomy), cache, newest_last=True)
            except Error:
                raise UnsupportedError(
                    f"{type(model).__name__} cannot be converted with a cache: {error}\n"
                    "docs/architectures.md lists the architectures that can. To convert this one without a cache, "
                    "load it yourself and give the module to mil_lower.convert"
                ) from error
            choose_context(request, roomy)
            checkpoint.notes.append(
                "It takes its newest keys to be last, so each layer moves its cache before it reads it."
            )
    notes = [f"Traced from transformers' {type(model).__name__}.", *checkpoint.notes]
    if decoder.recurrent:
        padding = ", and a short chunk must be padded with the id -1" * (decoder.chunk > 1)
        notes.append(f"Its state is recurrent: a call can go back only to position 0{padding}.")
    return Source(
        functions,
        lambda: TransformersReference(model, decoder, functions, centres),
        decoder=decoder,
        hints=Hints(private_state=True),
        presets=Presets(notes=notes + generation_notes(settings)),
    )


def _trace(
    model: Any, files: Files, context: int, cache: str, newest_last: bool
) -> tuple[Decoder, dict[str, Graph], dict[int, Array]]:
    """With the centres that are taken from the keys, by layer."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = np.random.default_rng(0).integers(vocabulary // 16, vocabulary // 2 + 1, min(_CHECKED_TOKENS, context))
    reading = read(model, ids.tolist(), context)
    layout = replace(Layout.of(reading.cache, len(ids)), newest_last=newest_last)
    if layout.pieces and cache == "io":
        raise UnsupportedError("its recurrent state cannot be passed in and out: leave out --cache io")
    varies = layout.layers and context > 256 and not newest_last
    forward = Tracer(Forward(model, list(layout.pieces), newest_last), {"slots": 1} if varies else {})

    def build(chunk: int) -> tuple[Decoder, dict[str, tuple[Graph, list[Value]]]]:
        stored = (layout.layers * (2 if layout.pieces else 1), layout.heads, layout.head_size)
        size = min(vocabulary, reading.logits.shape[-1])
        decoder = describe_decoder(files, model.config.model_type, size, context, cache, stored, chunk)
        decoder = replace(decoder, recurrent=bool(layout.pieces))
        return decoder, {each.name: build_function(forward, layout, decoder, each) for each in decoder.functions}

    try:
        decoder, built = build(CHUNK)
    except NeedsSingleTokens:
        decoder, built = build(1)
    functions, keys = {name: pair[0] for name, pair in built.items()}, {name: pair[1] for name, pair in built.items()}
    error, label = _worst_call(decoder, functions, reading)
    centred, centres = centre_keys(decoder, functions, keys, [array_of(pair[0]) for pair in reading.cache.rows])
    if centres and (found := _worst_call(decoder, centred, reading))[0] < error:
        functions, (error, label) = centred, found
    else:
        centres = {}
    if error > _LARGEST_ERROR:
        raise UnsupportedError(f"with a cache of fixed size, its logits are off by {error:.0%} in {label}")
    return decoder, functions, centres


def _worst_call(decoder: Decoder, functions: dict[str, Graph], reading: Reading) -> tuple[float, str]:
    """The largest relative error of the logits, and where it is.

    A model can be traced and still be wrong, say if it takes its newest keys to be in the last slots. Each call is
    judged by its middle token, and the decoded tokens together, since a near tie between experts may go either way.
    """
    ids = reading.ids if decoder.chunk > 1 else reading.ids[: 2 * DECODED_TOKENS]
    steps = list(decoder.steps({"input_ids": np.array(ids)}, functions))
    errors: dict[str, list[float]] = {}
    with np.errstate(all="ignore"):
        for step, outputs in zip(steps, GraphReference(functions).run(steps), strict=True):
            start = step.inputs["position"].item()
            end = max(len(ids) - DECODED_TOKENS, 1) if step.function == "prefill" else len(ids)
            for got, want in zip(outputs["logits"][0], reading.logits[0, start:end], strict=False):
                error = np.linalg.norm(got - want) / (np.linalg.norm(want - want.mean()) + 1e-30)
                errors.setdefault(step.label if len(outputs["logits"][0]) > 1 else step.function, []).append(error)
    return max((float(np.nan_to_num(np.median(found), nan=np.inf)), label) for label, found in errors.items())
