"""Linear attention and state-space layers on one chunk, in forms that keep padding out of their state.

transformers gives each such kernel one name and signature in all the models that use it. Its own forms take no mask for
tokens at the end, and unroll a loop over the chunk.

Each recurrence here is S ← exp(g)·S + k·uᵀ with the output qᵀ·S. A padding token gets g = 0 and u = 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# A delta rule's state and queries are so small that their products vanish on the Neural Engine (rule N30). Measuring
# cannot scale a state, so it is held at this many times transformers' own. Powers of two change no digits.
_STATE_GAIN, _QUERY_GAIN = 64, 16


class Scans:
    """`real` is [1, tokens], with 1 for a real token and 0 for padding."""

    def __init__(self, real: Tensor) -> None:
        self._real = real[..., None]
        self._states: list[Tensor] = []

    @property
    def kernels(self) -> dict[str, Callable[..., Any]]:
        """By the name of the function that each replaces."""
        return {
            "torch_chunk_gated_delta_rule": self._gated_delta_rule,
            "torch_recurrent_gated_delta_rule": self._gated_delta_rule,
            "mamba2_chunk_scan": self._mamba2,
        }

    def made(self, state: Any) -> bool:
        return any(state is own for own in self._states)

    def _gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        initial_state: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **unused: Any,
    ) -> tuple[Tensor, Tensor]:
        """Yang et al. (2024): u = β·(v − kᵀ·exp(g)·S). Each u depends on those before, so they solve a system."""
        if use_qk_l2norm_in_kernel:
            query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
        q, k = (_by_head(x, value.shape[2]) for x in (query * (_QUERY_GAIN / math.sqrt(query.shape[-1])), key))
        beta, decay = (beta * self._real).mT[..., None], _Decay((g * self._real).mT)
        u = beta * (value.transpose(1, 2) * _STATE_GAIN - decay.from_start * (k @ initial_state))
        if k.shape[2] > 1:
            u = _inverse(beta * (k @ k.mT) * decay.between) @ u
        output, state = decay.scan(q, k, u, initial_state)
        self._states.append(state)
        return output / (_QUERY_GAIN * _STATE_GAIN), state

    def _mamba2(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        *,
        initial_states: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0, math.inf),
        **unused: Any,
    ) -> tuple[Tensor, Tensor]:
        """Dao and Gu (2024): g = A·dt and u = x·dt. The state is stored transposed."""
        dt = dt if dt_bias is None else dt + dt_bias
        dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit) * self._real
        q, k, u = (_by_head(x, dt.shape[2]) for x in (C, B, hidden_states * dt[..., None]))
        output, state = _Decay((A * dt).mT).scan(q, k, u, initial_states.mT)
        self._states.append(state := state.mT)
        return output if D is None else output + D[:, None] * hidden_states, state


class _Decay:
    """How much is left of what was in the state, given g as [1, heads, tokens].

    Each span has a sum of its own. The difference of two running sums would lose a short span in fp16.
    """

    def __init__(self, g: Tensor) -> None:
        ones = torch.ones(g.shape[-1], g.shape[-1])
        so_far = g[..., None, :] * ones.tril()
        self.from_start = so_far.sum(-1, keepdim=True).exp()  # [1, heads, tokens, 1]
        self.between = (so_far @ ones.tril(-1)).exp() * ones.tril()  # At [i, j], from token j to token i.

    def scan(self, q: Tensor, k: Tensor, u: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs as [1, tokens, heads, size], and the last state."""
        output = self.from_start * (q @ state) + (q @ k.mT * self.between) @ u
        state = state * self.from_start[:, :, -1:] + (k.mT * self.between[:, :, -1:]) @ u
        return output.transpose(1, 2).contiguous(), state


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[1, tokens, groups, size] as [1, heads, tokens, size]."""
    x = x.transpose(1, 2)
    return x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _inverse(a: Tensor) -> Tensor:
    """Of I + the part of `a` below its diagonal. Each round joins the inverses of two blocks on the diagonal."""
    places = torch.arange(a.shape[-1])
    inverse = torch.eye(len(places))
    for power in range((len(places) - 1).bit_length()):
        block = places // 2**power
        corners = a * ((block[:, None] == block + 1) & (block % 2 == 0))
        inverse = inverse - (inverse @ corners @ inverse if power else corners)
    return inverse
