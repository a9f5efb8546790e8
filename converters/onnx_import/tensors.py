"""ONNX's tensors and element types as the graph's."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from mil_lower.converters.onnx_import.wire import THIS_FILE
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import DTYPES, FLOAT32, Array, DType
from mil_lower.graph.weights import Weight


def dtype_of(element_type: int) -> DType:
    """The dtype for one of ONNX's `TensorProto.DataType` numbers."""
    if element_type not in set(ir.DataType) or element_type == ir.DataType.UNDEFINED:
        raise InvalidError(f"{element_type} is not an ONNX element type")
    dtype: DType = ir.DataType(element_type).numpy()
    if dtype not in DTYPES:
        raise UnsupportedError(f"element type {ir.DataType(element_type).name} is not supported")
    return dtype


def _stored_dtype(element_type: ir.DataType) -> DType:
    """Constants of the types that NumPy lacks are widened, which is exact."""
    if element_type.name in ("INT4", "INT2", "UINT4", "UINT2"):
        return np.dtype(np.uint8 if element_type.name.startswith("U") else np.int8)
    narrow_float = element_type.is_floating_point() and element_type.numpy() not in DTYPES
    return FLOAT32 if narrow_float else dtype_of(element_type)


def constant_of(tensor: ir.TensorProtocol, model_path: Path | None) -> Value:
    """A constant that reads a large tensor only when its numbers are needed."""
    dtype, shape = _stored_dtype(tensor.dtype), tuple(tensor.shape.numpy())
    if min(shape, default=0) < 0:
        raise InvalidError(f"tensor '{tensor.name}' has shape {list(shape)}")
    if isinstance(tensor, ir.ExternalTensor):
        return constant(_external(tensor, dtype, shape, model_path))

    def load() -> Array:
        try:
            return np.asarray(tensor.numpy()).astype(dtype, copy=False)
        except (ValueError, AssertionError):
            raise InvalidError(f"the data of tensor '{tensor.name}' does not fill its shape {list(shape)}") from None

    return constant(Weight(dtype, shape, object(), load))


def _external(tensor: ir.ExternalTensor, dtype: DType, shape: tuple[int, ...], model_path: Path | None) -> Weight:
    path, offset, length = _data_file(tensor, model_path), tensor.offset or 0, tensor.nbytes
    if tensor.length not in (None, length):
        raise InvalidError(f"the data of tensor '{tensor.name}' does not fill its shape {list(shape)}")
    if offset < 0 or offset + length > path.stat().st_size:
        raise InvalidError(f"{path.name} is cut short: it ends before tensor '{tensor.name}' does")
    element_type = tensor.dtype

    def load() -> Array:
        data = np.fromfile(path, np.uint8, length, offset=offset)
        if element_type.numpy() == dtype:
            return data.view(dtype).reshape(shape)
        packed = onnx.TensorProto(data_type=element_type.value, dims=shape, raw_data=data.tobytes())
        return onnx.numpy_helper.to_array(packed).astype(dtype)

    return Weight(dtype, shape, (path, offset, element_type), load)


def _data_file(tensor: ir.ExternalTensor, model_path: Path | None) -> Path:
    location = os.fspath(tensor.location)
    if model_path is None:
        raise InvalidError(f"tensor '{tensor.name}' has its data in {location}: pass the model's path, not the proto")
    if location == THIS_FILE:
        return model_path.absolute()
    path = (model_path.parent / location).resolve()
    # In a Hugging Face cache both files are links into one other folder.
    if not any(path.is_relative_to(home) for home in (model_path.parent.resolve(), model_path.resolve().parent)):
        raise InvalidError(f"tensor '{tensor.name}' has its external data outside the model's folder: {location}")
    if not path.is_file():
        raise InvalidError(f"its external data file {location} is missing: keep it beside the model")
    return path
