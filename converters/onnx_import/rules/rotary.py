"""Rotary position embeddings."""

from __future__ import annotations

from mil_lower.converters.graph_file import DOMAIN
from mil_lower.converters.onnx_import.registry import imports
from mil_lower.graph import ops
from mil_lower.graph.core import Value


@imports("GatherDecodeRope", domain=DOMAIN)
def gather_decode_rope(cos: Value, sin: Value, position: Value, *, half_dim: int | None = None) -> tuple[Value, Value]:
    return ops.gather_decode_rope(cos, sin, position, half_dim)


@imports("Rope", domain=DOMAIN)
def rope(x: Value, cos: Value, sin: Value, *, layout: str = "half") -> Value:
    return ops.rope(x, cos, sin, layout)
