"""Ops that treat the steps at an end of the clip differently, as pre-emphasis does, spelled with ops that stream.

A few steps from an end do not run over time. But the series that they are cut from does, and a mask can pick them.
"""

from __future__ import annotations

from itertools import accumulate

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.streaming.clip import Clip
from mil_lower.graph.types import with_dim


def with_masks(node: Node, clip: Clip) -> Value | None:
    """The node's result, or None if it is no such op."""
    if node.op not in (ops.update_slice, ops.concatenate) or len(axes := clip.axes(node.output)) != 1:
        return None
    return (_joined if node.op is ops.concatenate else _updated)(node, axes[0], clip)


def _updated(node: Node, axis: int, clip: Clip) -> Value | None:
    (x, update), starts = node.operands, node.attrs["starts"]
    start, size, total = starts[axis], update.shape[axis], x.shape[axis]
    if clip.slope(size) != clip.slope(total) or dims.same(size, total):
        return None
    patch = ops.update_slice(ops.narrow(x, axis, start, size), update, with_dim(starts, axis, 0))
    return ops.where(_within(x, axis, start, size, clip), ops.pad_axis(patch, axis, start, total - start - size), x)


def _joined(node: Node, axis: int, clip: Clip) -> Value | None:
    parts, total = node.operands, node.output.shape[axis]
    cuts = {at: cut for at, part in enumerate(parts) if (cut := _cut_of(part, axis, total, clip))}
    if not cuts:
        return None
    places = list(accumulate((part.shape[axis] for part in parts), initial=0))
    found = ops.concatenate([ops.zeros(x.shape, x.dtype) if at in cuts else x for at, x in enumerate(parts)], axis)
    for at, cut in cuts.items():
        (series,), starts, sizes, steps = cut.operands, *(cut.attrs[key] for key in ("starts", "sizes", "steps"))
        length, shift = series.shape[axis], places[at] - starts[axis]
        series = ops.strided_slice(series, with_dim(starts, axis, 0), with_dim(sizes, axis, length), steps)
        moved = ops.pad_or_crop(series, with_dim(((0, 0),) * series.ndim, axis, (shift, total - length - shift)))
        found = ops.where(_within(found, axis, places[at], sizes[axis], clip), moved, found)
    return found


def _cut_of(part: Value, axis: int, total: Dim, clip: Clip) -> Node | None:
    """The slice that takes this fixed number of steps from a series of the result's rate."""
    cut = part.made_by(ops.strided_slice)
    if cut is None or clip.axes(part) or cut.attrs["steps"][axis] != 1:
        return None
    return cut if clip.slope(cut.operands[0].shape[axis]) == clip.slope(total) else None


def _within(x: Value, axis: int, start: Dim, count: Dim, clip: Clip) -> Value:
    """For each step of `x`, whether it is one of these."""
    total = x.shape[axis]

    def is_before(step: Dim) -> Value:
        if clip.slope(step):
            return ops.pad_axis(ops.zeros((step,)), 0, 0, total - step, fill=1) < 0.5
        return ops.pad_axis(ops.zeros((total - step,)), 0, step, 0, fill=1) > 0.5

    return ops.reshape(is_before(start + count) & ~is_before(start), (total, *[1] * (x.ndim - axis - 1)))
