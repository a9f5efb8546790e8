"""Bringing every integer to int32 and float64 to float32, the only such types that MIL computes in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mil_lower.graph import intervals, ops
from mil_lower.graph.constants import constant, known, scalar
from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.intervals import Interval
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.compressed import scaled_codes
from mil_lower.graph.passes.folding import SHARED_LIMIT
from mil_lower.graph.ranges import interval
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite, translate
from mil_lower.graph.traits import (
    OPAQUE,
    Role,
)
from mil_lower.graph.types import FLOAT32, FLOAT64, INT32, DType, Type
from mil_lower.legalize.carrying import carry_as
from mil_lower.lowering.target import is_stored

_COMPARISONS = (ops.less, ops.less_equal, ops.equal, ops.not_equal)
# Whether a constant that is too low, or too high, for the narrow dtype may be held at its limit.
_HARMLESS = {ops.maximum: (True, False), ops.minimum: (False, True)} | dict.fromkeys(_COMPARISONS, (True, True))


@primitive(
    lambda x, *, dtype: Type(dtype, x.shape), lambda x, *, dtype: x.astype(dtype), elementwise=True, traits=OPAQUE
)
def relabel(x: Value, dtype: DType) -> Value:
    """A cast of values that are known to fit. Narrowing leaves none of them in the graph."""
    return x if x.dtype == dtype else relabel.bind(x, dtype=dtype)


def narrow_dtype(dtype: DType) -> DType:
    return INT32 if dtype.kind in "iu" else FLOAT32 if dtype == FLOAT64 else dtype


def narrow_dtypes(graph: Graph) -> Graph:
    return rewrite(graph, _narrow)


def narrow_size_sources(graph: Graph) -> Graph:
    """Makes dims that depend on data read their int32 sources. Narrowing misses them, as they are not operands."""

    def without_label(node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        return operands if node.op is relabel and operands[0].dtype == INT32 else node.op.apply(*operands, **attrs)

    return translate(graph, without_label) if any(node.op is relabel for node in nested(graph.nodes)) else graph


def _narrow(node: Node, readers: Readers) -> Replacement:
    if node.op is relabel and narrow_dtype(node.output.dtype) == node.operands[0].dtype:
        return None
    if node.op is relabel and node.operands[0].node is None and not node.operands[0].is_constant:
        return None  # A loop's parameter. This goes when the loop itself is narrowed.
    if not node.op.foldable and all(map(is_stored, node.operands)):  # A compressed constant keeps its narrow data.
        return None
    if all(narrow_dtype(v.dtype) == v.dtype for v in (*node.operands, *node.outputs)):
        return None
    if node.regions:
        return carry_as(node, lambda value: [narrowed(value)], lambda parts, old: relabel(parts[0], old.dtype))
    operands = [narrowed(value, *_HARMLESS.get(node.op, ())) for value in node.operands]
    results: Sequence[Value]
    if node.op in (ops.cast, relabel):
        results = [ops.cast(operands[0], narrow_dtype(node.output.dtype))]
        overflows = node.op is ops.cast and not np.can_cast(node.operands[0].dtype, node.output.dtype)
    elif node.op in _COMPARISONS:
        results, overflows = [_compared(node, operands)], False
    elif node.op is ops.multiply and _is_wide_product(*node.operands):
        results, overflows = [_low_16_bits_of_product(*operands)], True
    else:
        attrs: dict[str, Any] = {"dtype": narrow_dtype(node.attrs["dtype"])} if "dtype" in node.attrs else {}
        results, overflows = node.with_operands(*operands, **attrs), node.has(Role.WRAPS)
    results = [_wrap(new, old.dtype) if overflows else new for new, old in zip(results, node.outputs, strict=True)]
    for new, old in zip(results, node.outputs, strict=True):
        new.name = new.name or old.name
    return [relabel(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]


def _is_wide_product(x: Value, y: Value) -> bool:
    """Whether these are 16-bit integers whose product may be rounded on a device."""
    return x.dtype.kind in "iu" and x.dtype.itemsize == 2 and not is_exact(intervals.multiply(interval(x), interval(y)))


def is_exact(bounds: Interval) -> bool:
    """Whether integers within the bounds survive a device that computes them in fp32 (rule B33)."""
    return intervals.absolute(bounds)[1] <= 2**24


def _low_16_bits_of_product(x: Value, y: Value) -> Value:
    """A number that equals x·y modulo 2¹⁶. Taking `y` byte by byte keeps every step below 2²⁴."""
    high = y // 256
    return x * (y - high * 256) + x * high % 256 * 256


def _wrap(x: Value, dtype: DType) -> Value:
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return x
    lowest, span = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize
    return x - (x - lowest) // span * span


def _compared(node: Node, operands: Sequence[Value]) -> Value:
    """A comparison on narrow operands. An integer constant beyond int32 compares with any int32 as it does with 0."""
    (result,) = node.with_operands(*operands)
    for index, value in enumerate(node.operands):
        if value.dtype.kind in "iu" and isinstance(value.data, np.ndarray):
            pair = [value if i == index else constant(0, value.dtype) for i in range(2)]
            if (outside := value.data != value.data.astype(INT32)).any():
                (answer,) = node.with_operands(*pair)
                result = (result & ~outside) | (answer & outside)
    return result


def narrowed(value: Value, raise_low: bool = False, lower_high: bool = False) -> Value:
    """A value in its narrow dtype. A constant that does not fit is refused, unless it may be held at that limit."""
    dtype = narrow_dtype(value.dtype)
    if dtype == value.dtype:
        return value
    if (node := value.made_by(relabel)) and node.operands[0].dtype == dtype:
        return node.operands[0]
    if value.is_constant and value.dtype.itemsize == 1 and value.size > SHARED_LIMIT:
        # As int32 it would take four times the room.
        return ops.cast(scaled_codes(value, constant(np.ones([1] * value.ndim))), dtype)
    if not value.is_constant or (array := known(value)) is None:
        return relabel(value, dtype)
    limits: Any = np.iinfo(dtype) if dtype == INT32 else np.finfo(dtype)
    low, high = np.isfinite(array) & (array < limits.min), np.isfinite(array) & (array > limits.max)
    held = constant(
        np.where(low, np.array(limits.min, dtype), np.where(high, np.array(limits.max, dtype), array)), dtype
    )
    vanishes = array.size == 1 and array.item() != 0 and scalar(held) == 0  # Such as an epsilon of 1e-300.
    if (unfit := (low & (not raise_low)) | (high & (not lower_high)) | vanishes).any():
        raise UnsupportedError(f"the {value.dtype} constant {array[unfit][0]} does not fit in Core ML's {dtype}")
    return held
