"""Gathers and scatters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mil_lower.simulator.ops.elementwise import check_divisor
from mil_lower.simulator.registry import KernelTable, choose
from mil_lower.simulator.tensors import Array, TensorType
from mil_lower.simulator.weights import Weight

KERNELS = KernelTable()
simulates = KERNELS.simulates

_Check = Callable[[Array, int], Array]


def _check_in_range(indices: Array, dim: int) -> Array:
    """Returns the indices, which may count from either end of an axis of size `dim`."""
    for index in (int(indices.min()), int(indices.max())):
        if not -dim <= index < dim:
            raise ValueError(f"index {index} is out of range for an axis of size {dim}")
    return indices


def _check_not_negative(indices: Array, dim: int) -> Array:
    if indices.min() < 0:
        raise ValueError(f"index {indices.min()} is negative, which from iOS17 is out of range (rule B16)")
    return _check_in_range(indices, dim)


def _simulates_with_index_check(op: str, *, overwrites: str | None = None) -> Callable[[Callable[..., Any]], None]:
    """Adds a kernel twice, since iOS17 forbids negative indices. Its first parameter is that opset's check of indices.

    The simulator always checks indices, so `validate_indices` changes nothing.
    """

    def register(function: Callable[..., Any]) -> None:
        for since, check in ((15, _check_in_range), (17, _check_not_negative)):
            kernel = functools.partial(function, check)
            simulates(op, since=since, exact=True, overwrites=overwrites)(kernel)

    return register


def _batch_index(shape: tuple[int, ...], batch_dims: int) -> tuple[Array, ...]:
    """Indices of the first `batch_dims` axes, which broadcast to `shape`."""
    return np.indices(shape, sparse=True)[:batch_dims]


def _check_batch(x: Array, indices: Array, batch_dims: int) -> None:
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the shapes {x.shape} and {indices.shape} differ in their first {batch_dims} dims")


def _index_along_axis(check: _Check, x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if np.delete(x.shape, axis).tolist() != np.delete(indices.shape, axis).tolist():
        raise ValueError(f"the shapes {x.shape} and {indices.shape} may differ only on axis {axis}")
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = check(indices, x.shape[axis])
    return tuple(index)


def _index_of_coordinates(check: _Check, dims: tuple[int, ...], indices: Array) -> tuple[Array, ...]:
    return tuple(check(indices[..., axis], dims[axis]) for axis in range(indices.shape[-1]))


@_simulates_with_index_check("gather")
def gather(
    check: _Check, x: Array | Weight, indices: Array, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Any:
    check(indices, x.shape[axis])
    if isinstance(x, Weight):  # A large table in the frugal mode, of which this takes rows.
        return x.decode(indices.ravel().astype(np.int64) % x.shape[0]).reshape(indices.shape + x.shape[1:])
    axis %= x.ndim
    if batch_dims == 0:
        return x.take(indices, axis) if x.flags.c_contiguous else x[(slice(None),) * axis + (indices,)]
    _check_batch(x, indices, batch_dims)
    batch = x.shape[:batch_dims]
    parts = np.stack([x[row].take(indices[row], axis - batch_dims) for row in np.ndindex(batch)])
    return parts.reshape(batch + parts.shape[1:])


@_simulates_with_index_check("gather_along_axis")
def gather_along_axis(check: _Check, x: Array, indices: Array, axis: int = 0, validate_indices: bool = False) -> Any:
    return x[_index_along_axis(check, x, indices, axis)]


@_simulates_with_index_check("gather_nd")
def gather_nd(check: _Check, x: Array, indices: Array, batch_dims: int = 0, validate_indices: bool = False) -> Any:
    _check_batch(x, indices, batch_dims)
    return x[_batch_index(indices.shape[:-1], batch_dims) + _index_of_coordinates(check, x.shape[batch_dims:], indices)]


_COMBINE: dict[str, np.ufunc | None] = {
    "update": None,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}


def _scatter(
    data: Array, index: tuple[Any, ...], updates: Array, shape: tuple[int, ...], mode: str, result_type: TensorType
) -> Array:
    """Changes `data`, and rounds only the elements that change, so that the work does not grow with `data`'s size."""
    if updates.shape != shape:
        raise ValueError(f"the updates have shape {updates.shape}, but the indices select {shape}")
    combine = choose("mode", mode, _COMBINE)
    if combine is np.divide:
        check_divisor(updates)
    if combine is None:
        data[index] = updates
    elif combine is np.divide and data.dtype.kind != "f":
        data = data.astype(float)  # The driver truncates the quotients.
        combine.at(data, index, updates)
    else:
        combine.at(data, index, updates)
        data[index] = result_type.hold(data[index])
    return data


# The default mode is "add" (rule B26).
@_simulates_with_index_check("scatter", overwrites="data")
def scatter(
    check: _Check,
    data: Array,
    indices: Array,
    updates: Array,
    result_type: TensorType,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Array:
    check(indices, data.shape[axis])
    axis %= data.ndim
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    return _scatter(data, (slice(None),) * axis + (indices,), updates, shape, mode, result_type)


@_simulates_with_index_check("scatter_along_axis", overwrites="data")
def scatter_along_axis(
    check: _Check,
    data: Array,
    indices: Array,
    updates: Array,
    result_type: TensorType,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Array:
    return _scatter(data, _index_along_axis(check, data, indices, axis), updates, indices.shape, mode, result_type)


@_simulates_with_index_check("scatter_nd", overwrites="data")
def scatter_nd(
    check: _Check,
    data: Array,
    indices: Array,
    updates: Array,
    result_type: TensorType,
    mode: str = "add",
    validate_indices: bool = False,
) -> Array:
    shape = indices.shape[:-1] + data.shape[indices.shape[-1] :]
    return _scatter(data, _index_of_coordinates(check, data.shape, indices), updates, shape, mode, result_type)
