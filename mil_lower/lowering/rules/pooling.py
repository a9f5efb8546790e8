"""Pooling. `ceil_mode` is never used: the importer turns it into padding (rule B25)."""

from __future__ import annotations

from typing import Any

from mil_lower.apple import Var, mb
from mil_lower.graph import ops
from mil_lower.graph.core import Value
from mil_lower.graph.ops.convolution import Steps
from mil_lower.lowering.context import const
from mil_lower.lowering.registry import lowers
from mil_lower.lowering.rules.convolution import window


def _is_dense(x: Value, *, dilations: Steps, **attrs: Any) -> bool:
    return x.ndim <= 5 and set(dilations) == {1}


@lowers(ops.max_pool, when=_is_dense)
def max_pool(x: Var, *, kernel: Steps, dilations: Steps, **attrs: Any) -> Var:
    return mb.max_pool(x=x, kernel_sizes=const(kernel), **window(**attrs))


@lowers(ops.average_pool, when=_is_dense)
def average_pool(x: Var, *, kernel: Steps, dilations: Steps, **attrs: Any) -> Var:
    return mb.avg_pool(x=x, kernel_sizes=const(kernel), exclude_padding_from_average=const(False), **window(**attrs))
