"""The rule for attention over time, if each query sees a bounded run of keys.

However a mask is spelled, it is computed for a long clip, and the band of keys that it lets through is read from it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant, scalar
from mil_lower.graph.core import Node, Value
from mil_lower.graph.streaming.call import Call, Flow
from mil_lower.graph.streaming.clip import Clip, Refusal
from mil_lower.graph.streaming.layouts import Operands, series
from mil_lower.graph.types import BOOL, INT32, Array

_HIDDEN = -1e4  # A bias this low leaves a key no weight in fp32.
_FEWEST_STEPS, _MOST_STEPS = 64, 4096  # In the clips that are tried.


class Band(NamedTuple):
    """For the queries of one call, what is added to the scores of the keys from step `first` on."""

    bias: Array
    first: int


def attends(call: Call, node: Node, operands: Operands) -> list[Flow]:
    if not all(isinstance(x, Flow) and x.axis == x.chunk.ndim - 2 for x in operands[:3]):
        raise Refusal("its queries and its keys do not both run over time")
    q, k, v = map(series, operands[:3])
    rows, advance = call.unit(q.rate), call.unit(k.rate)
    band = _band(call.clip, node, call.unit(call.chunk))
    seen = np.isfinite(band.bias).reshape(-1, *band.bias.shape[-2:]).max(0)
    last = band.first + seen.shape[1] - 1 - seen[:, ::-1].argmax(1)
    looks_ahead = not dims.same(q.size, k.size) or bool((last > np.arange(rows)).any())
    k, v = (call.masked(x, start=True, end=looks_ahead) for x in (k, v))
    q = call.delayed(q, max(call.least_delay(x, last) for x in (k, v)))

    repeats, places = np.divmod(np.arange(q.rate) - q.delay, rows)
    starts = (repeats - repeats[0]) * advance
    bias = np.full((*band.bias.shape[:-2], q.rate, starts[-1] + seen.shape[1]), -np.inf, band.bias.dtype)
    for row, (place, start) in enumerate(zip(places, starts, strict=True)):
        bias[..., row, start : start + seen.shape[1]] = band.bias[..., place, :]
    used = np.flatnonzero(np.isfinite(bias).reshape(-1, bias.shape[-1]).any(0))
    bias, first = bias[..., used[0] : used[-1] + 1], int(band.first + repeats[0] * advance + used[0])

    keys, values = (call.steps(x, first, bias.shape[-1]) for x in (k, v))
    mask = _mask(bias, call.inside(k, first, bias.shape[-1], end=looks_ahead), q.chunk)
    plain = {"behind": None, "ahead": None, "replacement": -math.inf, "guard": True}
    (chunk,) = node.with_operands(q.chunk, keys, values, constant(0, INT32), mask, **plain)
    return [call.result(node.output, chunk, q.delay, replace(q, is_steady=False))]


def _mask(bias: Array, inside: Value | None, like: Value) -> Value:
    if bias[np.isfinite(bias)].any():
        added = constant(bias, like.dtype)
        return added if inside is None else ops.where(inside, added, -math.inf)
    return constant(bias == 0) if inside is None else constant(bias == 0) & inside


def _band(clip: Clip, node: Node, chunk: int) -> Band:
    if scalar(node.operands[3]) is None or not all(map(clip.is_table, node.operands[4:])):
        raise Refusal("its mask depends on an input. Leave that input out, or make it a constant")
    rows, advance = (int(clip.slope(value.shape[-2]) * chunk) for value in node.operands[:2])
    calls = 2 * max(2, dims.ceil_div(_FEWEST_STEPS // 2, min(rows, advance)))
    while True:
        bias = _bias(clip, node, calls * chunk)
        if band := _middle(bias, calls // 2, rows, advance):
            break
        if (calls := 2 * calls) * max(rows, advance) > _MOST_STEPS:
            raise Refusal(f"it attends to the whole clip, to all of its past, or over {_MOST_STEPS // 2:,} steps far")
    bias = _bias(clip, node, (calls + 2) * chunk)
    again = _middle(bias, calls // 2, rows, advance)
    if again is None or again.first != band.first or not _is_same(again.bias, band.bias):
        raise Refusal("its mask depends on the length of the clip")
    if not _repeats(bias, rows, advance):
        share = math.gcd(rows, advance)
        for count in range(1, calls * share // 2):
            if _repeats(bias, rows // share * count, advance // share * count):
                block = math.lcm(clip.least_chunk, chunk * count // math.gcd(chunk * count, share))
                raise Refusal(
                    f"its mask and the strides repeat every {block} steps. Use a chunk of {block} or {2 * block}"
                )
        raise Refusal("its mask does not repeat from chunk to chunk")
    return band


def _bias(clip: Clip, node: Node, steps: int) -> Array:
    """What is added to the scores [..., queries, keys] of a clip, with -inf for each key that is hidden."""
    queries, keys = (np.arange(dims.substitute(value.shape[-2], {clip.time: steps})) for value in node.operands[:2])
    ahead = keys - queries[:, None] - scalar(node.operands[3])
    least, most = (math.inf if node.attrs[side] is None else node.attrs[side] for side in ("behind", "ahead"))
    bias = np.where((ahead >= -least) & (ahead <= most), np.float32(0), -np.inf)
    for mask in node.operands[4:]:
        table = clip.table(mask, steps)
        is_hiding = node.attrs["replacement"] <= _HIDDEN or mask.dtype != BOOL
        if not is_hiding:
            raise Refusal(f"the keys that it masks with {node.attrs['replacement']:g} still count")
        bias = np.where(table, bias, -np.inf) if mask.dtype == BOOL else bias + table
    return np.where(bias <= _HIDDEN, -np.inf, bias)


def _middle(bias: Array, call: int, rows: int, advance: int) -> Band | None:
    """The band of one call. None if it reaches an end of the clip."""
    own = bias[..., call * rows : (call + 1) * rows, :]
    seen = np.flatnonzero(np.isfinite(own).reshape(-1, own.shape[-1]).any(0))
    if own.shape[-2] < rows or not len(seen) or seen[0] == 0 or seen[-1] == own.shape[-1] - 1:
        return None
    return Band(own[..., seen[0] : seen[-1] + 1], int(seen[0]) - call * advance)


def _repeats(bias: Array, rows: int, advance: int) -> bool:
    return _is_same(bias[..., rows:, advance:], bias[..., :-rows, :-advance])


def _is_same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-5)
