"""The source's own results for the probes. They are recorded once, and every package is compared with them."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from mil_lower.comparison.arrays import mean_square
from mil_lower.comparison.judging import Demand, Goal, Judge, distance, has_signal
from mil_lower.converters.chunking import evaluator_of
from mil_lower.converters.reference import SHARED_IMPORTER, GraphReference, Reference, state_key
from mil_lower.converters.source import Source
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, nested, walk
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.evaluation import INPUT_ERRORS, compute_without_fp16, countdown
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.progress import progress
from mil_lower.samples.given import Given
from mil_lower.samples.probes import STATE_STEPS, Probe
from mil_lower.samples.spool import Spool
from mil_lower.samples.token_probes import prober_for

Results: TypeAlias = Sequence[Mapping[str, Array]]  # For each step of a probe.

# Further ordinary probes for a compressed model, which is judged by all of them together, and if an output is tiny.
_MORE, _MANY_MORE = 4, 16
_FEW, _FEW_DRAWS = 16, 64
_DRAWS_SLACK = 2


class Expectation:
    def __init__(
        self, source: Source, signatures: Mapping[str, Signature], reference: Reference, given: Given, compresses: bool
    ) -> None:
        self.source, self.signatures, self.reference = source, signatures, reference
        self.notes, self.compresses = [*given.notes, *reference.notes], compresses
        self.results: dict[Probe, Results] = {}
        # The results that differ from run to run, with how far a package's may be for that. 0 if that is not known.
        self.random: dict[Probe, dict[str, float]] = {}
        self.noises: dict[tuple[Probe, int, frozenset[Node]], list[dict[str, float]]] = {}  # Filled as needed.
        self._spool, self._not_finite = Spool(), dict[Probe, set[str]]()
        self._powers, self._with_signal = dict[Probe, dict[str, float]](), dict[Probe, set[str]]()
        self._nodes = [node for graph in source.functions.values() for node in nested(graph.nodes)]
        prober = prober_for(source, signatures)
        is_tiny = any(dims.most(*v.shape) < _FEW for graph in source.functions.values() for v in graph.outputs.values())
        probes = prober.probes(given.runs, (_MANY_MORE if is_tiny else _MORE) if compresses else 0)
        refusals = self._record_all(probes)
        if not self.results and reference.independent:  # Its runtime lacks a form of some op.
            self.reference = evaluator_of(source)
            self.notes.append(f"{refusals[probes[0]]}. {SHARED_IMPORTER}")
            self._record_all(probes)
        if refused := next((probe for probe in probes if probe.given and probe not in self.results), None):
            raise refusals[refused]
        if not self.results:
            raise UnsupportedError(
                f"the model cannot be checked without samples, since it takes none of the generated inputs "
                f"({refusals[probes[0]]}). Pass --inputs"
            )
        self._keep_meaningful()
        if lacking := [probe for probe in probes if not any(probe.sizes == kept.sizes for kept in self.results)]:
            self._record_all(prober.positive([probe.sizes for probe in lacking]))
            self._keep_meaningful()
        self._try_louder(prober.louder_probes)

    def reference_for(self, probe: Probe) -> Reference:
        return GraphReference(self.source.functions) if probe.skips else self.reference

    def judge(self, name: str, goal: Goal, is_yours: bool) -> Judge:
        kind, usual = self.source.workflow.meaning(name).judged_as, self._usual[is_yours].get(name, 0.0)
        return Judge(name, goal, kind, usual, is_generated=not is_yours)

    def visible(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """The results without the memories, which are judged only by their effect on the outputs."""
        hidden = set(map(state_key, self.source.workflow.memories))
        return {name: array for name, array in results.items() if name not in hidden}

    def until(self, probe: Probe, end: int) -> Probe:
        """The shortest run that shows step number `end`: the last few steps, from the state that the source had."""
        start = 0 if self.source.workflow.memories else max(end - STATE_STEPS, 0)
        steps = list(probe.steps[start:end]) if start else probe.steps[:end]
        if start and steps[0].continues:
            before, names = self.results[probe][start - 1], self.source.functions[steps[0].function].states
            state = {name: before[state_key(name)] for name in names} | dict(steps[0].state)
            steps = [replace(steps[0], continues=False, state=state), *steps[1:]]
        return replace(probe, steps=steps, stretch=1)

    @property
    def blank_outputs(self) -> list[str]:
        """The outputs that depend on the inputs, and yet were empty, all zeros or NaN for every probe that counts."""
        binding = [probe for probe in self.results if probe.demand > Demand.FINITE]
        seen = {name for probe in binding for name in self._powers[probe] if name not in self.random[probe]}
        idle = seen.difference(*(self._with_signal[probe] for probe in binding))
        graphs = {name: graph for graph in self.source.functions.values() for name in graph.outputs if name in idle}
        return [name for name, graph in graphs.items() if _reads_data(graph, name)]

    @cached_property
    def _usual(self) -> dict[bool, dict[str, float]]:
        """The mean square of each result in an ordinary probe, for the user's and for the generated ones."""
        powers: dict[bool, dict[str, list[float]]] = {False: defaultdict(list), True: defaultdict(list)}
        for probe in (probe for probe in self.results if probe.demand is Demand.FULL):
            for name, power in self._powers[probe].items():
                powers[probe.is_yours][name].append(power)
        own = {key: {name: statistics.median(found) for name, found in side.items()} for key, side in powers.items()}
        return {False: own[True] | own[False], True: own[True]}

    def _record_all(self, probes: Sequence[Probe]) -> dict[Probe, Exception]:
        """Records each probe. Returns the error for each one that the reference does not run."""
        refusals: dict[Probe, Exception] = {}
        for probe in progress(probes, "Running the source", "input"):
            try:
                self._record(probe)
            except INPUT_ERRORS as error:
                refusals[probe] = error.with_traceback(None)
        return refusals

    def _record(self, probe: Probe, names: Collection[str] | None = None) -> None:
        for call in probe.steps if any(signature.integers for signature in self.signatures.values()) else ():
            if integers := self.signatures[call.function].integers:  # `predict` would refuse the same.
                integers.check(call.inputs)
        if not probe.given and self.has_loops:
            self._check_loops_end(probe)
        results = self._spool.hold(self._run(probe, names))
        halved = {port.name for signature in self.signatures.values() for port in signature.outputs if port.half}
        powers, with_signal, not_finite = defaultdict[str, list[float]](list), set(), set()
        for step in results if self.source.workflow.stream else results[:: -probe.stretch]:
            for name, array in step.items():
                powers[name].append(mean_square(array))
                with_signal |= {name} if name in with_signal or has_signal(array) else set()
                not_finite |= set() if _fits(array, name in halved, self._fills) else {name}
        self.results[probe] = results
        self.random[probe] = self._random(probe, names, results) if self.random_results else {}
        self._powers[probe] = {name: sum(found) / len(found) for name, found in powers.items()}
        self._with_signal[probe], self._not_finite[probe] = with_signal, not_finite

    def _random(self, probe: Probe, names: Collection[str] | None, results: Results) -> dict[str, float]:
        found = dict.fromkeys(self.random_results, 0.0)
        for first, second in zip(results, self._run(probe, names), strict=True):
            found |= {key: max(found[key], distance(second[key], first[key])) for key in found if key in first}
        if self.reference.independent:  # Noise that the inputs scale to zero can be compared.
            found = {key: apart for key, apart in found.items() if apart}
        draws = (node for node in self._nodes if not node.op.pure)
        is_known = probe.stretch == 1 and all(dims.most(*node.outputs[0].shape) >= _FEW_DRAWS for node in draws)
        return {key: apart * _DRAWS_SLACK if is_known and apart < np.inf else 0 for key, apart in found.items()}

    def _run(self, probe: Probe, names: Collection[str] | None) -> Iterator[Mapping[str, Array]]:
        with np.errstate(all="ignore"):
            reference = GraphReference(self.source.functions, reuses_states=True) if probe.skips else self.reference
            for found in reference.run(probe.steps):
                yield {name: array for name, array in self.visible(found).items() if names is None or name in names}

    @cached_property
    def _fills(self) -> list[float]:
        """The infinities that the model holds as constants, to mask with. In an output they are no sign of overflow."""
        nodes = [node for node in self._nodes if node.op.moves]
        held = [v.data for n in nodes for v in n.operands if isinstance(v.data, np.ndarray) and v.dtype.kind == "f"]
        return [fill for fill in (-np.inf, np.inf) if any((array == fill).any() for array in held)]

    @cached_property
    def has_loops(self) -> bool:
        return any(node.op is ops.while_loop for node in self._nodes)

    def _check_loops_end(self, probe: Probe) -> None:
        """Raises if a generated input keeps a loop from ending. The source's own runtime could not be interrupted."""
        count = countdown()

        def apply(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
            count()
            return compute_without_fp16(node, arrays, attrs)

        with np.errstate(all="ignore"):
            for _ in GraphReference(self.source.functions, apply=apply).run(probe.steps):
                count = countdown()

    @cached_property
    def random_results(self) -> list[str]:
        return [key for graph in self.source.functions.values() for key in _drawn_at_random(graph)]

    def _keep_meaningful(self) -> None:
        """Drops the generated probes that are outside the model's domain, as negative numbers are for a logarithm.

        Such a probe gives NaN or infinity, or too much for a Float16 output, where another probe does not.
        """
        binding = [self._not_finite[probe] for probe in self.results if probe.demand > Demand.FINITE]
        always = set.intersection(*binding) if binding else set()
        always = always.union(*(self._not_finite[probe] for probe in self.results if probe.given))
        kept = [probe for probe in self.results if probe.given or self._not_finite[probe] <= always] or list(
            self.results
        )
        self.results = {probe: self.results[probe] for probe in kept}
        if not any(probe.demand is Demand.FULL for probe in kept):
            best = max(kept, key=lambda probe: (probe.demand, probe.magnitude != 0))
            del self.results[best]
            self._record(promoted := replace(best, demand=Demand.FULL))
            self.results = {promoted: self.results[promoted]} | self.results

    def _try_louder(self, louder: Callable[[], Iterator[Probe]]) -> None:
        """Adds louder probes, on which only the outputs that are still blank are compared."""
        for probe in louder() if self.blank_outputs else ():
            if not (idle := self.blank_outputs):
                return
            with suppress(*INPUT_ERRORS):
                self._record(probe, idle)
                if not self._with_signal[probe]:
                    del self.results[probe]


def _fits(array: Array, in_fp16: bool, fills: Sequence[float]) -> bool:
    array = array[~np.isin(array, fills)] if fills else array
    return bool(np.all(np.abs(array) <= np.finfo(np.float16).max if in_fp16 else np.isfinite(array)))


def _reads_data(graph: Graph, output: str) -> bool:
    read = {value for node in walk([graph.outputs[output]]) for value in node.operands}
    return not read.isdisjoint(graph.inputs.values())


def _drawn_at_random(graph: Graph) -> list[str]:
    """The outputs and states that a random op can reach."""
    if all(node.op.pure for node in nested(graph.nodes)):
        return []
    results = graph.outputs | {state_key(name): value for name, value in graph.updates.items()}
    reached = [key for key, value in results.items() if not all(node.op.pure for node in nested(walk([value])))]
    return list(results) if set(reached) - set(graph.outputs) else reached
