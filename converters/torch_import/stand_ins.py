"""Ops that take the place of PyTorch's during an export, because its own would fix a flexible size or fail.

`torch.istft`, `torch.linspace` and pools take a size as a plain int, and a recurrent layer finds its result's shape by
running every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mil_lower.converters.torch_import.fake_quantizers import AS_FLOATS
from mil_lower.converters.torch_import.flexible_pools import pool_for
from mil_lower.converters.torch_import.packing import Packing
from mil_lower.converters.torch_import.places import is_write_at_places, write_at_places
from mil_lower.converters.torch_import.private import ASSERT, PACK, PAD, pytree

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
    *settings, batch_first, lengths = rest
    layer, first = getattr(torch, kind), states if kind == "lstm" else states[0]
    if lengths is None:
        return list(layer(x, first, *settings, batch_first))
    data, batch_sizes = PACK(x, lengths, False)
    output, *last = layer(data, batch_sizes, first, *settings)
    return [PAD(output, batch_sizes, False, 0, len(x))[0], *last]


def _observed_quantize(x: Tensor, *rest: Any) -> Tensor:
    return torch.fused_moving_avg_obs_fake_quant(x, *(held.clone() for held in rest[:6]), *rest[6:])


def _recurrent_type(kind: str, x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    bidirectional = rest[-3]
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
    "bool train, bool bidirectional, bool batch_first, Tensor? lengths) -> Tensor[]",
    _recurrent,
    _recurrent_type,
)
_define(
    "observed_quantize(Tensor x, Tensor observes, Tensor quantizes, Tensor least, Tensor most, Tensor scale, "
    "Tensor zero, float averaging, int low, int high, int axis, bool per_row=False, bool symmetric=False) -> Tensor",
    _observed_quantize,
    lambda x, *rest: torch.empty_like(x),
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


def _truth(tensor: Tensor) -> bool:
    """Asked here, so that the question is seen to come from the module's code and not from an op's."""
    return bool((tensor if tensor.dtype == torch.bool else tensor != 0).item())


def _is_symbolic(item: Any) -> bool:
    return any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in pytree.tree_leaves(item))


def _of_limited_norm(func: Any, input: Tensor, weight: Tensor, *, max_norm: float, **rest: Any) -> Any:
    """An embedding shortens the rows that it looks up, in its weight. With all shortened, that is no longer state."""
    torch.embedding_renorm_(weight.detach(), torch.arange(weight.shape[0]), max_norm, rest["norm_type"])
    return func(input, weight, **rest)


class StandIns(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._packing = Packing()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # In the body of a `torch.cond`.
            return func(*args, **kwargs)
        return (self._stand_in(func, args, kwargs) or func)(*args, **kwargs)

    def _stand_in(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, packing = getattr(func, "__name__", ""), self._packing
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
            packing.forget(next(iter(args), None))
        if func is torch.linspace and isinstance(args[2] if len(args) > 2 else kwargs.get("steps"), torch.SymInt):
            return _linspace
        if func is torch.as_tensor and args and _is_symbolic(args[0]):
            return torch.tensor
        if func is torch.as_tensor and args and isinstance(args[0], np.ndarray) and args[0].dtype == object:
            return lambda sizes, *rest, **named: torch.tensor(sizes.tolist(), *rest, **named)  # From `lengths.numpy()`.
        if name in ("__getitem__", "select.int") and (batch := packing.batch_of(*args)) is not None:
            return lambda *_: batch
        if name in _LAYERS and func is getattr(torch, name) and len(args) == 9:
            return partial(self._recur, name)
        if name == "__setitem__" and is_write_at_places(*args):
            return write_at_places
        if func in (F.embedding, F.embedding_bag) and kwargs.get("max_norm") is not None:
            return partial(_of_limited_norm, func)
        if func is PACK or func is PAD:
            return packing.pack if func is PACK else packing.pad
        return _ALWAYS.get(func) or pool_for(func, args, kwargs)

    def _recur(self, kind: str, *args: Any) -> Any:
        is_packed = not isinstance(args[3], bool)
        states = args[1 + is_packed]
        states = list(states) if kind == "lstm" else [states]
        if is_packed:
            return self._packing.recur(kind, args[0], args[1], states, *args[3:])
        return tuple(torch.ops.mil_lower.recurrent(kind, args[0], states, *args[2:], None))


_ALWAYS: dict[Any, Callable[..., Any]] = {
    **AS_FLOATS,
    torch.istft: _istft,
    torch.fused_moving_avg_obs_fake_quant: torch.ops.mil_lower.observed_quantize,
    Tensor.__format__: lambda tensor, _: "tensor",  # In the message of a check.
    ASSERT: lambda condition, message: ASSERT(_truth(condition) if torch.is_tensor(condition) else condition, message),
    Tensor.__contains__: lambda tensor, item: _truth((tensor == item).any()),
    Tensor.data.__get__: Tensor.detach,
    Tensor.__int__: lambda tensor: int(tensor.item()),  # As `_truth`.
    **dict.fromkeys([Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero], _truth),
    **dict.fromkeys([Tensor.equal, torch.equal], lambda a, b: a.shape == b.shape and _truth((a == b).all())),
    **dict.fromkeys([Tensor.allclose, torch.allclose], lambda *a, **k: _truth(torch.isclose(*a, **k).all())),
}
