"""Scaled dot-product attention, over all keys at once or tile by tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value, constant
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.op import contents
from mil_lower.graph.ops.activations import softmax
from mil_lower.graph.ops.elementwise import cast, exp, logical_and, maximum, real_abs, same_dtype, tanh, unify, where
from mil_lower.graph.ops.linalg import matmul
from mil_lower.graph.ops.reductions import reduce_max, reduce_sum
from mil_lower.graph.ops.shapes import arange, broadcast_to, narrow, reshape, with_rank
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import Way
from mil_lower.graph.traits import Role, Traits
from mil_lower.graph.types import BOOL, FLOAT16, FLOATS, INT32, INTEGERS, Type, require_kind

_HIDDEN_FP16 = -3e4  # Finite, and still so with a score added (rules B5, B17).
_LARGEST_SUM_FP16 = 2**15


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    offset: Operand = 0,
    window: int | None = None,
    softcap: float = 0,
) -> Value:
    """softmax(scale·q·kᵀ + mask)·v, for q of [batch, heads, queries, size] and k, v of [batch, groups, keys, size].

    Each run of heads / groups query heads shares one key and value head. `scale` defaults to 1/√size. `softcap` c
    turns a score s into c·tanh(s/c), ahead of the mask. `mask` broadcasts to [batch, heads, queries, keys]: it is
    added, or it is bool and true for the keys that count. A query whose keys it all hides gives zeros.

    Query i is at position `offset` + i. With `causal` it sees no key after that position, and with `window` no key
    that is `window` or more before it. An `offset` given at run time must leave each query a key to see.
    """
    q, k, v = unify(q, k, v, kinds=FLOATS)
    first = as_value(offset)
    require_kind(first.dtype, INTEGERS, "the offset")
    if first.size != 1:
        raise InvalidError(f"the offset must be one integer, not {first.type}")
    if window is not None and window < 1:
        raise InvalidError(f"the window must hold at least one key, not {window}")
    if min(q.ndim, k.ndim) < 2:
        raise InvalidError(f"attention needs queries and keys of rank 2 or more, not {q.type} and {k.type}")
    if mask is not None:
        mask = as_value(mask)
        require_kind(mask.dtype, "bf", "the mask")
        mask = mask if mask.dtype == BOOL else cast(mask, q.dtype)
    start, behind, ahead = _known_offset(first), None if window is None else window - 1, 0 if causal else None
    strays = start is not None and may_see_nothing(start, q.shape[-2], k.shape[-2], behind, ahead)
    return attend(
        q,
        k,
        v,
        reshape(cast(first, INT32), ()),
        mask,
        scale=default_scale(q.shape[-1]) if scale is None else float(scale),
        softcap=float(softcap),
        behind=behind,
        ahead=ahead,
        guard=mask is not None or strays,
    )


def default_scale(head_size: Dim) -> float:
    if not dims.is_static(head_size):
        raise UnsupportedError(f"the head size {dims.describe(head_size)} is flexible: pin it, or give the scale")
    return 1 / math.sqrt(max(head_size, 1))


def may_see_nothing(offset: Dim, queries: Dim, keys: Dim, behind: int | None, ahead: int | None) -> bool:
    """Whether the first or the last query may be too far from every key."""
    early = ahead is not None and not dims.at_most(0, offset + ahead)
    return early or (behind is not None and not dims.at_most(offset + queries - behind, keys))


def _is_grouped(q: Shape, k: Shape) -> bool:
    return len(q) > 2 and dims.is_static(q[-3], k[-3]) and q[-3] > k[-3] > 0 and q[-3] % k[-3] == 0


def score_shape(q: Shape, k: Shape) -> Shape:
    heads = (*k[:-3], q[-3]) if _is_grouped(q, k) else k[:-2]
    return (*dims.broadcast(q[:-2], heads), q[-2], k[-2])


def _attend_type(q: Type, k: Type, v: Type, *masks: Type, **attrs: object) -> Type:
    require_kind(same_dtype(q, k, v), FLOATS)
    if not len(q.shape) == len(k.shape) == len(v.shape) or not all(map(dims.may_equal, k.shape[:-1], v.shape)):
        raise InvalidError("q, k and v must have one rank, and k and v may differ only in their last dim")
    if not dims.may_equal(q.shape[-1], k.shape[-1]):
        raise InvalidError(f"queries have the size {dims.describe(q.shape[-1])}, but keys {dims.describe(k.shape[-1])}")
    scores = score_shape(q.shape, k.shape)
    for shape in (mask.shape for mask in masks):
        pairs = zip(shape[::-1], scores[::-1], strict=False)
        if len(shape) > len(scores) or not all(dims.may_equal(a, 1) or dims.may_equal(a, b) for a, b in pairs):
            raise InvalidError(f"a mask of {dims.show(shape)} does not broadcast to the scores, {dims.show(scores)}")
    return Type(q.dtype, (*scores[:-1], v.shape[-1]))


def _attend_cost(node: Node) -> Shape:
    (q, k, *_), result = node.operands, node.output
    return (*result.shape[:-1], k.shape[-2], q.shape[-1] + result.shape[-1])


def _attend_timing(node: Node, operand: int, axis: int) -> Way:
    from_end = node.operands[operand].ndim - axis
    if operand > 2 or from_end > 2:
        return Way.STEPWISE
    if from_end == 1:
        return Way.WHOLE
    is_placed = node.attrs["behind"] is not None or node.attrs["ahead"] is not None
    return Way.ATTENDS if operand or is_placed else Way.STEPWISE


_ATTENTION = Traits(
    Role.CONTRACTS,
    scales("a, b, c, 1 -> c*d", scale="1/a/b", gain="d"),
    contracts=lambda node: node.operands[1].shape[-2:-1],
    cost=_attend_cost,
    streams=_attend_timing,
)


@composite(infer=_attend_type, traits=_ATTENTION)
def attend(
    q: Value,
    k: Value,
    v: Value,
    offset: Value,
    mask: Value | None = None,
    first_mask: Value | None = None,
    *,
    scale: float,
    softcap: float = 0.0,
    behind: int | None = None,
    ahead: int | None = None,
    replacement: float = -math.inf,
    guard: bool = False,
    tile: int | None = None,
    gain: float = 1.0,
) -> Value:
    """The op behind `attention`. The int32 `offset` may differ along the leading axes, with which it broadcasts.

    A query sees keys from `behind` before its position to `ahead` after it. If it sees none, its result is zeros
    with `guard`, and otherwise that of a plain softmax. With `tile`, no more keys than that are scored at a time.

    For what exporters spell out, `first_mask` applies ahead of `mask`, and a bool mask puts `replacement` in
    place of the scores that it hides. `guard` counts only what `mask` hides with -inf.

    `gain` multiplies the result. It is applied to the probabilities, so that their small products count (rule N6).
    """
    scores = Scores(q, k, offset, mask, scale, softcap, behind, ahead, first_mask, replacement)
    if tile is not None and not dims.at_most(k.shape[-2], tile):
        return _attend_in_tiles(scores, v, guard, tile) * gain
    weights, seen = scores.weights(guard)
    result = scores.by_head(matmul(weights * gain if gain != 1 else weights, v))
    return result if seen is None else result * cast(seen, result.dtype)


@dataclass
class Scores:
    """The scores of any run of keys. The query heads of a group are stacked as rows, so keys are never repeated."""

    q: Value
    k: Value
    offset: Value
    mask: Value | None
    scale: float
    softcap: float = 0.0
    behind: int | None = None
    ahead: int | None = None
    first_mask: Value | None = None
    replacement: float = -math.inf

    def by_group(self, x: Value) -> Value:
        if not _is_grouped(self.q.shape, self.k.shape):
            return x
        heads, queries, groups = *self.q.shape[-3:-1], self.k.shape[-3]
        return reshape(x, (*x.shape[:-3], groups, heads // groups * queries, x.shape[-1]))

    def by_head(self, x: Value) -> Value:
        grouped = _is_grouped(self.q.shape, self.k.shape)
        return reshape(x, (*x.shape[:-3], *self.q.shape[-3:-1], x.shape[-1])) if grouped else x

    @property
    def hidden(self) -> float:
        """The bias of a key that is not seen. Beside an added mask, only -inf is sure to be the lowest."""
        added = self.mask is not None and self.mask.dtype != BOOL
        return _HIDDEN_FP16 if self.q.dtype == FLOAT16 and not added else -math.inf

    def bias(self, start: Dim, size: Dim, *conditions: Value, hidden: float | None = None) -> Value | None:
        """What to add to the scores of `size` keys from `start`, by head. Layers that agree on it share it."""
        keep, first, count = list(conditions), _known_offset(self.offset), self.q.shape[-2]
        mask = None if self.mask is None or self._replaces else self._cut(self.mask, start, size)
        if mask is not None and mask.dtype == BOOL:
            keep, mask = [*keep, mask], None
        keys, queries = arange(size), reshape(arange(count), (count, 1))
        if self.ahead is not None and (first is None or not dims.at_most(start + size - 1, first + self.ahead)):
            keep.append(keys <= queries + (self.ahead - start) + self.offset)
        if self.behind is not None and (first is None or not dims.at_most(first + count - 1 - self.behind, start)):
            keep.append(keys >= queries - (self.behind + start) + self.offset)
        if not keep:
            return mask
        shown = constant(0, self.q.dtype) if mask is None else mask
        return where(reduce(logical_and, keep), shown, self.hidden if hidden is None else hidden)

    def of(self, start: Dim, size: Dim, bias: Value | None) -> Value:
        """The scores for `size` keys from `start`, with the query heads in groups that share their keys."""
        # Scaling first keeps the product within fp16.
        queries = self.by_group(self.q * (self.scale / (self.softcap or 1)))
        scores = matmul(queries, narrow(self.k, -2, start, size), transpose_y=True)
        if self.softcap:
            scores = tanh(scores) * self.softcap
        masks = [
            self._cut(m, start, size) for m in (self.first_mask, self.mask if self._replaces else None) if m is not None
        ]
        masks += [] if bias is None else [bias]
        alike = all(size == 1 for mask in masks for size in mask.shape[-3:-1])  # For every head and query.
        scores = scores if alike else self.by_head(scores)
        lowest = _HIDDEN_FP16 if scores.dtype == FLOAT16 else -math.inf
        for mask in masks:
            if mask.dtype == BOOL:
                scores = where(mask, scores, max(self.replacement, lowest))
            else:
                bounded = lowest == (self.hidden if mask is bias else -math.inf)
                scores = scores + (mask if bounded else maximum(mask, lowest))
        return scores if alike else self.by_group(scores)

    @property
    def _replaces(self) -> bool:
        return self.replacement > -math.inf and self.mask is not None and self.mask.dtype == BOOL

    def _cut(self, mask: Value, start: Dim, size: Dim) -> Value:
        mask = with_rank(mask, max(mask.ndim, 1))
        if mask.shape[-1] == 1 or dims.same(size, keys := self.k.shape[-2]):
            return mask
        if dims.may_equal(mask.shape[-1], 1):  # A flexible axis broadcasts in a run where it is 1.
            mask = broadcast_to(mask, (*mask.shape[:-1], keys))
        return narrow(mask, -1, start, size)

    def weights(self, guard: bool) -> tuple[Value, Value | None]:
        """The softmax over all keys, by group, and by head which of its rows count, if not all do."""
        count = self.k.shape[-2]
        bias, seen = self.bias(0, count), None
        if guard and bias is not None:
            seen = reduce_max(bias, -1, keepdims=True) > self.hidden
            bias = bias if bias.dtype == FLOAT16 else where(seen, bias, 0)
        return softmax(self.of(0, count, bias)), seen

    def probabilities(self, guard: bool) -> Value:
        """The softmax over all keys, with an axis for the query heads."""
        weights, seen = self.weights(guard)
        return self.by_head(weights) if seen is None else self.by_head(weights) * cast(seen, weights.dtype)


def _known_offset(offset: Value) -> Dim | None:
    held = contents(offset)
    return dims.normalize(held.flat[0]) if held is not None and held.size == 1 else None


def _tiles(count: Dim, tile: int) -> list[tuple[Dim, Dim, list[Value]]]:
    """The start and size of each tile, and which of its keys are new if it may overlap the one before."""
    if dims.is_static(count):
        return [(start, min(tile, count - start), []) for start in range(0, count, tile)]
    # The number of tiles is fixed and none may be empty (rule A6), so they shrink with the count of keys.
    number = dims.ceil_div(dims.bounds(count)[1], tile)
    size = dims.ceil_div(count, number)
    starts = [dims.minimum(i * size, count - size) for i in range(number)]
    return [(start, size, [arange(size) >= i * size - start] if i else []) for i, start in enumerate(starts)]


def _attend_in_tiles(scores: Scores, v: Value, guard: bool, tile: int) -> Value:
    """The online softmax of Milakov and Gimelshein (2018), as FlashAttention uses it."""
    count, dtype = scores.k.shape[-2], v.dtype
    headroom, shrink = 0.0, None
    if dtype == FLOAT16:
        # The sums have up to `count` terms of full size, where a softmax's product with v is only an average.
        excess = dims.bounds(count)[1] / _LARGEST_SUM_FP16
        headroom = math.log(max(excess, 1))
        shrink = maximum(reduce_max(real_abs(v), -2, keepdims=True) * min(excess, 1), 1)
        v = v / shrink

    # Starting from a finite maximum, a tile of hidden keys gives exp(-inf) and never exp(-inf + inf).
    top, total, result = constant(np.finfo(dtype).min, dtype), None, None
    biases = []
    for start, size, fresh in _tiles(count, tile):
        biases.append(scores.bias(start, size, *fresh))
        part = scores.of(start, size, biases[-1])
        old_top, top = top, maximum(top, reduce_max(part, -1, keepdims=True) + headroom)
        weights, rescale = exp(part - top), exp(old_top - top)
        mass, gain = reduce_sum(weights, -1, keepdims=True), matmul(weights, narrow(v, -2, start, size))
        total = mass if total is None else total * rescale + mass
        result = gain if result is None else result * rescale + gain
    assert total is not None and result is not None

    peaks = [reduce_max(bias, -1, keepdims=True) for bias in biases if bias is not None]
    guard = guard and len(peaks) == len(biases)
    result = result / (maximum(total, np.finfo(dtype).tiny) if guard else total)
    result = scores.by_head(result if shrink is None else result * shrink)
    return result * cast(reduce(maximum, peaks) > scores.hidden, dtype) if guard else result
