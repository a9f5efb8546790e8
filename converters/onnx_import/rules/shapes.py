"""Constants, shapes, and ops that rearrange tensors."""

from __future__ import annotations

import math
from typing import Any

import sympy

from mil_lower.converters.onnx_import.registry import ImportRules
from mil_lower.converters.onnx_import.tensors import dtype_of
from mil_lower.converters.signatures import Dims, Ints, as_dims
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, constant, known
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.op import sizes
from mil_lower.graph.tracing import trace_number
from mil_lower.graph.types import FLOAT16, FLOAT32, INT32, as_axes, as_axis

RULES = ImportRules()


@RULES.imports("Constant")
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


@RULES.imports("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    return ops.broadcast_to(constant(0.0) if value is None else ops.reshape(value, ()), as_dims(shape, "shape", 0))


@RULES.imports("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    wide = FLOAT32 if dtype == FLOAT16 else dtype
    start, limit, delta = (ops.cast(ops.reshape(value, ()), wide) for value in (start, limit, delta))
    if (step := known(delta)) is not None and step == 0:
        raise InvalidError("its delta is 0")
    first, last, stride = map(trace_number, (start, limit, delta))
    if step is not None and None not in (first, last, stride):
        top, bottom = sympy.together(sympy.sympify(last - first) / stride).as_numer_denom()
        count = dims.ceil_div(dims.normalize(top), int(bottom))
    else:
        steps = ops.ceil((limit - start) / delta) if dtype.kind == "f" else -((start - limit) // delta)
        (count,) = as_dims(ops.cast(ops.maximum(steps, 0), INT32), "limit", 0)
    return ops.cast(start + ops.arange(count, wide) * delta, dtype)


@RULES.imports("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.ndim != 2:
        raise InvalidError(f"its input must be a matrix, not {x.type}")
    rows, columns = map(ops.arange, x.shape)
    return ops.cast(rows[:, None] + k == columns, x.dtype if dtype is None else dtype_of(dtype))


@RULES.imports("Identity")
def identity(x: Any) -> Any:
    return x


@RULES.imports("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return sizes(x.shape[start:end])


@RULES.imports("Size")
def size_of(x: Value) -> Value:
    return sizes(x.size)


@RULES.imports("Reshape")
def reshape(x: Value, shape: Dims, *, allowzero: int = 0) -> Value:
    if not allowzero and 0 in shape[x.ndim :]:
        raise InvalidError(f"shape {list(shape)} copies a dim that {x.type} does not have")
    shape = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)]
    least = 0 if allowzero or dims.may_equal(x.size, 0) else 1
    unsure = [i for i, size in enumerate(shape) if not isinstance(size, int) and dims.bounds(size)[0] < least]
    # One dim may be 0 or -1 at run time. In each case the other dims determine it, so it can be inferred.
    if len(unsure) == 1 and -1 not in shape:
        shape[unsure.pop()] = -1
    found = {i: sizes(shape[i]) for i in unsure}
    if not allowzero:
        found = {i: ops.where(size == 0, x.shape[i], size) if i < x.ndim else size for i, size in found.items()}
    if found and -1 not in shape:
        others = math.prod(abs(found[i]) if i in found else sizes(size) for i, size in enumerate(shape))
        rest = sizes(x.size) // ops.maximum(others, 1)
        found = {i: ops.where(size < 0, rest, size) for i, size in found.items()}
    most = min(dims.bounds(x.size)[1], dims.UNBOUNDED) if least else dims.UNBOUNDED
    return ops.reshape(x, [as_dim(found[i], least, most) if i in found else size for i, size in enumerate(shape)])


@RULES.imports("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return ops.flatten(x, axis)


@RULES.imports("Squeeze")
def squeeze(x: Value, axes: Ints | None = None, *, verifying: bool = False) -> Value:
    """Without `axes`, no flexible dim of an input may be 1."""
    if verifying and not axes:  # The package can have only this rank. A run shows where the model has another.
        return ops.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])
    return ops.squeeze(x, axes or None)


@RULES.imports("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return ops.expand_dims(x, axes)


@RULES.imports("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return ops.transpose(x, perm)


@RULES.imports("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, dims.broadcast(x.shape, tuple(as_dims(shape, "shape", 0))))


@RULES.imports("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return ops.tile(x, as_dims(repeats, "repeats", 0))


@RULES.imports("Concat")
def concat(*inputs: Value, axis: int) -> Value:
    return ops.concatenate(inputs, axis)


@RULES.imports("Split")
def split(
    x: Value, split: Dims | None = None, *, axis: int = 0, num_outputs: int | None = None, n_outputs: int
) -> tuple[Value, ...]:
    if not split:
        length, count = x.shape[as_axis(axis, x.ndim)], num_outputs or n_outputs
        size = dims.ceil_div(length, count)
        split = [dims.maximum(dims.minimum(size, length - index * size), 0) for index in range(count)]
    return tuple(ops.split(x, split, axis))


def _require_image(x: Value, mode: str) -> None:
    if mode not in ("DCR", "CRD"):
        raise UnsupportedError(f"mode '{mode}' is not supported")
    if x.ndim != 4:
        raise InvalidError(f"its input must have rank 4, not {x.type}")


@RULES.imports("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _require_image(x, mode)
    n, depth, h, w = x.shape
    b, c = blocksize, dims.floor_div(depth, blocksize**2)
    if mode == "DCR":
        x = ops.transpose(ops.reshape(x, (n, b, b, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(ops.reshape(x, (n, c, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (n, c, h * b, w * b))


@RULES.imports("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _require_image(x, mode)
    b, (n, c), (h, w) = blocksize, x.shape[:2], (dims.floor_div(size, blocksize) for size in x.shape[2:])
    x = ops.transpose(ops.reshape(x, (n, c, h, b, w, b)), (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (n, c * b * b, h, w))


@RULES.imports("CenterCropPad")
def center_crop_pad(x: Value, shape: Dims, *, axes: Ints | None = None) -> Value:
    chosen = as_axes(axes, x.ndim)
    if len(chosen) != len(shape):
        raise InvalidError(f"it has {len(shape)} sizes for {len(chosen)} axes")
    for axis, size in zip(chosen, shape, strict=True):
        kept = dims.minimum(size, x.shape[axis])
        x = ops.narrow(x, axis, dims.floor_div(x.shape[axis] - kept, 2), kept)
        before = dims.floor_div(size - kept, 2)
        x = ops.pad_axis(x, axis, before, size - kept - before)
    return x
