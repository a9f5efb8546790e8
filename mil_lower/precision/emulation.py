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
from mil_lower.graph.evaluation import INPUT_ERRORS, Evaluator, countdown, widened, without_fp16
from mil_lower.graph.function import Graph
from mil_lower.graph.readers import Readers
from mil_lower.graph.rows import Rows
from mil_lower.graph.traits import Role
from mil_lower.graph.types import Array
from mil_lower.lowering.target import Target
from mil_lower.package.manifest import Signature
from mil_lower.package.packing import pack, program_inputs
from mil_lower.precision.arithmetic import Arithmetic
from mil_lower.precision.blame import Noise, noise_of, outputs_and_copies, snr_of, varying_noise_of
from mil_lower.precision.magnitudes import SENTINEL
from mil_lower.precision.plan import Plan, floats, is_weight
from mil_lower.precision.ranges import LARGEST_SUM, Range, range_of
from mil_lower.samples.probes import Probe, side_by_side
from mil_lower.workflow.paging import sparse_zeros

_FAULTS = (*INPUT_ERRORS, MemoryError)


class Mode(enum.Enum):
    RANGES = enum.auto()  # Run in fp32 alone, to see how large each value is.
    ROUNDED = enum.auto()
    TRACED = enum.auto()  # Also measure each node's noise, which runs it once more.


@dataclass
class Emulation:
    """The run of one probe in fp32 and in fp16, and what was measured along the way.

    So that one fault cannot hide the next, a result that turns NaN or infinite is recorded and replaced by fp32's.
    So is a decision that differs: a near tie can fall either way, so only the SNR of its operands counts.
    """

    probe: Probe
    mode: Mode = Mode.ROUNDED
    exact: list[dict[str, Array]] = field(default_factory=list)  # The outputs of each step, by feature.
    rounded: list[dict[str, Array]] = field(default_factory=list)
    ranges: dict[Value, Range] = field(default_factory=dict)
    broken: list[Node] = field(default_factory=list)
    flips: dict[Node, float] = field(default_factory=dict)  # For decisions that differ, the SNR of their operands.
    noises: dict[Value, Noise] = field(default_factory=dict)
    is_refused: bool = False  # The model does not run on this probe, even in fp32.
    states: tuple[dict[str, Array], dict[str, Array]] = field(default_factory=lambda: ({}, {}))


def emulate(
    graphs: Mapping[str, Graph],
    plans: Mapping[str, Plan],
    signatures: Mapping[str, Signature],
    target: Target,
    emulations: Sequence[Emulation],
) -> None:
    shared = {name: (Readers(graphs[name].results), Arithmetic(graphs[name], plans[name], target)) for name in plans}
    for due in side_by_side([emulation.probe.steps for emulation in emulations], "Measuring"):
        readers, arithmetic = shared[name := next(iter(due.values())).function]
        own = ((emulations[n], step) for n, step in due.items() if not emulations[n].is_refused)
        runs = [_Call(e, graphs[name], readers, arithmetic).steps(signatures[name], step) for e, step in own]
        with np.errstate(all="ignore"):
            while runs := [run for run in runs if next(run, None)]:
                arithmetic.forget()
    for emulation in emulations:
        emulation.states = {}, {}


class _Call:
    """One call of a function, evaluated node by node in fp32 and in fp16."""

    def __init__(self, emulation: Emulation, graph: Graph, readers: Readers, arithmetic: Arithmetic) -> None:
        self._emulation, self._graph, self._readers, self._arithmetic = emulation, graph, readers, arithmetic
        self._logits = arithmetic.plan.logits
        self._judged = outputs_and_copies(graph) if emulation.mode is Mode.TRACED else set()
        self._current: Node | None = None
        self._exact_steps, self._rounded_steps = countdown(), countdown()

    def steps(self, signature: Signature, step: Step) -> Iterator[Node]:
        emulation, graph = self._emulation, self._graph
        try:
            inputs = {
                graph.inputs[name]: widened(array)
                for name, array in program_inputs(signature, step.inputs).items()
                if name in graph.inputs
            }
            given = {
                port.feature: pack(port, step.state[port.name]) for port in signature.states if port.name in step.state
            }
            applies = [self._compute_exact, self._compute_rounded][: 1 if emulation.mode is Mode.RANGES else 2]
            sides = [
                Evaluator(inputs | self._state(state, given, step), apply, self._arithmetic.load)
                for state, apply in zip(emulation.states, applies, strict=False)
            ]
            self._exact, *others = sides
            for value, array in () if others else inputs.items():
                self._record(value, array)
            in_fp16 = [side.steps(self._readers) for side in others]
            for node in self._exact.steps(self._readers):
                self._current = node
                yield next(in_fp16[0]) if in_fp16 else node
        except _FAULTS:
            emulation.is_refused = True
            return
        del self._exact  # It refers back to this run, and its arrays should not wait for the garbage collector.
        for side, outputs, state in zip(sides, (emulation.exact, emulation.rounded), emulation.states, strict=False):
            outputs.append({name: np.asarray(side[value]) for name, value in graph.outputs.items() if others})
            state |= {name: self._arithmetic.as_state(value, side[value]) for name, value in graph.updates.items()}

    def _state(self, state: Mapping[str, Array], given: Mapping[str, Array], step: Step) -> dict[Value, Array]:
        held = {
            **state,
            **after_skipping(state, self._graph, step),
            **{name: widened(array.astype(self._graph.states[name].dtype)) for name, array in given.items()},
        }
        return {
            v: held[n] if n in held else sparse_zeros(v.shape, without_fp16(v.dtype))
            for n, v in self._graph.states.items()
        }

    def _compute_exact(self, node: Node, arrays: list[Array], attrs: dict[str, Any]) -> Sequence[Array]:
        self._exact_steps()
        results = self._arithmetic.exact(node, arrays, attrs)
        if self._emulation.mode is not Mode.RANGES or is_weight(node.outputs[0]):
            return results
        ranges, data = self._emulation.ranges, floats(node.operands)
        copies = node.op.moves and len(data) == 1 and data[0] in ranges and not node.attrs.get("fill")
        if copies and (data[0] in self._logits) == (node.outputs[0] in self._logits):
            ranges[node.outputs[0]] = ranges[data[0]]
        elif self._arithmetic.writes_state(node):
            self._record(node.output, arrays[1])
        else:
            for value, array in zip(node.outputs, results, strict=True):
                self._record(value, np.asarray(array))
        return results

    def _record(self, value: Value, array: Array) -> None:
        if array.dtype.kind == "f":
            ranges, probe = self._emulation.ranges, self._emulation.probe
            seen = range_of(array, is_logit=value in self._logits, is_ordinary=probe.demand is Demand.FULL)
            ranges[value] = seen.join(ranges.get(value, seen))

    def _compute_rounded(self, node: Node, arrays: list[Array], attrs: dict[str, Any]) -> Sequence[Array]:
        if node is not self._current:  # Inside a branch or a loop, where the two sides do not go in step.
            self._rounded_steps()
            return self._arithmetic.rounded(node, arrays, attrs)
        want = [self._exact[value] for value in node.outputs]
        if Rows in map(type, want):  # A weight, whose faults show in the nodes that read it.
            return self._arithmetic.rounded(node, arrays, attrs)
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
            self._emulation.broken.append(node)
            got = want
        if self._emulation.mode is Mode.TRACED:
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
            flips = self._emulation.flips
            pairs = [(a, self._exact[v]) for a, v in zip(arrays, node.operands, strict=True) if a.dtype.kind == "f"]
            flips[node] = min([flips.get(node, np.inf), *(snr_of(a, b) for a, b in pairs)])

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
            self._emulation.noises[value] = max(noise, self._emulation.noises.get(value, noise))
