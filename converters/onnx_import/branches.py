"""Branches that are decided at run time.

Core ML's `cond` gives results of one rank (rule A17), but ONNX's If need not. PyTorch writes `x.squeeze(1)` as

    If(x.shape[1] == 1) then Squeeze(x) else x

Such a result stays an `Either`. Each node that reads it is built once for each side, until the two sides agree in rank
again, as they do after a Reshape. Only then is a `cond` made, which holds all that was built for each side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mil_lower.converters.onnx_import.padded_sequence import alike
from mil_lower.converters.onnx_import.regions import describe, form, is_sequence, nest, tensors
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Node, Value, nested, next_serial, walk
from mil_lower.graph.dims import UNBOUNDED, Dim
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.op import contents, sizes
from mil_lower.graph.rewrite import Rewriter
from mil_lower.graph.tracing import trace_truth
from mil_lower.graph.types import INT32

DECIDE = "pass --fix for the inputs that decide the branch"


@dataclass(eq=False)
class Fork:
    """One decision. What is built for either side of it is a draft, which counts only once a `cond` holds a copy."""

    condition: Value
    _drafts: list[range] = field(default_factory=list)  # Serial numbers.

    @contextmanager
    def drafting(self) -> Iterator[None]:
        start = next_serial()
        try:
            yield
        finally:
            self._drafts.append(range(start, next_serial()))

    def is_draft(self, item: Value | Node) -> bool:
        return any(item.serial in span for span in self._drafts)

    def drafts_of(self, values: Sequence[Value]) -> list[Node]:
        return list(filter(self.is_draft, walk(values, min(span.start for span in self._drafts))))

    def copy(self, values: Sequence[Value]) -> list[Value]:
        return Rewriter().copy(self.drafts_of(values), values)

    def require_repeatable(self, items: Sequence[Any]) -> None:
        """Raises if the nodes that make `items` draw random numbers, since they may be copied more than once."""
        if not all(node.op.pure for node in nested(self.drafts_of(tensors(items)))):
            raise UnsupportedError(f"its branches draw random numbers, and give results of unlike shapes: {DECIDE}")


@dataclass(frozen=True, eq=False)
class Either:
    fork: Fork
    then: Any
    otherwise: Any


def decided(item: Any, sides: Mapping[Fork, bool]) -> Any:
    """The item where some forks are known to have gone one way."""
    while isinstance(item, Either) and item.fork in sides:
        item = item.then if sides[item.fork] else item.otherwise
    return item


def choose(condition: Value, then: Callable[[], list[Any]], otherwise: Callable[[], list[Any]]) -> list[Any]:
    """The results of one of two branches."""
    fork = Fork(condition)
    with fork.drafting():
        sides = then(), otherwise()
    if len(sides[0]) != len(sides[1]):
        raise InvalidError(f"its branches give {len(sides[0])} and {len(sides[1])} results")
    return _join(fork, *sides, lambda a, b: _are_sizes(a, b) and a.shape != b.shape)


def on_both_sides(fork: Fork, build: Callable[[bool], list[Any]], always_runs: bool) -> list[Any]:
    """The results of a node that reads an `Either`. If it `always_runs` and is not valid on one side, then the source
    fails whenever that side is taken, and only the other needs to be kept."""
    sides, faults = [], []
    with fork.drafting():
        for side in (True, False):
            try:
                sides.append(build(side))
            except InvalidError as error:
                faults.append(error)
    if not faults:
        return _join(fork, sides[0], sides[1], _are_sizes)
    if not (sides and always_runs):
        raise faults[-1]
    with fork.drafting():
        results = [settle(item) for item in sides[0]]
    return nest(results, fork.copy(tensors(results)))


def settle(item: Any) -> Any:
    """An `Either` as one value, where its readers cannot be built twice. A scalar beside a `[1]` becomes `[1]`."""
    if not isinstance(item, Either):
        return item
    with item.fork.drafting():
        a, b = settle(item.then), settle(item.otherwise)
        if is_sequence(a) and is_sequence(b) and form(a) != form(b):
            a, b = alike(a, b)
        elif isinstance(a, Value) and isinstance(b, Value) and a.size == b.size == 1:
            a, b = (ops.with_rank(value, max(a.ndim, b.ndim)) for value in (a, b))
    if form(a) != form(b):
        raise UnsupportedError(f"it is {describe(a)} or {describe(b)}, as an If decides (rule A17): {DECIDE}")
    return _merge(item.fork, [a], [b])[0]


def _are_sizes(a: Any, b: Any) -> bool:
    """Whether both are shapes or ranks. Those are not merged, so that each side's readers see constants."""
    return _held(a) is not None and _held(b) is not None


def _held(item: Any) -> Any:
    array = contents(item) if isinstance(item, Value) and item.dtype.kind in "ib" else None
    return None if array is None else array.tolist()


def _join(fork: Fork, thens: list[Any], others: list[Any], keep_apart: Callable[[Any, Any], bool]) -> list[Any]:
    results, merged = list(thens), []
    for index, (a, b) in enumerate(zip(thens, others, strict=True)):
        if a is b or (_are_sizes(a, b) and a.type == b.type and _held(a) == _held(b)):
            continue
        if isinstance(a, Either) or isinstance(b, Either) or form(a) != form(b) or keep_apart(a, b):
            fork.require_repeatable([side for side in (a, b) if not isinstance(side, Either)])
            results[index] = Either(fork, a, b)
        else:
            merged.append(index)
    for index, item in zip(merged, _merge(fork, [thens[i] for i in merged], [others[i] for i in merged]), strict=True):
        results[index] = item
    return results


def _merge(fork: Fork, thens: list[Any], others: list[Any]) -> list[Any]:
    """One `cond` for results of the same forms. Each tensor is padded to a shape that holds either side's."""
    pairs = list(zip(tensors(thens), tensors(others), strict=True))
    flag = as_dim(ops.cast(fork.condition, INT32), 0, 1)
    axes = [[_axis(fork, flag, *both) for both in zip(a.shape, b.shape, strict=True)] for a, b in pairs]
    results = [_without_cond(fork, *pair, some) for pair, some in zip(pairs, axes, strict=True)]
    unlike = [index for index, result in enumerate(results) if result is None]

    def branch(side: int) -> list[Value]:
        parts = []
        for index, value in zip(unlike, fork.copy([pairs[index][side] for index in unlike]), strict=True):
            parts.append(ops.pad_to(value, [axis.room for axis in axes[index]]))
            parts += [sizes(n, INT32) for n, axis in zip(value.shape, axes[index], strict=True) if axis.length is None]
        return parts

    parts = iter(ops.cond(fork.condition, lambda: branch(0), lambda: branch(1)) if unlike else ())
    for index in unlike:
        buffer = next(parts)
        shape = [as_dim(next(parts), *axis.bounds) if axis.length is None else axis.length for axis in axes[index]]
        results[index] = ops.strided_slice(buffer, [0] * buffer.ndim, shape)
    return nest(thens, [result for result in results if result is not None])


class _Axis(NamedTuple):
    room: Dim
    length: Dim | None  # None if the `cond` must give it.
    bounds: tuple[int, int] = (0, UNBOUNDED)


def _axis(fork: Fork, flag: Dim, a: Dim, b: Dim) -> _Axis:
    """The merged form of an axis whose size is `a` where the flag is 1, and otherwise `b`."""
    inner = [any(s.source is not None and fork.is_draft(s.source) for s in dims.symbols(size)) for size in (a, b)]
    if not any(inner):
        if (agreed := _agreed(fork, a, b)) is not None:
            return _Axis(agreed, agreed)
        if isinstance(step := dims.normalize(a - b), int):
            return _Axis(dims.maximum(a, b), dims.normalize(b + step * flag))
    least = max(min(dims.bounds(a)[0], dims.bounds(b)[0]), 0)
    most = [dims.bounds(size)[1] if is_inner else size for size, is_inner in zip((a, b), inner, strict=True)]
    if not any(dims.at_most(UNBOUNDED, size) for size in most):
        return _Axis(room := dims.maximum(*most), None, (least, min(dims.bounds(room)[1], UNBOUNDED)))
    with fork.drafting():  # With no bound on the size, a `cond` of its own finds it beforehand.
        first, second = sizes(a, INT32), sizes(b, INT32)
    fork.require_repeatable([first, second])
    (found,) = ops.cond(fork.condition, lambda: fork.copy([first]), lambda: fork.copy([second]))
    return _Axis(as_dim(found, least), as_dim(found, least))


def _agreed(fork: Fork, a: Dim, b: Dim) -> Dim | None:
    """One size for both branches, if there is one. For example, t serves for 1 in the branch where t == 1."""
    if dims.same(a, b):
        return a
    if (taken := trace_truth(fork.condition)) is None or dims.depends_on_data(taken):
        return None
    return b if dims.same((a - b) * taken, 0) else a if dims.same((a - b) * (1 - taken), 0) else None


def _without_cond(fork: Fork, a: Value, b: Value, axes: list[_Axis]) -> Value | None:
    """The result, if both sides only reshape one tensor to the same shape."""

    def source(value: Value) -> Value:
        while fork.is_draft(value) and (node := value.made_by(ops.reshape)):
            value = node.operands[0]
        return value

    if source(a) is source(b) and all(axis.length == axis.room for axis in axes):
        return ops.reshape(source(a), [axis.room for axis in axes])
    return None
