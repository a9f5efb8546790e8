"""Removing complex values.

Each complex result is rebuilt as `make_complex(re, im)` or `view_as_complex(interleaved)` of real values. Its readers
look through that, so the layout changes only where an op needs the other one, and the complex nodes end up dead.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.composite import expand
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.folding import fold
from mil_lower.graph.passes.table import RuleTable
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.types import COMPLEX64
from mil_lower.legalize.carrying import carry_as

ON_PARTS = RuleTable()


def remove_complex(graph: Graph) -> Graph:
    return rewrite(graph, _on_real_values)


def _on_real_values(node: Node) -> Replacement:
    if node.op in (ops.make_complex, ops.view_as_complex):
        return None
    if not any(value.dtype == COMPLEX64 for value in (*node.operands, *node.outputs)):
        return None
    if (found := fold(node)) is not None or (found := ON_PARTS(node)) is not None:
        return found
    if node.regions:
        return carry_as(node, _pack, _unpack)
    if node.op.body is not None:
        return expand(node)
    raise UnsupportedError(f"{node.op.name} does not take complex values")


def _pack(value: Value) -> list[Value]:
    return [value.real, value.imag] if value.dtype == COMPLEX64 else [value]


def _unpack(parts: Sequence[Value], old: Value) -> Value:
    return ops.make_complex(*parts) if old.dtype == COMPLEX64 else parts[0]


def _interleaved(z: Value) -> Value | None:
    return node.operands[0] if (node := z.made_by(ops.view_as_complex)) else None


def _part(z: Value, index: int) -> Replacement:
    if node := z.made_by(ops.make_complex):
        return ops.broadcast_to(node.operands[index], z.shape)
    return None if (x := _interleaved(z)) is None else ops.narrow(x, -1, index, z.shape[-1], 2)


ON_PARTS.on(ops.real)(lambda z: _part(z, 0))
ON_PARTS.on(ops.imag)(lambda z: _part(z, 1))
ON_PARTS.on(ops.view_as_real)(_interleaved)


@ON_PARTS.on(ops.conjugate)
def conjugate(z: Value) -> Replacement:
    if (x := _interleaved(z)) is None or not dims.is_static(z.shape[-1]):
        return None
    return ops.view_as_complex(x * np.tile([1, -1], z.shape[-1]))


@ON_PARTS.on(ops.norm_sq)
def norm_sq(z: Value) -> Replacement:
    if (x := _interleaved(z)) is None or z.ndim > 4:
        return None
    return ops.reduce_sum(ops.reshape(x * x, (*z.shape, 2)), -1)


@ON_PARTS.on(ops.norm_sq_backward)
def norm_sq_backward(z: Value, g: Value) -> Replacement:
    if (x := _interleaved(z)) is None or g.shape[-1:] != z.shape[-1:]:
        return None
    return ops.view_as_complex(x * ops.interleave(g, g))
