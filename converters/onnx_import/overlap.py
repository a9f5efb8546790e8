"""Recognising the overlap-add of `torch.istft` in a graph that has just been imported.

PyTorch exports it as a ScatterND that adds, with a table that gives every sample of every frame its place.
It then divides by the envelope: the overlap-add of the squared window, which it spells out in the same way.
"""

from __future__ import annotations

import numpy as np

from mil_lower.converters.repairs import Repairs
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant, known
from mil_lower.graph.core import Node, Value, nested, walk
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.fourier import with_length
from mil_lower.graph.ops.framing import overlap_add
from mil_lower.graph.passes import ALGEBRA
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.streaming.clip import Clip
from mil_lower.graph.types import Array

_LONGEST_TRIED = 2**13
_SCATTER_REPAIR = (
    "this scatter adds up overlapping frames, as in PyTorch's exported istft, so the package sums slices instead, "
    "with the same result"
)
_ENVELOPE_REPAIR = (
    "this divides by the summed squares of an istft's window, so the package stores that sum, which was checked for "
    "zeros"
)


def recognize_overlap_add(graph: Graph, repairs: Repairs) -> Graph:
    """The graph with overlap-adds in place of such scatters. Raises if the model divides by an envelope with a zero."""

    def rule(node: Node, readers: Readers) -> Replacement:
        if _is_scatter_add(node):
            found, text = _as_overlap_add(*node.operands), _SCATTER_REPAIR
        elif node.op is ops.divide:
            found, text = _with_stored_envelope(*node.operands), _ENVELOPE_REPAIR
        else:
            return None
        if found is not None and node.origin:
            repairs.record(node.origin, text)
        return found

    if not any(map(_is_scatter_add, nested(graph.nodes))):
        return graph
    # The identities clear away what the exporter puts between the scatter and the division, such as an added 0.
    return rewrite(graph, *ALGEBRA, rule)


def _is_scatter_add(node: Node | None) -> bool:
    return node is not None and node.op is ops.scatter_nd and node.attrs["combine"] == "add"


def _framing(places: Array) -> tuple[int, int] | None:
    """(length, hop), if the places are those of two or more frames that overlap, the first of which starts at 0."""
    breaks = np.flatnonzero(np.diff(places.astype(np.int64)) != 1)
    if not breaks.size:
        return None
    length = int(breaks[0]) + 1
    hop = int(places[length])
    if not 0 < hop < length or places.size % length:
        return None
    frames = np.arange(places.size // length)[:, None] * hop + np.arange(length)
    return (length, hop) if np.array_equal(places, frames.ravel()) else None


def _as_overlap_add(x: Value, indices: Value, updates: Value) -> Value | None:
    if x.dtype.kind != "f" or indices.shape[-1] != 1:
        return None
    framings = {_framing(places.ravel()) for places in _tables(indices)}
    if len(framings) != 1 or (found := framings.pop()) is None:
        return None
    (length, hop), others = found, x.shape[1:]
    count = dims.floor_div(indices.size, length)
    if not dims.at_most((count - 1) * hop + length, x.shape[0]):
        return None
    samples = ops.moveaxis(ops.reshape(updates, (indices.size, *others)), 0, -1)
    total = overlap_add(ops.reshape(samples, (*others, count, length)), hop)
    return x + ops.moveaxis(with_length(total, x.shape[0]), -1, 0)


def _tables(indices: Value) -> list[Array]:
    """The indices if they are constant. If they follow from one flexible dim, they are given for two of its sizes."""
    if (places := known(indices)) is not None:
        return [places]
    symbols = {symbol for node in walk([indices]) for symbol in node.symbols}
    if len(symbols) != 1 or (size := symbols.pop()).source is not None or not Clip(size).is_table(indices):
        return []
    most = min(size.high, size.low + _LONGEST_TRIED)
    return [Clip(size).table(indices, steps) for steps in size.choices[-2:] or (most, (size.low + most) // 2)]


def _with_stored_envelope(x: Value, y: Value) -> Value | None:
    """x / y with y as a constant, if y is an envelope.

    For a batch, PyTorch sums the envelope by a chain of scatters, one for each sample of the window.
    """
    node = y.node
    while node is not None and node.op in (ops.strided_slice, ops.reshape, ops.transpose):
        node = node.operands[0].node
    if node is None:
        return None
    chained = _is_scatter_add(node) and node.operands[0].made_by(ops.scatter_nd)
    if not (chained or node.op is overlap_add) or (envelope := known(y)) is None:
        return None
    if not envelope.all():
        which = "" if chained else f" of {node.operands[0].shape[-1]} at a hop of {node.attrs['hop']}"
        raise InvalidError(
            f"the overlap-add of the window{which} is 0 at sample {np.argwhere(np.atleast_1d(envelope) == 0)[0, -1]}, "
            "so this divides by zero: give the inverse STFT a shorter hop, center=True, or a window without zeros"
        )
    return x / constant(envelope, y.dtype)
