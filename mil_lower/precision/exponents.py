"""Choosing a power of two for each value, so that the value times that power lies well within fp16's range.

Values that must share a factor, such as the terms of a residual sum, form a stream. One value that is too large takes
its whole stream down with it, since on another input it may be another value that grows.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Role, terms_summed
from mil_lower.precision.groups import groups_of
from mil_lower.precision.plan import floats
from mil_lower.precision.ranges import Range

_TOO_LARGE, _LOWERED = 2.0**13, 2.0**12  # A peak that calls for scaling, and the most it then is.
_TOO_SMALL, _ENOUGH = 2.0**-13, 2.0**-8  # The same for a typical magnitude.
# The most that a peak is raised to. A value that is small in every probe, such as a decay, may be large elsewhere.
_RAISED, _RAISED_ATTENTION = 2.0**6, 2.0**10
_MOST_SHORTFALL = 8  # In octaves. If a value's peak keeps it this far below _ENOUGH, no factor suits it.
_MANY_KEYS, _ATTENTION_GAIN = 1024, 6  # Rule N6.
_MAX_OCTAVES = 60


def choose_exponents(graph: Graph, ranges: Mapping[Value, Range], pinned: Collection[Node]) -> dict[Value, int]:
    """The exponent for each value that should be scaled. The `pinned` nodes will be in fp32, and need none."""
    readers = Readers(graph.results)
    nodes = [node for node in nested(readers.nodes) if node not in pinned]
    values = dict.fromkeys(v for node in nodes for v in (*node.operands, *node.outputs) if v in ranges)
    at_risk = {v for v in values if ranges[v].peak > _TOO_LARGE or _underflows(v, ranges, readers) or _has_many_keys(v)}
    if not at_risk:
        return {}
    exponents: dict[Value, int] = {}
    ties = [(a, b) for node in nodes for a, b in _shared_factors(node) if a in values and b in values]
    for stream in groups_of(values, ties):
        if any(ranges[value].peak > _TOO_LARGE for value in stream):
            exponents |= _lowered(stream, ranges)
        else:
            exponents |= dict.fromkeys(stream, _raised(stream, at_risk, ranges))
    return {value: exponent for value, exponent in exponents.items() if 0 < abs(exponent) < _MAX_OCTAVES}


def _lowered(stream: Sequence[Value], ranges: Mapping[Value, Range]) -> dict[Value, int]:
    """Exponents that scale a stream down. Each value follows the largest, unless that costs precision or an op."""
    most = {value: _most_exponent(ranges[value], _LOWERED) for value in stream}
    if any(most[value] < _octaves(ranges[value].typical, _ENOUGH) - _MOST_SHORTFALL for value in stream):
        return {}
    shared = min(most.values())
    free = [value for value in stream if most[value] < 0 or (value.node and value.node.op.traits.scaling)]
    return {value: min(most[value], max(shared, min(_least_exponent(value, ranges[value]), 0))) for value in free}


def _raised(stream: Sequence[Value], at_risk: Collection[Value], ranges: Mapping[Value, Range]) -> int:
    """The exponent that scales a stream up. Values that no factor would lift far enough are ignored."""
    limit = _RAISED_ATTENTION if any(map(_has_many_keys, stream)) else _RAISED
    most = min(_most_exponent(ranges[value], limit) for value in stream)
    needs = [_least_exponent(value, ranges[value]) for value in stream if value in at_risk]
    return max(min(max((need for need in needs if need <= most + _MOST_SHORTFALL), default=0), most), 0)


def _shared_factors(node: Node) -> Iterator[tuple[Value, Value]]:
    scaling = node.op.traits.scaling
    if scaling and scaling.holds(node):
        factors = [(node.operands[index], factor) for index, factor in scaling.of_operands(node).items()]
        factors += [(value, scaling.result) for value in floats(node.outputs)]
        yield from ((a, b) for a, first in factors[-1:] for b, second in factors if first and first == second)


def _underflows(value: Value, ranges: Mapping[Value, Range], readers: Readers) -> bool:
    """Whether a value is too small for fp16. One that is only ever added to larger ones does not count."""
    least = _TOO_SMALL * _error_growth(value)
    if not ranges[value].typical < least:
        return False
    sums = [node.outputs[0] if node.has(Role.ADDS) else value for node in readers.of(value)] or [value]
    return any(ranges.get(total, Range()).typical < least for total in sums)


def _error_growth(value: Value) -> float:
    """How much a product's error grows with its terms: the Neural Engine rounds each to a fixed step (rule N5)."""
    node = value.node
    return 2 * math.sqrt(terms_summed(node)[1]) if node and node.has(Role.CONTRACTS) and node.op is not attend else 1


def _has_many_keys(value: Value) -> bool:
    return (node := value.made_by(attend)) is not None and terms_summed(node)[1] >= _MANY_KEYS


def _least_exponent(value: Value, seen: Range) -> int:
    least = _octaves(seen.typical, _ENOUGH * max(_error_growth(value) / 2, 1))
    return max(least, _ATTENTION_GAIN) if _has_many_keys(value) else least


def _most_exponent(seen: Range, limit: float) -> int:
    return math.floor(math.log2(limit / seen.peak)) if seen.peak else _MAX_OCTAVES


def _octaves(size: float, goal: float) -> int:
    return math.ceil(math.log2(goal / size)) if 0 < size < math.inf else -_MAX_OCTAVES
