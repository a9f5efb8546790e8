"""Making values from numbers, and finding out what is known of a value before the model runs."""

from __future__ import annotations

from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import sympy

from mil_lower.graph import dims, limits
from mil_lower.graph.core import Value, nested, walk
from mil_lower.graph.dims import UNBOUNDED, Dim, Symbol
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.op import contents, sizes
from mil_lower.graph.types import (
    COMPLEX64,
    FLOAT32,
    INT32,
    INTEGERS,
    Array,
    DType,
    Type,
    as_dtype,
    promote,
    require_kind,
)
from mil_lower.graph.weights import SMALL, Weight

Operand: TypeAlias = Any  # A Value, a number, a dim or an array.


def constant(data: Any, dtype: Any = None) -> Value:
    """A value that holds a copy of `data`. Unless `dtype` says otherwise, 64-bit floats become 32-bit."""
    if isinstance(data, Weight):
        return Value(Type(as_dtype(data.dtype), data.shape), data=data if data.size > SMALL else data.load())
    if isinstance(data, np.ndarray):
        limits.check_tensor(data.shape)
    if dtype is None:
        data = np.asarray(data)
        dtype = {"float64": FLOAT32, "complex128": COMPLEX64}.get(data.dtype.name, data.dtype)
    try:
        with np.errstate(over="ignore"):
            array = np.array(data, as_dtype(dtype), order="C")
    except OverflowError:
        raise InvalidError(f"{data} does not fit in {np.dtype(dtype)}") from None
    return Value(Type(array.dtype, array.shape), data=array if array.size <= SMALL else Weight.of(array))


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return sizes(operand, INT32) if isinstance(operand, sympy.Expr) else constant(operand)


def common_dtype(*operands: Operand) -> DType:
    """Values decide. Numbers and arrays take the values' dtype, unless they are of a higher kind."""
    strong = [operand.dtype for operand in operands if isinstance(operand, Value)]
    loose = [operand for operand in operands if not isinstance(operand, Value)]
    kinds = ["i" if isinstance(operand, sympy.Expr) else np.asarray(operand).dtype.kind for operand in loose]
    if wrong := [operand for operand, kind in zip(loose, kinds, strict=True) if kind not in _DEFAULTS]:
        raise InvalidError(f"{wrong[0]!r} is not a value, a number or an array of numbers")
    dtype = reduce(promote, strong or [np.dtype(bool)])
    for kind in kinds:
        if _LEVELS[kind] > _LEVELS[dtype.kind]:
            dtype = _DEFAULTS[kind]
    return dtype


_LEVELS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_DEFAULTS: dict[str, DType] = {"b": np.dtype(bool), "i": INT32, "u": INT32, "f": FLOAT32, "c": COMPLEX64}


def known(value: Value) -> Array | None:
    """The numbers of a value that follows from constants alone, however large. Otherwise None."""
    if not value.is_known:
        return None
    limits.check_computable(nested(walk([value])))
    return Evaluator({}).run([value])[0]


def scalar(value: Value) -> Any:
    """The Python number in a constant of one element. Otherwise None."""
    return value.data.item() if isinstance(value.data, np.ndarray) and value.data.size == 1 else None


def as_dim(value: Value, low: int = -UNBOUNDED, high: int = UNBOUNDED) -> Dim:
    """The one integer in `value` as a dim, for use in shapes and slices. The caller vouches for the bounds."""
    require_kind(value.dtype, INTEGERS, "a size")
    if value.size != 1:
        raise InvalidError(f"a size must be one integer, not {value.type}")
    array = contents(value)
    array = known(value) if array is None else array
    if array is not None:
        return dims.normalize(array.flat[0])
    return low if low == high else Symbol("n", low, high, source=value)
