"""What can be told of a value's size and lineage from the graph alone, with no sample inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Value
from mil_lower.graph.op import contents
from mil_lower.graph.types import Array
from mil_lower.legalize.halving import SMALLEST_NORMAL, peak

HUGE = 6e4  # Just under fp16's limit, so that a mask of -65504 counts.
SENTINEL = 1e30  # A number this large stands for infinity.

# Ops go by name, so that one set can span families.
PRODUCTS = {"matmul", "linear", "conv", "conv_transpose", "attend", "lstm", "gru", "rnn"}
SUMS = {"reduce_sum", "reduce_mean", "cumsum"}
ADDITIVE = {"add", "subtract", "negative", "maximum", "minimum", "clip"}
EXTREMES = {"reduce_max", "reduce_min", "max_pool", "maximum", "minimum", "clip", "relu", "top_k"}
BOUNDED = {
    "sin",
    "cos",
    "tanh",
    "erf",
    "sigmoid",
    "hard_sigmoid",
    "softmax",
    "sign",
    "exp",
    "log",
    "arctan",
    "layer_norm",
    "rms_norm",
    "instance_norm",
    "standardize",
    "lp_normalize",
    "softsign",
}


class Estimate(NamedTuple):
    scale: float = 1.0  # The order of magnitude, taking inputs and learned activations as 1.
    mask: bool = False  # Its large elements stand for infinity.
    learned: bool = False  # It has been through a product with weights, so fp16's rounding is in it already.
    counted: bool = False  # It follows from integers, sizes and constants alone.
    indexed: bool = False  # A count or a running sum is part of it.
    fixed: bool = False  # It follows from constants alone.

    @property
    def huge(self) -> bool:
        return self.scale >= HUGE

    @property
    def tiny(self) -> bool:
        return 0 < self.scale < SMALLEST_NORMAL


def only_moves(node: Node) -> bool:
    return node.op.moves or node.op.name == "update_slice"


def of_constant(array: Array) -> Estimate:
    if array.dtype.kind == "b":
        return Estimate(fixed=True)
    scale = peak(array)
    return Estimate(scale, mask=scale >= SENTINEL or float(array.min(initial=0)) <= -HUGE, fixed=True)


def smallest(value: Value) -> float | None:
    """The least magnitude but zero in a small constant."""
    if not isinstance(value.data, np.ndarray) or not value.data.any():
        return None
    return float(np.abs(value.data[value.data != 0]).min())


def terms_summed(node: Node) -> int:
    axes = node.attrs.get("axes") or (node.attrs["axis"],)
    return int(dims.bounds(dims.product(node.operands[0].shape[axis] for axis in axes))[1])


def estimate(node: Node, operands: Sequence[Estimate]) -> Estimate:
    """Of the node's results, given those of the operands that are data."""
    name = node.op.name
    counted = all(e.counted or e.fixed for e in operands) and any(e.counted for e in operands)
    counted |= name in ("sizes", "arange") or (name == "cast" and node.operands[0].dtype.kind != "f")
    fixed = node.op.pure and not node.symbols and all(e.fixed for e in operands)
    if node.op.indices is not None and not node.operands[node.op.indices].is_constant:
        fixed = False
    learned = any(e.learned for e in operands) or (name in PRODUCTS and not counted and not fixed)
    ends = name in BOUNDED or (name in PRODUCTS and not counted)
    indexed = not ends and (counted or name == "cumsum" or any(e.indexed for e in operands))
    fill = abs(node.attrs["fill"]) if name == "pad" else 0
    mask = any(e.mask for e in operands) or fill >= HUGE
    # The larger of two masks is a mask, but a maximum over masked data is data.
    unmasks = mask and name in EXTREMES | PRODUCTS and (learned or name not in ("maximum", "minimum", "clip"))
    if node.outputs[0].dtype.kind == "b" or name in BOUNDED or unmasks:
        return Estimate(1.0, False, learned, counted and not ends, indexed, fixed)
    scale = max(_scale(node, operands, counted), fill if math.isfinite(fill) else 0)
    return Estimate(min(scale, 1e100), mask, learned, counted and not fixed, indexed and not fixed, fixed)


def _scale(node: Node, operands: Sequence[Estimate], counted: bool) -> float:
    name, scales = node.op.name, [e.scale for e in operands]
    if name == "sizes":
        held = contents(node.output)
        return max(float(dims.bounds(size)[1]) for size in held.flat) if held is not None else 1.0
    if name == "arange":
        return float(dims.bounds(node.attrs["count"])[1])
    if name == "multiply":
        return scales[0] * scales[1]
    if name in ("divide", "floor_divide"):
        # A size in a divisor is known only by its upper bound, which says nothing of how small the quotient is.
        divisor = smallest(node.operands[1]) or (1.0 if operands[1].counted else scales[1])
        return scales[0] / (divisor or 1.0)
    if name in ("sqrt", "rsqrt"):
        return math.sqrt(scales[0]) if name == "sqrt" else 1.0 if operands[0].counted else (scales[0] or 1) ** -0.5
    if name == "power":
        exponent = node.operands[1].data
        return max(scales[0], 1.0) ** min(max(peak(exponent), 0), 3) if isinstance(exponent, np.ndarray) else 1.0
    if name in ("minimum", "maximum", "clip"):
        limits = [e.scale for e in operands if e.fixed and not e.huge]
        return max([e.scale for e in operands if not e.fixed] + limits, default=max(scales))
    if name in PRODUCTS:
        if node.outputs[0].dtype.kind != "f":
            return HUGE  # The sums of a quantized layer.
        product = math.prod(scale for scale in scales[:2] if scale >= HUGE or 0 < scale < 1e-7)
        return max(product, *[scale for scale in scales[2:3] if name != "attend"], 0.0)
    if name in ("reduce_sum", "cumsum") and counted:
        return scales[0] * terms_summed(node)
    if name in ADDITIVE or name in SUMS or name in EXTREMES or only_moves(node) or name in ("cast", "real_abs"):
        return max(scales, default=1.0)
    return max([1.0, *scales[:1]])
