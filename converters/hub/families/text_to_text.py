"""T5, BART and their like: an encoder that reads a text."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from mil_lower.converters.checkpoint.facts import DEFAULT_ANSWER, dim_count, token_count
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.generation import generation_settings
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.recipe import Encoder
from mil_lower.converters.hub.senses import refuse_other_senses
from mil_lower.converters.hub.tasks import GENERATION
from mil_lower.converters.source import Request
from mil_lower.graph import ops
from mil_lower.graph.core import Origin, located
from mil_lower.graph.function import Graph
from mil_lower.graph.types import INT32, INT64
from mil_lower.workflow.text import Text


def encoder(files: Files, config: Any, request: Request) -> Encoder | None:
    if type(config) not in (classes := transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING):
        return None
    refuse_other_senses(config, request, GENERATION)
    context = token_count(request.context, _positions(config, "decoder"), DEFAULT_ANSWER)
    length = dim_count(request, "sequence", _positions(config, "encoder"), context)
    pad = generation_settings(files).get("pad_token_id", getattr(config, "pad_token_id", None)) or 0

    def media(model: Any) -> dict[str, Text]:
        with blaming("transformers cannot tell its vocabulary"):
            return {"input_ids": Text(len(model.get_input_embeddings().weight), pad, "attention_mask")}

    def declare(graph: Graph) -> dict[str, Any]:
        found = {}
        for argument, name in (("source", "input_ids"), ("mask", "attention_mask")):
            with located(Origin("Cast", name)):
                found[argument] = ops.cast(graph.input(name, INT32, (1, length)), INT64)
        return found

    def process(inputs: Any) -> dict[str, torch.Tensor]:
        return {
            "source": torch.tensor(inputs["input_ids"]).long(),
            "mask": torch.tensor(inputs["attention_mask"]).long(),
        }

    reads = f"up to {length} tokens (--dim sequence=N), padded with token {pad}"
    return Encoder(classes[type(config)], context, media, declare, process, reads, dims=("sequence",))


def _positions(config: Any, part: str) -> int | None:
    config = getattr(config, part, config)
    return getattr(config, f"max_{part}_position_embeddings", None) or getattr(config, "max_position_embeddings", None)
