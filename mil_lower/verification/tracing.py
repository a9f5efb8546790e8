"""Comparing the tensors inside a package with the source's, which they are named after."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mil_lower.comparison.arrays import decibels, mean_square
from mil_lower.converters.reference import Reference, Step, state_key
from mil_lower.graph.core import Node, Value
from mil_lower.graph.types import Array
from mil_lower.package.names import identifier
from mil_lower.precision.rescaling import SCALED
from mil_lower.simulator.registry import UndefinedError
from mil_lower.verification.pictures import without_rounding
from mil_lower.verification.subject import Subject

_HELD = 2**27  # Elements kept in all. A tensor over its share is sampled at even steps.
_LEAST_SHARE = 2**14


@dataclass(frozen=True)
class Reading:
    """One of the source's tensors, as the package computes it."""

    value: Value
    variable: str  # Its name in the package.
    snr_db: float
    half: bool = False
    peak: float = 0.0  # This and `rms` are the reference's.
    rms: float = 0.0
    nans: int = 0  # With infinities, where the reference has neither.
    flushed: float = 0.0  # The share of elements that are too small for fp16 to hold well.
    varying_db: float = -math.inf  # The SNR without an offset that all elements share.


Trace = dict[Value, Reading]  # In the order of the source graph.


def trace(subject: Subject, reference: Reference, steps: Sequence[Step], scaled: bool = False) -> Trace:
    """Compares each named tensor in the last step, in the simulator. `scaled` adds those held times a power of two."""
    variables = subject.variables(steps[-1].function)
    graph, signature = subject.source.functions[steps[-1].function], subject.signatures[steps[-1].function]
    features = {port.feature for port in (*signature.inputs, *signature.outputs, *signature.states)}
    named = [(identifier(value.name), value) for node in graph.nodes for value in node.outputs if value.name]
    named += [(identifier(f"{value.name}{SCALED}"), value) for _, value in named if scaled]
    counts = Counter(variable for variable, _ in named)
    inner = {key: value for key, value in named if counts[key] == 1 and key in variables and key not in features}
    share = max(_HELD // (len(inner) + 1), _LEAST_SHARE)
    held: dict[str, tuple[int, Array]] = {}
    found: Trace = {}

    def thinned(array: Array) -> Array:
        return array.reshape(-1)[:: array.size // share | 1].copy()

    def hold(name: str, array: Array) -> None:
        held[name] = array.size, thinned(array)

    def observe(variable: str, array: Array) -> None:
        value = inner.get(variable) if is_last else None
        if value is not None and held.get(name := value.name or "", (-1,))[0] == array.size:
            got, want = thinned(array), held.pop(name)[1]
            got = got if variable == identifier(name) else _unscaled(got, want)
            found[value] = _reading(value, variable, got, want)

    (wanted,) = deque(reference.run(steps, {value.name for value in inner.values() if value.name}, hold), 1)
    ends = {port.name: (port.feature, graph.outputs[port.name]) for port in signature.outputs}
    ends |= {state_key(name): ("", value) for name, value in graph.updates.items()}
    with suppress(UndefinedError):  # What ran before that op may still show the cause.
        results = subject.run(steps, "simulator", observe)
        for is_last in (number == len(steps) - 1 for number in range(len(steps))):  # noqa: B007
            got = next(results)
        images = {port.name: port.image for port in signature.outputs if port.image}
        for key, (variable, value) in ends.items():
            if key in got and key in wanted and value not in found:
                aligned = without_rounding(images[key], got[key], wanted[key]) if key in images else got[key]
                found[value] = _reading(value, variable, aligned.ravel(), wanted[key].ravel())
    return {value: found[value] for node in graph.nodes for value in node.outputs if value in found}


def _unscaled(got: Array, want: Array) -> Array:
    ours, theirs = mean_square(got), mean_square(want)
    return got.astype(np.float64) * 2.0 ** round(math.log2(theirs / ours) / 2) if ours and theirs else got


def _reading(value: Value, variable: str, got: Array, want: Array) -> Reading:
    if got.size != want.size:
        return Reading(value, variable, -math.inf)
    half = got.dtype == np.float16
    got, want = (np.ascontiguousarray(x).view(np.float32) if x.dtype.kind == "c" else x for x in (got, want))
    got, want = got.astype(np.float64), want.astype(np.float64)
    # A mask is limited on purpose (rule B5).
    masked = (want <= -6e4) & (got <= -5e3) & (np.isfinite(got) | (want <= -1e30))
    counted = np.isfinite(want) & ~masked
    got, want = got[counted], want[counted]
    size, nans = np.abs(want), int(np.sum(~np.isfinite(got)))
    return Reading(
        value,
        variable,
        -math.inf if nans else decibels(want, got - want),
        half,
        float(size.max(initial=0)),
        math.sqrt(float(np.sum(size * size)) / max(size.size, 1)),
        nans,
        float(np.sum((size > 0) & (size < 1e-6))) / max(size.size, 1),
        -math.inf if nans else _varying_db(got, want),
    )


def _varying_db(got: Array, want: Array) -> float:
    error = got - want
    return decibels(want - want.mean(), error - error.mean()) if want.size and np.ptp(want) else decibels(want, error)


def span(value: Value, readings: Trace) -> tuple[list[Node], list[Reading]]:
    """The nodes between `value` and the nearest tensors before it that have readings, in order, and those readings."""
    nodes: set[Node] = set()
    before: Trace = {}
    stack = [value]
    while stack:
        if (top := stack.pop()) is not value and top in readings:
            before[top] = readings[top]
        elif top.node is not None and top.node not in nodes:
            nodes.add(top.node)
            stack.extend(top.node.needs)
    return sorted(nodes, key=lambda node: node.serial), list(before.values())
