"""A mixture of experts with shapes that do not depend on the routing, for transformers' `ExpertsInterface`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def mix_experts(layer: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`x` is [tokens, width], and the others [tokens, experts for each token].

    One token reads only its own experts' weights. A chunk would need most of them, so it goes through all, and those
    that a token did not choose get a share of 0.
    """
    tokens, width = x.shape
    count = layer.down_proj.shape[0]
    picked = chosen[0] if tokens == 1 else None
    if picked is None:
        shares = ((chosen[..., None] == torch.arange(count)) * shares[..., None]).sum(1)

    def project(x: Tensor, name: str) -> Tensor:
        def read(tensor: Tensor) -> Tensor:
            return tensor if picked is None else tensor.index_select(0, picked)

        weight = read(getattr(layer, name))
        y = x @ (weight if layer.is_transposed else weight.mT)
        return y + read(getattr(layer, f"{name}_bias"))[:, None] if layer.has_bias else y

    y = project(x[None], "gate_up_proj" if layer.has_gate else "up_proj")  # [experts, tokens, inner width]
    inner = (layer._apply_gate if layer.has_gate else layer.act_fn)(y.flatten(0, 1))
    y = project(inner.unflatten(0, (-1, tokens)), "down_proj")
    if layer.has_post_expert_norm:
        experts = torch.arange(count).repeat_interleave(tokens) if picked is None else picked
        y = layer._apply_post_expert_norm(y.flatten(0, 1), experts).view(-1, tokens, width)
    return (y * shares.T[..., None]).sum(0)
