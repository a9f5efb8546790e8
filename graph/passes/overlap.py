"""Recognising overlap-add, which `torch.istft` exports as a scatter with a table of constant indices."""

from __future__ import annotations

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import known
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.fourier import with_length
from mil_lower.graph.ops.framing import overlap_add
from mil_lower.graph.passes.algebra import ALGEBRA
from mil_lower.graph.rewrite import Replacement
from mil_lower.graph.types import Array


def _framing(places: Array) -> tuple[int, int] | None:
    """(length, hop), if the places are those of two or more frames that overlap, from 0 on."""
    breaks = np.flatnonzero(np.diff(places.astype(np.int64)) != 1)
    if not breaks.size:
        return None
    length = int(breaks[0]) + 1
    hop = int(places[length])
    if not 0 < hop < length or places.size % length:
        return None
    frames = np.arange(places.size // length)[:, None] * hop + np.arange(length)
    return (length, hop) if np.array_equal(places, frames.ravel()) else None


@ALGEBRA.on(ops.scatter_nd)
def scattered_frames(x: Value, indices: Value, updates: Value, *, combine: str, wraps: bool) -> Replacement:
    if combine != "add" or x.dtype.kind != "f" or indices.shape[-1] != 1 or (places := known(indices)) is None:
        return None
    if (found := _framing(places.ravel())) is None or not dims.at_most(int(places.max()) + 1, x.shape[0]):
        return None
    (length, hop), others = found, x.shape[1:]
    samples = ops.moveaxis(ops.reshape(updates, (places.size, *others)), 0, -1)
    total = overlap_add(ops.reshape(samples, (*others, places.size // length, length)), hop)
    return x + ops.moveaxis(with_length(total, x.shape[0]), -1, 0)


@ALGEBRA.on(ops.divide)
def refuse_zero_envelope(x: Value, y: Value) -> None:
    source = y
    while source.node is not None and source.node.op in (ops.strided_slice, ops.reshape, ops.transpose):
        source = source.node.operands[0]
    node = source.made_by(overlap_add)
    if node is not None and (envelope := known(y)) is not None and not envelope.all():
        raise InvalidError(
            f"at a hop of {node.attrs['hop']}, the overlap-add of the window of {node.operands[0].shape[-1]} is 0 at "
            f"sample {np.nonzero(envelope == 0)[-1][0]}, so this divides by zero: export the inverse STFT with a "
            "shorter hop, center=True, or a window without zeros"
        )
