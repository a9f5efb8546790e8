"""Constants, shapes, and ops that rearrange tensors."""

from __future__ import annotations

from typing import Any

from mil_lower.converters.onnx_import.registry import Dims, Ints, imports
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.op import sizes
from mil_lower.graph.types import as_axis


@imports("Constant")
def constant_node(
    *,
    value: Value | None = None,
    value_float: float | None = None,
    value_floats: Any = None,
    value_int: int | None = None,
    value_ints: Any = None,
) -> Value:
    for data, dtype in (
        (value_float, "float32"),
        (value_floats, "float32"),
        (value_int, "int64"),
        (value_ints, "int64"),
    ):
        if data is not None:
            return constant(data, dtype)
    if value is None:
        raise InvalidError("it has no value")
    return value


@imports("ConstantOfShape")
def constant_of_shape(shape: Dims, *, value: Value | None = None) -> Value:
    return ops.broadcast_to(constant(0.0) if value is None else ops.reshape(value, ()), shape)


@imports("Identity")
def identity(x: Any) -> Any:
    return x


@imports("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return sizes(x.shape[start:end])


@imports("Size")
def size_of(x: Value) -> Value:
    return sizes(x.size)


@imports("Reshape")
def reshape(x: Value, shape: Dims, *, allowzero: int = 0) -> Value:
    if not allowzero and 0 in shape[x.ndim :]:
        raise InvalidError(f"shape {list(shape)} copies a dim that {x.type} does not have")
    return ops.reshape(x, [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


@imports("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return ops.flatten(x, axis)


@imports("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    return ops.squeeze(x, axes or None)


@imports("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return ops.expand_dims(x, axes)


@imports("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return ops.transpose(x, perm)


@imports("Expand")
def expand(x: Value, shape: Dims) -> Value:
    return ops.broadcast_to(x, dims.broadcast(x.shape, tuple(shape)))


@imports("Tile")
def tile(x: Value, repeats: Dims) -> Value:
    return ops.tile(x, repeats)


@imports("Concat")
def concat(*inputs: Value, axis: int) -> Value:
    return ops.concatenate(inputs, axis)


@imports("Split")
def split(
    x: Value, split: Dims | None = None, *, axis: int = 0, num_outputs: int | None = None, n_outputs: int
) -> tuple[Value, ...]:
    if not split:
        length, count = x.shape[as_axis(axis, x.ndim)], num_outputs or n_outputs
        size = dims.ceil_div(length, count)
        split = [dims.maximum(dims.minimum(size, length - index * size), 0) for index in range(count)]
    return tuple(ops.split(x, split, axis))
