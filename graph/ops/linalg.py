"""Matrix products."""

from __future__ import annotations

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.elementwise import same_dtype, unify
from mil_lower.graph.ops.shapes import expand_dims, squeeze
from mil_lower.graph.types import FLOATS, NUMBERS, Array, Type, require_kind


def _matmul_type(x: Type, y: Type, *, transpose_x: bool, transpose_y: bool) -> Type:
    require_kind(same_dtype(x, y), NUMBERS)
    rows, depth = x.shape[:-3:-1] if transpose_x else x.shape[-2:]
    other, columns = y.shape[:-3:-1] if transpose_y else y.shape[-2:]
    if not dims.may_equal(depth, other):
        raise InvalidError(f"the inner dims {depth} and {other} differ")
    return Type(x.dtype, (*dims.broadcast(x.shape[:-2], y.shape[:-2]), rows, columns))


def _matmul(x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> Array:
    product: Array = np.matmul(x.mT if transpose_x else x, y.mT if transpose_y else y)
    return product


@primitive(_matmul_type, _matmul)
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


@composite(FLOATS)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """x @ weight.T + bias, for a weight of [out, in] and a bias of [out]."""
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise InvalidError("the weight must be [out, in] and the bias [out]")
    product = matmul(x, weight, transpose_y=True)
    return product if bias is None else product + bias
