"""Branches and loops."""

from __future__ import annotations

from typing import Any

from mil_lower.apple import Var, mb
from mil_lower.graph import ops
from mil_lower.graph.core import Region
from mil_lower.lowering.context import active
from mil_lower.lowering.registry import lowers


@lowers(ops.cond)
def cond(condition: Var, *, then: Region, otherwise: Region) -> Any:
    run = active.get().run
    return mb.cond(pred=condition, _true_fn=lambda: run(then, []), _false_fn=lambda: run(otherwise, []))


@lowers(ops.while_loop)
def while_loop(*carried: Var, test: Region, body: Region) -> Any:
    run = active.get().run
    return mb.while_loop(
        _cond=lambda *values: run(test, values), _body=lambda *values: run(body, values), loop_vars=carried
    )
