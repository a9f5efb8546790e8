"""Convolutions."""

from __future__ import annotations

from typing import Any

from mil_lower.apple import Var, mb
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.op import AnyOp
from mil_lower.graph.ops.convolution import Steps
from mil_lower.graph.ops.padding import Widths
from mil_lower.graph.rewrite import Replacement
from mil_lower.lowering.context import const
from mil_lower.lowering.registry import decomposes, is_stored, lowers


def window(strides: Steps, pads: Widths) -> dict[str, Var]:
    return {"strides": const(strides), "pad_type": const("custom"), "pad": const([n for pair in pads for n in pair])}


def _convolution(op: AnyOp) -> None:
    @decomposes(op)
    def run_time_bias(x: Value, weight: Value, bias: Value | None = None, **attrs: Any) -> Replacement:
        if bias is None or is_stored(bias):  # Rule A11.
            return None
        return op.bind(x, weight, **attrs) + ops.reshape(bias, (-1, *[1] * (x.ndim - 2)))

    def fits(x: Value, weight: Value, *bias: Value, dilations: Steps, **attrs: Any) -> bool:
        return x.ndim <= 5 and (is_stored(weight) or (op is ops.conv and set(dilations) == {1}))

    @lowers(op, when=fits)
    def rule(x: Var, weight: Var, bias: Var | None = None, *, groups: int, dilations: Steps, **attrs: Any) -> Var:
        build = getattr(mb, op.name)
        return build(x=x, weight=weight, bias=bias, dilations=const(dilations), groups=const(groups), **window(**attrs))


_convolution(ops.conv)
_convolution(ops.conv_transpose)
