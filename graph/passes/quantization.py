"""Rules that keep compressed weights compressed, and integer sums out of fp16."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant, scalar
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Shape
from mil_lower.graph.ops.compressed import compressed_node, folded, palette_codes, scaled_codes
from mil_lower.graph.ops.quantization import dequantize, integer_conv, integer_matmul, scaled_sum
from mil_lower.graph.passes.folding import SHARED_LIMIT
from mil_lower.graph.passes.table import RuleTable
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement
from mil_lower.graph.types import FLOAT16, FLOAT32, DType, with_dim

ALGEBRA, PATTERNS = RuleTable(), RuleTable()


@ALGEBRA.on(ops.cast)
def cast_of_compressed(x: Value, *, dtype: DType) -> Replacement:
    if (node := compressed_node(x)) is None or dtype not in (FLOAT16, FLOAT32):
        return None
    return node.with_operands(*(folded(ops.cast(v, dtype)) if v.dtype.kind == "f" else v for v in node.operands))


def _moved(
    x: Value, readers: Readers, on_codes: Callable[[Value], Value], on_scale: Callable[[Value], Value | None]
) -> Value | None:
    """Move the codes instead of what they stand for, unless that would store them twice."""
    if (node := compressed_node(x)) is None or (node.op is palette_codes and node.operands[1].ndim > 1):
        return None
    codes, *rest = node.operands
    codes = on_codes(codes)
    if x.size > SHARED_LIMIT and readers.count(x) > 1 and codes.size > x.size / 1.5:
        return None
    moved = [value if node.op is palette_codes else on_scale(value) for value in rest]
    parameters = [folded(value) for value in moved if value is not None]
    return node.with_operands(folded(codes), *parameters)[0] if parameters else None


@ALGEBRA.on(ops.transpose)
def transpose_of_compressed(x: Value, *, axes: tuple[int, ...], readers: Readers) -> Value | None:
    return _moved(x, readers, lambda codes: ops.transpose(codes, axes), lambda scale: ops.transpose(scale, axes))


@ALGEBRA.on(ops.reshape)
def reshape_of_compressed(x: Value, *, shape: Shape, readers: Readers) -> Replacement:
    """Reshapes the codes and scales instead, if each axis along which the scale varies stays whole."""

    def on_scale(scale: Value) -> Value | None:
        varying = {(math.prod(x.shape[:i]), x.shape[i]): n for i, n in enumerate(scale.shape) if n > 1}
        counts = [varying.pop((math.prod(shape[:i]), size), 1) for i, size in enumerate(shape)]
        return None if varying else ops.reshape(scale, counts)

    is_fixed = shape and dims.is_static(*shape)
    return _moved(x, readers, lambda codes: ops.reshape(codes, shape), on_scale) if is_fixed else None


@ALGEBRA.on(ops.strided_slice)
def slice_of_compressed(
    x: Value, *, starts: Shape, sizes: Shape, steps: tuple[int, ...], readers: Readers
) -> Replacement:
    """Slices the codes and scales instead, if the slice takes whole blocks."""

    def on_scale(scale: Value) -> Value | None:
        spans = []
        for length, count, start, size, step in zip(x.shape, scale.shape, starts, sizes, steps, strict=True):
            block = length // count
            if count > 1 and block > 1 and (step != 1 or start % block or size % block):
                return None
            spans.append((0, 1, 1) if count == 1 else (start // block, size // block, step))
        return ops.strided_slice(scale, *zip(*spans, strict=True))

    if not dims.is_static(*starts, *sizes) or 0 in sizes:
        return None
    return _moved(x, readers, lambda codes: ops.strided_slice(codes, starts, sizes, steps), on_scale)


@ALGEBRA.on(ops.concatenate)
def concatenation_of_compressed(*parts: Value, axis: int, readers: Readers) -> Replacement:
    """Parts that are quantized alike, with a scale for each position along the axis or one for them all."""
    nodes = [node for part in parts if (node := compressed_node(part)) and node.op is scaled_codes]
    if len(nodes) < len(parts) or any(part.size > SHARED_LIMIT and readers.count(part) > 1 for part in parts):
        return None
    kinds = {(node.attrs["bits"], *(value.dtype for value in node.operands)) for node in nodes}
    others = {with_dim(node.operands[1].shape, axis) for node in nodes}
    # Scales along two axes would be blocks, which need a later target.
    if len(kinds) > 1 or others != {(1,) * (parts[0].ndim - 1)}:
        return None
    if any(node.operands[1].size not in (1, node.output.shape[axis]) for node in nodes):
        return None

    def joined(values: Sequence[Value]) -> Value:
        sizes = [with_dim(value.shape, axis, part.shape[axis]) for value, part in zip(values, parts, strict=True)]
        return folded(ops.concatenate(list(map(ops.broadcast_to, values, sizes)), axis))

    return nodes[0].with_operands(*map(joined, zip(*(node.operands for node in nodes), strict=True)))


@PATTERNS.on(ops.matmul)
def matmul_by_compressed(x: Value, y: Value, *, transpose_x: bool, transpose_y: bool, readers: Readers) -> Replacement:
    if transpose_x or y.ndim != 2 or compressed_node(y) is None:
        return None
    if transpose_y:
        return ops.linear(x, y)
    turned = transpose_of_compressed(y, axes=(1, 0), readers=readers)
    return None if turned is None else ops.linear(x, turned)


def _integer_sum(x: Value) -> Value | None:
    """The integer product, perhaps with a bias, that `x` is a cast of."""
    if (node := x.made_by(ops.cast)) is None or x.dtype.kind != "f":
        return None
    total = node.operands[0]
    terms = biased.operands if (biased := total.made_by(ops.add)) else [total]
    return total if any(term.made_by(integer_matmul) or term.made_by(integer_conv) for term in terms) else None


@PATTERNS.on(ops.multiply)
def scaled_integer_product(x: Value, y: Value) -> Replacement:
    """Quantizers write cast(integer product)·(input scale · weight scale), or multiply by each in turn."""
    for wide, scales in ((x, y), (y, x)):
        if (node := wide.made_by(scaled_sum)) and scalar(node.operands[2]) == 1 and node.operands[2].ndim == 0:
            total, factors = node.operands[0], (node.operands[1], scales)
        elif (found := _integer_sum(wide)) is None:
            continue
        elif product := scales.made_by(ops.multiply):
            total, factors = found, (product.operands[0], product.operands[1])
        else:
            return scaled_sum(found, scales, constant(1, scales.dtype))
        first, second = sorted(factors, key=lambda scale: (scale.is_constant, scale.size != 1))
        direct = _float_product(total, first, second)
        return scaled_sum(total, first, second) if direct is None else direct
    return None


@PATTERNS.on(ops.divide)
def divided_integer_product(x: Value, y: Value) -> Replacement:
    total = _integer_sum(x)
    return None if total is None else scaled_sum(total, 1 / y, constant(1, y.dtype))


def _float_product(total: Value, x_scale: Value, weight_scale: Value) -> Value | None:
    """The product of the dequantized operands, whose numbers are of a size that fp16 can hold."""
    node = total.made_by(integer_matmul) or total.made_by(integer_conv)
    if node is None or x_scale.size != 1 or max(x_scale.ndim, weight_scale.ndim, 1) > total.ndim:
        return None
    x, weight, x_zero, weight_zero = node.operands
    # The weight's scale may vary only from one output channel to the next.
    trailing = 0 if node.op is integer_matmul else total.ndim - 2
    channels = (*[1] * (total.ndim - 1 - trailing), total.shape[-1 - trailing], *[1] * trailing)
    if weight.ndim < 2 or (weight_scale.size != 1 and ops.with_rank(weight_scale, total.ndim).shape != channels):
        return None
    x = dequantize(x, ops.reshape(x_scale, ()), x_zero)
    if node.op is integer_conv:
        kernel = dequantize(weight, ops.reshape(weight_scale, (-1, *[1] * (weight.ndim - 1))), weight_zero)
        return ops.conv(x, kernel, **dict(node.attrs["window"]))
    return ops.matmul(x, dequantize(weight, ops.reshape(weight_scale, -1), weight_zero))
