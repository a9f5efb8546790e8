"""The type of a value: a NumPy dtype and a shape."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64 = np.dtype("bool"), np.dtype("int32"), np.dtype("int64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
COMPLEX64 = np.dtype("complex64")
DTYPES = frozenset(
    [BOOL, FLOAT16, FLOAT32, FLOAT64, COMPLEX64, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))]
)

# The dtypes that an op takes, as strings of NumPy's kind letters.
BOOLS, INTEGERS, FLOATS, REALS, INEXACT, NUMBERS, ANY = "b", "iu", "f", "iuf", "fc", "iufc", "biufc"
_KIND_NAMES = {"b": "bool", "i": "integer", "f": "float", "c": "complex"}


class Type(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}{dims.show(self.shape)}"


def as_dtype(dtype: Any) -> DType:
    try:
        found: DType = np.dtype(dtype)
    except TypeError:
        raise InvalidError(f"{dtype!r} is not a dtype") from None
    if found not in DTYPES:
        raise UnsupportedError(f"dtype {found} is not supported: use bool, an integer, a float or complex64")
    return found


def require_kind(dtype: DType, kinds: str, what: str = "operands") -> None:
    if dtype.kind not in kinds:
        names = " or ".join(name for kind, name in _KIND_NAMES.items() if kind in kinds)
        raise InvalidError(f"{what} must be {names}, not {dtype}")


def promote(a: DType, b: DType) -> DType:
    """As NumPy within a kind. Across kinds the higher one wins as it is, so int64 and float32 give float32."""
    low, high = sorted((a, b), key=lambda dtype: "bifc".index(dtype.kind.replace("u", "i")))
    if {a.kind, b.kind} == {"i", "u"}:
        return INT64 if max(a.itemsize, b.itemsize) == 8 else np.promote_types(a, b)
    return np.promote_types(a, b) if low.kind == high.kind else high


def as_axis(axis: int, rank: int) -> int:
    if not isinstance(axis, SupportsIndex):
        raise InvalidError(f"an axis must be an integer, not {axis!r}")
    if not -rank <= operator.index(axis) < rank:
        raise InvalidError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def as_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Non-negative axes in the order given. None means all of them."""
    listed = range(rank) if axes is None else list(axes) if isinstance(axes, Iterable) else [axes]
    found = tuple(as_axis(axis, rank) for axis in listed)
    if len(set(found)) < len(found):
        raise InvalidError(f"axes {list(listed)} repeat")
    return found


def with_dim(shape: Shape, axis: int, *sizes: dims.Dim) -> Shape:
    """`shape` with one axis replaced by any number of dims."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
