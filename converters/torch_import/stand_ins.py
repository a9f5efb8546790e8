"""Ops that take the place of PyTorch's during an export, because its own would fix a flexible length.

`torch.istft`, `torch.linspace` and `max_pool1d` take a length as a plain int, and a recurrent layer finds its result's
shape by running every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LIBRARY = torch.library.Library("mil_lower", "FRAGMENT")
_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _define(schema: str, compute: Callable[..., Any], infer: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, infer, "Meta")


def _istft_type(z: Tensor, n_fft: int, hop: int | None, *rest: Any) -> Tensor:
    _, _, center, _, _, length, return_complex = rest
    if length is None:
        length = (z.shape[-1] - 1) * (hop or n_fft // 4) + (n_fft % 2 if center else n_fft)
    return z.new_empty((*z.shape[:-2], length), dtype=z.dtype if return_complex else z.dtype.to_real())


def _recurrent(kind: str, x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    return list(getattr(torch, kind)(x, states if kind == "lstm" else states[0], *rest))


def _recurrent_type(kind: str, x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    bidirectional = rest[-2]
    output = x.new_empty((*x.shape[:2], states[0].shape[2] * (2 if bidirectional else 1)))
    return [output, *(state.new_empty(state.shape) for state in states)]


_define(
    "istft(Tensor z, int n_fft, int? hop_length, int? win_length, Tensor? window, bool center, bool normalized, "
    "bool? onesided, SymInt? length, bool return_complex) -> Tensor",
    torch.istft,
    _istft_type,
)
_define(
    "recurrent(str kind, Tensor x, Tensor[] states, Tensor[] params, bool has_biases, int num_layers, float dropout, "
    "bool train, bool bidirectional, bool batch_first) -> Tensor[]",
    _recurrent,
    _recurrent_type,
)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    settings = (n_fft, hop_length, win_length, window, center, normalized, onesided, length, return_complex)
    return torch.ops.mil_lower.istft(input, *settings)


def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **storage: Any) -> Tensor:
    """Each half is counted from its own end, as PyTorch does, so that both ends are exact."""
    places = torch.arange(steps, dtype=torch.float32, device=storage.get("device"))
    last = torch.full_like(places, steps - 1)
    step = (end - start) / last.clamp(min=1)
    points = torch.where(2 * places <= last, start + step * places, end - step * (last - places))
    return points.to(dtype or torch.get_default_dtype())


def _max_pool1d(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *rest: Any, **flags: Any
) -> Tensor:
    """As a pool of pictures that are one row high."""
    sizes = ((1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation))
    pairs = [(height, width if isinstance(width, int) else width[0]) for height, width in sizes]
    flags.pop("return_indices", None)
    return torch.max_pool2d(input.unsqueeze(-2), *pairs, *rest, **flags).squeeze(-2)


class StandIns(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.istft:
            return _istft(*args, **kwargs)
        if func is torch.linspace and isinstance(args[2] if len(args) > 2 else kwargs.get("steps"), torch.SymInt):
            return _linspace(*args, **kwargs)
        kind = getattr(func, "__name__", "")
        if kind == "max_pool1d" and args and isinstance(args[0].shape[-1], torch.SymInt):
            return _max_pool1d(*args, **kwargs)
        # The form for packed sequences has a list as its fourth argument.
        if kind in _LAYERS and func is getattr(torch, kind) and len(args) == 9 and isinstance(args[3], bool):
            states = list(args[1]) if kind == "lstm" else [args[1]]
            return tuple(torch.ops.mil_lower.recurrent(kind, args[0], states, *args[2:]))
        return func(*args, **kwargs)
