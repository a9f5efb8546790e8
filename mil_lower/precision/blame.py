"""Tracing the error of a result back to the nodes whose rounding made it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mil_lower.comparison.arrays import decibels_of
from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.function import Graph
from mil_lower.graph.traits import Role
from mil_lower.graph.types import Array
from mil_lower.precision.halving import peak
from mil_lower.precision.magnitudes import HUGE
from mil_lower.precision.plan import floats

_SAMPLED = 2**16  # Errors are measured on about this many elements of a tensor.


class Noise(NamedTuple):
    """The error in one node's result. `total` and `own` are fractions of the signal's power."""

    total: float
    own: float  # From rounding the node's operands, its steps and its result.
    power: float  # The mean square of the signal.


def trace_blame(
    graphs: Sequence[Graph], noises: Mapping[Value, Noise], errors: Mapping[Value, float]
) -> dict[Node, float]:
    """Each node's share of the `errors`. `graphs` are the functions in the order of their calls.

    Blame follows a state back to the function that wrote it, as from a decoder to its encoder.
    """
    blame, found, carried = defaultdict(float, errors), dict[Node, float](), defaultdict[str, float](float)
    written = {name for graph in graphs for name in graph.updates}
    for graph in reversed(graphs):
        for name in carried.keys() & graph.updates.keys():
            parts = {value: noises[value].total for value in _stored(graph.updates[name]) if value in noises}
            for value, weight in parts.items():
                blame[value] += carried[name] * weight / (sum(parts.values()) or 1)
        read = {value: name for name, value in graph.states.items() if name in written - graph.updates.keys()}
        found |= _trace(graph.nodes, {**noises, **dict.fromkeys(read, Noise(1, 0, 1))}, blame)
        for value, name in read.items():
            carried[name] += blame[value]
    return found


def _stored(update: Value) -> Iterator[Value]:
    """What a state's new value is made of: the patches that are put into it, or else all of it."""
    while node := update.made_by(ops.update_slice):
        update, patch = node.operands
        yield patch
    yield update


def _trace(nodes: Sequence[Node], noises: Mapping[Value, Noise], blame: defaultdict[Value, float]) -> dict[Node, float]:
    """Each node keeps the share of its result's blame that it made. Its operands share the rest by their noise."""
    found = defaultdict[Node, float](float)
    for node in reversed(nodes):
        adds = node.has(Role.ADDS) or node.op.moves
        sources = {v: noises[v].total * (noises[v].power if adds else 1) for v in node.needs if v in noises}
        for value in node.outputs:
            if blame[value] and (noise := noises.get(value, Noise(0, 0, 0))):
                inherited = max(noise.total - noise.own, 0) if any(sources.values()) else 0
                # With no noise at all, the error lies in elements that were not sampled.
                kept = noise.own / (inherited + noise.own) if noise.own else 0
                found[node] += blame[value] * kept
                for source, weight in sources.items():
                    blame[source] += blame[value] * (1 - kept) * weight / (sum(sources.values()) or 1)
    return {node: share for node, share in found.items() if share > 0}


def noise_of(got: Array, unrounded: Array, want: Array) -> Noise:
    """The noise in `got`, an fp16 result. `unrounded` is the fp32 result from the same operands.

    A row far larger than most counts as a usual one, since a norm will treat it so.
    """
    if got is want or not want.size or want.dtype.kind != "f" or not got.shape == unrounded.shape == want.shape:
        return Noise(0, 0, 0)
    ours, middle, signal = map(_rows, (got, unrounded, want))
    counted = _is_counted(ours, signal)
    powers = _row_powers(signal if counted.all() else np.where(counted, signal, 0))
    usual = float(np.median(powers))
    weights = 1 / np.maximum(powers, usual or powers.max() or 1)
    errors = [_row_powers(_difference(ours, other, counted)) @ weights for other in (signal, middle)]
    total, own = (min(float(error) / (float(powers @ weights) or 1e-30), 1e3) for error in errors)
    return Noise(total, own, usual + 1e-30)


def varying_noise_of(got: Array, unrounded: Array, want: Array) -> Noise:
    """The noise after subtracting each array's mean. Outputs are judged in this way too."""
    arrays = got, unrounded, want
    if not want.size or want.dtype.kind != "f" or not all(peak(array) < HUGE for array in arrays):
        return Noise(0, 0, 0)
    return noise_of(*(array - array.mean() for array in arrays))


def outputs_and_copies(graph: Graph) -> set[Value]:
    """The outputs, and the values that become them by being moved, or by constants such as a bias."""
    found, due = set[Value](), list(graph.outputs.values())
    while due:
        if (value := due.pop()) not in found:
            found.add(value)
            data = [operand for operand in floats(value.node.operands) if not operand.is_constant] if value.node else []
            if value.node and (value.node.op.moves or (value.node.op.elementwise and len(data) == 1)):
                due += data
    return found


def snr_of(got: Array, want: Array) -> float:
    """The SNR in dB, over the elements that are not masked."""
    if got.shape != want.shape or not want.size:
        return np.inf
    ours, signal = _rows(got), _rows(want)
    counted = _is_counted(ours, signal)
    return decibels_of(*(float(np.square(x).sum()) for x in (signal[counted], _difference(ours, signal, counted))))


def _rows(array: Array) -> Array:
    rows = array.reshape(-1, max(array.shape[-1], 1) if array.ndim else 1)
    return rows[:: array.size // _SAMPLED | 1].astype(np.float64)


def _row_powers(rows: Array) -> Array:
    return np.asarray(np.vecdot(rows, rows) / rows.shape[1])


def _is_counted(got: Array, want: Array) -> Array:
    return np.asarray(np.isfinite(want) & ((want > -HUGE) | (got > -5e3)))


def _difference(a: Array, b: Array, counted: Array) -> Array:
    error = a - b
    if counted.all() and -1e100 < error.min() <= error.max() < 1e100:
        return error
    return np.where(counted, np.nan_to_num(error, nan=1e30), 0).clip(-1e100, 1e100)
