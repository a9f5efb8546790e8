"""Evaluating a graph that was built for one sequence on many at once.

An `Evaluator` that is given `compute` holds a `Batch` for each value that differs from sequence to sequence, and a
plain array for the others. An op with a rule here runs once for the whole batch. Any other composite runs as its
formula, and any other primitive once for each sequence. Floats stay in fp32 throughout.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.evaluation import Evaluator, compute_seeded, compute_without_fp16, without_fp16
from mil_lower.graph.function import Graph
from mil_lower.graph.op import AnyOp
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.readers import Readers
from mil_lower.graph.rows import Rows
from mil_lower.graph.types import FLOAT32, Array, DType, Type

Sizes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Batch:
    array: Array  # With a first axis that runs over the sequences.

    @property
    def shape(self) -> Sizes:
        return tuple(self.array.shape[1:])


@dataclass(frozen=True, eq=False)
class Padded:
    """A batch that is mostly zeros, as a cache is. It never changes, and a write shares what it leaves alone."""

    count: int  # Of sequences.
    shape: Sizes
    dtype: DType
    # By position along the first axis: the corner that has been written, as [sequences, ...]. The rest is zeros.
    corners: Mapping[int, Array] = field(default_factory=dict)

    def written(self, update: Array, starts: Sequence[int]) -> Padded:
        """The cache with `update`, a batch's array, written at `starts`."""
        corners, ends = dict(self.corners), np.add(starts[1:], update.shape[2:])
        for offset in range(update.shape[1]):
            old = corners.get(index := starts[0] + offset)
            corner = self._grown(old, ends if old is None else np.maximum(ends, old.shape[1:]))
            corner[(slice(None), *map(slice, starts[1:], ends))] = update[:, offset]
            corners[index] = corner
        return Padded(self.count, self.shape, self.dtype, corners)

    def window(self, starts: Sequence[int], sizes: Sequence[int]) -> Padded:
        index = (slice(None), *(slice(start, start + size) for start, size in zip(starts[1:], sizes[1:], strict=True)))
        corners = {n: self.corners[starts[0] + n][index] for n in range(sizes[0]) if starts[0] + n in self.corners}
        return Padded(self.count, tuple(sizes), self.dtype, corners)

    def dense(self) -> Batch:
        parts = [self.corners.get(index) for index in range(self.shape[0])]
        rest = self.shape[1:]
        whole = [part if part is not None and part.shape[1:] == rest else self._grown(part, rest) for part in parts]
        return Batch(whole[0][:, None] if len(whole) == 1 else np.stack(whole, 1))

    def _grown(self, corner: Array | None, sizes: Any) -> Array:
        grown = np.zeros((self.count, *sizes), self.dtype)
        if corner is not None:
            grown[tuple(map(slice, corner.shape))] = corner
        return grown


@dataclass(frozen=True, eq=False)
class Picked:
    """The matrices that each sequence has picked from a stack, as in a mixture of experts. They are not copied."""

    stack: Array
    indices: Array  # [sequences, picks]

    @property
    def shape(self) -> Sizes:
        return (self.indices.shape[1], *self.stack.shape[1:])

    def dense(self) -> Batch:
        return Batch(self.stack[self.indices])

    def product(self, x: Array, *, transpose_x: bool, transpose_y: bool) -> Batch:
        """Multiplies `x`, a batch's array of rank 4, with each sequence's matrices."""
        x, stack = x.mT if transpose_x else x, self.stack.mT if transpose_y else self.stack
        x = np.broadcast_to(x, (*self.indices.shape, *x.shape[2:]))
        found = np.empty((*x.shape[:-1], stack.shape[-1]), x.dtype)
        for index in np.unique(self.indices):
            rows = x[chosen := self.indices == index]
            found[chosen] = (rows.reshape(-1, x.shape[-1]) @ stack[index]).reshape(*rows.shape[:-1], -1)
        return Batch(found)


Held: TypeAlias = Any  # An array, or one of the three above.


def array_of(held: Held) -> Array:
    """What is held as a plain array. For a batch, that has one axis more than the value."""
    held = held.dense() if isinstance(held, Padded | Picked) else held
    array: Array = held.array if isinstance(held, Batch) else held
    return array


def can_batch(graph: Graph, shared: Collection[str]) -> bool:
    """Whether all sequences take the same way through the graph, if they agree in the `shared` inputs."""
    varying = {value for name, value in (graph.inputs | graph.states).items() if name not in shared}
    for node in graph.nodes:
        if not varying.isdisjoint(node.needs):
            if node.regions or any(symbol.source in varying for symbol in node.symbols):
                return False
            varying.update(node.outputs)
    return True


def compute(node: Node, operands: list[Held], attrs: dict[str, Any]) -> Sequence[Held]:
    first = operands[0] if operands else None
    if node.op is ops.cast and without_fp16(node.output.dtype) == without_fp16(node.operands[0].dtype):
        return operands
    if all(isinstance(held, np.ndarray | Rows) for held in operands):
        return compute_seeded(node, operands, attrs)
    if Rows in map(type, operands):  # A product or a lookup takes the batch's axis as it takes any other.
        is_plain = node.op.traits.weights and not any(isinstance(bias, Batch) for bias in operands[2:])
        if is_plain and (found := node.op.by_rows(list(map(array_of, operands)), attrs, FLOAT32)) is not None:
            return [Batch(found)]
        operands = [np.asarray(held) if isinstance(held, Rows) else held for held in operands]
        first = operands[0]
    if isinstance(first, Padded) and first.shape:
        if node.op is ops.update_slice:
            return [first.written(_spread(operands[1], first.count), attrs["starts"])]
        if node.op is ops.strided_slice and set(attrs["steps"]) == {1}:
            return [first.window(attrs["starts"], attrs["sizes"])]
    is_lookup = node.op is ops.take and attrs["axis"] == 0
    if is_lookup and isinstance(first, np.ndarray) and first.ndim == node.output.ndim == 3:
        return [Picked(first, array_of(operands[1]))]
    if node.op is ops.matmul and isinstance(first, Batch) and isinstance(operands[1], Picked) and len(first.shape) == 3:
        return [operands[1].product(first.array, **attrs)]
    if node.op is attend:
        operands = _without_unseen_keys(operands, attrs)
    operands = [held.dense() if isinstance(held, Padded | Picked) else held for held in operands]
    if node.op is ops.matmul and (product := _flat_product(*operands, **attrs)):
        return [product]
    rule = _RULES.get(node.op, _broadcasting if node.op.elementwise else None)
    if rule and (call := rule(operands, attrs)):
        return [Batch(array) for array in compute_without_fp16(node, *call)]
    if node.op.body is not None:
        types = [Type(array_of(held).dtype, held.shape) for held in operands]
        parameters, results, readers = _formula(node.op, *types, **attrs)
        evaluator = Evaluator(dict(zip(parameters, operands, strict=True)), compute)
        evaluator.finish(readers)
        return [evaluator[value] for value in results]
    rows = zip(*(_spread(held, _count(operands)) for held in operands), strict=True)
    found = [compute_without_fp16(node, list(map(np.asarray, row)), attrs) for row in rows]
    return [Batch(np.stack(arrays)) for arrays in zip(*found, strict=True)]


@dims.cached
def _formula(op: AnyOp, /, *types: Type, **attrs: Any) -> tuple[list[Value], list[Value], Readers]:
    assert op.body is not None
    parameters = [Value(type) for type in types]
    found = op.body(*parameters, **attrs)
    results = [found] if isinstance(found, Value) else list(found)
    return parameters, results, Readers(results)


def _without_unseen_keys(operands: list[Held], attrs: dict[str, Any]) -> list[Held]:
    """Attention's operands without the keys that are masked or lie after the last query, which is most of a cache."""
    q, k, v, offset, *masks = operands
    if not masks and attrs["ahead"] is not None and isinstance(offset, np.ndarray):
        count = min(int(offset.max()) + q.shape[-2] + attrs["ahead"], k.shape[-2])
        return [q, _first_keys(k, count), _first_keys(v, count), offset] if count > 0 else operands
    mask = masks[0] if len(masks) == 1 and attrs["ahead"] is None and attrs["behind"] is None else None
    if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape[-1:] == k.shape[-2:-1] and mask.any(-1).all():
        seen = np.flatnonzero(mask.reshape(-1, mask.shape[-1]).any(0))
        k, v = (_first_keys(held, seen[-1] + 1) for held in (k, v))
        k, v = (Batch(held.array.take(seen, -2)) if isinstance(held, Batch) else held.take(seen, -2) for held in (k, v))
        return [q, k, v, offset, mask.take(seen, -1)]
    return operands


def _first_keys(held: Held, count: int) -> Held:
    if isinstance(held, Padded):
        return held.window([0] * len(held.shape), (*held.shape[:-2], count, held.shape[-1])).dense()
    return Batch(held.array[..., :count, :]) if isinstance(held, Batch) else held[..., :count, :]


def _flat_product(x: Held, y: Held, *, transpose_x: bool, transpose_y: bool) -> Batch | None:
    """A batch times a weight as one product. NumPy would go through the weight once for each sequence."""
    if isinstance(y, Batch):
        return None
    rows = x.array.mT if transpose_x else x.array
    matrices = y.mT if transpose_y else y
    if y.ndim == 2:
        return Batch(ops.matmul.meaning(rows, matrices, transpose_x=False, transpose_y=False))
    rows = np.moveaxis(rows, 0, -3)
    product = rows.reshape(*rows.shape[:-3], -1, rows.shape[-1]) @ matrices
    return Batch(np.moveaxis(product.reshape(*product.shape[:-2], *rows.shape[-3:-1], -1), -3, 0))


def _count(operands: Sequence[Held]) -> int:
    return next(len(held.array) for held in operands if isinstance(held, Batch))


def _spread(held: Held, count: int) -> Array:
    """The array with a first axis for the sequences, even if it is the same for all."""
    return np.broadcast_to(held, (count, *held.shape)) if isinstance(held, np.ndarray) else array_of(held)


# A rule gives the arrays and attributes with which the op's own meaning serves a batch, or None if there are none.
Call: TypeAlias = tuple[list[Array], dict[str, Any]] | None
Rule: TypeAlias = Callable[[list[Held], dict[str, Any]], Call]


def _broadcasting(operands: list[Held], attrs: dict[str, Any]) -> Call:
    rank = max(len(held.shape) for held in operands)
    return [
        held.array.reshape(len(held.array), *[1] * (rank - len(held.shape)), *held.shape)
        if isinstance(held, Batch)
        else held
        for held in operands
    ], attrs


def _shifted(operands: list[Held], attrs: dict[str, Any]) -> Call:
    moved = {"axis": attrs["axis"] + 1} if "axis" in attrs else {"axes": tuple(axis + 1 for axis in attrs["axes"])}
    return [_spread(held, _count(operands)) for held in operands], attrs | moved


def _prefixed(**firsts: int | None) -> Rule:
    """A rule that puts an entry for the batch axis before these attributes. None is the number of sequences."""

    def rule(operands: list[Held], attrs: dict[str, Any]) -> Call:
        (array,) = map(array_of, operands)
        return [array], attrs | {key: (len(array) if n is None else n, *attrs[key]) for key, n in firsts.items()}

    return rule


def _take(operands: list[Held], attrs: dict[str, Any]) -> Call:
    table, indices = operands
    if not isinstance(indices, Batch):
        return [table.array, indices], attrs | {"axis": attrs["axis"] + 1}
    return None if isinstance(table, Batch) or attrs["axis"] else ([table, indices.array], attrs)


_RULES: dict[AnyOp, Rule] = {
    ops.reshape: _prefixed(shape=None),
    ops.broadcast_to: _prefixed(shape=None),
    ops.strided_slice: _prefixed(starts=0, sizes=None, steps=1),
    ops.transpose: lambda operands, attrs: ([operands[0].array], {"axes": (0, *(n + 1 for n in attrs["axes"]))}),
    ops.take: _take,
    ops.matmul: _broadcasting,
    **dict.fromkeys([ops.concatenate, ops.reduce_sum, ops.reduce_max, ops.reduce_min, ops.take_along_axis], _shifted),
}
