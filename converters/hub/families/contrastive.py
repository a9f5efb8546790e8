"""Models that put pictures and texts in one space, such as CLIP and SigLIP. Each tower is a function."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.families.pictures import picture_recipe, processor_of
from mil_lower.converters.hub.families.text import load_tokenizer, pad_token
from mil_lower.converters.hub.lengths import own_limit, positions
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.padding import feels_padding
from mil_lower.converters.hub.recipe import Function, Recipe, Size
from mil_lower.converters.hub.tasks import FEATURES, Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import INT64
from mil_lower.workflow.meanings import Embedding, SharedSpace
from mil_lower.workflow.stages import Call
from mil_lower.workflow.text import Text

_PICTURE, _TEXT, _MASK = "image_embeds", "text_embeds", "attention_mask"
_USUAL_TOKENS, _TRIED_TOKENS = 77, 8  # The first is CLIP's.
_TOLERANCE = 1e-3  # In cosines.


class Tower(torch.nn.Module):
    """A model with no method for one tower is run whole, on `others`. Nothing reads the other tower's result."""

    def __init__(self, model: Any, method: str, output: str, others: dict[str, Tensor]) -> None:
        super().__init__()
        self.model, self.method, self.output, self.others = model, method, output, others

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        if hasattr(self.model, self.method):
            vector = getattr(self.model, self.method)(**inputs).pooler_output
        else:
            vector = self.model(**inputs, **self.others)[self.output]
        return {self.output: torch.nn.functional.normalize(vector, dim=-1)}


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    if not {"pixel_values", "input_ids"} <= inspect.signature(model.forward).parameters.keys():
        raise _refusal(model)
    processor, tokenizer, config = processor_of(model, files), load_tokenizer(files), model.config.get_text_config()
    has_mask = _MASK in getattr(tokenizer, "model_input_names", [_MASK])
    vocab_size, most = config.vocab_size, positions(tower := getattr(model, "text_model", model))
    limit, pad = own_limit(tower, tokenizer, None), pad_token(vocab_size, tokenizer, config)
    rng = np.random.default_rng(0)
    pixels = torch.tensor(processor.run(rng.integers(256, size=(64, 64, 3)))[None], dtype=torch.float32)
    ids = torch.tensor(rng.integers(vocab_size // 4, vocab_size // 2, (4, min(_TRIED_TOKENS, most or _TRIED_TOKENS))))
    if type(end := getattr(config, "eos_token_id", None)) is int and 0 <= end < vocab_size:
        ids[:, -1] = end
    texts = {"input_ids": ids} | ({_MASK: torch.ones_like(ids)} if has_mask else {})
    looks = Tower(model, "get_image_features", _PICTURE, {name: rows[:1] for name, rows in texts.items()})
    reads = Tower(model, "get_text_features", _TEXT, {"pixel_values": pixels})
    space = _space(model, looks, reads, pixels, texts)

    found = picture_recipe(looks, processor, {_PICTURE: space, _TEXT: Embedding()})
    length = Size(min(limit or _USUAL_TOKENS, _USUAL_TOKENS), 1, most, "tokens" if limit != _USUAL_TOKENS else "")
    if feels_padding(lambda ids, mask: reads(input_ids=ids, **{_MASK: mask} if has_mask else {}), config, pad, most):
        length = Size(full := limit or _USUAL_TOKENS, full, full)  # It was trained on texts that were padded to this.
    text = Text(vocab_size, pad, _MASK if has_mask else None, limit=limit)
    stages: list[Any] = [Call("embed_image"), Call("embed_text")]
    found.presets.notes.append(
        f"Both embeddings have length 1. The logit of a match is {space.scale:.6g} times their dot product"
        + (f", plus {space.bias:.6g}." if space.bias else ".")
    )
    found.presets.metadata |= {"logit_scale": str(space.scale), "logit_bias": str(space.bias)}
    return replace(
        found,
        sizes={**found.sizes, "batch": Size(1), "sequence": length},
        workflow=replace(found.workflow, stages=stages, inputs=found.workflow.inputs | {"input_ids": text}),
        later={"embed_text": Function(reads, dict.fromkeys(texts, (INT64, ("batch", "sequence"))))},
        tokenizer=files,
        loaded_tokenizer=tokenizer,
    )


def _space(model: Any, looks: Tower, reads: Tower, pixels: Tensor, texts: dict[str, Tensor]) -> SharedSpace:
    """Models keep their scale in many forms, so it is found from the logits. That also checks the two towers."""
    with blaming("transformers cannot run it"):
        if (logits := model(pixel_values=pixels, **texts).get("logits_per_image")) is None:
            raise _refusal(model)
        picture, vectors = looks(pixel_values=pixels)[_PICTURE], reads(**texts)[_TEXT]
        cosines = (picture.reshape(-1, picture.shape[-1]) @ vectors.T).amax(0).double()
    has_bias = hasattr(model, "logit_bias")  # As a model has that was trained to judge each pair by itself.
    bias = float(model.logit_bias) if has_bias else 0.0
    scale = float(cosines @ (logits := logits.double().ravel() - bias) / (cosines @ cosines))
    if not (logits - scale * cosines).abs().max() <= _TOLERANCE * scale:
        raise _refusal(model)
    return SharedSpace(_TEXT, float(f"{scale:.6g}"), float(f"{bias:.6g}"), "sigmoid" if has_bias else "softmax")


def _refusal(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(model).__name__} does not score a picture and a text by the cosine of their embeddings. Pass --task "
        f"{FEATURES.name} for one part of it, or load it yourself and give the module to mil_lower.convert"
    )
