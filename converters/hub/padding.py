"""Whether a model gives a padded text the answer that it gives the text alone, and making a classifier do so.

A decoder's head does not look at the mask. It takes the last token that is not the pad id, or with no pad id the last
slot, and its positions count the padding before a text. XLNet's head always takes the last slot.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from mil_lower.converters.hub.loading import blaming

_NO_TOKEN = -1  # The pad id that a model without one is given.
_LENGTH = 8  # Of the row that is tried. Half of it is padding.
_LARGEST_CHANGE = 1e-4  # Relative.


@dataclass(frozen=True)
class Repadding:
    """Moves a text to the start of its row, or to the end, and fills the rest with the model's own pad id."""

    pad: int
    to_end: bool

    def __call__(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        mask = inputs["attention_mask"]
        counts = mask.cumsum(1)
        if self.to_end:
            start = (counts < mask.sum(1, keepdim=True)).sum(1, keepdim=True) + 1
        else:
            start = (counts == 0).sum(1, keepdim=True)
        places = torch.arange(mask.shape[1]) + start
        padded = inputs | {"input_ids": inputs["input_ids"].masked_fill(mask == 0, self.pad)}
        return {name: torch.cat([rows, rows], 1).gather(1, places) for name, rows in padded.items()}


def hide_padding(model: Any, run: Callable[..., Any], most_tokens: int | None) -> Repadding | None:
    """What the inputs of `run` need, if anything. It is found by trying a text with other tokens after it."""
    config = model.config.get_text_config()
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING  # Its head reads the first token.
    if is_encoder or most_tokens == 1:
        return None
    length = min(_LENGTH, most_tokens or _LENGTH)
    real = length // 2
    with blaming("transformers cannot run it"):
        inputs = _trial(config, length, real)
        want = run(**{name: rows[:, :real] for name, rows in inputs.items()})["logits"]

        def agrees(given: dict[str, Tensor]) -> bool:
            return _is_close(run(**given)["logits"], want)

        if agrees(inputs):
            return None
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = _NO_TOKEN
        if config.pad_token_id < 0:
            model.get_input_embeddings().register_forward_pre_hook(lambda _, given: given[0].clamp(min=0))
        ways = [Repadding(config.pad_token_id, to_end) for to_end in (False, True)]
        # If padding leaks from either side, the first way is what the tokenizer would do.
        return next((way for way in ways if agrees(way(inputs))), ways[0])


def feels_padding(module: Callable[[Tensor, Tensor], Any], config: Any, pad: int, most_tokens: int | None) -> bool:
    """Whether padding after a text changes its results, as in a model that convolves or pools along the tokens."""
    length = min(4 * _LENGTH, most_tokens or 4 * _LENGTH)
    real = length // 3 + 1
    ids, mask = _trial(config.get_text_config(), length, real).values()
    try:
        if isinstance(module, torch.nn.Module):
            # A copy that shares the weights, since a short text makes BigBird give up its sparse attention for good.
            module = copy.deepcopy(module, {id(one): one for one in (*module.parameters(), *module.buffers())})
        alone, padded = module(ids[:, :real], mask[:, :real]), module(ids.masked_fill(mask == 0, pad), mask)
    except Exception:  # Some models take only certain lengths. Tracing reports any other fault.
        return False
    return not all(_is_close(padded[name][:, : want.shape[1]], want) for name, want in alone.items())


def _trial(config: Any, length: int, real: int) -> dict[str, Tensor]:
    """A text of `real` tokens, with other tokens after it."""
    slots = torch.arange(length)[None]
    size = getattr(config, "vocab_size", 256)  # A model that reads characters has none.
    inputs = {"input_ids": (slots + size // 2) % size, "attention_mask": (slots < real).long()}
    if type(end := getattr(config, "eos_token_id", None)) is int and 0 <= end < size:
        inputs["input_ids"][0, real - 1] = end  # Some heads need one.
    return inputs


def _is_close(got: Tensor, want: Tensor) -> bool:
    return bool((got - want).norm() <= _LARGEST_CHANGE * want.norm())
