"""Sequences whose length is known only at run time. Any other sequence is a plain list of values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Value
from mil_lower.graph.dims import UNBOUNDED, Dim, Shape
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.ops.selection import flatnonzero
from mil_lower.graph.ranges import interval
from mil_lower.graph.types import INT32, with_dim


@dataclass(frozen=True, eq=False)
class PaddedSequence:
    """The tensors stacked along a new first axis. Those that are shorter on some axis are padded at its end."""

    items: Value
    lengths: dict[int, Value]  # For each axis on which the tensors may differ, an int32 vector of their sizes.

    @property
    def count(self) -> Dim:
        return self.items.shape[0]

    @property
    def room(self) -> Shape:
        return self.items.shape[1:]

    def with_lengths(self, axes: Iterable[int]) -> PaddedSequence:
        stated = {axis: ops.full((self.count,), self.room[axis], INT32) for axis in axes} | self.lengths
        return PaddedSequence(self.items, dict(sorted(stated.items())))

    def take(self, places: Value) -> PaddedSequence:
        lengths = {axis: ops.take(each, places, wraps=False) for axis, each in self.lengths.items()}
        return PaddedSequence(ops.take(self.items, places, wraps=False), lengths)

    def at(self, position: Value) -> Value:
        item = ops.take(self.items, position)
        for axis, each in self.lengths.items():
            item = ops.narrow(item, axis, 0, self._size(axis, ops.take(each, position)))
        return item

    def joined(self, axis: int, new_axis: bool) -> Value:
        """The tensors stacked or concatenated. They must agree on every other axis."""
        items = self.items
        for other, each in self.lengths.items():
            if new_axis or other != axis:
                items = ops.narrow(items, other + 1, 0, self._size(other, ops.maximum(each.max(), 0)))
        items = ops.moveaxis(items, 0, axis)
        if new_axis:
            return items
        whole = ops.reshape(items, _merged(items.shape, axis))
        if axis not in self.lengths:
            return whole
        real = ops.arange(self.room[axis]) < self.lengths[axis][:, None]
        return ops.take(whole, flatnonzero(real), axis, wraps=False)

    def _size(self, axis: int, length: Value) -> Dim:
        least = max(interval(self.lengths[axis])[0], 0)
        return as_dim(length, int(least), min(dims.bounds(self.room[axis])[1], UNBOUNDED))


AnySequence: TypeAlias = list[Value] | PaddedSequence


def _merged(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], dims.product(shape[axis : axis + 2]), *shape[axis + 2 :])


def padded(sequence: AnySequence) -> PaddedSequence:
    """The sequence as a `PaddedSequence`. It must not be an empty list, which has no type."""
    if isinstance(sequence, PaddedSequence):
        return sequence
    if all(item.dtype == sequence[0].dtype and dims.same_shape(item.shape, sequence[0].shape) for item in sequence):
        return PaddedSequence(ops.stack(sequence), {})
    return reduce(chain, (PaddedSequence(item[None], {}) for item in sequence))


def alike(a: AnySequence, b: AnySequence) -> tuple[PaddedSequence, PaddedSequence]:
    """Both as padded sequences that state their lengths on the same axes. One of them may be an empty list."""
    if a == []:
        return alike(b, a)[::-1]
    first = padded(a)
    second = _empty_like(first) if b == [] else padded(b)
    if first.items.dtype != second.items.dtype or first.items.ndim != second.items.ndim:
        raise UnsupportedError("the tensors of a sequence that changes at run time differ in rank or in element type")
    axes = {axis for axis, pair in enumerate(zip(first.room, second.room, strict=True)) if not dims.same(*pair)}
    axes |= {*first.lengths, *second.lengths}
    return first.with_lengths(axes), second.with_lengths(axes)


def _empty_like(sequence: PaddedSequence) -> PaddedSequence:
    """An empty sequence of that type. Sizes that depend on data become 1: ahead of a loop they may not exist."""
    room = [1 if dims.depends_on_data(size) else size for size in sequence.room]
    return PaddedSequence(ops.zeros((0, *room), sequence.items.dtype), {})


def chain(a: AnySequence, b: AnySequence) -> PaddedSequence:
    """The tensors of `a`, then those of `b`."""
    parts = alike(a, b)
    room = list(map(dims.maximum, parts[0].room, parts[1].room))
    items = ops.concatenate([ops.pad_to(part.items, (part.count, *room)) for part in parts])
    return PaddedSequence(items, {axis: ops.concatenate([p.lengths[axis] for p in parts]) for axis in parts[0].lengths})


def cut(x: Value, axis: int, lengths: Value) -> PaddedSequence:
    """`x` in pieces of the given lengths."""
    (count,), (least, most) = lengths.shape, interval(lengths)
    if least == most:
        items = ops.reshape(x, with_dim(x.shape, axis, count, int(most)))
        return PaddedSequence(ops.moveaxis(items, axis, 0), {})
    lengths, total = ops.cast(lengths, INT32), x.shape[axis]
    room = as_dim(ops.maximum(lengths.max(), 1), 1, int(max(min(most, dims.bounds(total)[1], UNBOUNDED), 1)))
    places = ops.minimum((ops.cumsum(lengths) - lengths)[:, None] + ops.arange(room), dims.maximum(total - 1, 0))
    return PaddedSequence(ops.moveaxis(ops.take(x, places, axis, wraps=False), axis, 0), {axis: lengths})
