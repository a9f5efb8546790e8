"""Pools during an export, where PyTorch's own would fix a flexible size because they take it as a plain int."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_POOL = re.compile(r"(adaptive_)?(avg|max|lp)_pool([123])d")


def pool_for(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Tensor] | None:
    """What to call in place of `func`, if that is such a pool."""
    if not (pool := _POOL.fullmatch(getattr(func, "__name__", ""))):
        return None
    kind, rank, x = pool[2], int(pool[3]), args[0] if args else kwargs["input"]
    if pool[1]:
        return partial(_adaptive_pool, func, kind, rank) if _is_flexible(x.shape[-rank:]) else None
    place = 2 if kind == "lp" else 1
    if _is_flexible(_as_list(args[place] if args[place:] else kwargs["kernel_size"])):
        return partial(_lp_pool, rank) if kind == "lp" else partial(_pool, func, kind, rank)
    return _max_pool1d if pool[0] == "max_pool1d" and _is_flexible(x.shape[-1:]) else None


def _is_flexible(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _as_list(item: Any) -> list[Any]:
    return list(item) if isinstance(item, Sequence) else [item]


def _per_axis(sizes: Any, rank: int) -> list[Any]:
    return listed * rank if len(listed := _as_list(sizes)) == 1 else listed


def _reduced(x: Tensor, kind: str, axis: int) -> Tensor:
    return x.mean(axis, keepdim=True) if kind == "avg" else x.amax(axis, keepdim=True)


def _adaptive_pool(func: Any, kind: str, rank: int, input: Tensor, output_size: Any, **flags: Any) -> Tensor:
    """A strip, as in `AdaptiveMaxPool2d((None, 1))`, is a reduction of the other axes."""
    counts = zip(range(-rank, 0), _per_axis(output_size, rank), strict=True)
    changed = {axis: count for axis, count in counts if str(count) not in ("None", str(input.shape[axis]))}
    if len(changed) == rank or any(str(count) != "1" for count in changed.values()):
        return func(input, output_size, **flags)
    for axis in changed:
        input = _reduced(input, kind, axis)
    return input


def _lp_pool(rank: int, input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, **flags: Any) -> Tensor:
    means = _pool(getattr(F, f"avg_pool{rank}d"), "avg", rank, input.pow(norm_type), kernel_size, stride, **flags)
    return (means * math.prod(_per_axis(kernel_size, rank))).pow(1 / norm_type)


def _pool(func: Any, kind: str, rank: int, input: Tensor, kernel_size: Any, *rest: Any, **named: Any) -> Tensor:
    """Where the kernel is flexible and spans its whole axis, that axis is reduced first."""
    names = ["stride", "padding", *(["dilation"] if kind == "max" else []), "ceil_mode"]
    names += ["return_indices"] if kind == "max" else ["count_include_pad", "divisor_override"]
    given = dict(zip(names, rest, strict=False)) | named
    kernel, stride = _per_axis(kernel_size, rank), given.get("stride")
    has_stride = stride is not None and not (isinstance(stride, Sequence) and not stride)
    strides = _per_axis(stride, rank) if has_stride else list(kernel)
    pads, dilations = _per_axis(given.get("padding", 0), rank), _per_axis(given.get("dilation", 1), rank)
    for axis in range(-rank, 0):
        is_plain = (pads[axis], dilations[axis]) == (0, 1) and not given.get("divisor_override")
        if is_plain and isinstance(kernel[axis], torch.SymInt) and kernel[axis] == input.shape[axis]:
            input = _reduced(input, kind, axis)
            kernel[axis] = strides[axis] = 1
    if all(isinstance(n, int) and n == 1 for n in (*kernel, *strides)) and not any(pads):
        return input
    return func(input, kernel, **given | {"stride": strides})


def _max_pool1d(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *rest: Any, **flags: Any
) -> Tensor:
    """As a pool of pictures that are one row high."""
    sizes = ((1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation))
    pairs = [(height, width if isinstance(width, int) else width[0]) for height, width in sizes]
    flags.pop("return_indices", None)
    return torch.max_pool2d(input.unsqueeze(-2), *pairs, *rest, **flags).squeeze(-2)
