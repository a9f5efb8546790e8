"""How an op's results change when its operands are multiplied by positive factors.

`scales("a, b, a*b -> a*b")` describes a linear layer: multiply the input by a, the weight by b and the bias by a·b, and
the result is a·b times what it was. `scales("a -> 1", epsilon="a*a")` describes a norm: the result stays as it is, if
the attribute `epsilon` is multiplied by a².
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from mil_lower.graph.core import Node

Factor: TypeAlias = Mapping[str, int]  # The power of each letter. Empty for 1.


class Scaling(NamedTuple):
    operands: tuple[Factor, ...]  # For the float operands in order. The last also serves any that follow.
    result: Factor  # For every float result.
    attrs: Mapping[str, Factor]
    holds: Callable[[Node], bool]  # False for the uses of the op that do not scale.

    def of_operands(self, node: Node) -> dict[int, Factor]:
        """The factor of each operand, by its position among all of the node's operands."""
        floats = [index for index, value in enumerate(node.operands) if value.dtype.kind == "f"]
        return {index: self.operands[min(n, len(self.operands) - 1)] for n, index in enumerate(floats)}


def scales(rule: str, *, when: Callable[[Node], bool] = lambda node: True, **attrs: str) -> Scaling:
    operands, result = rule.split("->")
    factors = {name: _factor(text) for name, text in attrs.items()}
    return Scaling(tuple(map(_factor, operands.split(","))), _factor(result), factors, when)


def _factor(text: str) -> Factor:
    powers: Counter[str] = Counter()
    for sign, letter in re.findall(r"([*/]?)([a-z])", text):
        powers[letter] += -1 if sign == "/" else 1
    return dict(powers)
