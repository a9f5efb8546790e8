"""How many tokens a text model takes, and which lengths its package has unless the user chooses."""

from __future__ import annotations

from typing import Any

import torch

from mil_lower.converters.hub.recipe import Size

_SHORTEST = 32
_NO_LIMIT = 10**9  # transformers gives a tokenizer without a limit one of 1e30.
# Converting checks the model at its longest length, which takes time in proportion to its weights at least.
_CAPS, _MOST_WORK = (2048, 1024, 512), 2.5e11


def positions(model: Any) -> int | None:
    for name, table in model.named_modules():
        if name.endswith("embeddings.position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return int(table.num_embeddings - table.padding_idx - 1)  # RoBERTa counts positions from after that row.
    return _as_limit(getattr(model.config, "max_position_embeddings", None))


def own_limit(model: Any, tokenizer: Any, listed: int | None) -> int | None:
    """Where the checkpoint's library cuts a text. What sentence-transformers has `listed` overrides the tokenizer."""
    limits = (positions(model), listed or _as_limit(getattr(tokenizer, "model_max_length", None)))
    return min(filter(None, limits), default=None)


def lengths(model: Any, usual: int, limit: int | None, *, exact: bool) -> Size:
    """Powers of two up to the limit, or for a model that needs `exact` lengths all of them."""
    tables = sum(part.weight.numel() for part in model.modules() if isinstance(part, torch.nn.Embedding))
    weights = sum(weight.numel() for weight in model.parameters()) - tables
    cap = next((cap for cap in _CAPS if cap * weights <= _MOST_WORK), _CAPS[-1])
    top, takes = min(limit or cap, cap), f"takes {limit:,}" if limit else "names no limit"
    why = "" if top == limit else f"The checkpoint {takes}, but more would make the conversion slow."
    if exact:
        unit = "tokens, and any padding changes this model's results"
        return Size(usual, 1, positions(model), unit, range(1, top + 1), why)
    listed = [*(2**power for power in range(top.bit_length()) if _SHORTEST <= 2**power < top), top]
    return Size(usual, 1, positions(model), "tokens, with padding hidden by attention_mask", listed, why)


def _as_limit(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 < value < _NO_LIMIT else None
