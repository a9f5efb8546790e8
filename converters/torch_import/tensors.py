"""PyTorch's tensors and dtypes as NumPy's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mil_lower.converters.torch_import.streamed import Streamed
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import DTYPES, Array, DType
from mil_lower.graph.weights import Weight

_TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()} | {
    torch.bfloat16: np.dtype("float32"),
    torch.complex128: np.dtype("complex64"),
}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _NUMPY_DTYPES:
        raise UnsupportedError(f"dtype {dtype} is not supported")
    return _NUMPY_DTYPES[dtype]


def torch_dtype(dtype: Any) -> torch.dtype:
    if np.dtype(dtype) not in _TORCH_DTYPES:
        raise InvalidError(f"PyTorch has no tensors of dtype {dtype}")
    return _TORCH_DTYPES[np.dtype(dtype)]


def array_of(tensor: torch.Tensor) -> Array:
    """A view of the tensor, unless it is on another device or NumPy lacks its dtype."""
    return tensor.detach().to("cpu", _TORCH_DTYPES[dtype_of(tensor.dtype)]).numpy(force=True)


def tensor_of(array: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy, which a module is free to overwrite."""
    copy = np.array(array, order="C")
    return torch.from_numpy(copy).to(dtype or torch_dtype(copy.dtype))


def constant_of(tensor: torch.Tensor, name: str | None = None) -> Value:
    """A constant that reads the tensor only when its numbers are needed."""
    if tensor.is_meta:
        raise InvalidError(f"'{name}' is on the meta device and holds no numbers: load the module's weights first")
    if isinstance(tensor, Streamed):
        key, load = tensor.key, tensor.load
    elif tensor.layout != torch.strided or type(tensor.detach()) is not torch.Tensor:
        raise UnsupportedError(f"'{name}' is not a plain dense tensor: replace it by one before converting")
    else:
        key = (tensor.device, tensor.data_ptr(), tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
        load = tensor.detach
    weight = Weight(dtype_of(tensor.dtype), tuple(tensor.shape), key, lambda: array_of(load().contiguous()))
    if read := getattr(tensor, "load_range", None):
        weight = replace(weight, load_range=lambda start, stop: array_of(read(start, stop)))
    value = constant(weight)
    value.name = name
    return value
