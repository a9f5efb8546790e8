"""States whose new value is computed from their old one, so that rounding adds up from call to call.

A state's *gain* is how much of its old value is left in the new one: 1 for `total + x`, and 0.999 for a slow moving
average. Near 1, a step is small beside the state, and fp16 loses it. An LSTM's gain is learned, so only a run shows it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from mil_lower.graph import intervals, ops
from mil_lower.graph.constants import known
from mil_lower.graph.core import Node, Value, nested, walk
from mil_lower.graph.function import Graph
from mil_lower.graph.intervals import Interval
from mil_lower.graph.traits import Role
from mil_lower.legalize.narrowing import relabel

_STALLING_GAIN = 0.95  # From this gain on, an fp16 average can stall 1% away from its goal.
_BY_A_COUNT = (0.001, 0.999)  # A factor such as 1/n or (n - 1)/n.
_SMALL = 4096  # Elements. A larger state that is multiplied by a mask is taken for a cache.


def fed_back(graph: Graph) -> dict[str, list[Node]]:
    """For each state that arithmetic leads back to, perhaps by way of other states, the nodes on those paths.

    A delay line is only moved. So is a KV cache, although one layer's new row is computed from another's old ones.
    """
    nodes, found = graph.nodes, {}
    later = {graph.states[name]: value for name, value in graph.updates.items()}
    reached = {state: _reached(nodes, {state}) for state in later}
    feeds = {state: {other for other in later if later[other] in reached[state]} for state in later}
    for middle in later:  # Warshall's transitive closure.
        for state in later:
            if middle in feeds[state]:
                feeds[state] |= feeds[middle]
    for name, state in graph.states.items():
        if cycle := [other for other in feeds.get(state, ()) if state in feeds[other]]:
            after = set[Value]().union(*(reached[other] for other in cycle))
            path = list(nested(node for node in walk(later[other] for other in cycle) if node.outputs[0] in after))
            if any(map(_computes, path)) and not _is_cache(later[state], path):
                found[name] = path
    return found


def accumulators(graph: Graph) -> dict[str, bool]:
    """The states whose gain can be near 1 or more, and for each whether it can grow without bound."""
    found = {}
    for name, path in fed_back(graph).items():
        gain = _Gains(graph.states[name], set(graph.states.values()), path).of(graph.updates[name])
        if gain and gain.rounds and (most := intervals.absolute(gain.bounds)[1]) >= _STALLING_GAIN:
            found[name] = most >= 1
    return found


def flow(nodes: Iterable[Node]) -> Iterator[tuple[Node | None, Sequence[Value], Sequence[Value]]]:
    """Each node in order, with the operands that are data and its results. A loop is followed for one turn.

    Where values are only handed into or out of a branch or a loop, the node is None.
    """
    for node in nodes:
        for region in node.regions:
            for parameter, operand in zip(region.parameters, node.operands, strict=False):
                yield None, [operand], [parameter]
            yield from flow(region.nodes)
        if not node.regions:
            yield node, [value for index, value in enumerate(node.operands) if index != node.op.indices], node.outputs
            continue
        ends = node.regions if node.op is ops.cond else node.regions[1:]
        for index, value in enumerate(node.outputs):
            yield None, [region.results[index] for region in ends], [value]


def _reached(nodes: Iterable[Node], values: set[Value]) -> set[Value]:
    for node in nodes:
        if not values.isdisjoint(node.needs):
            values.update(node.outputs)
    return values


def _computes(node: Node) -> bool:
    return not (_copies(node) or node.regions) and node.outputs[0].dtype.kind != "b"


def _copies(node: Node) -> bool:
    return node.op.moves or node.op in (ops.cast, relabel) or node.has(Role.PICKS)


def _is_cache(update: Value, path: Sequence[Node]) -> bool:
    """Whether the update writes the results of layers at a position that is given at run time."""
    write = update.made_by(ops.update_slice)
    return write is not None and bool(write.symbols) and any(node.has(Role.CONTRACTS) for node in path)


class _Gain(NamedTuple):
    bounds: Interval
    rounds: bool = False  # The value is no mere copy of the state.


_NO_GAIN = _Gain((0, 0))


class _Gains:
    """The gain from one state to each value on its paths. It is None past anything that is not linear."""

    def __init__(self, state: Value, states: Set[Value], path: Sequence[Node]) -> None:
        self._state, self._states = state, states
        self._gains: dict[Value, _Gain | None] = {state: _Gain((1, 1))}
        inner = {node for outer in path for region in outer.regions for node in region.nodes}
        for node, data, results in flow(node for node in path if node not in inner):
            if any(value in self._gains for value in data):
                self._gains.update(dict.fromkeys(results, self._through(node, data)))

    def of(self, value: Value) -> _Gain | None:
        return self._gains.get(value, _NO_GAIN)

    def _through(self, node: Node | None, data: Sequence[Value]) -> _Gain | None:
        gains = list(map(self.of, data))
        if node is None or _copies(node):
            parts = [gain for gain in gains if gain and gain is not _NO_GAIN]
            parts = [gain for gain in parts if gain.rounds] or parts
            return _Gain(intervals.hull(*(gain.bounds for gain in parts)), parts[0].rounds) if parts else None
        if node.has(Role.ROUNDS):  # As in phase - floor(phase).
            return _Gain((0, 0))
        if (first := gains[0]) is None or (last := gains[-1]) is None:
            return None
        if node.op in (ops.add, ops.subtract):
            return _Gain((intervals.add if node.op is ops.add else intervals.subtract)(first.bounds, last.bounds), True)
        if node.op is ops.negative:
            return first._replace(bounds=intervals.negative(first.bounds))
        if node.has(Role.SUMS) or node.op is ops.fmod:
            return first._replace(rounds=True)
        if node.op in (ops.multiply, ops.divide) and last is _NO_GAIN:
            return self._scaled(first, data[1], divides=node.op is ops.divide)
        return self._scaled(last, data[0], divides=False) if node.op is ops.multiply and first is _NO_GAIN else None

    def _scaled(self, gain: _Gain, factor: Value, divides: bool) -> _Gain | None:
        if (numbers := known(factor)) is not None:
            bounds = float(numbers.min()), float(numbers.max())
            return _Gain((intervals.divide if divides else intervals.multiply)(gain.bounds, bounds), True)
        ends = _made_of(factor)
        if not self._states.isdisjoint(ends):
            return _Gain(intervals.multiply(gain.bounds, _BY_A_COUNT), True)
        is_switch = all(end.node is None or end.is_known or end.dtype.kind == "b" for end in ends)
        if is_switch and not divides and self._state.size <= _SMALL:  # As in total * (1 - reset).
            return gain._replace(bounds=intervals.multiply(gain.bounds, (0, 1)))
        return None


def _made_of(value: Value) -> set[Value]:
    """What plain arithmetic makes the value from: parameters, constants, decisions, gates and layers."""
    ends = {value}
    for node in reversed(walk([value])):
        is_plain = (node.op.moves or node.op.elementwise) and not node.has(Role.BOUNDED)
        if is_plain and node.outputs[0].dtype.kind != "b" and not ends.isdisjoint(node.outputs):
            ends.difference_update(node.outputs)
            ends.update(node.operands)
    return ends
