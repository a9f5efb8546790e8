"""Estimating how large a value is and what it comes from, using the graph alone and no sample inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.op import AnyOp
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.ops.compressed import compressed_node
from mil_lower.graph.ranges import interval
from mil_lower.graph.traits import Role, terms_summed
from mil_lower.graph.types import Array
from mil_lower.graph.weights import Weight
from mil_lower.precision.halving import LARGEST, SMALLEST_NORMAL, peak
from mil_lower.precision.plan import largest_code

HUGE = 6e4  # Just under fp16's limit, so that a mask of -65504 counts.
SENTINEL = 1e30  # A number this large stands for infinity.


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


class Magnitudes:
    """The estimates of a graph's values, recorded node by node."""

    def __init__(self, scan_weights: bool) -> None:
        self._scan_weights = scan_weights
        self._estimates: dict[Value, Estimate] = {}
        self.scanned: set[Value] = set()  # The constants whose numbers were read.

    def record(self, node: Node, result: Estimate) -> None:
        self._estimates.update(dict.fromkeys(node.outputs, result))

    def recorded(self, value: Value) -> Estimate:
        return self._estimates.get(value, Estimate())

    def of_operands(self, node: Node) -> dict[int, Estimate]:
        """The estimates of a node's operands by position, except for one that holds indices."""
        return {i: self._of(value, node) for i, value in enumerate(node.operands) if i != node.op.indices}

    def pass_through(self, node: Node) -> None:
        """Each result of a branch or a loop is as large as the largest that its regions give."""
        for index, value in enumerate(node.outputs):
            ends = [region.results[index] for region in node.regions if len(region.results) == len(node.outputs)]
            found = [self._of(end, node) for end in ends if end.dtype == value.dtype]
            self._estimates[value] = max(found, key=lambda e: e.scale)._replace(fixed=False)

    def _of(self, value: Value, reader: Node) -> Estimate:
        if compressed := compressed_node(value):
            table = self._of(compressed.operands[1], compressed)
            return table._replace(scale=LARGEST) if table.scale * largest_code(compressed) > LARGEST else table
        if value.data is not None and value not in self.scanned:
            may_be_mask = reader.op.elementwise or reader.op in (attend, ops.strided_slice)
            if isinstance(value.data, Weight) and not (value.dtype.kind == "f" and (may_be_mask or self._scan_weights)):
                return Estimate(fixed=True)
            self._estimates[value] = of_constant(value.data.load() if isinstance(value.data, Weight) else value.data)
            self.scanned.add(value)
        return self.recorded(value)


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


def estimate(node: Node, operands: Sequence[Estimate]) -> Estimate:
    """The estimate for a node's results, given those of its data operands."""
    is_product, bounded = node.has(Role.CONTRACTS), node.has(Role.BOUNDED)
    counted = all(e.counted or e.fixed for e in operands) and any(e.counted for e in operands)
    counted |= node.has(Role.COUNTS) or (node.op is ops.cast and node.operands[0].dtype.kind != "f")
    fixed = node.op.pure and not node.symbols and all(e.fixed for e in operands)
    if node.op.indices is not None and not node.operands[node.op.indices].is_constant:
        fixed = False
    learned = any(e.learned for e in operands) or (is_product and not counted and not fixed)
    ends_count = bounded or (is_product and not counted)
    indexed = not ends_count and (counted or node.op is ops.cumsum or any(e.indexed for e in operands))
    fill = abs(node.attrs.get("fill", 0))
    mask = any(e.mask for e in operands) or fill >= HUGE
    # The larger of two masks is a mask, but a maximum over masked data is data.
    unmasks = mask and (is_product or node.has(Role.PICKS)) and (learned or not node.has(Role.ADDS))
    if node.outputs[0].dtype.kind == "b" or bounded or unmasks:
        return Estimate(1.0, False, learned, counted and not ends_count, indexed, fixed)
    scale = max(_scale(node, operands, counted), fill if math.isfinite(fill) else 0)
    return Estimate(min(scale, 1e100), mask, learned, counted and not fixed, indexed and not fixed, fixed)


def _scale(node: Node, operands: Sequence[Estimate], counted: bool) -> float:
    scales = [e.scale for e in operands]
    if formula := _FORMULAS.get(node.op):
        return formula(node, *operands)
    if node.has(Role.COUNTS):
        return float(interval(node.output)[1])
    if node.has(Role.ADDS) and node.has(Role.PICKS):  # A clamp.
        limits = [e.scale for e in operands if e.fixed and not e.huge]
        return max([e.scale for e in operands if not e.fixed] + limits, default=max(scales))
    if node.has(Role.CONTRACTS):
        if node.outputs[0].dtype.kind != "f":
            return HUGE  # The sums of a quantized layer.
        product = math.prod(scale for scale in scales[:2] if scale >= HUGE or 0 < scale < 1e-7)
        return max(product, *[bias for bias in scales[2:3] if node.op is not attend], 0.0)
    if node.has(Role.SUMS) and node.has(Role.WRAPS) and counted:  # A sum, and not a mean.
        return scales[0] * terms_summed(node)[1]
    if node.has(Role.ADDS | Role.SUMS | Role.PICKS) or node.op.moves or node.op in (ops.cast, ops.real_abs):
        return max(scales, default=1.0)
    return max([1.0, *scales[:1]])


def _of_quotient(node: Node, top: Estimate, bottom: Estimate) -> float:
    # A size in a divisor is known only by its upper bound, which says nothing of how small the quotient is.
    return top.scale / (smallest(node.operands[1]) or (1.0 if bottom.counted else bottom.scale) or 1.0)


def _of_power(node: Node, base: Estimate, exponent: Estimate) -> float:
    numbers = node.operands[1].data
    return max(base.scale, 1.0) ** min(max(peak(numbers), 0), 3) if isinstance(numbers, np.ndarray) else 1.0


_FORMULAS: dict[AnyOp, Callable[..., float]] = {
    ops.multiply: lambda node, x, y: x.scale * y.scale,
    ops.divide: _of_quotient,
    ops.floor_divide: _of_quotient,
    ops.sqrt: lambda node, x: math.sqrt(x.scale),
    ops.rsqrt: lambda node, x: 1.0 if x.counted else (x.scale or 1) ** -0.5,
    ops.power: _of_power,
}
