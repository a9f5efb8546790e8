"""Fake quantization, as in models that were trained for int8. Their weights stay 8-bit codes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from mil_lower.converters.signatures import Const
from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.rules.operands import Scalar, along, typed
from mil_lower.converters.torch_import.tensors import array_of, tensor_of
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.ops import quantization
from mil_lower.graph.types import FLOAT32, INT32, DType

RULES = ImportRules()


def _spread(parameter: Scalar, dtype: DType, x: Value, axis: int) -> Value:
    value = typed(parameter, dtype)
    return ops.reshape(value, ()) if value.size == 1 else along(value, axis % x.ndim, x.ndim)


def _code_type(low: int, high: int) -> DType:
    narrow = (np.dtype(name) for name in ("int8", "uint8"))
    return next((dtype for dtype in narrow if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max), INT32)


@RULES.imports("fake_quantize_per_channel_affine")
def per_channel(x: Value, scale: Scalar, zero_point: Scalar, axis: int, quant_min: int, quant_max: int) -> Value:
    step = _spread(scale, x.dtype, x, axis)
    if isinstance(zero_point, Value) and zero_point.dtype.kind == "f":  # It is added before the rounding.
        zero = _spread(zero_point, x.dtype, x, axis)
        return (ops.clip(ops.rint(x / step + zero), quant_min, quant_max) - zero) * step
    zero = _spread(zero_point, _code_type(quant_min, quant_max), x, axis)
    return quantization.dequantize(quantization.quantize(x, step, zero, low=quant_min, high=quant_max), step, zero)


@RULES.imports("fake_quantize_per_tensor_affine")
def per_tensor(x: Value, scale: Scalar, zero_point: Scalar, quant_min: int, quant_max: int) -> Value:
    return per_channel(x, scale, typed(zero_point, INT32), 0, quant_min, quant_max)


@RULES.imports("_fake_quantize_learnable_per_channel_affine")
def learnt_per_channel(x: Value, scale: Value, zero_point: Value, axis: int, low: int, high: int, _: float) -> Value:
    return per_channel(x, scale, typed(ops.clip(ops.rint(zero_point), low, high), INT32), axis, low, high)


@RULES.imports("_fake_quantize_learnable_per_tensor_affine")
def learnt_per_tensor(x: Value, scale: Value, zero_point: Value, low: int, high: int, gradient: float) -> Value:
    return learnt_per_channel(x, scale, zero_point, 0, low, high, gradient)


@RULES.imports("observed_quantize", namespace="mil_lower")
def observed(
    x: Value, observes: Const, quantizes: Const, least: Const, most: Const, scale: Const, zero: Const, *settings: Any
) -> Value:
    """The fused op finds its scale and zero point anew from the range that it has seen, so it is run for them."""
    if observes.any():
        raise UnsupportedError("its observer is on: call model.apply(torch.ao.quantization.disable_observer)")
    if not quantizes.any():
        return x
    _, low, high, axis, per_row, _ = settings
    held = list(map(tensor_of, (observes, quantizes, least, most, scale, zero)))
    blank = torch.zeros([size if per_row and at == axis % x.ndim else 1 for at, size in enumerate(x.shape)])
    torch.fused_moving_avg_obs_fake_quant(blank, *held, *settings)
    return per_channel(x, constant(array_of(held[4])), constant(array_of(held[5])), axis, low, high)


@RULES.imports("_fused_moving_avg_obs_fq_helper_functional")
def observed_in_a_program(*_: Any) -> Value:
    raise UnsupportedError("an export makes state of this quantizer's scale: convert the module itself")


@RULES.imports("quantize_per_channel", namespace="quantized_decomposed")
def quantize(x: Value, scale: Scalar, zero_point: Scalar, axis: int, low: int, high: int, dtype: DType) -> Value:
    step, zero = _spread(scale, x.dtype, x, axis), _spread(zero_point, dtype, x, axis)
    return quantization.quantize(x, step, zero, low=low, high=high)


@RULES.imports("dequantize_per_channel", namespace="quantized_decomposed")
def dequantize(x: Value, scale: Scalar, zero_point: Any, axis: int, *limits: Any, out_dtype: Any = None) -> Value:
    zero = _spread(0 if zero_point is None else zero_point, x.dtype, x, axis)
    return quantization.dequantize(x, _spread(scale, FLOAT32, x, axis), zero)


@RULES.imports("quantize_per_tensor", namespace="quantized_decomposed")
def quantize_whole(x: Value, scale: Scalar, zero_point: Scalar, low: int, high: int, dtype: DType) -> Value:
    return quantize(x, scale, zero_point, 0, low, high, dtype)


@RULES.imports("dequantize_per_tensor", namespace="quantized_decomposed")
def dequantize_whole(x: Value, scale: Scalar, zero_point: Scalar, *limits: Any, out_dtype: Any = None) -> Value:
    return dequantize(x, scale, zero_point, 0)
