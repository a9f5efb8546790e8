"""The quantized ops of the domain `com.microsoft`, which ONNX Runtime's quantizers write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mil_lower.converters.onnx_import.registry import Ints, imports, require_constant, rule_for
from mil_lower.converters.onnx_import.rules.quantization import (
    dequantize_blocks,
    dynamic_quantize_linear,
    per_column,
    quantize,
    real,
    real_product,
    zero_or,
)
from mil_lower.converters.onnx_import.tensors import element_type_of
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant, is_known
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.ops.compressed import derived
from mil_lower.graph.ops.quantization import scaled_sum
from mil_lower.graph.types import Array, as_axis, with_dim

MICROSOFT = "com.microsoft"


def _unpacked(packed: Value, bits: int, shape: tuple[int, ...], name: str) -> Value:
    """The codes in each row of bytes, lowest bits first. A row's last byte may have bits to spare."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits={bits} is not supported: use 2, 4 or 8")
    if not is_known(packed):
        require_constant(packed, name)
    rows = (*shape[:-1], dims.ceil_div(shape[-1] * bits, 8))
    if packed.dtype != np.uint8 or packed.size != dims.product(rows):
        raise InvalidError(f"input '{name}' must be uint8{dims.show(rows)}, not {packed.type}")

    def unpack(array: Array) -> Array:
        codes = array.reshape(*rows, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
        return np.ascontiguousarray(codes.reshape(*shape[:-1], -1)[..., : shape[-1]])

    return derived(packed, unpack, ("unpack", bits), np.uint8, shape)


@imports("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Ints | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """Needs iOS18. The weights must be constants of 2, 4 or 8 bits, neither prepacked nor reordered by `g_idx`."""
    # `accuracy_level` only permits less precision than this.
    if block_size < 1:
        raise InvalidError(f"block_size must be positive, not {block_size}")
    if weight_prepacked or b.size == 0:
        raise UnsupportedError("prepacked or omitted weights are not supported: export with weight_prepacked=0")
    if g_idx and list(g_idx) != [k // block_size for k in range(len(g_idx))]:
        raise UnsupportedError("input 'g_idx' reorders the blocks, which is not supported")
    blocks = -(-K // block_size)
    codes = _unpacked(b, bits, (N, blocks * block_size), "B")
    if zero_points is None:
        zero = constant(2 ** (bits - 1), np.uint8)
    elif zero_points.dtype.kind == "f":
        zero = ops.reshape(zero_points, (N, blocks))
    else:
        zero = _unpacked(zero_points, bits, (N, blocks), "zero_points")
    weight = dequantize_blocks(codes, ops.reshape(scales, (N, blocks)), zero, 1, block_size, max(bits, 4))
    return ops.linear(a, ops.narrow(weight, 1, 0, K), bias)


@imports("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Needs iOS18. The data must be integers, and the indices in range."""
    if data.dtype.kind == "f":
        raise UnsupportedError(f"data of type {element_type_of(data).name} is not supported")
    zero = zero_or(zero_points, data)
    if element_type_of(data).bitwidth == 8:
        data = _unpacked(data, bits, with_dim(data.shape, data.ndim - 1, data.shape[-1] * 8 // max(bits, 1)), "data")
        zero = constant(2 ** (bits - 1), np.uint8)
        zero = zero if zero_points is None else _unpacked(zero_points, bits, scales.shape, "zero_points")
    else:
        bits = 4
    return ops.take(
        dequantize_blocks(data, scales, zero, quantize_axis, block_size, max(bits, 4)), indices, gather_axis
    )


@imports("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = ops.cast(real_product(a, a_scale, a_zero_point, b, b_scale, b_zero_point), a_scale.dtype)
    return product if bias is None else product + bias


@imports("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero_point, bias)


@imports("QGemm", domain=MICROSOFT)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left, right = real(a, a_scale, a_zero_point), real(b, b_scale, b_zero_point, 0 if transB else 1)
    y = ops.matmul(left, right, transpose_x=bool(transA), transpose_y=bool(transB))
    y = alpha * (y if c is None else y + scaled_sum(c, per_column(a_scale), per_column(b_scale)))
    return y if y_scale is None else _codes(y, y_scale, y_zero_point, a)


def _codes(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize(y, per_column(scale), per_column(zero_or(zero, like)))


def _standard(op_type: str, *inputs: Value, opset: int = 19, **attrs: Any) -> Any:
    rule = rule_for("", op_type, opset)
    assert rule is not None
    found = rule(inputs, attrs, {"n_outputs": 1, "opset": opset})
    return found[0] if isinstance(found, tuple) else found


def _binary(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    @imports(op_type, domain=MICROSOFT)
    def rule(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None,
        b: Value,
        b_scale: Value,
        b_zero_point: Value | None,
        c_scale: Value,
        c_zero_point: Value | None = None,
    ) -> Value:
        y = function(real(a, a_scale, a_zero_point), real(b, b_scale, b_zero_point))
        return _codes(y, c_scale, c_zero_point, a)


_binary("QLinearAdd", ops.add)
_binary("QLinearMul", ops.multiply)


@imports("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(x: Value, x_scale: Value, x_zero: Value | None, y_scale: Value, y_zero: Value | None = None) -> Value:
    return _codes(ops.sigmoid(real(x, x_scale, x_zero)), y_scale, y_zero, x)


@imports("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    x: Value, x_scale: Value, x_zero: Value | None, y_scale: Value, y_zero: Value | None = None, *, alpha: float = 0.01
) -> Value:
    return _codes(ops.leaky_relu(real(x, x_scale, x_zero), alpha), y_scale, y_zero, x)


@imports("QLinearSoftmax", domain=MICROSOFT)
def softmax(
    x: Value, x_scale: Value, x_zero: Value | None, y_scale: Value, y_zero: Value, *, axis: int = -1, opset: int
) -> Value:
    return _codes(_standard("Softmax", real(x, x_scale, x_zero), opset=opset, axis=axis), y_scale, y_zero, x)


def _pooled(op_type: str, x: Value, channels_last: int, **attrs: Any) -> Value:
    y: Value = _standard(op_type, ops.moveaxis(x, -1, 1) if channels_last else x, **attrs)
    return ops.moveaxis(y, 1, -1) if channels_last else y


@imports("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, y_scale: Value, y_zero: Value, *, channels_last: int = 0
) -> Value:
    return _codes(_pooled("GlobalAveragePool", real(x, x_scale, x_zero), channels_last), y_scale, y_zero, x)


@imports("QLinearAveragePool", domain=MICROSOFT)
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    edges = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    y = _pooled("AveragePool", real(x, x_scale, x_zero), channels_last, **window, **edges)
    return _codes(y, y_scale, y_zero, x)


@imports("QLinearConcat", domain=MICROSOFT)
def concat(y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise InvalidError("each part needs its codes, scale and zero point")
    parts = [real(inputs[i], inputs[i + 1], inputs[i + 2]) for i in range(0, len(inputs), 3)]
    return _codes(ops.concatenate(parts, as_axis(axis, parts[0].ndim)), y_scale, y_zero, y_zero)


@imports("QLinearWhere", domain=MICROSOFT)
def where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    z_scale: Value,
    z_zero: Value,
) -> Value:
    return _codes(ops.where(condition, real(x, x_scale, x_zero), real(y, y_scale, y_zero)), z_scale, z_zero, x)
