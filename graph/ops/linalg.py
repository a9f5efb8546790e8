"""Matrix products, determinants and systems of equations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.control import while_loop
from mil_lower.graph.ops.elementwise import same_dtype, unify, where
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.reductions import argmax
from mil_lower.graph.ops.shapes import arange, broadcast_to, concatenate, expand_dims, full, narrow, squeeze, zeros
from mil_lower.graph.rows import Rows
from mil_lower.graph.timing import along, last_axis
from mil_lower.graph.traits import (
    LAYER_SCALING,
    OPAQUE,
    Layout,
    Role,
    Traits,
)
from mil_lower.graph.types import FLOATS, INT32, NUMBERS, Array, Type, require_kind

_MOST_UNROLLED_ROWS = 4


def _matmul_type(x: Type, y: Type, *, transpose_x: bool, transpose_y: bool) -> Type:
    require_kind(same_dtype(x, y), NUMBERS)
    rows, depth = x.shape[:-3:-1] if transpose_x else x.shape[-2:]
    other, columns = y.shape[:-3:-1] if transpose_y else y.shape[-2:]
    if not dims.may_equal(depth, other):
        raise InvalidError(f"the inner dims {depth} and {other} differ")
    return Type(x.dtype, (*dims.broadcast(x.shape[:-2], y.shape[:-2]), rows, columns))


def _matmul(x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> Array:
    x, y = x.mT if transpose_x else x, y.mT if transpose_y else y
    if y.ndim > 2 or not x.size:
        return np.asarray(np.matmul(x, y))
    rows = x.reshape(-1, x.shape[-1])  # NumPy would read `y` again for each of the batch.
    is_thin = y.flags.f_contiguous and 4 * len(rows) <= min(y.shape)  # BLAS is then a third quicker with `y` first.
    product: Array = np.ascontiguousarray((y.T @ rows.T).T) if is_thin else rows @ y
    return product.reshape(*x.shape[:-1], y.shape[1])


def _matmul_rows(x: Array, y: Array | Rows, *, transpose_x: bool, transpose_y: bool) -> Array | None:
    return y.product(x) if isinstance(y, Rows) and transpose_y and not transpose_x else None


def _linear_rows(x: Array, weight: Array | Rows, *bias: Array) -> Array | None:
    return sum(bias, weight.product(x)) if isinstance(weight, Rows) else None


def _inner_dim(node: Node) -> Shape:
    return (node.operands[0].shape[-2 if node.attrs.get("transpose_x") else -1],)


def _inner_axes(node: Node, operand: int) -> list[int]:
    is_last = node.attrs["transpose_y"] if operand else not node.attrs["transpose_x"]
    return [node.operands[operand].ndim - (1 if is_last else 2)]


def _either_matrix(node: Node) -> dict[int, Layout]:
    rows, columns = Layout(-2, -1), Layout(-1, -2)
    return {0: columns if node.attrs["transpose_x"] else rows, 1: rows if node.attrs["transpose_y"] else columns}


@primitive(
    _matmul_type,
    _matmul,
    on_rows=_matmul_rows,
    traits=Traits(
        Role.CONTRACTS | Role.WRAPS,
        LAYER_SCALING,
        contracts=_inner_dim,
        weights=_either_matrix,
        streams=along(_inner_axes),
    ),
)
def matmul(x: Operand, y: Operand, *, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    """As NumPy's. A node's operands always have rank 2 or more (rule A13)."""
    x, y = unify(x, y)
    if 0 in (x.ndim, y.ndim):
        raise InvalidError(f"matmul does not take scalars: {x.type} and {y.type}")
    if x.ndim == 1:
        return squeeze(matmul(expand_dims(x, 0), y, transpose_y=transpose_y), -2 if y.ndim > 1 else -1)
    if y.ndim == 1:
        return squeeze(matmul(x, expand_dims(y, 1), transpose_x=transpose_x), -1)
    return matmul.bind(x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@composite(
    FLOATS,
    on_rows=_linear_rows,
    traits=Traits(
        Role.CONTRACTS,
        LAYER_SCALING,
        contracts=_inner_dim,
        weights=lambda node: {1: Layout(0, 1)},
        streams=along(last_axis),
    ),
)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """x @ weight.T + bias, for a weight of [out, in] and a bias of [out]."""
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise InvalidError("the weight must be [out, in] and the bias [out]")
    product = matmul(x, weight, transpose_y=True)
    return product if bias is None else product + bias


@composite(FLOATS, needs_fp32=True, traits=OPAQUE)
def det(x: Value) -> Value:
    """The determinant over the last two axes, by Gaussian elimination with partial pivoting."""
    if x.ndim < 2 or not dims.may_equal(*x.shape[-2:]):
        raise InvalidError(f"{x.type} does not hold square matrices")
    count, size = dims.product(x.shape[:-2]), x.shape[-1]
    places = arange(size)[:, None]

    def eliminate(step: Value, rows: Value, product: Value) -> list[Value]:
        best = argmax(where(places >= step, abs(take(rows, step, 2, wraps=False)), -1), 1, keepdims=True)
        pivot_row = where(places == best, rows, 0).sum(1, keepdims=True)
        pivot = take(pivot_row, step, 2, wraps=False)
        rows = where(places == best, take(rows, step, 1, wraps=False), rows)
        factors = where((places > step) & (pivot != 0), take(rows, step, 2, wraps=False) / pivot, 0)
        return [step + 1, rows - factors * pivot_row, product * where(best == step, pivot, -pivot)]

    state: Sequence[Value] = [zeros(1, INT32), x.reshape(count, size, size), full((count, 1, 1), 1, x.dtype)]
    return _for_each_row(eliminate, state, size)[2].reshape(x.shape[:-2])


@composite(FLOATS, needs_fp32=True, traits=OPAQUE)
def solve(a: Value, b: Value) -> Value:
    """The x of a @ x = b, for [..., n, n] and [..., n, k], by Gauss-Jordan elimination with partial pivoting."""
    if min(a.ndim, b.ndim) < 2 or not all(dims.may_equal(a.shape[-1], n) for n in (a.shape[-2], b.shape[-2])):
        raise InvalidError(f"{a.type} and {b.type} are not square systems of equations")
    leading, (size, width) = dims.broadcast(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    sides = [broadcast_to(side, (*leading, *side.shape[-2:])) for side in (a, b)]
    places = arange(size)[:, None]

    def eliminate(step: Value, rows: Value) -> list[Value]:
        best = argmax(where(places >= step, abs(take(rows, step, 2, wraps=False)), -1), 1, keepdims=True)
        pivot_row = where(places == best, rows, 0).sum(1, keepdims=True)
        unit_row = pivot_row / take(pivot_row, step, 2, wraps=False)
        rows = where(places == best, take(rows, step, 1, wraps=False), rows)
        return [step + 1, where(places == step, unit_row, rows - take(rows, step, 2, wraps=False) * unit_row)]

    state = [zeros(1, INT32), concatenate(sides, -1).reshape(dims.product(leading), size, size + width)]
    return narrow(_for_each_row(eliminate, state, size)[1], 2, size, width).reshape(*leading, size, width)


def _for_each_row(eliminate: Callable[..., list[Value]], state: Sequence[Value], size: Dim) -> Sequence[Value]:
    """The state's first part counts the rows."""
    if not isinstance(size, int) or size > _MOST_UNROLLED_ROWS:
        return while_loop(lambda step, *_: step < size, eliminate, state)
    for _ in range(size):
        state = eliminate(*state)
    return state
