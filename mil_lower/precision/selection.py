"""Choosing the runs of nodes that go to fp32: those that cause the most error for their cost."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from mil_lower.graph.core import Node, nested
from mil_lower.graph.dims import most
from mil_lower.graph.traits import multiply_accumulates
from mil_lower.precision.groups import groups_of
from mil_lower.precision.plan import floats, is_weight

_PER_ELEMENT, _PER_NODE = 16, 1000  # In multiply-accumulates: moving data costs too.
_BOUNDARY = 0.05  # Of the whole model's cost, for each change between the Neural Engine and another unit.
_BRIDGED = 0.02  # Of the whole model's cost.
_NEGLIGIBLE = 0.01  # Of the blame to be removed.
_STEPS = 24


def cost(node: Node) -> int:
    inner = list(nested([node]))
    elements = sum(most(*value.shape) for each in inner if not each.op.moves for value in each.outputs)
    elements += sum(most(*value.shape) for each in inner for value in each.operands if is_weight(value))
    return sum(map(multiply_accumulates, inner)) + _PER_ELEMENT * elements + _PER_NODE


def choose(
    nodes: Sequence[Node], blame: Mapping[Node, float], wide: Collection[Node], share: float
) -> list[list[Node]]:
    """Connected groups of nodes that hold that `share` of the blame at least cost. The `wide` ones are fp32 already."""
    nodes = [node for node in nodes if not node.is_known and floats((*node.operands, *node.outputs))]
    costs = [0 if node in wide else cost(node) for node in nodes]
    gains = [0.0 if node in wide else blame.get(node, 0.0) for node in nodes]
    whole, total = sum(costs), sum(gains)
    if not total:
        return []
    # The price of the error is raised until enough of it is worth removing.
    low, high, chosen = -24.0, 24.0, [bool(gain) for gain in gains]
    for _ in range(_STEPS):
        price = 2 ** (middle := (low + high) / 2)
        balances = [own / whole - price * gain / total for own, gain in zip(costs, gains, strict=True)]
        found = _cheapest(balances, [node in wide for node in nodes])
        if sum(gain for gain, taken in zip(gains, found, strict=True) if taken) >= share * total:
            high, chosen = middle, found
        else:
            low = middle
    groups: list[list[Node]] = []
    for taken, run in groupby(zip(nodes, chosen, strict=True), key=lambda pair: pair[1]):
        members = dict.fromkeys(node for node, _ in run) if taken else {}
        groups += groups_of(members, [(n, v.node) for n in members for v in floats(n.needs) if v.node in members])
    least = _NEGLIGIBLE * (1 - share) * total
    groups = [[node for node in group if node not in wide] for group in groups]
    return [group for group in groups if sum(blame.get(node, 0) for node in group) > least]


def bridges(nodes: Sequence[Node], wide: Collection[Node]) -> list[Node]:
    """The cheapest runs of fp16 nodes that lie between fp32 ones, up to a small share of the model's cost."""
    after: set[Node] = set()
    for node in nodes if wide else ():
        if node not in wide and any(value.node in after or value.node in wide for value in floats(node.operands)):
            after.add(node)
    between: set[Node | None] = set()
    for node in reversed(nodes) if after else ():
        if node in wide or node in between:
            between.update(value.node for value in floats(node.operands) if value.node in after)
    members = [node for node in nodes if node in between]
    gaps = groups_of(members, [(n, v.node) for n in members for v in n.operands if v.node and v.node in between])
    spare, found = _BRIDGED * sum(map(cost, nodes)) if gaps else 0, list[Node]()
    for price, gap in sorted(((sum(map(cost, gap)), gap) for gap in gaps), key=lambda pair: pair[0]):
        if (spare := spare - price) >= 0:
            found += nested(gap)
    return found


def _cheapest(balances: Sequence[float], forced: Sequence[bool]) -> list[bool]:
    """Viterbi's search for which nodes to take. The model starts and ends off the Neural Engine, as its caller does."""
    left, taken = _BOUNDARY, 0.0
    choices = []
    for balance, is_forced in zip(balances, forced, strict=True):
        choices.append((taken + _BOUNDARY < left, taken <= left + _BOUNDARY))
        left, taken = min(left, taken + _BOUNDARY), min(taken, left + _BOUNDARY) + balance
        left = left + 2 * _BOUNDARY if is_forced else left
    state, path = taken < left + _BOUNDARY, []
    for choice in reversed(choices):
        path.append(state)
        state = choice[state]
    return path[::-1]
