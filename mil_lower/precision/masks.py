"""Masks such as -3.4e38, which fp16 can hold once they are limited (rule B5).

A mask is built in fp32, and limited where it meets the scores or the softmax.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.ops.floats import isnan
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Role
from mil_lower.precision.halving import LARGEST
from mil_lower.precision.magnitudes import Estimate
from mil_lower.precision.plan import floats

MASK = 1e4  # What a mask becomes, so that several can be added.
_FIRST_MASK = 4  # Among the operands of `attend`.


class Masks:
    def __init__(self, nodes: Sequence[Node], readers: Readers, inputs: Set[Value]) -> None:
        self._inputs = inputs
        self.keeps_infinities = any(map(_tests_for_nan, nodes))
        self.logits: set[Value] = set()  # Only ever exponentiated, so all very negative numbers are alike.
        for node in reversed(nodes):
            for value in floats(node.outputs):
                if not readers.is_returned(value) and all(self._saturates(each, value) for each in readers.of(value)):
                    self.logits.add(value)

    def _saturates(self, reader: Node, value: Value) -> bool:
        if reader.op is attend:
            return all(value is not operand for operand in reader.operands[:_FIRST_MASK])
        keeps_low = reader.op in (ops.add, ops.maximum, ops.cast) or reader.op.moves
        keeps_low |= reader.op is ops.subtract and value is reader.operands[0]
        return reader.has(Role.SATURATES) or (keeps_low and reader.outputs[0] in self.logits)

    def limits(self, node: Node, operands: Mapping[int, Estimate]) -> dict[int, float]:
        """By position, the operands that are masks and the magnitude to limit each to."""
        masks = [i for i, e in operands.items() if node.operands[i].dtype.kind == "f" and (e.huge or e.mask)]
        if node.has(Role.SATURATES) and node.op is not ops.exp:
            return {i: LARGEST for i in masks if operands[i].mask}
        meets_scores = node.op in (ops.add, ops.subtract, ops.where) and node.outputs[0] in self.logits
        meets_scores = meets_scores and any(e.learned and i not in masks for i, e in operands.items())
        if node.op is not attend and not meets_scores:
            return {}
        masks += [i for i in operands if node.operands[i].dtype.kind == "f" and self._is_input(node.operands[i])]
        return {i: MASK for i in masks if (i >= _FIRST_MASK if node.op is attend else not operands[i].learned)}

    def _is_input(self, value: Value) -> bool:
        while value.node is not None and value.node.op.moves and len(value.node.operands) == 1:
            value = value.node.operands[0]
        return value in self._inputs


def _tests_for_nan(node: Node) -> bool:
    return node.op is isnan or (node.op in (ops.equal, ops.not_equal) and node.operands[0] is node.operands[1])
