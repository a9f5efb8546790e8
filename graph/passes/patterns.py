"""Recognising composites that exporters spell out."""

from __future__ import annotations

import math
from typing import Any

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import scalar
from mil_lower.graph.core import Value
from mil_lower.graph.op import AnyOp
from mil_lower.graph.passes.matching import factors, is_near, other_term, scaled, terms
from mil_lower.graph.passes.table import RuleTable
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement

RULES = RuleTable()


def _trailing(reduction: AnyOp, value: Value) -> tuple[Value, int] | None:
    """(x, axis) if the value is that reduction of x over all axes from `axis` on, with those axes kept."""
    if (node := value.made_by(reduction)) and node.attrs["keepdims"]:
        x, axes = node.operands[0], node.attrs["axes"]
        return (x, axes[0]) if axes == tuple(range(axes[0], x.ndim)) else None
    return None


@RULES.on(ops.divide)
def reciprocal_root(x: Value, y: Value) -> Replacement:
    if (root := y.made_by(ops.sqrt)) and scalar(x) == 1 and x.ndim <= y.ndim:
        return ops.rsqrt(root.operands[0])
    return None


@RULES.on(ops.divide)
def divided_by_rms(x: Value, y: Value) -> Replacement:
    return _normalized(x, root.operands[0]) if (root := y.made_by(ops.sqrt)) else None


@RULES.on(ops.multiply)
def times_inverse_rms(x: Value, y: Value) -> Replacement:
    for a, b in ((x, y), (y, x)):
        if (root := b.made_by(ops.rsqrt)) and (found := _normalized(a, root.operands[0])) is not None:
            return found
    return None


def _normalized(x: Value, under_root: Value) -> Value | None:
    """x / sqrt(mean(x²) + epsilon) is an RMS norm, and a layer norm if x has had its mean removed.

    With a sum for the mean it is an L2 norm, which is a multiple of an RMS norm, and as such needs no fp32.
    """
    for variance, small in terms(under_root):
        summed = _trailing(ops.reduce_sum, variance)
        epsilon, found = scalar(small), summed or _trailing(ops.reduce_mean, variance)
        if x.dtype.kind != "f" or epsilon is None or epsilon < 0 or small.ndim > x.ndim or found is None:
            continue
        squares, axis = found
        if not ((product := squares.made_by(ops.multiply)) and all(factor is x for factor in product.operands)):
            continue
        if summed:
            count = dims.product(x.shape[axis:])
            return ops.rms_norm(x, axis, epsilon / count) * count**-0.5 if dims.is_static(count) and count else None
        if centred := x.made_by(ops.subtract):
            average = _trailing(ops.reduce_mean, centred.operands[1])
            if average and average[0] is centred.operands[0] and average[1] == axis:
                return ops.layer_norm(average[0], axis=axis, epsilon=epsilon)
        return ops.rms_norm(x, axis, epsilon)
    return None


def _can_absorb(result: Value, extra: Value, shape: dims.Shape, readers: Readers) -> bool:
    """Whether `extra` is a constant that varies over just the trailing `shape` of a result that nothing else reads."""
    fits = extra.ndim <= result.ndim and extra.shape[-len(shape) :] == shape and extra.size == dims.product(shape)
    return fits and extra.is_constant and readers.count(result) <= 1


def _absorb(x: Value, y: Value, count: int, readers: Readers) -> Replacement:
    """Make a constant the next operand of a layer norm that has `count` of them."""
    for norm, extra in ((x, y), (y, x)):
        node = norm.made_by(ops.layer_norm)
        if node is None or len(node.operands) != count:
            continue
        if _can_absorb(norm, extra, shape := norm.shape[node.attrs["axis"] :], readers):
            return node.with_operands(*node.operands, ops.reshape(extra, shape))
    return None


@RULES.on(ops.multiply)
def layer_norm_scale(x: Value, y: Value, *, readers: Readers) -> Replacement:
    return _absorb(x, y, 1, readers)


@RULES.on(ops.add)
def layer_norm_bias(x: Value, y: Value, *, readers: Readers) -> Replacement:
    return _absorb(x, y, 2, readers)


@RULES.on(ops.multiply)
def gelu(x: Value, y: Value) -> Replacement:
    """0.5·x·(1 + erf(x/√2)) or its tanh form, with the factors in any order."""
    scale, parts = factors(x, y)
    if scale != 0.5 or len(parts) != 2 or dims.broadcast(x.shape, y.shape) != parts[0].shape:
        return None
    for source, gate in (parts, parts[::-1]):
        if (curve := other_term(gate, 1)) is None or curve.type != source.type:
            continue
        if node := curve.made_by(ops.erf):
            factor, inner = scaled(node.operands[0])
            if inner is source and is_near(factor, math.sqrt(0.5), source.dtype):
                return ops.gelu(source)
        if (node := curve.made_by(ops.tanh)) and _is_gelu_cubic(node.operands[0], source):
            return ops.gelu(source, approximate=True)
    return None


def _is_gelu_cubic(value: Value, x: Value) -> bool:
    factor, inner = scaled(value)
    for linear, cubic in terms(inner):
        weight, parts = factors(cubic)
        if len(parts) == 1 and (node := parts[0].made_by(ops.power)) and scalar(node.operands[1]) == 3:
            parts = [node.operands[0]] * 3
        if linear is x and len(parts) == 3 and all(part is x for part in parts):
            return is_near(factor, math.sqrt(2 / math.pi), x.dtype) and is_near(weight, 0.044715, x.dtype)
    return False


@RULES.on(ops.multiply)
def silu(x: Value, y: Value) -> Replacement:
    for a, b in ((x, y), (y, x)):
        if (node := b.made_by(ops.sigmoid)) and node.operands[0] is a:
            return ops.silu(a)
    return None


@RULES.on(ops.log)
def log_of_softmax(x: Value) -> Replacement:
    return ops.log_softmax(node.operands[0], **node.attrs) if (node := x.made_by(ops.softmax)) else None


@RULES.on(ops.matmul)
def matmul_by_weight(x: Value, y: Value, *, transpose_x: bool, transpose_y: bool, readers: Readers) -> Replacement:
    if x.dtype.kind != "f" or transpose_x or y.ndim != 2 or not y.is_constant:
        return None
    # A weight that something else reads as it is would be stored twice if it were transposed.
    return ops.linear(x, y) if transpose_y else ops.linear(x, y.T) if readers.count(y) <= 1 else None


@RULES.on(ops.add)
def bias(x: Value, y: Value, *, readers: Readers) -> Replacement:
    """A constant added along the channels of a linear or conv that has no bias yet."""
    for product, extra in ((x, y), (y, x)):
        node = product.node
        if node is None or node.op not in (ops.linear, ops.conv, ops.conv_transpose) or len(node.operands) != 2:
            continue
        trailing = 0 if node.op is ops.linear else product.ndim - 2
        shape = (product.shape[-1 - trailing], *[1] * trailing)
        if _can_absorb(product, extra, shape, readers):
            return node.with_operands(*node.operands, ops.reshape(extra, shape[:1]))
    return None


@RULES.on(ops.conv)
def conv_of_padded(x: Value, *weights: Value, pads: Any, **attrs: Any) -> Replacement:
    """TensorFlow's exporters write a conv's padding as a node of its own."""
    node = x.made_by(ops.pad)
    if node is None or (node.attrs["mode"], node.attrs["fill"]) != ("constant", 0) or node.symbols:
        return None
    if node.attrs["widths"][:2] != ((0, 0), (0, 0)):
        return None
    joined = tuple((a + c, b + d) for (a, b), (c, d) in zip(node.attrs["widths"][2:], pads, strict=True))
    return ops.conv.bind(node.operands[0], *weights, pads=joined, **attrs)
