"""Tensors that are made from sizes and numbers, and copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mil_lower.converters.signatures import Dims, Size
from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.rules.operands import Scalar, typed
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import Operand
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.ops import random
from mil_lower.graph.types import FLOAT32, DType

RULES = ImportRules()


@RULES.imports("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg")
def same(x: Value) -> Value:
    return x


@RULES.imports("to", "_to_copy", "type_as")
@RULES.imports("convert_element_type", namespace="prims")
def to(x: Value, *targets: Any, dtype: Any = None, copy: bool = False, result: DType) -> Value:
    return typed(x, result)


@RULES.imports("copy", "fill")
def copy(x: Value, src: Operand) -> Value:
    value = typed(src, x.dtype)
    return ops.broadcast_to(ops.reshape(value, value.shape[max(value.ndim - x.ndim, 0) :]), x.shape)


@RULES.imports("full")
def full(size: Dims, fill_value: Scalar, *, dtype: Any = None, result: DType) -> Value:
    return ops.broadcast_to(typed(fill_value, result), size)


@RULES.imports("full_like")
def full_like(x: Value, fill_value: Scalar, *, dtype: Any, result: DType) -> Value:
    return full(x.shape, fill_value, result=result)


@RULES.imports("new_full")
def new_full(x: Value, size: Dims, fill_value: Scalar, *, dtype: Any, result: DType) -> Value:
    return full(size, fill_value, result=result)


@RULES.imports("scalar_tensor")
def scalar_tensor(s: Scalar, *, dtype: Any, result: DType) -> Value:
    return typed(s, result)


def _constant(name: str, number: int) -> None:
    @RULES.imports(name)
    def from_size(size: Dims, *layout: Any, dtype: Any, result: DType) -> Value:
        return full(size, number, result=result)

    @RULES.imports(f"{name}_like")
    def like(x: Value, *, dtype: Any, result: DType) -> Value:
        return full(x.shape, number, result=result)

    @RULES.imports(f"new_{name}")
    def new(x: Value, size: Dims, *layout: Any, dtype: Any, result: DType) -> Value:
        return full(size, number, result=result)


_constant("zeros", 0)
_constant("ones", 1)
for _name in ("empty", "empty_strided", "empty_permuted"):
    _constant(_name, 0)


@RULES.imports("zero")
def zero(x: Value) -> Value:
    return ops.zeros(x.shape, x.dtype)


@RULES.imports("arange.default")
def arange(end: Scalar, *, dtype: Any, result: DType) -> Value:
    return arange_from(0, end, dtype=dtype, result=result)


@RULES.imports("arange.start", "arange.start_step")
def arange_from(start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: Any, result: DType) -> Value:
    start, end, step = (int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, end, step))
    if all(isinstance(n, int | float) for n in (start, end, step)):
        return NotImplemented
    if isinstance(start, float) and isinstance(step, int):  # As for the centres of patches.
        whole = int(start // 1 if step > 0 else -(-start // 1))
        return ops.cast(arange_from(whole, end, step, dtype=dtype, result=result), result) + (start - whole)
    if any(isinstance(n, float | Value) for n in (start, end)) or not isinstance(step, int):
        raise UnsupportedError("a range of flexible length needs whole numbers, and a fixed step")
    steps = ops.arange(dims.ceil_div(end - start if step > 0 else start - end, abs(step)))
    steps = steps if step == 1 else steps * step
    return steps if start == 0 else steps + start


@RULES.imports("iota", namespace="prims")
def iota(length: Size, *, start: Size, step: Size, dtype: Any, requires_grad: bool) -> Value:
    return ops.arange(length) * step + start


def _noise(name: str, draw: Callable[[Shape], Value]) -> None:
    @RULES.imports(name)
    def from_size(size: Dims, *, dtype: Any, result: DType) -> Value:
        if result.kind != "f":
            raise UnsupportedError(f"random numbers of dtype {result} are not supported")
        return draw(tuple(size))

    @RULES.imports(f"{name}_like")
    def like(x: Value, *, dtype: Any, result: DType) -> Value:
        return from_size(x.shape, dtype=dtype, result=result)


_noise("rand", random.random_uniform)
_noise("randn", random.random_normal)


@RULES.imports("uniform")
def uniform(x: Value, low: float, high: float) -> Value:
    return random.random_uniform(x.shape) * (high - low) + low


@RULES.imports("normal_functional")
def normal(x: Value, mean: float, std: float) -> Value:
    return random.random_normal(x.shape) * std + mean


@RULES.imports("bernoulli")
def bernoulli(x: Value, p: Operand | None = None) -> Value:
    return random.bernoulli(x if p is None else ops.broadcast_to(typed(p, FLOAT32), x.shape))


@RULES.imports("multinomial")
def multinomial(x: Value, num_samples: Size, replacement: bool) -> Value:
    if num_samples != 1 and not replacement:
        raise UnsupportedError("several draws need replacement=True")
    return random.categorical(ops.log(x), num_samples)
