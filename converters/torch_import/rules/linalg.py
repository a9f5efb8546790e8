"""Matrix products, distances and attention."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.rules.elementwise import scaled
from mil_lower.converters.torch_import.rules.operands import Scalar, typed
from mil_lower.converters.torch_import.rules.reductions import vector_norm
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.ops.attention import attention
from mil_lower.graph.ops.einsum import einsum as graph_einsum
from mil_lower.graph.passes.attention import bias_by_rows_and_columns
from mil_lower.graph.types import INT32, DType

RULES = ImportRules()


@RULES.imports("matmul", "mm", "bmm", "mv", "dot")
def matmul(x: Value, other: Value, *out_dtype: Any, result: DType) -> Value:
    return ops.matmul(typed(x, result), typed(other, result))


@RULES.imports("linear")
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    if x.dtype.kind == "f" and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return ops.linear(x, weight, bias)
    product = ops.matmul(x, weight, transpose_y=weight.ndim > 1)
    return product if bias is None else product + bias


@RULES.imports("addmm.default", "baddbmm.default", "addmv")
def addmm(x: Value, mat1: Value, mat2: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    product = scaled(mat1 @ mat2, alpha)
    return product if beta == 0 else product + scaled(x, beta)  # With a beta of 0, even a NaN has no effect.


@RULES.imports("addbmm")
def addbmm(x: Value, batch1: Value, batch2: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    depth = batch2.shape[0] * batch2.shape[1]
    rows = ops.swapaxes(batch1, 0, 1).reshape(batch1.shape[1], depth)
    return addmm(x, rows, batch2.reshape(depth, batch2.shape[2]), beta=beta, alpha=alpha)


@RULES.imports("einsum")
def einsum(equation: str, tensors: Sequence[Value], *, path: Any) -> Value:
    return graph_einsum(equation, *tensors)


@RULES.imports("bilinear")
def bilinear(input1: Value, input2: Value, weight: Value, bias: Value | None) -> Value:
    product = graph_einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


@RULES.imports("_linalg_det")
def det(a: Value) -> tuple[Value | None, ...]:
    return (ops.det(a), None, None) if a.dtype.kind == "f" else NotImplemented


@RULES.imports("linalg_matrix_power")
def matrix_power(a: Value, n: int) -> Value:
    if n >= 0 or a.dtype.kind != "f":
        return NotImplemented
    squares = itertools.accumulate(range(1, (-n).bit_length()), lambda x, _: x @ x, initial=inv(a))
    return reduce(ops.matmul, [square for bit, square in enumerate(squares) if -n >> bit & 1])


@RULES.imports("linalg_solve")
def solve(a: Value, b: Value, *, left: bool) -> Value:
    if a.dtype.kind != "f":
        return NotImplemented
    if b.ndim == 1 or dims.same_shape(b.shape, a.shape[:-1]):
        return ops.solve(a if left else a.mT, b[..., None])[..., 0]
    return ops.solve(a, b) if left else ops.solve(a.mT, b.mT).mT


@RULES.imports("linalg_inv", "inverse")
def inv(a: Value) -> Value:
    """A singular matrix gives infinities or NaNs, where PyTorch raises."""
    places = ops.arange(a.shape[-1])
    return ops.solve(a, typed(places[:, None] == places, a.dtype)) if a.dtype.kind == "f" else NotImplemented


@RULES.imports("linalg_inv_ex")
def inv_with_status(a: Value, *, check_errors: bool) -> tuple[Value, None]:
    return (inv(a), None) if a.dtype.kind == "f" else NotImplemented


@RULES.imports("cdist", "_cdist_forward")
def cdist(x1: Value, x2: Value, p: float, compute_mode: int | None) -> Value:
    """PyTorch takes Euclidean distances from a matrix product if there are over 25 rows, or if the mode is 1."""
    many = not (dims.at_most(x1.shape[-2], 25) and dims.at_most(x2.shape[-2], 25))
    if p == 2 and (compute_mode == 1 or (many and not compute_mode)):
        squares = (x1 * x1).sum(-1, keepdims=True) + (x2 * x2).sum(-1, keepdims=True).mT
        return ops.sqrt(ops.maximum(squares - 2 * ops.matmul(x1, x2, transpose_y=True), 0))
    return vector_norm(x1[..., None, :] - x2[..., None, :, :], p, [-1], False, dtype=None, result=x1.dtype)


@RULES.imports("pdist", "_pdist_forward")
def pdist(x: Value, p: float) -> Value:
    if not dims.is_static(x.shape[0]):
        raise UnsupportedError(f"the number of rows must be fixed, not {dims.describe(x.shape[0])}")
    first, second = (ops.take(x, constant(rows, INT32), wraps=False) for rows in np.triu_indices(x.shape[0], 1))
    return vector_norm(first - second, p, [-1], False, dtype=None, result=x.dtype)


@RULES.imports("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise UnsupportedError("it drops weights at random: pass dropout_p=0 in evaluation mode")
    if isinstance(scale, Value):
        query, scale = query * typed(scale, query.dtype), 1.0
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (ops.with_rank(x, rank) for x in (query, key, value))
    leading = dims.broadcast(key.shape[:-2], value.shape[:-2])
    key, value = (ops.broadcast_to(x, (*leading, *x.shape[-2:])) for x in (key, value))
    result = attention(query, key, value, attn_mask, scale=scale, causal=is_causal)
    # A pass would do this too, but the graph as it is read is also run, and such a mask can take gigabytes.
    smaller = bias_by_rows_and_columns(*node.operands, **node.attrs) if (node := result.node) else None
    return result if smaller is None else smaller
