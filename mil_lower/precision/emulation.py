"""Running a graph in fp32 and as its package will compute it, side by side, on several probes at once.

All probes take each node together, so that a weight is read and rounded once, and only one is in memory at a time.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.reference import Step, after_skipping
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import Error
from mil_lower.graph.evaluation import Evaluator, countdown
from mil_lower.graph.function import Graph
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Role
from mil_lower.graph.types import Array
from mil_lower.lowering.target import Target
from mil_lower.package.manifest import Signature
from mil_lower.package.packing import pack, program_inputs
from mil_lower.precision.arithmetic import Arithmetic, empty_state, widened
from mil_lower.precision.blame import Noise, noise_of, outputs_and_copies, snr_of, varying_noise_of
from mil_lower.precision.magnitudes import SENTINEL
from mil_lower.precision.plan import Plan, floats, is_weight
from mil_lower.precision.ranges import LARGEST_SUM, Range, range_of
from mil_lower.samples.probes import Probe

_FAULTS = (Error, IndexError, ValueError, MemoryError)  # Of inputs that the model does not take.


class Mode(enum.Enum):
    RANGES = enum.auto()  # In fp32 alone, to see how large each value is.
    ROUNDED = enum.auto()
    TRACED = enum.auto()  # With each node's noise, which costs another run of it.


@dataclass
class Lane:
    """One probe on its way through the model, and what it shows.

    Two things keep one fault from hiding the next. A result that turns NaN or infinite is noted and replaced by fp32's.
    And so is a decision that differs: a near tie can fall either way, so what counts is the floats that it rests on.
    """

    probe: Probe
    mode: Mode = Mode.ROUNDED
    exact: list[dict[str, Array]] = field(default_factory=list)  # The outputs of each step, by feature.
    rounded: list[dict[str, Array]] = field(default_factory=list)
    ranges: dict[Value, Range] = field(default_factory=dict)
    broken: list[Node] = field(default_factory=list)
    flips: dict[Node, float] = field(default_factory=dict)  # For decisions that differ, the SNR of their operands.
    noises: dict[Value, Noise] = field(default_factory=dict)
    refusal: Exception | None = None  # Why the model does not run on this probe even in fp32.
    states: tuple[dict[str, Array], dict[str, Array]] = field(default_factory=lambda: ({}, {}))


def emulate(
    graphs: Mapping[str, Graph],
    plans: Mapping[str, Plan],
    signatures: Mapping[str, Signature],
    target: Target,
    lanes: Sequence[Lane],
) -> None:
    shared = {name: (Readers(graphs[name].results), Arithmetic(graphs[name], plans[name], target)) for name in plans}
    for number in range(max((len(lane.probe.steps) for lane in lanes), default=0)):
        due = [
            (lane, lane.probe.steps[number]) for lane in lanes if number < len(lane.probe.steps) and not lane.refusal
        ]
        for name, (readers, arithmetic) in shared.items():
            own = ((lane, step) for lane, step in due if step.function == name)
            runs = [_Run(lane, graphs[name], readers, arithmetic).steps(signatures[name], step) for lane, step in own]
            with np.errstate(all="ignore"):
                while runs := [run for run in runs if next(run, None)]:
                    arithmetic.forget()
    for lane in lanes:
        lane.states = {}, {}


class _Run:
    def __init__(self, lane: Lane, graph: Graph, readers: Readers, arithmetic: Arithmetic) -> None:
        self._lane, self._graph, self._readers, self._arithmetic = lane, graph, readers, arithmetic
        self._logits = arithmetic.plan.logits
        self._judged = outputs_and_copies(graph) if lane.mode is Mode.TRACED else set()
        self._current: Node | None = None
        self._exact_steps, self._rounded_steps = countdown(), countdown()

    def steps(self, signature: Signature, step: Step) -> Iterator[Node]:
        lane, graph = self._lane, self._graph
        try:
            inputs = {
                graph.inputs[name]: widened(array)
                for name, array in program_inputs(signature, step.inputs).items()
                if name in graph.inputs
            }
            given = {
                port.feature: pack(port, step.state[port.name]) for port in signature.states if port.name in step.state
            }
            applies = [self._compute_exact] + [self._compute_rounded] * (lane.mode is not Mode.RANGES)
            sides = [
                Evaluator(inputs | self._state(state, given, step), apply, self._arithmetic.load)
                for state, apply in zip(lane.states, applies, strict=False)
            ]
            self._exact, *others = sides
            for value, array in () if others else inputs.items():
                self._record(value, array)
            in_fp16 = [side.steps(self._readers) for side in others]
            for node in self._exact.steps(self._readers):
                self._current = node
                yield next(in_fp16[0]) if in_fp16 else node
        except _FAULTS as error:
            lane.refusal = error
            return
        del self._exact  # It refers back to this run, and its arrays should not wait for the garbage collector.
        for side, outputs, state in zip(sides, (lane.exact, lane.rounded), lane.states, strict=False):
            outputs.append({name: side[value] for name, value in graph.outputs.items() if others})
            state |= {name: self._arithmetic.as_state(value, side[value]) for name, value in graph.updates.items()}

    def _state(self, state: Mapping[str, Array], given: Mapping[str, Array], step: Step) -> dict[Value, Array]:
        held = {
            **state,
            **after_skipping(state, self._graph, step),
            **{name: widened(array.astype(self._graph.states[name].dtype)) for name, array in given.items()},
        }
        return {v: held[n] if n in held else empty_state(v) for n, v in self._graph.states.items()}

    def _compute_exact(self, node: Node, arrays: list[Array], attrs: dict[str, Any]) -> Sequence[Array]:
        self._exact_steps()
        results = self._arithmetic.exact(node, arrays, attrs)
        if self._lane.mode is not Mode.RANGES or is_weight(node.outputs[0]):
            return results
        ranges, data = self._lane.ranges, floats(node.operands)
        copies = node.op.moves and len(data) == 1 and data[0] in ranges and not node.attrs.get("fill")
        if copies and (data[0] in self._logits) == (node.outputs[0] in self._logits):
            ranges[node.outputs[0]] = ranges[data[0]]
        elif self._arithmetic.writes_state(node):
            self._record(node.output, arrays[1])
        else:
            for value, array in zip(node.outputs, results, strict=True):
                self._record(value, array)
        return results

    def _record(self, value: Value, array: Array) -> None:
        if array.dtype.kind == "f":
            seen = range_of(array, is_logit=value in self._logits, is_ordinary=self._lane.probe.demand is Demand.FULL)
            self._lane.ranges[value] = seen.join(self._lane.ranges.get(value, seen))

    def _compute_rounded(self, node: Node, arrays: list[Array], attrs: dict[str, Any]) -> Sequence[Array]:
        if node is not self._current:  # Inside a branch or a loop, where the two sides do not go in step.
            self._rounded_steps()
            return self._arithmetic.rounded(node, arrays, attrs)
        want = [self._exact[value] for value in node.outputs]
        try:
            got = list(self._arithmetic.rounded(node, arrays, attrs))
        except _FAULTS:
            got = []
        for index, exact in enumerate(want if got else ()):
            if got[index] is not exact and (exact.dtype.kind != "f" or node.has(Role.ROUNDS | Role.SIGNS)):
                self._note_flips(node, arrays, got[index], exact)
                got[index] = exact
            elif node.has(Role.ANGLE) and got[index].shape == exact.shape:  # π and -π are the same.
                got[index] = np.where(np.abs(got[index] - exact) > 6, -got[index], got[index])
        if not got or not all(map(self._is_sound, [node] * len(want), got, want)):
            self._lane.broken.append(node)
            got = want
        if self._lane.mode is Mode.TRACED:
            self._trace(node, arrays, attrs, got, want)
        return got

    def _is_sound(self, node: Node, got: Array, want: Array) -> bool:
        if got.shape != want.shape:
            return False
        if got is want or node.op.moves or np.isfinite(got).all():
            return True
        hidden = (got == -np.inf) & (want < -LARGEST_SUM) if node.outputs[0] in self._logits else False
        return not (~np.isfinite(got) & (np.abs(want) < SENTINEL) & ~np.asarray(hidden)).any()

    def _note_flips(self, node: Node, arrays: Sequence[Array], got: Array, want: Array) -> None:
        if not np.array_equal(got, want):
            pairs = [(a, self._exact[v]) for a, v in zip(arrays, node.operands, strict=True) if a.dtype.kind == "f"]
            self._lane.flips[node] = min([self._lane.flips.get(node, np.inf), *(snr_of(a, b) for a, b in pairs)])

    def _trace(
        self, node: Node, arrays: list[Array], attrs: dict[str, Any], got: Sequence[Array], want: Sequence[Array]
    ) -> None:
        if self._arithmetic.writes_state(node):
            return
        is_rounded = node in self._arithmetic.halved and got is not want
        plain = self._arithmetic.exact(node, self._arithmetic.limited(node, arrays), attrs) if is_rounded else got
        for value, ours, unrounded, exact in zip(node.outputs, got, plain, want, strict=True):
            noise = noise_of(ours, unrounded, exact)
            if value in self._judged:
                noise = max(noise, varying_noise_of(ours, unrounded, exact))
            noise = noise._replace(own=noise.total / 2) if node.regions else noise  # Its steps are not followed.
            self._lane.noises[value] = max(noise, self._lane.noises.get(value, noise))
