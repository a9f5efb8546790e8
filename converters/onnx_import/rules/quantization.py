"""The standard's quantized ops. Their weights stay quantized."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from mil_lower.converters.onnx_import.registry import ImportRules
from mil_lower.converters.onnx_import.rules.convolution import conv, window_pads
from mil_lower.converters.onnx_import.rules.elementwise import cast
from mil_lower.converters.onnx_import.tensors import element_type_of, widened_dtype
from mil_lower.converters.signatures import Ints
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.ops import quantization
from mil_lower.graph.ops.compressed import derived
from mil_lower.graph.ops.quantization import dequantize, is_weight, keep_quantized
from mil_lower.graph.types import FLOAT32, as_axis, with_dim

RULES = ImportRules()


def zero_or(zero: Value | None, codes: Value) -> Value:
    return constant(0, codes.dtype) if zero is None else zero


def along(parameter: Value, x: Value, axis: int) -> Value:
    """A scale or zero point that is one number, or one for each position along an axis, shaped to broadcast."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    axis = as_axis(axis, x.ndim)
    if parameter.ndim != 1 or not dims.may_equal(parameter.size, x.shape[axis]):
        raise InvalidError(f"a scale or zero point of {parameter.type} does not suit axis {axis} of {x.type}")
    return ops.reshape(parameter, (-1, *[1] * (x.ndim - axis - 1)))


def _check_blocks(parameter: Value, x: Value, axis: int, block: int) -> None:
    shape = with_dim(x.shape, axis, dims.ceil_div(x.shape[axis], max(block, 1)))
    if block < 0 or parameter.ndim != x.ndim or not all(map(dims.may_equal, parameter.shape, shape)):
        raise InvalidError(f"{x.type} in blocks of {block} needs scales of {dims.show(shape)}, not {parameter.type}")


def _spread(parameter: Value, x: Value, axis: int, block: int) -> Value:
    if not block or parameter.size == 1:
        return along(parameter, x, axis)
    axis = as_axis(axis, x.ndim)
    _check_blocks(parameter, x, axis, block)
    return ops.take(parameter, ops.arange(x.shape[axis]) // block, axis, wraps=False)


def dequantize_blocks(x: Value, scale: Value, zero: Value, axis: int, block: int, bits: int) -> Value:
    """Along `axis`, each `block` codes share a scale. A `block` of 0 means one scale for each position there."""
    if not (block and scale.size != 1 and is_weight(x) and scale.is_known and zero.is_known):
        return dequantize(x, _spread(scale, x, axis, block), _spread(zero, x, axis, block), bits)
    axis = as_axis(axis, x.ndim)
    _check_blocks(scale, x, axis, block)
    length, whole = x.shape[axis], scale.shape[axis] * block
    if whole != length and scale.shape[axis] > 1:  # Compressed weights need whole blocks, so the last is padded.
        widths = [(0, whole - length if i == axis else 0) for i in range(x.ndim)]
        x = derived(x, lambda a: np.pad(a, widths), ("pad", *widths), x.dtype, with_dim(x.shape, axis, whole))
    return ops.narrow(keep_quantized(x, scale, ops.with_rank(zero, x.ndim), bits), axis, 0, length)


def quantize(x: Value, scale: Value, zero: Value, element_type: ir.DataType | None = None) -> Value:
    """Quantize `x`, saturating at the limits of `element_type`, which by default is the zero point's type."""
    element_type = element_type or element_type_of(zero)
    if zero.dtype.kind not in "iu" or zero.dtype.itemsize > 2:
        raise UnsupportedError(f"quantizing to {element_type.name} is not supported")
    low = -(1 << element_type.bitwidth - 1) if zero.dtype.kind == "i" else 0
    return quantization.quantize(x, scale, zero, low=low, high=low + (1 << element_type.bitwidth) - 1)


@RULES.imports("QuantizeLinear")
@RULES.imports("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    """Types of fewer than 8 bits, and 8-bit floats, can be neither inputs nor outputs of the model."""
    zero = y_zero_point
    if zero is None:
        zero = constant(0, widened_dtype(output_dtype or ir.DataType.UINT8))
    elif output_dtype and widened_dtype(output_dtype) != zero.dtype:
        raise InvalidError("output_dtype is not the type of the zero point")
    element_type = ir.DataType(output_dtype) if output_dtype else element_type_of(zero)
    dtype = widened_dtype(precision) if precision else y_scale.dtype if y_scale.dtype.kind == "f" else FLOAT32
    x, scale = ops.cast(x, dtype), _spread(ops.cast(y_scale, dtype), x, axis, block_size)
    zero = _spread(zero, x, axis, block_size)
    if element_type.is_floating_point():
        return cast(ops.cast(x / scale, FLOAT32) + zero, to=element_type, saturate=saturate)
    return quantize(x, scale, zero, element_type)


@RULES.imports("DequantizeLinear")
@RULES.imports("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    """Weights of 4 bits or fewer, or in blocks, need iOS18. Those of 16 bits or of 8-bit floats become plain floats."""
    zero = zero_or(x_zero_point, x)
    if zero.dtype != x.dtype:
        raise InvalidError(f"the zero point is {zero.dtype}, but the data is {x.dtype}")
    scale = ops.cast(x_scale, widened_dtype(output_dtype)) if output_dtype else x_scale
    bits = min(element_type_of(value).bitwidth for value in (x, zero))
    return dequantize_blocks(x, scale, zero, axis, block_size, 4 if bits <= 4 else 8)


@RULES.imports("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    scale, zero = quantization.dynamic_scale(x)
    return quantize(x, scale, zero), scale, zero


def per_row(parameter: Value) -> Value:
    """A scale or zero point of a matmul's left operand, shaped to broadcast. A vector has an entry for each row."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    return ops.expand_dims(parameter, -1) if parameter.ndim == 1 else parameter


def per_column(parameter: Value) -> Value:
    return ops.reshape(parameter, ()) if parameter.size == 1 else parameter


def _require_bytes(*values: Value) -> None:
    if wrong := [value for value in values if value.dtype.name not in ("int8", "uint8")]:
        raise InvalidError(f"its operands must be int8 or uint8, not {wrong[0].dtype}")


@RULES.imports("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    """Exact, for an inner dim of up to 32,896. A result that is at once cast and scaled is computed in floats."""
    a_zero, b_zero = per_row(zero_or(a_zero_point, a)), per_column(zero_or(b_zero_point, b))
    _require_bytes(a, b, a_zero, b_zero)
    return quantization.integer_matmul(a, b, a_zero, b_zero)


@RULES.imports("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Exact, for up to 32,896 terms in each sum. A result that is at once cast and scaled is computed in floats."""
    x_zero, w_zero = along(zero_or(x_zero_point, x), x, 1), along(zero_or(w_zero_point, w), w, 0)
    _require_bytes(x, w, x_zero, w_zero)
    pairs = window_pads(x, w.shape[2:], strides, dilations, pads, auto_pad)
    window: dict[str, Any] = {"strides": strides, "pads": pairs, "dilations": dilations, "groups": group}
    return quantization.integer_conv(x, w, x_zero, w_zero, window=tuple(window.items()))


def real(codes: Value, scale: Value, zero: Value | None, axis: int = 0) -> Value:
    """An operand of a QLinear op, dequantized to fp32."""
    return dequantize(codes, along(ops.cast(scale, FLOAT32), codes, axis), along(zero_or(zero, codes), codes, axis))


def real_product(
    a: Value, a_scale: Value, a_zero: Value | None, b: Value, b_scale: Value, b_zero: Value | None
) -> Value:
    left = dequantize(a, per_row(ops.cast(a_scale, FLOAT32)), per_row(zero_or(a_zero, a)))
    return left @ dequantize(b, per_column(ops.cast(b_scale, FLOAT32)), per_column(zero_or(b_zero, b)))


@RULES.imports("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    """Computed in floats, so a result within rounding of halfway between two codes may get the other one."""
    product = real_product(a, a_scale, a_zero_point, b, b_scale, b_zero_point)
    return quantize(product, per_row(ops.cast(y_scale, FLOAT32)), per_row(y_zero_point))


@RULES.imports("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Computed in floats, so a result within rounding of halfway between two codes may get the other one."""
    y = conv(
        real(x, x_scale, x_zero_point, 1),
        real(w, w_scale, w_zero_point),
        None if b is None else quantization.scaled_sum(b, per_column(x_scale), per_column(w_scale)),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return quantize(y, along(y_scale, y, 1), along(y_zero_point, y, 1))
