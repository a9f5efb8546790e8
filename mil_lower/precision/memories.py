"""Which states are kept exactly whatever a run shows, and which nodes around such a state need fp32.

A total or a count outgrows any run that a conversion can afford, so its readers are found from the graph. A value's
*degree* is the power of the number of calls with which it grows: 1 for a total, and 0 again for total / count.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mil_lower.graph import ops
from mil_lower.graph.constants import scalar
from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Role
from mil_lower.graph.types import FLOAT16, FLOAT32
from mil_lower.package.digits import BASE
from mil_lower.package.manifest import Signature
from mil_lower.precision.feedback import accumulators, fed_back, flow
from mil_lower.precision.plan import floats

_LARGE_CACHE = 2**20  # Elements. Digits take four times the room, and all of them are rewritten in each call.


def exact_states(graphs: Mapping[str, Graph], signatures: Mapping[str, Signature], precision: str) -> set[str]:
    """The float states to widen. One that the source itself rounds to fp16 is exact as it is."""
    found: set[str] = set()
    for name, graph in graphs.items():
        wider = {port.feature for port in signatures[name].states if port.dtype != FLOAT16.name}
        if precision == "fp32" and graph.states:
            found |= {state for state in wider if graph.states[state].size <= _LARGE_CACHE}
            paths = fed_back(graph).items()
            found |= {s for s, path in paths if s in wider or any(n.outputs[0].dtype == FLOAT32 for n in path)}
        elif wider:
            found |= wider & accumulators(graph).keys()
    return found


def around_exact_states(graph: Graph, readers: Readers) -> set[Node]:
    """The nodes that update an exact state, compute its increments, or read it while it is beyond fp16."""
    if not (exact := {name: value for name, value in graph.states.items() if value.dtype != FLOAT16}):
        return set()
    paths, grows = fed_back(graph), accumulators(graph)
    # A state that is fed back by none of this function's nodes may be a total of another function's.
    elsewhere = {name for name in exact.keys() - paths if exact[name].dtype == FLOAT32 or name not in graph.updates}
    degrees = {value: 1.0 for name, value in exact.items() if grows.get(name) or name in elsewhere}
    updating = {node for name in exact for node in paths.get(name, ()) if name in grows or floats([exact[name]])}
    summing = {node for name in exact.keys() & grows for node in paths[name]}
    kept = updating | set(_precise_readers(readers.nodes, set(exact.values()), degrees, summing))
    return kept | set(_increment_nodes(readers, summing))


def _precise_readers(
    nodes: Sequence[Node], precise: set[Value], degrees: dict[Value, float], summing: set[Node]
) -> Iterator[Node]:
    """The nodes that read a growing value or a `precise` one: one made from exact states alone, such as a mean."""
    for node, data, results in flow(nodes):
        own = [degrees.get(value, 0.0) for value in data]
        reads_precise = not precise.isdisjoint(data) and (node is None or _is_cheap(node))
        if not (any(own) or reads_precise):
            continue
        if node is not None:
            yield node
        if results[0].dtype.kind == "b":
            continue
        degrees.update(dict.fromkeys(results, _degree(node, own) if node else max(own)))
        if reads_precise and (node is None or node in summing or all(v in precise or v.is_known for v in data)):
            precise.update(results)


def _degree(node: Node, degrees: Sequence[float]) -> float:
    if node.has(Role.BOUNDED | Role.NORMALIZES) or _is_remainder(node) or _clamps_count(node):
        return 0
    if node.op is ops.multiply or node.has(Role.CONTRACTS):
        return sum(degrees[:2]) or max(degrees[2:], default=0)
    if node.op in (ops.divide, ops.floor_divide):
        return degrees[0] - degrees[1]
    if node.op is ops.power:
        return degrees[0] * float(scalar(node.operands[1]) or 1)
    return max(degrees) * {ops.sqrt: 0.5, ops.rsqrt: -0.5}.get(node.op, 1)


def _is_remainder(node: Node) -> bool:
    """fmod, or x - y * floor(x / y)."""
    product = node.operands[1].made_by(ops.multiply) if node.op is ops.subtract else None
    factors = product.operands if product else ()
    return node.op is ops.fmod or any(value.node and value.node.has(Role.ROUNDS) for value in factors)


def _clamps_count(node: Node) -> bool:
    """Whether the node clamps a count to a limit that fp16 can count to."""
    limits = node.operands if node.op is ops.minimum else node.operands[2:] if node.op is ops.clip else ()
    return any((limit := scalar(value)) is not None and abs(limit) <= BASE for value in limits)


def _increment_nodes(readers: Readers, summing: set[Node]) -> Iterator[Node]:
    """The nodes that compute what is added to a total. Their rounding adds up, as a frequency's does in a phase.

    What a layer with weights has made is followed back only as far as nothing else reads it.
    """
    nodes, learned, kept = list(nested(readers.nodes)), set[Value](), set(summing)
    for node in nodes:
        if node.has(Role.CONTRACTS) or not learned.isdisjoint(node.operands):
            learned.update(node.outputs)
    for node in reversed(nodes):
        wanted = [reader in kept for value in node.outputs for reader in readers.of(value)]
        if _is_cheap(node) and any(wanted) and (all(wanted) or node.outputs[0] not in learned):
            kept.add(node)
            yield node


def _is_cheap(node: Node) -> bool:
    return node.op.elementwise or node.op.moves or node.has(Role.SUMS | Role.PICKS)
