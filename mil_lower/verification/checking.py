"""Running a package on the probes, and judging it. `convert` and `verify` both make this check."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from mil_lower.comparison.arrays import Figures
from mil_lower.comparison.judging import ROUGH_SLACK, Demand, Judge
from mil_lower.graph.core import walk
from mil_lower.graph.phrases import first_few
from mil_lower.progress import progress
from mil_lower.samples.probes import Probe, batches
from mil_lower.simulator.registry import EmptyError
from mil_lower.verification.expecting import Expectation
from mil_lower.verification.goals import goals_of
from mil_lower.verification.objects import misread_candidates
from mil_lower.verification.outcomes import Allowance, Finding, Outcome
from mil_lower.verification.pictures import unfit_images
from mil_lower.verification.subject import Subject
from mil_lower.verification.ties import Replay
from mil_lower.verification.tracing import span, trace

_FEW_DECISIONS = 64  # So few can all be right by chance, or because the probes are far from any boundary.
_NOTHING_COMPARED = (
    "empty, all zeros or NaN in every case, so nothing was compared. Pass --inputs that give it other values"
)


class Check:
    def __init__(self, subject: Subject, expected: Expectation, runtime: str = "simulator") -> None:
        self.subject, self.expected, self.runtime, self.goals = subject, expected, runtime, goals_of(subject)
        self.by_probe: dict[Probe, list[Finding]] = {}
        self.allowances: dict[Probe, Allowance] = {}
        self.notes: list[str] = []
        self.first = next(probe for probe in expected.results if probe.demand is Demand.FULL)
        self._chaotic: dict[Finding, bool] = {}
        self._judges: dict[tuple[str, bool, bool], Judge] = {}
        for batch in progress(list(batches(expected.results)), "Checking", "batch"):
            self._run(batch)
        self._excuse_chaos()
        binding = (found for probe, found in self.by_probe.items() if probe.demand is not Demand.NONE)
        self.findings = [finding for found in binding for finding in found]
        self.findings += [*self._together(), *self._behind_outputs()]
        # These failures come from the settings, so no choice of precision fixes them.
        self.unfit = [*unfit_images(expected), *misread_candidates(expected)]
        for flaw in subject.source.flaws:
            self.unfit.append(Figures(self.findings[0].figures.name, "reading the model", None, None, 0, flaw))
        self.agrees = all(finding.figures.passed for finding in self.findings)

    @property
    def margin_db(self) -> float:
        return min((finding.figures.rank[1] for finding in self.findings), default=math.inf)

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.subject, self.goals.yours.min_snr)

    def judge(self, name: str, probe: Probe) -> Judge:
        if (key := (name, probe.is_yours, probe.is_chat)) not in self._judges:
            self._judges[key] = self.expected.judge(name, self.goals[probe.is_yours], probe.is_yours)
        return self._judges[key]

    def _run(self, batch: list[Probe]) -> None:
        runs = self.subject.run_together([probe.steps for probe in batch], self.runtime)
        for probe, (got, error) in zip(batch, runs, strict=True):
            if error and not self._must_run(probe, error):
                self.notes.append(f"Left out: {probe.label}, for which {error}")
                continue
            outcome = Outcome(self.subject, self.expected, probe, partial(self.judge, probe=probe), got, error)
            if outcome.failed and not error:
                outcome.set_ties_aside(self.replay, self.goals[probe.is_yours], self.runtime)
            outcome.finish(self.goals[probe.is_yours], self.runtime)
            self.by_probe[probe], self.allowances[probe] = outcome.findings, outcome.allowance
            self._chaotic |= outcome.chaotic

    def _must_run(self, probe: Probe, error: Exception) -> bool:
        """Whether it is a fault if the package cannot run the probe. On odd data, such as a bad index, it is not.

        An empty selection is no odd data, and our packages are meant to compute without empty tensors. But only
        the source's own runtime shows that the input is valid: the graph evaluator takes a length of 0 anywhere.
        """
        is_valid = self.expected.reference_for(probe).independent
        if isinstance(error.__cause__, EmptyError) and is_valid and not self.subject.foreign:
            return True
        usual = next(other for other in self.expected.results if other.is_yours == probe.is_yours)
        is_ordinary = probe.demand is Demand.FULL and probe.is_yours == self.first.is_yours
        return is_ordinary or probe.sizes != usual.sizes

    def _excuse_chaos(self) -> None:
        """Drops failures where the source is chaotic. An output that always is must stay within the source's noise."""
        ordinary = (one for probe, found in self.by_probe.items() if probe.demand is Demand.FULL for one in found)
        steady = {one.figures.name for one in ordinary if one not in self._chaotic}
        places: dict[str, dict[str, None]] = {}
        for finding, is_near in self._chaotic.items():
            found, name = self.by_probe[finding.probe], finding.figures.name
            places.setdefault(name, {})[finding.probe.label] = None
            if name in steady:
                found.remove(finding)
            elif is_near:
                excused = replace(finding.figures, problem=None, margin_db=0)
                found[found.index(finding)] = finding._replace(figures=excused)
        for name, labels in places.items():
            where = first_few(list(labels))
            self.notes.append(f"The source's own '{name}' is chaotic on {where}, so a difference there proves nothing.")
        for probe, found in self.by_probe.items():  # An output that is always chaotic is not judged on odd inputs.
            if probe.demand is not Demand.FULL:
                found[:] = [one for one in found if one.figures.name not in places.keys() - steady or one.figures.nans]

    def _together(self) -> Iterator[Finding]:
        for key, judge in self._judges.items():
            own = (one for one in self.findings if (one.figures.name, one.probe.is_yours, one.probe.is_chat) == key)
            ordinary = [one for one in own if one.probe.demand is Demand.FULL and one.figures.snr_db is not None]
            if ordinary and (figures := judge.together()):
                worst = min(ordinary, key=lambda one: one.figures.snr_db or 0)
                yield worst._replace(
                    figures=replace(figures, case=worst.probe.label) if worst.probe.is_chat else figures
                )

    def _behind_outputs(self) -> Iterator[Finding]:
        """An output that stays empty or all zeros, or is only a few decisions, is judged by the tensors before it."""
        blank, first = self.expected.blank_outputs, self.first
        if self.subject.foreign:
            yield from (Finding(first, 1, Figures(n, first.label, None, None, 0, _NOTHING_COMPARED)) for n in blank)
            return
        for name in blank:
            self.notes.append(f"'{name}' stayed empty, all zeros or NaN, so the tensors before it were compared.")
        graph, results = self.subject.source.functions[first.steps[0].function], self.expected.results[first][0]
        failed = {one.figures.name for one in self.findings if not one.figures.passed}
        settled = failed | self.expected.random[first].keys()

        def is_weak_evidence(name: str) -> bool:
            is_few = results[name].dtype.kind in "iub" and results[name].size < _FEW_DECISIONS
            return name in blank or (is_few and not self.replay.all.isdisjoint(walk([graph.outputs[name]])))

        if not (names := [name for name in graph.outputs if name not in settled and is_weak_evidence(name)]):
            return
        decided = set(self.replay.all)
        for node in graph.nodes:  # What follows a decision may differ by a near tie.
            decided |= {node} if any(value.node in decided for value in node.needs) else set()
        readings = trace(self.subject, self.expected.reference_for(first), first.steps[:1], scaled=True)
        nonzero = {value: one for value, one in readings.items() if one.rms and value.node not in decided}
        needed = max(self.goals[first.is_yours].min_snr - ROUGH_SLACK, 0)
        for name in names:
            before = (one for one in span(graph.outputs[name], nonzero)[1] if one.value.dtype.kind in "fc")
            if (worst := min(before, key=lambda one: one.varying_db, default=None)) and worst.varying_db < needed:
                problem = f"'{worst.value.name}', which leads to it, has {worst.varying_db:.1f} dB"
                figures = Figures(name, first.label, None, None, 0, problem, margin_db=worst.varying_db - needed)
                yield Finding(first, 1, figures)
