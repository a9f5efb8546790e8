"""Making a model accurate in fp16: first by scaling values, and then by moving as few nodes as possible to fp32."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.traits import Role
from mil_lower.legalize.states import widen_states
from mil_lower.lowering.target import Target
from mil_lower.precision.activations import is_faint, with_formulas
from mil_lower.precision.blame import Noise, trace_blame
from mil_lower.precision.emulation import Emulation, Mode, emulate
from mil_lower.precision.exponents import choose_exponents
from mil_lower.precision.feedback import fed_back
from mil_lower.precision.hazards import plan_precision
from mil_lower.precision.plan import Plan, floats
from mil_lower.precision.ranges import LARGEST_SUM, NodeKeys, Range, out_of_range
from mil_lower.precision.rescaling import apply_exponents
from mil_lower.precision.scoring import Margins, Scorer, blamed
from mil_lower.precision.selection import choose, cost
from mil_lower.progress import progress
from mil_lower.samples.probes import BUDGET, Probe, batches

_ROUNDS, _UNDO_TRIALS = 8, 3  # The most emulations for adding fp32 nodes, and then for taking some away.
_AIM = 1.5  # In dB beyond the goal, since the blame is only an estimate.
_LARGEST_CUT = 0.97  # The most of the error to remove in one round. Smaller causes show only afterwards.
_NEGLIGIBLE = 0.2  # A function that causes less than this share of the allowed error is left as it is.
_TRACED = 2  # How many of the worst probes have their error traced.

ROUNDING = "its rounding reaches the outputs"
UNDERFLOW = "a value is rounded to zero, or out of a function's domain"
DRIFT = "its rounding adds up in a state"
UNTRACED = "the error could not be traced to fewer nodes"


@dataclass(frozen=True)
class Choice:
    """The graphs, perhaps scaled, and the nodes that measuring has moved to fp32, each with the reason."""

    graphs: Mapping[str, Graph]
    key_of: NodeKeys
    kept: Mapping[Hashable, str] = field(default_factory=dict)

    def reason(self, node: Node) -> str | None:
        return self.kept.get(self.key_of(node))


class _Trial(NamedTuple):
    margins: dict[Probe, Margins]
    broken: list[Node]
    noises: dict[Probe, dict[Value, Noise]]  # For the probes that were traced.

    @property
    def margin_db(self) -> float:
        return min((margin for found in self.margins.values() for margin in found.values()), default=math.inf)


class Search:
    """Improves `choice` step by step. The methods that return a bool say whether they changed it."""

    def __init__(self, graphs: Mapping[str, Graph], target: Target, scorer: Scorer) -> None:
        self.choice, self._target, self._scorer = Choice(graphs, NodeKeys(graphs)), target, scorer
        self.scaled = 0  # How many values.

    def fit_ranges(self, probes: Sequence[Probe], others: Collection[Graph] = ()) -> None:
        """Scales the values that come near an end of fp16's range, and keeps in fp32 what no scale brings within it."""
        plans = self._plans(probes)
        ranges, overflowing = self._ranges(probes, plans)
        graphs, key_of, exponents = self.choice.graphs, self.choice.key_of, dict[Hashable, int]()
        faint = {
            key_of(n) for name in plans for n in graphs[name].nodes if is_faint(n, ranges) and n not in plans[name].fp32
        }
        for name, plan in reversed(plans.items()):
            found = choose_exponents(graphs[name], ranges, plan.fp32)
            exponents |= {key_of(value): exponent for value, exponent in found.items()}
        if exponents:
            scaled = {}
            for name, graph in graphs.items():
                values = [*graph.inputs.values(), *(value for node in nested(graph.nodes) for value in node.outputs)]
                wanted = {value: exponents[key] for value in values if (key := key_of(value)) in exponents}
                scaled[name] = apply_exponents(graph, wanted, (plans.get(name) or plan_precision(graph)).fp32, others)
            self.choice, self.scaled = Choice(scaled, NodeKeys(scaled), self.choice.kept), len(exponents)
            ranges, _ = self._ranges(overflowing, plans := self._plans(overflowing))
        for name, plan in plans.items():
            for node, largest in out_of_range(self.choice.graphs[name].nodes, plan, ranges):
                self._keep([node], f"values reach {largest:.2g}, and no scale brings them within fp16's range")
        if faint:
            old = self.choice
            new = {name: with_formulas(one, lambda node: old.key_of(node) in faint) for name, one in old.graphs.items()}
            self.choice = Choice(new, NodeKeys(new), old.kept)

    def keep_named(self, reasons: Mapping[str, str]) -> None:
        """By patterns for a function's name, a colon and the name of a source node."""
        for pattern, reason in reasons.items():
            for name, graph in self.choice.graphs.items():
                found = (n for n in nested(graph.nodes) if n.origin and fnmatchcase(f"{name}:{n.origin.name}", pattern))
                self._keep(found, reason)

    def keep_states_exact(self, names: Collection[str]) -> bool:
        """Keeps these states exactly."""
        graphs = {name: widen_states(graph, names) for name, graph in self.choice.graphs.items()}
        if is_new := any(graph is not self.choice.graphs[name] for name, graph in graphs.items()):
            self.choice = Choice(graphs, NodeKeys(graphs), self.choice.kept)
        return is_new

    def keep_feedback_exact(self, products: bool) -> bool:
        """Keeps exactly the states that are computed from themselves, with or without the layers that do so."""
        is_new = self.keep_states_exact({name for graph in self.choice.graphs.values() for name in fed_back(graph)})
        paths = [path for graph in self.choice.graphs.values() for path in fed_back(graph).values()]
        return self._keep(_with_products((node for path in paths for node in path), products), DRIFT) or is_new

    def widen(self, probes: Sequence[Probe], extra_db: float = 0) -> bool:
        """Adds fp32 until the emulation meets the goal, or does `extra_db` better, as far as that can be done."""
        # So few probes would all be traced next, and one run does both.
        is_few = len(probes) <= _TRACED and sum(probe.load.work for probe in probes) < BUDGET / 2
        before, trial = self.choice, self._measure(probes, Mode.TRACED if is_few else Mode.ROUNDED)
        wanted = max(trial.margin_db, 0) + extra_db if extra_db else 0
        added: list[tuple[float, list[Node]]] = []
        measured = {frozenset(before.kept): trial}  # Undoing a group often leads to an earlier choice.
        for _ in progress(range(_ROUNDS if wanted < math.inf else 0), "Measuring", "round"):
            last, lacking = self.choice, wanted - trial.margin_db
            if not self._keep_broken(trial) and lacking > 0:
                added += self._keep_most_blamed(trial, min(1 - 10 ** (-(lacking + _AIM) / 10), _LARGEST_CUT))
            if self.choice is last:
                break
            trial = measured[frozenset(self.choice.kept)] = self._measure(probes)
        groups = [group for _, group in sorted(added, key=lambda pair: pair[0])]
        for group in groups[:_UNDO_TRIALS] if len(groups) > 1 else ():
            if trial.margin_db < wanted + _AIM / 3:
                break
            last, keys = self.choice, set(map(self.choice.key_of, group))
            self.choice = replace(last, kept={key: why for key, why in last.kept.items() if key not in keys})
            lighter = measured.get(frozenset(self.choice.kept)) or self._measure(probes)
            if lighter.margin_db < wanted or lighter.broken:
                self.choice = last
            else:
                trial = lighter
        return self.choice is not before

    def widen_all(self, products: bool, states: bool) -> bool:
        """The last resort: everything in fp32, with or without the layers that have weights."""
        is_new = states and self.keep_states_exact(
            {name for graph in self.choice.graphs.values() for name in graph.states}
        )
        nodes = (node for graph in self.choice.graphs.values() for node in nested(graph.nodes))
        return self._keep(_with_products(nodes, products), UNTRACED) or is_new

    def _keep(self, nodes: Iterable[Node], reason: str) -> bool:
        choice = self.choice
        if fresh := {key: reason for key in map(choice.key_of, nodes) if key not in choice.kept}:
            self.choice = replace(choice, kept={**choice.kept, **fresh})
        return bool(fresh)

    def _plans(self, probes: Sequence[Probe]) -> dict[str, Plan]:
        used = dict.fromkeys(step.function for probe in probes for step in probe.steps)
        return {name: plan_precision(self.choice.graphs[name], self.choice.reason) for name in used}

    def _run(self, probes: Sequence[Probe], plans: Mapping[str, Plan], mode: Mode) -> Iterator[Emulation]:
        for batch in batches(probes):
            emulations = [Emulation(probe, mode) for probe in batch]
            emulate(self.choice.graphs, plans, self._scorer.signatures, self._target, emulations)
            yield from emulations

    def _ranges(self, probes: Sequence[Probe], plans: Mapping[str, Plan]) -> tuple[dict[Value, Range], list[Probe]]:
        """The range of each value over all probes, and the probes on which an fp16 value is out of range."""
        graphs = self.choice.graphs
        joined, keys, overflowing = defaultdict[Hashable, Range](Range), dict[Value, Hashable](), []
        for emulation in self._run(probes, plans, Mode.RANGES):
            for value, seen in emulation.ranges.items():
                key = keys[value] = self.choice.key_of(value)
                joined[key] = seen.join(joined[key])
            found = (out_of_range(graphs[name].nodes, plan, emulation.ranges) for name, plan in plans.items())
            if any(seen.peak >= LARGEST_SUM for seen in emulation.ranges.values()) and any(map(any, found)):
                overflowing.append(emulation.probe)
        return {value: joined[key] for value, key in keys.items()}, overflowing

    def _measure(self, probes: Sequence[Probe], mode: Mode = Mode.ROUNDED) -> _Trial:
        trial = _Trial({}, [], {})
        for emulation in self._run(probes, self._plans(probes), mode):
            if mode is Mode.TRACED:
                trial.noises[emulation.probe] = emulation.noises
            trial.margins[emulation.probe] = self._scorer.margins(emulation)
            trial.broken.extend(emulation.broken)
        return trial

    def _keep_broken(self, trial: _Trial) -> bool:
        """Moves nodes that gave NaN or infinity to fp32, and their operands' nodes: one step further each round."""
        found, due = set(nested(trial.broken)), list(trial.broken)
        while due:
            for maker in (value.node for value in floats(due.pop().operands)):
                if maker and maker not in found and (maker.op.elementwise or maker.op.moves):
                    found.add(maker)
                    due += [maker] if self.choice.reason(maker) or maker.op.moves else []
        return self._keep(found, UNDERFLOW)

    def _keep_most_blamed(self, trial: _Trial, share: float) -> list[tuple[float, list[Node]]]:
        """Moves that `share` of the error to fp32. Returns each new group of nodes, with its blame per cost."""
        margins, graphs, key_of = trial.margins, self.choice.graphs, self.choice.key_of
        worst = sorted(margins, key=lambda probe: min(margins[probe].values(), default=math.inf))[:_TRACED]
        plans, blame = self._plans(worst), defaultdict[Hashable, float](float)
        called = [graphs[name] for name in plans]
        noises = trial.noises or {run.probe: run.noises for run in self._run(worst, plans, Mode.TRACED)}
        for probe in worst:
            errors = {value: 10 ** (-max(margin, -60) / 10) for value, margin in margins[probe].items()}
            seeds = {value: error for graph in called for value, error in blamed(graph, errors).items()}
            for node, part in trace_blame(called, noises[probe], seeds).items():
                blame[key_of(node)] += part
        added = []
        for name, plan in plans.items():
            nodes = graphs[name].nodes
            own = {node: blame[key_of(node)] for node in nodes}
            if sum(own.values()) < (1 - share) * _NEGLIGIBLE * sum(blame.values()):
                continue
            for group in choose(nodes, own, {node for node in nodes if node in plan.fp32}, share):
                fresh = [node for node in nested(group) if not self.choice.reason(node)]
                if self._keep(fresh, ROUNDING):
                    added.append((sum(own[node] for node in group) / sum(map(cost, group)), fresh))
        return added


def _with_products(nodes: Iterable[Node], products: bool) -> list[Node]:
    return [node for node in nodes if products or not node.has(Role.CONTRACTS)]
