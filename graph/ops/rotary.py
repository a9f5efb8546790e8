"""Rotary position embeddings."""

from __future__ import annotations

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.shapes import concatenate, interleave, narrow, reshape
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import along, last_axis
from mil_lower.graph.traits import LINEAR, Traits
from mil_lower.graph.types import FLOATS, INTEGERS, require_kind


@composite(traits=LINEAR)
def gather_decode_rope(cos: Value, sin: Value, position: Value, half_dim: int | None = None) -> tuple[Value, Value]:
    """Row `position` (from 0) of two [positions, width] tables, each cut to [1, half_dim]."""
    require_kind(cos.dtype, FLOATS, "the tables")
    require_kind(position.dtype, INTEGERS, "the position")
    if cos.type != sin.type or cos.ndim != 2:
        raise InvalidError("the cos and sin tables must be [positions, width], with one shape and dtype")
    if position.size != 1:
        raise InvalidError(f"the position must be one integer, not {position.size}")
    width = cos.shape[1] if half_dim is None else half_dim
    if not (dims.at_most(1, width) and dims.at_most(width, cos.shape[1])):
        raise InvalidError(f"half_dim {width} must be from 1 to the tables' width, {cos.shape[1]}")
    row = reshape(position, (1,))
    return take(narrow(cos, 1, 0, width), row, wraps=False), take(narrow(sin, 1, 0, width), row, wraps=False)


@composite(FLOATS, traits=Traits(scaling=scales("a, 1 -> a"), streams=along(last_axis)))
def rope(x: Value, cos: Value, sin: Value, layout: str = "half") -> Value:
    """Turn pairs on the last axis to (lo·cos − hi·sin, lo·sin + hi·cos).

    With h the last dim of `cos`, "half" pairs (i, i + h) and "interleaved" (2i, 2i + 1). Elements past 2h pass.
    """
    if layout not in ("half", "interleaved"):
        raise InvalidError(f"layout '{layout}' is neither 'half' nor 'interleaved'")
    if 0 in (x.ndim, cos.ndim) or not dims.same_shape(cos.shape, sin.shape):
        raise InvalidError("x and the tables need a last axis, and cos and sin one shape")
    head, half = x.shape[-1], cos.shape[-1]
    if not dims.is_static(head, half) or head % 2:
        raise InvalidError(f"the head size must be fixed and even, not {head}")
    if not 0 < 2 * half <= head:
        raise InvalidError(f"{half} angles turn {2 * half} elements, but the head size is {head}")
    if cos.ndim > x.ndim or not all(map(dims.may_equal, dims.broadcast(x.shape[:-1], cos.shape[:-1]), x.shape)):
        raise InvalidError("cos and sin must broadcast to x")
    if layout == "half":
        # What is done to the tables is done once for all layers, which leaves six ops for each use.
        swapped = concatenate([narrow(x, -1, half, half), narrow(x, -1, 0, half)], -1)
        turned = narrow(x, -1, 0, 2 * half) * concatenate([cos, cos], -1) + swapped * concatenate([-sin, sin], -1)
    else:
        lo, hi = narrow(x, -1, 0, half, 2), narrow(x, -1, 1, half, 2)
        turned = interleave(lo * cos - hi * sin, lo * sin + hi * cos)
    return concatenate([turned, narrow(x, -1, 2 * half, head - 2 * half)], -1)
