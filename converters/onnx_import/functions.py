"""The function bodies by which the ONNX standard defines many of its ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import onnx
import onnx_ir as ir

from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError


def standard_body(
    node: ir.Node, attrs: Mapping[str, ir.Attr], inputs: Sequence[Any], opset: int
) -> ir.Function | Literal[False] | None:
    """The op's body. None if it has none, and False if it has one that depends on inputs of unknown type."""
    try:
        schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    except onnx.defs.SchemaError:
        return None
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    if not versions:
        return None
    if unknown := [name for name in attrs if name not in schema.attributes]:
        raise UnsupportedError(f"attribute '{unknown[0]}' is not supported")
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    elif all(value is None or isinstance(value, Value) for value in inputs):
        reads, writes = ([v.name or "" if v else "" for v in values] for values in (node.inputs, node.outputs))
        call = onnx.helper.make_node(node.op_type, reads, writes)
        for name, attr in attrs.items():
            call.attribute.append(ir.serde.serialize_attribute(attr))
            call.attribute[-1].name = name
        types = [_type_proto(value).SerializeToString() for value in inputs]
        data = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    else:
        return False
    if not data:
        return None
    proto = onnx.FunctionProto.FromString(data)
    del proto.attribute[:]
    proto.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return ir.serde.deserialize_function(proto)


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape)
