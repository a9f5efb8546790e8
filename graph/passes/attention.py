"""Recognising attention that an exporter spelled out as matmul, softmax, matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant, known, scalar
from mil_lower.graph.core import Node, Value, located
from mil_lower.graph.dims import Shape
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.ops.floats import isnan
from mil_lower.graph.passes.matching import scaled, terms
from mil_lower.graph.passes.table import RuleTable
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement
from mil_lower.graph.types import BOOL, INT32, DType

RULES = RuleTable()
_MOST_MASKS = 2
_LARGE_BIAS = 1


@dataclass
class _ScoreSteps:
    """What lies between the first matmul and the softmax."""

    product: Node
    scale: float
    softcap: float
    masks: list[Value] = field(default_factory=list)  # The last to apply comes first.
    fill: float | None = None
    shape: Shape | None = None  # Of the scores, where they are masked.


@RULES.on(ops.matmul)
def spelled_attention(x: Value, y: Value, *, transpose_x: bool, transpose_y: bool, readers: Readers) -> Replacement:
    if transpose_x or x.dtype.kind != "f" or (softmax := _softmax(x, readers)) is None:
        return None
    scores, guard = softmax
    if (found := _scores(scores, readers)) is None or found.product.output.dtype != x.dtype:
        return None
    (q_scale, q), (k_scale, k) = map(_unscaled, found.product.operands)
    q = _swapped(q) if found.product.attrs["transpose_x"] else q
    k = k if found.product.attrs["transpose_y"] else _swapped(k)
    v = _swapped(y) if transpose_y else y

    shapes = (found.product.output.shape, found.shape or x.shape, x.shape)
    if all(len(shape) == x.ndim and dims.same_shape(shape[:-2], x.shape[:-2]) for shape in shapes):
        q, k, v = (ops.with_rank(part, max(x.ndim, v.ndim)) for part in (q, k, v))
        leading = dims.broadcast(x.shape[:-2], v.shape[:-2])
    elif dims.same_shape(q.shape[:-2], k.shape[:-2]) and dims.same_shape(v.shape[:-2], x.shape[:-2]):
        # The batch and the heads are one axis in the products, and two where the mask is added.
        q, k, v = (ops.reshape(part, (*shapes[1][:-2], *part.shape[-2:])) for part in (q, k, v))
        leading = x.shape[:-2]
    else:
        return None
    if not dims.same_shape(k.shape[:-2], v.shape[:-2]) or 0 in (q.size, k.size, v.size):
        return None
    if (masking := _masking(found, guard, q.shape[-2], k.shape[-2])) is None:
        return None
    operands, attrs = masking
    scale = found.scale * q_scale * k_scale
    result = attend(q, *_unrepeated(q, k, v), *operands, scale=scale, softcap=found.softcap, **attrs)
    return ops.reshape(result, (*leading, *result.shape[-2:]))


@RULES.on(attend)
def bias_by_rows_and_columns(q: Value, k: Value, v: Value, offset: Value, *masks: Value, **attrs: Any) -> Value | None:
    """The keys lie on a grid, and each query has a bias for every row and one for every column, as in ViTDet and SAM.

    Their sum is as large as the scores, however those are tiled. So each query gets its biases as further features,
    and each key a 1 for its row and for its column. The product of the two then holds the sum.
    """
    if len(masks) != 1 or attrs["softcap"] or (attrs["behind"], attrs["ahead"]) != (None, None):
        return None
    total, (*leading, keys) = masks[0], masks[0].shape or (1,)
    while node := total.made_by(ops.reshape):
        total = node.operands[0]
    for rows, columns in terms(total) if total.ndim > 2 and dims.is_static(*total.shape, *q.shape, *k.shape) else ():
        *outer, height, width = map(int, total.shape)
        is_grid = (rows.shape, columns.shape) == ((*outer, height, 1), (*outer, 1, width)) and keys == height * width
        if is_grid and (*leading, keys) == (*q.shape[:-1], k.shape[-2]) and _is_product(rows) and _is_product(columns):
            row, column = np.divmod(np.arange(keys), width)
            marks = constant(np.hstack([np.eye(height)[row], np.eye(width)[column]]), k.dtype)
            q = ops.concatenate([q * attrs["scale"], *(ops.reshape(x, (*leading, -1)) for x in (rows, columns))], -1)
            k = ops.concatenate([k, ops.broadcast_to(marks, (*k.shape[:-1], height + width))], -1)
            return attend(q, k, v, offset, **attrs | {"scale": 1.0, "guard": False})
    return None


@RULES.on(attend)
def keys_without_bias(q: Value, k: Value, *others: Value, readers: Readers, **attrs: Any) -> Replacement:
    """A bias of the keys adds the same to all of a query's scores, so the softmax is the same without it.

    Nothing in training holds such a bias back, and a large one leaves fp16 no digits for the scores' differences.
    """
    if any(mask.dtype != BOOL for mask in others[2:]):  # If it adds -10000 to a whole row, the rounding would change.
        return None
    moves, source = list[Node](), k
    while readers.count(source) <= 1 and (node := source.made_by(ops.reshape) or source.made_by(ops.transpose)):
        moves, source = [node, *moves], node.operands[0]
    layer, is_shiftable = source.made_by(ops.linear), not attrs["softcap"] and attrs["replacement"] == -math.inf
    if not (layer and len(layer.operands) == 3 and is_shiftable and dims.is_static(*source.shape)):
        return None
    if (
        readers.count(source) > 1
        or (bias := known(layer.operands[2])) is None
        or not bias.size
        or np.abs(bias).mean() < _LARGE_BIAS
    ):
        return None
    added = np.broadcast_to(bias, source.shape)
    with located(layer.origin):
        k = ops.linear(*layer.operands[:2])
    for node in moves:
        added = added.reshape(node.output.shape) if node.op is ops.reshape else added.transpose(node.attrs["axes"])
        k = node.with_operands(k)[0]
    return attend(q, k, *others, **attrs) if (added == added[..., :1, :]).all() else None


def _is_product(value: Value) -> bool:
    """Then it is no mask, whose -inf would give NaN when multiplied by 0."""
    while node := value.made_by(ops.reshape) or value.made_by(ops.transpose):
        value = node.operands[0]
    return bool(value.made_by(ops.matmul) or value.made_by(ops.linear))


def _softmax(weights: Value, readers: Readers) -> tuple[Value, bool] | None:
    """The scores, and whether NaN weights become zeros, as PyTorch has it for a query that sees no key."""
    weights, guard = _inside(weights, readers), False
    if readers.count(weights) > 1:
        return None
    if choice := weights.made_by(ops.where):
        condition, zero, weights = choice.operands
        test = condition.made_by(isnan)
        if not (test and test.operands[0] is weights and scalar(zero) == 0 and zero.ndim <= weights.ndim):
            return None
        guard = True
    node = weights.made_by(ops.softmax)
    if node is None or node.attrs["axis"] != weights.ndim - 1 or readers.count(weights) > 1 + guard:
        return None
    return _inside(node.operands[0], readers), guard


def _regrouped(value: Value) -> Value | None:
    """x, if the value is x with only its leading axes reshaped."""
    node = value.made_by(ops.reshape)
    matrices = node is not None and value.ndim >= 2 and dims.same_shape(node.operands[0].shape[-2:], value.shape[-2:])
    return node.operands[0] if node and matrices else None


def _inside(value: Value, readers: Readers) -> Value:
    """Look through reshapes of leading axes, and the casts by which half-precision models widen their softmax."""
    while readers.count(value) <= 1:
        node = value.made_by(ops.cast)
        if node and {value.dtype.name, node.operands[0].dtype.name} == {"float16", "float32"}:
            value = node.operands[0]
        elif (inner := _regrouped(value)) is not None:
            value = inner
        else:
            break
    return value


def _unscaled(value: Value) -> tuple[float, Value]:
    scale, inner = scaled(value)
    if inner is value or inner.ndim != value.ndim or not math.isfinite(scale):
        return 1.0, value
    more, inner = _unscaled(inner)
    return scale * more, inner


def _scores(value: Value, readers: Readers, room: int = _MOST_MASKS) -> _ScoreSteps | None:
    while readers.count(value) <= 1 and (inner := _regrouped(value)) is not None:
        value = inner
    if readers.count(value) > 1:
        return None
    for inner, mask, fill in _maskings(value) if room else []:
        if not _keeps_shape(inner.shape, value.shape) or (found := _scores(inner, readers, room - 1)) is None:
            continue
        if found.shape is not None and not dims.same_shape(found.shape, inner.shape):
            return None  # The heads were regrouped between two masks, which so follow different axes.
        if fill is not None and found.fill not in (None, fill):
            return None
        found.masks.insert(0, mask)
        found.fill, found.shape = found.fill if fill is None else fill, value.shape
        return found
    (scale, value), softcap = _unscaled(value), 0.0
    if (node := value.made_by(ops.tanh)) and scale > 0:
        softcap, (inner_scale, value) = scale, _unscaled(node.operands[0])
        scale *= inner_scale
    product = value.made_by(ops.matmul)
    return _ScoreSteps(product, scale, softcap) if product and readers.count(value) <= 1 else None


def _maskings(value: Value) -> list[tuple[Value, Value, float | None]]:
    """Each way to read the value as scores, a mask, and for a bool mask what it fills in."""
    if node := value.made_by(ops.where):
        condition, x, y = node.operands
        if (fill := scalar(y)) is not None and fill < 0:
            return [(x, condition, fill)]
        if (fill := scalar(x)) is not None and fill < 0:
            return [(y, ~condition, fill)]
    return [(scores, mask, None) for scores, mask in terms(value)]


def _keeps_shape(before: Shape, after: Shape) -> bool:
    """Whether broadcasting certainly left the shape as it was."""
    pairs = zip(before, after, strict=False)
    return len(before) == len(after) and all(dims.same(a, b) or not dims.may_equal(a, 1) for a, b in pairs)


def _masking(
    found: _ScoreSteps, guard: bool, queries: dims.Dim, keys: dims.Dim
) -> tuple[list[Value], dict[str, Any]] | None:
    """The operands of `attend` from the offset on, and its attributes for them."""
    masks, fill, start = found.masks, -math.inf if found.fill is None else found.fill, constant(0, INT32)
    if len(masks) == 1 and (held := known(masks[0])) is not None and held.ndim:
        if (offset := _causal_offset(held, found.fill, found.product.output.dtype, (queries, keys))) is not None:
            return [constant(offset, INT32)], {"ahead": 0}
        guard = guard and not (held if held.dtype == BOOL else held > -np.inf).any(-1).all()
    if guard and len(masks) > 1:
        return None
    return [start, *masks], {"replacement": fill, "guard": guard and bool(masks) and fill == -math.inf}


def _causal_offset(mask: np.ndarray, fill: float | None, dtype: DType, shape: Shape) -> int | None:
    """The offset, if a constant mask is causal: each query sees a key, and hidden keys get no weight at all."""
    if mask.shape[-2:] != shape or mask.size != dims.product(shape):
        return None
    bias = mask if fill is None else np.where(mask, 0, fill)
    seen, hidden = bias.reshape(shape) == 0, bias.reshape(shape) <= max(-1e9, float(np.finfo(dtype).min))
    offset = int(seen[0].sum()) - 1
    causal = (seen | hidden).all() and np.array_equal(seen, np.tri(shape[0], shape[1], offset, dtype=bool))
    return offset if offset >= 0 and causal else None


def _swapped(value: Value) -> Value:
    """The value with its last two axes swapped, which mostly undoes what the exporter did."""
    if (inner := _regrouped(value)) is not None:
        return ops.reshape(_swapped(inner), (*value.shape[:-2], *value.shape[:-3:-1]))
    if node := value.made_by(ops.transpose):
        *leading, rows, columns = node.attrs["axes"]
        return ops.transpose(node.operands[0], (*leading, columns, rows))
    return value.mT


def _unrepeated(q: Value, k: Value, v: Value) -> tuple[Value, Value]:
    """Keys and values as they were before each head was repeated for the query heads of its group."""
    (keys, repeats), (values, others) = _repeats(k), _repeats(v)
    if repeats != others or q.ndim < 3 or not dims.is_static(repeats, k.shape[-3]) or q.shape[-3] != k.shape[-3]:
        return k, v
    if k.shape[-3] % repeats:
        return k, v
    leading = (*k.shape[:-3], k.shape[-3] // repeats)
    return ops.reshape(keys, (*leading, *k.shape[-2:])), ops.reshape(values, (*leading, *v.shape[-2:]))


def _repeats(value: Value) -> tuple[Value, dims.Dim]:
    """(x, n) if the value holds each matrix of x n times in a row."""
    spread = value
    while (inner := _regrouped(spread)) is not None:
        spread = inner
    node = spread.made_by(ops.broadcast_to) or spread.made_by(ops.tile)
    if node and dims.same_shape(node.operands[0].shape, (*spread.shape[:-3], 1, *spread.shape[-2:])):
        return node.operands[0], spread.shape[-3]
    return value, 1
