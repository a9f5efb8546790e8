"""PyTorch's atan2, as its exporter spells it out."""

from __future__ import annotations

import math

from mil_lower.graph import ops
from mil_lower.graph.constants import scalar
from mil_lower.graph.core import Value
from mil_lower.graph.passes.patterns import PATTERNS
from mil_lower.graph.rewrite import Replacement


@PATTERNS.on(ops.where)
def phase_of_zero(on_left: Value, turned: Value, angle: Value) -> Replacement:
    """where(x < 0, where(y > 0, a + pi, a - pi), a) for a = arctan(y / x) is made 0 at the origin, as it is in PyTorch.

    As exported it is NaN there. Whether a silent bin of a spectrum is exactly 0 depends on each runtime's rounding, so
    a vocoder that is fine in one would give nothing but NaN in another. Every other result stays as it is.
    """
    if not (arctan := angle.made_by(ops.arctan)) or not (slope := arctan.operands[0].made_by(ops.divide)):
        return None
    y, x = slope.operands
    test, choice = on_left.made_by(ops.less), turned.made_by(ops.where)
    if not (test and choice and test.operands[0] is x and scalar(test.operands[1]) == 0):
        return None
    steps = [choice.operands[1].made_by(ops.add), choice.operands[2].made_by(ops.subtract)]
    if not all(s and s.operands[0] is angle and abs((scalar(s.operands[1]) or 0) - math.pi) < 1e-3 for s in steps):
        return None
    guarded = ops.arctan(y / ops.where((x == 0) & (y == 0), 1, x))
    up, down = (step.with_operands(guarded, step.operands[1])[0] for step in steps if step)
    return ops.where(on_left, ops.where(choice.operands[0], up, down), guarded)
