"""Sums, extremes and orderings along axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph import dims, intervals
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.intervals import ANYTHING, Interval
from mil_lower.graph.op import Op, primitive
from mil_lower.graph.ops.elementwise import cast, exp, log, real_abs, truncate_divide, where
from mil_lower.graph.ops.shapes import concatenate, full, narrow, reshape, squeeze
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import ACROSS_AXES, Way, along, named_axes
from mil_lower.graph.traits import Role, Traits, reduced_dims, terms_summed
from mil_lower.graph.types import (
    FLOATS,
    INT32,
    NUMBERS,
    REALS,
    Array,
    Type,
    as_axes,
    as_axis,
    require_kind,
    with_dim,
)

Axes: TypeAlias = int | Iterable[int] | None


def reduced_type(x: Type, *, axes: tuple[int, ...], keepdims: bool) -> Type:
    return Type(x.dtype, tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes))


def _countable(x: Operand) -> Value:
    """Sums and products of bools and short integers are wider, as in NumPy, so that they do not wrap."""
    value = as_value(x)
    return cast(value, INT32) if value.dtype.kind in "biu" and value.dtype.itemsize < 4 else value


def _reduction(
    name: str, kinds: str, function: np.ufunc, on_dims: Callable[..., Any], traits: Traits
) -> Op[..., Value]:
    def infer(x: Type, **attrs: Any) -> Type:
        require_kind(x.dtype, kinds)
        return reduced_type(x, **attrs)

    def meaning(x: Array, *, axes: tuple[int, ...], keepdims: bool) -> Any:
        if function.identity is not None:
            return function.reduce(x, axes, keepdims=keepdims)
        low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return function.reduce(x, axes, keepdims=keepdims, initial=low if function is np.maximum else high)

    def of_dims(x: Array, *, axes: tuple[int, ...], keepdims: bool) -> Array | None:
        return np.full((1,) * x.ndim * keepdims, reduce(on_dims, x.flat), object) if len(axes) == x.ndim else None

    def build(x: Operand, axis: Axes = None, keepdims: bool = False) -> Value:
        value = as_value(x) if function.identity is None else _countable(x)
        axes = tuple(sorted(as_axes(axis, value.ndim)))
        return op.bind(value, axes=axes, keepdims=bool(keepdims)) if axes else value

    op: Op[..., Value] = Op(name, build, infer, meaning, on_dims=of_dims, traits=traits.streaming(ACROSS_AXES))
    return op


def _one_of_its_terms(node: Node, x: Interval) -> Interval:
    """The bounds of a result that lies among the elements that it comes from, if there are any."""
    return x if dims.bounds(dims.product(reduced_dims(node)))[0] > 0 else ANYTHING


_SUM = Traits(
    Role.SUMS | Role.WRAPS, scales("a -> a"), lambda node, x: intervals.multiply(x, terms_summed(node)), reduced_dims
)
_EXTREME = Traits(Role.PICKS, scales("a -> a"), _one_of_its_terms)
_POSITION = Traits(
    Role.STEPS, scales("a -> 1"), lambda node, x: (0, dims.most(*reduced_dims(node)) - 1), streams=ACROSS_AXES
)

reduce_sum = _reduction("reduce_sum", NUMBERS, np.add, lambda a, b: a + b, _SUM)
reduce_prod = _reduction("reduce_prod", REALS, np.multiply, lambda a, b: a * b, Traits(Role.WRAPS))
reduce_max = _reduction("reduce_max", REALS, np.maximum, dims.maximum, _EXTREME)
reduce_min = _reduction("reduce_min", REALS, np.minimum, dims.minimum, _EXTREME)


@composite(
    NUMBERS,
    infer=reduced_type,
    traits=Traits(Role.SUMS, scales("a -> a"), _one_of_its_terms, reduced_dims, streams=ACROSS_AXES),
)
def reduce_mean(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    total, count = reduce_sum(x, axes, keepdims), dims.product(x.shape[axis] for axis in axes)
    return cast(truncate_divide(total, count), x.dtype) if x.dtype.kind in "iu" else total / count


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The mean of integers is a float, as in NumPy."""
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    x = x if x.dtype.kind in "fc" else cast(x, "float32")
    return reduce_mean(x, axes, bool(keepdims)) if axes else x


@composite(
    FLOATS, infer=reduced_type, traits=Traits(Role.SUMS_EXPONENTIALS, contracts=reduced_dims, streams=ACROSS_AXES)
)
def logsumexp(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    # Without the shift the sum overflows fp16 early (rule B19).
    top = reduce_max(x, axes, keepdims=True)
    shift = where(real_abs(top) < np.inf, top, 0)
    result = log(reduce_sum(exp(x - shift), axes, keepdims=True)) + shift
    return result if keepdims else squeeze(result, axes)


def _arg_type(x: Type, *, axis: int, keepdims: bool) -> Type:
    require_kind(x.dtype, REALS)
    return Type(INT32, reduced_type(x, axes=(axis,), keepdims=keepdims).shape)


def _position(op: Op[..., Value], x: Value, axis: int | None, keepdims: bool) -> Value:
    if axis is None:
        return reshape(op(reshape(x, -1), 0), (1,) * x.ndim if keepdims else ())
    return op.bind(x, axis=as_axis(axis, x.ndim), keepdims=bool(keepdims))


@primitive(_arg_type, np.argmax, traits=_POSITION)
def argmax(x: Operand, axis: int | None = -1, keepdims: bool = False) -> Value:
    """The first position of the largest element, as int32."""
    return _position(argmax, as_value(x), axis, keepdims)


@primitive(_arg_type, np.argmin, traits=_POSITION)
def argmin(x: Operand, axis: int | None = -1, keepdims: bool = False) -> Value:
    """The first position of the smallest element, as int32."""
    return _position(argmin, as_value(x), axis, keepdims)


def _cumsum_type(x: Type, *, axis: int) -> Type:
    require_kind(x.dtype, NUMBERS)
    return x


@primitive(
    _cumsum_type,
    np.cumsum,
    traits=Traits(
        Role.SUMS | Role.WRAPS,
        scales("a -> a"),
        lambda node, x: intervals.multiply(x, (1, terms_summed(node)[1])),
        reduced_dims,
        streams=along(named_axes, Way.ACCUMULATES),
    ),
)
def cumsum(x: Operand, axis: int | None = -1) -> Value:
    value = _countable(reshape(x, -1) if axis is None else x)
    return cumsum.bind(value, axis=as_axis(axis or 0, value.ndim))


def shifted(x: Value, axis: int, distance: int, fill: float) -> Value:
    """`x` moved toward the end of an axis, with `fill` in the places that it leaves."""
    filler = full(with_dim(x.shape, axis, distance), fill, x.dtype)
    return narrow(concatenate([filler, x], axis), axis, 0, x.shape[axis])


def accumulate(x: Value, axis: int, combine: Callable[[Value, Value], Value], identity: float) -> Value:
    """The running results of an associative `combine`, in log2(length) steps (Hillis and Steele, 1986)."""
    longest = dims.bounds(x.shape[axis])[1]
    if longest >= dims.UNBOUNDED:
        raise UnsupportedError(f"axis {axis} of {x.type} has no known upper bound: pass --dim")
    for step in range(max(longest - 1, 0).bit_length()):
        x = combine(shifted(x, axis, 1 << step, identity), x)
    return x


def _top_k_type(x: Type, *, k: dims.Dim, axis: int, largest: bool) -> list[Type]:
    require_kind(x.dtype, REALS)
    if dims.at_most(k, -1) or dims.at_most(x.shape[axis] + 1, k):
        raise InvalidError(f"cannot pick {dims.describe(k)} of {dims.describe(x.shape[axis])} elements")
    return [Type(dtype, with_dim(x.shape, axis, k)) for dtype in (x.dtype, INT32)]


def _top_k(x: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    keys = x if not largest else -x if x.dtype.kind == "f" else ~x
    order = np.argsort(keys, axis, kind="stable").take(np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


@primitive(_top_k_type, _top_k, traits=Traits(Role.PICKS | Role.STEPS, scales("a -> a"), streams=ACROSS_AXES))
def top_k(x: Value, k: dims.Dim, axis: int = -1, largest: bool = True) -> tuple[Value, ...]:
    """The `k` largest or smallest elements in order, and their int32 positions."""
    return top_k.apply(as_value(x), k=dims.normalize(k), axis=as_axis(axis, x.ndim), largest=bool(largest))
