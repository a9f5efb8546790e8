"""The encoder of a transformers model, and one call of its decoder, in forms that export."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from mil_lower.converters.hub.wrapping import Wrapper
from mil_lower.converters.remembering import KEYS, SOURCE, VALUES
from mil_lower.converters.torch_import.private import assume


class _TracedCache(cache_utils.Cache):
    """Always gives all of its slots. The model's own masks hide the unused ones, as they do for a static cache."""

    is_compileable = True

    def __init__(self, is_source: bool, slots: int, filled: Any) -> None:
        super().__init__(layers=[cache_utils.DynamicLayer()])
        self._is_source, self._slots, self._filled = is_source, slots, filled

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *rest: Any, **options: Any) -> tuple[Tensor, Tensor]:
        first, second = (KEYS, layer_idx), (VALUES, layer_idx)
        if self._is_source:
            first, second = (SOURCE, 2 * layer_idx), (SOURCE, 2 * layer_idx + 1)
        remember = torch.ops.mil_lower.remember
        return remember(keys, *first, self._slots), remember(values, *second, self._slots)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._filled

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._slots, 0


def encoded_by(model: Any, source: Tensor, mask: Tensor | None) -> Any:
    return model.get_encoder()(source, **({} if mask is None else {"attention_mask": mask}))


class EncoderForward(Wrapper):
    def forward(self, source: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        return {"encoded": encoded_by(self._model, source, mask)[0]}


class DecoderForward(Wrapper):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__(model)
        self._context = context

    def forward(self, ids: Tensor, position: Tensor, encoded: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        start = position.item()  # These models count positions with Python's integers.
        assume(start >= 0)
        assume(start <= self._context - ids.shape[1])
        cache = cache_utils.EncoderDecoderCache(
            _TracedCache(False, self._context, start),
            _TracedCache(True, encoded.shape[1], 0),
        )
        outputs = self._model(
            encoder_outputs=BaseModelOutput(encoded),
            attention_mask=mask,
            decoder_input_ids=ids,
            decoder_attention_mask=torch.ones(1, self._context, dtype=torch.long),
            use_cache=True,
            cache=cache,
        )
        return {"logits": outputs.logits}
