"""One call of a transformers model on a run of tokens that follows those in the cache, in a form that exports."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias
from unittest import mock

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from mil_lower.converters.hub.caching.caches import Piece, TracedCache
from mil_lower.converters.hub.caching.experts import mix_experts
from mil_lower.converters.hub.caching.scans import Scans
from mil_lower.converters.hub.wrapping import Wrapper

# Within it, the model gets these inputs of a function beside its tokens, which start at that position.
Showing: TypeAlias = Callable[[Mapping[str, Tensor], Tensor | int], AbstractContextManager[None]]


def logits_of(model: Any, cache: Any, input_ids: Tensor, **others: Tensor) -> Tensor:
    """`position_ids` is dropped for a model that takes none."""
    parameters = inspect.signature(model.forward).parameters
    given = {name: tensor for name, tensor in others.items() if name in parameters}
    name = next((name for name in ("past_key_values", "cache_params") if name in parameters), "cache")
    return model(input_ids=input_ids, use_cache=True, **given, **{name: cache}).logits


class Forward(Wrapper):
    def __init__(self, model: Any, pieces: Sequence[Piece], newest_last: bool, showing: Showing | None = None) -> None:
        super().__init__(model)
        self._pieces, self._newest_last, self._showing = pieces, newest_last, showing

    def forward(
        self, input_ids: Tensor, position: Tensor, places: Tensor, slots: Tensor, real: Tensor, **others: Tensor
    ) -> dict[str, Tensor]:
        """`slots` has a 1 for each slot that is attended over. `others` are the states, and what shows a picture.

        The outputs are the logits and the new states.
        """
        pieces = {piece: others[str(piece)] for piece in self._pieces}
        filled = slots.shape[1] - input_ids.shape[1] if self._newest_last else position
        cache = TracedCache(self._model.config, filled, slots.shape[1], real, pieces)
        with _exportable(self._model, cache.scans), self._showing(others, position) if self._showing else nullcontext():
            logits = logits_of(self._model, cache, input_ids, position_ids=places, attention_mask=slots)
        return {"logits": logits} | {str(piece): tensor for piece, tensor in cache.pieces.items()}


@contextmanager
def _exportable(model: Any, scans: Scans) -> Iterator[None]:
    """Replace each kind of part whose Python code branches on a tensor's numbers."""
    with ExitStack() as undo:

        def replace(owner: Any, name: str, new: Any) -> None:
            undo.enter_context(mock.patch.object(owner, name, new))

        replace(ALL_EXPERTS_FUNCTIONS, "get_interface", lambda name, default: mix_experts)
        for source in {sys.modules[type(part).__module__] for part in model.modules()}:
            for name in scans.kernels.keys() & vars(source).keys():
                replace(source, name, scans.kernels[name])
        for part in model.modules():
            # The context ends before the length at which RoPE would change its frequencies.
            if isinstance(kind := vars(part).get("rope_type"), dict):
                replace(part, "rope_type", dict.fromkeys(kind, "default"))
            elif kind in ("dynamic", "longrope"):
                replace(part, "rope_type", "default")
        yield
