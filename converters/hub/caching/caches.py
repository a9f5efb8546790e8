"""The caches that transformers' models are given: one that notes what they store, and one that is traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from mil_lower.converters.hub.caching.scans import Scans
from mil_lower.converters.remembering import KEYS, VALUES
from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError

_LIBRARY = torch.library.Library("mil_lower", "FRAGMENT")
# Stores a layer's new keys or values, and gives all that are in the first slots.
_LIBRARY.define("remember(Tensor new, str role, int layer, SymInt slots) -> Tensor")
_LIBRARY.impl("remember", lambda new, role, layer, slots: new.new_empty(1, new.shape[1], slots, new.shape[3]), "Meta")

_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)


def remembering(store: Callable[[str, int, Value], Value]) -> ImportRules:
    """Rules under which each use of the op `remember` calls `store` with its role, its layer and its new rows."""
    rules = ImportRules()
    rules.imports("remember", namespace="mil_lower")(lambda new, role, layer, slots: store(role, layer, new))
    return rules


class NeedsSingleTokens(UnsupportedError):
    """A layer has no form that can skip padding."""


class Piece(NamedTuple):
    """One tensor of recurrent state, by its place in transformers' cache."""

    layer: int
    kind: str  # "conv_states" or "recurrent_states"
    number: int

    def __str__(self) -> str:
        return f"{self.kind}_{self.layer}_{self.number}"


class NotingCache(cache_utils.DynamicCache):
    """transformers' own cache, for a call from position 0."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        if odd := [layer for layer in self.layers if type(layer) not in _KNOWN_LAYERS]:
            raise UnsupportedError(f"its cache has layers of the kind {type(odd[0]).__name__}")
        self.rows: list[tuple[Tensor, Tensor]] = []  # The keys and values of each layer that stores some.

    def update(self, key_states: Any, value_states: Any, *rest: Any, **options: Any) -> Any:
        if key_states is not None:
            self.rows.append((key_states, value_states))
        return super().update(key_states, value_states, *rest, **options)

    def piece_shapes(self, tokens: int) -> dict[Piece, tuple[int, ...]]:
        """After a call on so many tokens. Refuses a model that has stored what a package cannot."""
        shapes, pieces = [tuple(tensor.shape) for pair in self.rows for tensor in pair], _pieces(self)
        if not shapes and not pieces:
            raise UnsupportedError("it does not use transformers' cache")
        if odd := [shape for shape in shapes if len(shape) != 4 or shape[::2] != (1, tokens)]:
            raise UnsupportedError(f"for {tokens} tokens it stores keys or values of shape {list(odd[0])}")
        if not all(tensor.is_floating_point() for tensor in pieces.values()):
            raise UnsupportedError("its recurrent state holds integers, and Core ML's state is fp16 (rule A10)")
        return {piece: tuple(tensor.shape) for piece, tensor in pieces.items()}


class TracedCache(cache_utils.DynamicCache):
    """A cache of `slots` slots that is filled up to `position`.

    A key's slot is its position, in a sliding layer too, so the model's own masks hide what a query must not see.
    """

    is_compileable = True  # As with a static cache, a model may not leave a mask out.

    def __init__(
        self, config: Any, position: Tensor | int, slots: int, real: Tensor, pieces: Mapping[Piece, Tensor]
    ) -> None:
        super().__init__(config=config)
        self._position, self._slots, self._real, self._stored = position, slots, real, 0
        self.scans = Scans(real)
        for piece, tensor in pieces.items():
            layer = self.layers[piece.layer]
            getattr(layer, piece.kind)[piece.number] = tensor.clone()  # Some models write into it.
            getattr(layer, f"is_{piece.kind}_initialized")[piece.number] = layer.has_previous_state[piece.number] = True

    @property
    def pieces(self) -> dict[Piece, Tensor]:
        return _pieces(self)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor | int:
        return self._position

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._slots, 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The caller counts the tokens."""

    def update(self, key_states: Any, value_states: Any, *rest: Any, **options: Any) -> Any:
        if key_states is None:
            return None, None
        layer, self._stored = self._stored, self._stored + 1
        pair = ((KEYS, key_states), (VALUES, value_states))
        return tuple(torch.ops.mil_lower.remember(new, role, layer, self._slots) for role, new in pair)

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Tensor:
        """The state is the inputs up to the last real token. A product picks them, as a gather needs the CPU."""
        held = self.layers[layer_idx].conv_states
        whole, size = torch.cat([held[state_idx], conv_states], -1), held[state_idx].shape[-1]
        if conv_states.shape[-1] == 1:
            held[state_idx] = whole[..., 1:]
        else:
            picks = torch.arange(whole.shape[-1])[:, None] == torch.arange(size) + self._real.int().sum()
            held[state_idx] = whole @ picks.to(whole.dtype)
        return whole

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **options: Any) -> Any:
        if self._real.shape[1] > 1 and not self.scans.made(recurrent_states):
            raise NeedsSingleTokens(f"layer {layer_idx} cannot skip padding")
        last = recurrent_states if isinstance(recurrent_states, Tensor) else recurrent_states[-1]
        self.layers[layer_idx].recurrent_states[state_idx] = last
        return last


def _pieces(cache: Any) -> dict[Piece, Tensor]:
    return {
        Piece(index, kind, number): tensor
        for index, layer in enumerate(cache.layers)
        for kind in ("conv_states", "recurrent_states")
        for number, tensor in getattr(layer, kind, {}).items()
        if tensor is not None
    }
