"""Values that may leave fp16's range although the model's inputs are ordinary: epsilons, and sums of squares.

In sqrt(sum(x * x) + 1e-12), the sum can overflow and the epsilon vanishes, but the root is of ordinary size again. Such
a value is followed from where it starts to the root, logarithm or division that ends it, and all that way is fp32.
So is the way from a clamp at 1 - ε.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.evaluation import compute_without_fp16
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Role, terms_summed
from mil_lower.graph.types import FLOAT32
from mil_lower.precision.halving import LARGEST, VANISHING, peak
from mil_lower.precision.magnitudes import smallest
from mil_lower.precision.plan import EPSILON, SQUARES, floats, is_weight

_NEARLY_ONE = 2.0**-10  # Two of fp16's steps below 1.
_LARGEST_EPSILON = 2.0**-6


class WideValues:
    def __init__(self, nodes: Sequence[Node], readers: Readers) -> None:
        self._readers = readers
        self._wide: dict[Value, str] = {}  # The values that need fp32, each with the reason.
        self._floors: dict[Value, float] = {}  # How small an epsilon lets a wide value be.
        # The values that lead to a root, a logarithm or a divisor, each with the least epsilon that survives fp16.
        self._before_root: dict[Value, float] = {}
        self._before_bank: set[Value] = set()  # The same, by way of one product with constants, such as a filter bank.
        for node in reversed(nodes):
            for value in floats(node.outputs):
                if least := max((self._least_epsilon(reader, value) for reader in readers.of(value)), default=0):
                    self._before_root[value] = least
                elif any(self._is_bank(reader) or _passes(reader, self._before_bank) for reader in readers.of(value)):
                    self._before_bank.add(value)

    def _least_epsilon(self, reader: Node, value: Value) -> float:
        """The least epsilon in `value` that survives fp16 up to a root after `reader`. 0 if no root follows."""
        # The square of 1e-4 vanishes, and the reciprocal of 1e-5 overflows.
        least, power = VANISHING if _is_steep_in(reader, value) else 0.0, _power_of(reader)
        if least and power < 0:
            least = max(least, (LARGEST / 2) ** (1 / power))
        elif _passes(reader, self._before_root):
            onward = self._before_root[reader.outputs[0]]
            has_its_own = reader.has(Role.ADDS) and any(operand.is_constant for operand in reader.operands)
            least = VANISHING if has_its_own else max(onward ** (1 / max(power, 1)), VANISHING)
        return min(least, _LARGEST_EPSILON)

    def _is_bank(self, node: Node) -> bool:
        return node.has(Role.CONTRACTS) and node.outputs[0] in self._before_root and any(map(is_weight, node.operands))

    def reason(self, node: Node) -> str | None:
        """Why the node needs fp32, if it makes or reads a wide value. Call it on every node, in order."""
        result = node.outputs[0]
        least = self._before_root.get(result, VANISHING if result in self._before_bank else 0)
        epsilons = [size for size in _constant_terms(node) if size < least] if least else []
        floor = min([*epsilons, *(self._floors[v] for v in node.operands if v in self._floors)], default=1.0)
        reason = next((self._wide[value] for value in node.operands if value in self._wide), None)
        if reason is None:
            reason = EPSILON if epsilons or self._nears_one(node) else SQUARES if self._grows(node) else None
        elif node.has(Role.CONTRACTS) and result not in self._before_root:
            return None
        elif not self._stays_wide(node, floor):
            return reason
        if reason:
            self._wide[result] = reason
            self._floors[result] = 1.0 if (power := _power_of(node)) < 0 else floor**power
        return reason

    def _stays_wide(self, node: Node, floor: float) -> bool:
        result, power = node.outputs[0], _power_of(node)
        if power < 0 and power * math.log(max(floor, 1e-300)) > math.log(LARGEST / 2):
            return True  # Until it is multiplied by the zero that the epsilon stood in for.
        if result in self._before_root:
            goes_on = _is_linear(node) or node.has(Role.CONTRACTS) or node.op in (ops.sqrt, ops.multiply, ops.divide)
            return goes_on or (floor < 1 and _keeps_small(node))
        alone = all(value in self._wide or value.is_constant for value in floats(node.operands))
        return (alone and _is_linear(node)) or (result in self._before_bank and floor < 1 and _keeps_small(node))

    def _nears_one(self, node: Node) -> bool:
        """Whether the node keeps a value just under 1, by a constant that fp16 rounds to 1 or nearly so."""
        if not (node.has(Role.ADDS) or node.op is ops.multiply) or not any(map(_is_nearly_one, node.operands)):
            return False
        clamps = node.has(Role.PICKS)
        return node.outputs[0] in self._before_root or (clamps and bool(self._readers.of(node.outputs[0])))

    def _grows(self, node: Node) -> bool:
        result = node.outputs[0]
        return _is_long_sum(node) or (_is_square(result) and any(map(_sums_squares, self._readers.of(result))))


def _is_steep_in(node: Node, value: Value) -> bool:
    return node.has(Role.STEEP) or (node.op is ops.divide and value is node.operands[1])


def _passes(node: Node, onward: Container[Value]) -> bool:
    return node.outputs[0] in onward and _keeps_small(node)


def _keeps_small(node: Node) -> bool:
    """Whether a small operand can give a small result, as it does in a sum, a product, abs, relu or tanh."""
    if _is_linear(node) or node.has(Role.PICKS) or node.op in (ops.multiply, ops.divide, ops.prelu):
        return True
    if node.op is ops.power:
        return _power_of(node) > 0
    if not node.op.elementwise or node.has(Role.STEPS) or len(node.operands) != 1 or not floats(node.operands):
        return False
    with np.errstate(all="ignore"):
        return not compute_without_fp16(node, [np.zeros((), FLOAT32)], node.attrs)[0].any()


def _power_of(node: Node) -> float:
    """The power to which the node raises an epsilon in its operands. 1 if that is not known."""
    if node.op is ops.power and isinstance(exponent := node.operands[1].data, np.ndarray):
        return float(exponent.min() if exponent.min() < 1 else exponent.max())
    if node.op is ops.multiply and (_is_square(node.output) or all(map(_has_epsilon, node.operands))):
        return 2
    if node.op is ops.divide and node.operands[0].is_constant:
        return -1
    return {ops.sqrt: 0.5, ops.rsqrt: -0.5}.get(node.op, 1)


def _is_linear(node: Node) -> bool:
    if node.op is ops.multiply:
        return any(value.is_constant for value in node.operands)
    if node.op is ops.divide:
        return node.operands[1].is_constant
    return node.op.moves or node.has(Role.ADDS | Role.SUMS)


def _constant_terms(node: Node) -> list[float]:
    """The size of each small constant that the node adds to its data, or puts in its place."""
    terms = node.operands if node.has(Role.ADDS) or node.op is ops.where else ()
    terms = node.operands[2:] if node.has(Role.CONTRACTS) else terms  # A bias.
    arrays = [value.data for value in floats(terms) if isinstance(value.data, np.ndarray)]
    sizes = [peak(a) for a in arrays if peak(a) < VANISHING or a.min() == a.max()]  # Learned biases can be small too.
    return [size for size in (*sizes, abs(node.attrs.get("fill", 0))) if size]


def _has_epsilon(value: Value) -> bool:
    return value.node is not None and any(size < _LARGEST_EPSILON for size in _constant_terms(value.node))


def _is_nearly_one(value: Value) -> bool:
    return value.dtype.kind == "f" and value.size == 1 and 0 < 1 - (smallest(value) or 1) < _NEARLY_ONE


def _is_long_sum(node: Node) -> bool:
    """Whether the node sums enough terms to overflow. Products with weights are exempt: training scales those."""
    of_signals = node.op is ops.matmul and not any(map(is_weight, node.operands))
    is_sum = (node.op is ops.reduce_sum or of_signals) and node.output.dtype.kind == "f"
    return is_sum and terms_summed(node)[1] > LARGEST / 4


def _is_square(value: Value) -> bool:
    node = value.made_by(ops.multiply)
    return node is not None and node.operands[0] is node.operands[1]


def _sums_squares(reader: Node) -> bool:
    if reader.op is ops.add:
        return all(map(_is_square, reader.operands))
    return reader.has(Role.SUMS) or reader.op is ops.sqrt
