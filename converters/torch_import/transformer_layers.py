"""What the fused kernels of PyTorch's transformer layers compute, in ops that can be exported."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F

_PADDING = "mil_lower_padding"  # The attribute of a tensor that stands for a nested one.


def _zeroed(x: Tensor, padding: Tensor, checks: bool = True) -> Tensor:
    """An encoder takes its fast path, which leaves zeros for padding, only if that is at the end of each row."""
    if checks:
        flags = padding.to(x.dtype)
        padding = padding & ((flags - F.pad(flags, (0, 1), value=1)[:, 1:]).amax() <= 0)
    return x.masked_fill(padding[..., None], 0)


class PaddingZeros:
    """Has an `nn.TransformerEncoder` give what it does in inference, although its fast path is turned off."""

    REPAIR = "nn.TransformerEncoder gives zeros for padding, as it does under no_grad."

    def __init__(self) -> None:
        self.are_used, self._are_on = False, True

    def add_to(self, part: torch.nn.Module) -> None:
        def after_layers(layer: Any, args: Any, given: dict[str, Any], y: Tensor) -> Tensor:
            padding = given.get("src_key_padding_mask")
            if padding is None or given.get("src_mask") is not None or y.ndim != 3 or not self._are_on:
                return y
            self.are_used = True
            return _zeroed(y, padding != 0, getattr(part, "mask_check", True))

        is_fast = getattr(part, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if is_fast and type(part).forward is torch.nn.TransformerEncoder.forward:
            part.layers[-1].register_forward_hook(after_layers, with_kwargs=True)

    def left_out(self) -> AbstractContextManager[object]:
        """As PyTorch computes it while gradients are on."""
        return patch.object(self, "_are_on", False)


def _attention(q: Any, k: Any, v: Any, width: int, heads: int, weight: Any, bias: Any, *rest: Any) -> tuple[Any, Any]:
    """The fused kernel that `nn.MultiheadAttention` takes in TorchScript. A mask of kind 1 is for padding."""
    out_weight, out_bias, mask, needs_weights, averages, kind = rest
    parts = zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT / math.sqrt(width // heads)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if kind == 1 else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    y = F.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, None if not needs_weights else shares.mean(1) if averages else shares


def _encoder_layer(x: Any, width: int, *rest: Any) -> Any:
    """The same for `nn.TransformerEncoderLayer`."""
    attention, (uses_gelu, norm_first, eps), weights, (mask, kind) = rest[:5], rest[5:8], rest[8:16], rest[16:]
    if (padding := getattr(x, _PADDING, None)) is not None:
        mask, kind = padding, 1

    def attend(x: Any) -> Any:
        return _attention(x, x, x, width, *attention, mask, False, False, kind)[0]

    def feed(x: Any) -> Any:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *weights[4:6])), *weights[6:])

    for step, (gain, shift) in ((attend, weights[:2]), (feed, weights[2:4])):
        norm = partial(F.layer_norm, normalized_shape=(width,), weight=gain, bias=shift, eps=eps)
        x = x + step(norm(x)) if norm_first else norm(x + step(x))
    return x if padding is None else _nested(x, padding)


def _nested(x: Tensor, padding: Tensor) -> Tensor:
    setattr(nested := x.clone(), _PADDING, padding)
    return nested


KERNELS: dict[str, Callable[..., Any]] = {  # By their names in TorchScript.
    "aten::_native_multi_head_attention": _attention,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
    "aten::_nested_tensor_from_mask_left_aligned": lambda *_: True,  # `_zeroed` asks this in each call.
    "aten::_nested_tensor_from_mask": lambda x, kept, _: _nested(x, ~kept),
    "aten::to_padded_tensor": lambda x, *_: _zeroed(x, getattr(x, _PADDING)),
}
