"""Checking the arrays that a user feeds against the types that a model declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.dims import Symbol
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, DType, Type


def check_feeds(types: Mapping[str, Type], feeds: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays in their declared dtypes. A wrong name, shape or range is reported beside what was expected."""
    if set(feeds) != set(types):
        missing, unknown = [n for n in types if n not in feeds], [n for n in feeds if n not in types]
        faults = [f"{what} {names}" for what, names in (("missing", missing), ("unknown", unknown)) if names]
        expected = ", ".join(f"{name}: {describe(type)}" for name, type in types.items()) or "no inputs"
        raise InvalidError(f"wrong inputs: {' and '.join(faults)}. The model takes {expected}")
    arrays = {name: convert_exactly(feeds[name], type.dtype, f"input '{name}'") for name, type in types.items()}
    sizes: dict[Symbol, int] = {}
    for name, type in types.items():
        for symbol, found in dims.solve(type.shape, arrays[name].shape).items():
            if found in (symbol.choices or range(symbol.low, symbol.high + 1)):
                sizes.setdefault(symbol, found)
    for name, type in types.items():
        if arrays[name].shape != dims.substitute(type.shape, sizes):
            shared = "".join(f"; {s} is {sizes[s]} here" for s in dims.symbols(type.shape) if s in sizes)
            raise InvalidError(
                f"input '{name}' has shape {list(arrays[name].shape)}, expected {describe(type)}{shared}"
            )
    return arrays


def convert_exactly(data: Any, dtype: DType, what: str) -> Array:
    """`data` in another dtype. Floats may round, but nothing may overflow or lose a fraction or an imaginary part."""
    try:
        array = np.asarray(data)
    except ValueError:
        raise InvalidError(f"{what} is not a rectangular array") from None
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biufc" or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise InvalidError(f"{what} is {array.dtype}, expected {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    wrong = np.isfinite(array) & ~np.isfinite(converted) if dtype.kind in "fc" else converted != array
    if wrong.any():
        raise InvalidError(f"{what} holds {array[wrong].flat[0]}, which does not fit in {dtype}")
    return converted


def describe(type: Type) -> str:
    """A type with the ranges of its flexible dims."""
    ranges = ", ".join(f"{symbol}={describe_range(symbol)}" for symbol in dims.symbols(type.shape))
    return f"{type} with {ranges}" if ranges else str(type)


def describe_range(symbol: Symbol) -> str:
    """The sizes that a symbol may take, as `--dim` spells them."""
    return ",".join(map(str, symbol.choices)) or f"{symbol.low}..{'' if symbol.high == dims.UNBOUNDED else symbol.high}"
