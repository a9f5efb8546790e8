"""Modules that were prepared for int8. Those of `torch.ao` and of torchao are known by their attributes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mil_lower.graph.errors import UnsupportedError

_INT8_KERNELS = (
    "torch.ao.nn.quantized.modules.linear",
    "torch.ao.nn.quantized.modules.conv",
    "torch.ao.nn.quantized.modules.embedding_ops",
    "torch.ao.nn.quantized.dynamic",
    "torch.ao.nn.intrinsic.quantized",
)


def _has_int8_kernels(kind: type) -> bool:
    return kind.__module__.startswith("torchao." if issubclass(kind, Tensor) else _INT8_KERNELS)


def prepare_quantized(part: torch.nn.Module) -> None:
    kinds = map(type, (part, *part.parameters(recurse=False)))
    if kind := next((kind for kind in kinds if _has_int8_kernels(kind)), None):
        raise UnsupportedError(
            f"its {kind.__name__} runs PyTorch's own int8 kernels. Pass the model as it was before convert, "
            "quantize_dynamic or quantize_; --weights int8 stores any model's weights in 8 bits"
        )
    library = type(part).__module__.partition(".")[0]
    bases, buffers = {base.__name__ for base in type(part).__mro__}, dict(part.named_buffers(recurse=False))
    if "FakeQuantizeBase" in bases and "observer_enabled" in buffers:
        if buffers.get("static_enabled", buffers["observer_enabled"]).any():  # The first is a learnable one's.
            tools = "torchao.quantization.pt2e" if library == "torchao" else "torch.ao.quantization"
            raise UnsupportedError(
                "its quantizers still learn from each input, even after eval(): call "
                f"model.apply({tools}.disable_observer)"
            )
        for name, buffer in buffers.items():  # The fused op writes its scale in any case.
            setattr(part, name, buffer.clone())
    elif "ObserverBase" in bases and library in ("torch", "torchao"):
        part.forward = lambda x: x  # It would only take note of the range.


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _per_tensor(input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(scale, Tensor):
        scale, zero_point = scale.float(), zero_point.int()
    return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, *_limits(dtype))


def _per_channel(input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    zeros = zero_points if zero_points.is_floating_point() else zero_points.int()
    return torch.fake_quantize_per_channel_affine(input, scales.float(), zeros, axis, *_limits(dtype))


# During an export, a quantized tensor is the floats that it stands for.
AS_FLOATS = {
    torch.quantize_per_tensor: _per_tensor,
    torch.quantize_per_channel: _per_channel,
    **dict.fromkeys([torch.dequantize, Tensor.dequantize], Tensor.float),
}
