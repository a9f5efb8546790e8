"""Writing a package and running it. Under precision "auto", one that falls short is mended and written again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mil_lower.comparison.judging import USUAL_SNR, Demand, Goal
from mil_lower.comparison.merging import merge_verifications
from mil_lower.comparison.results import Measurement
from mil_lower.conversion.building import build
from mil_lower.conversion.members import Member
from mil_lower.conversion.pipeline import Built, Prepared
from mil_lower.converters.reference import state_key
from mil_lower.graph.core import Node
from mil_lower.graph.function import Graph
from mil_lower.package.reading import SavedPackage, read_package
from mil_lower.precision.halving import peak
from mil_lower.precision.ranges import LARGEST_SUM
from mil_lower.precision.scoring import Scorer
from mil_lower.precision.search import Choice, Search
from mil_lower.samples.probes import STATE_STEPS, Probe
from mil_lower.samples.sizes import is_large
from mil_lower.verification.checking import Check
from mil_lower.verification.expecting import Expectation
from mil_lower.verification.outcomes import Allowance, Finding
from mil_lower.verification.subject import Subject
from mil_lower.verification.verdict import Verdict

_TIGHTER = (0, 0, 4, 12, 24)  # In dB. The later ones are for when the package does worse than its emulation.
_EMULATED = 4  # The worst probes of each run.
_FP16_SHARE = 3  # In dB. A compressed package that misses by more does not miss for fp16's sake.
_GROWTH, _LARGE_STATE = 1.8, 256  # Over the second half of a long run.


class Writer:
    """Fills an empty folder with a package that has been judged. Each of several models is judged by itself."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members

    @cached_property
    def _expectations(self) -> list[Expectation]:
        return [
            Expectation(m.source, m.visible_signatures, m.source.open_reference(), m.given, m.record.aim.compresses)
            for m in self._members
        ]

    def __call__(self, prepared: Prepared, folder: Path) -> Built:
        menders = [Mender(member, prepared, one) for member, one in zip(self._members, self._expectations, strict=True)]
        while True:
            package = _build(prepared, folder, [mender.search.choice for mender in menders])
            if not any([mender.review(package) for mender in menders]):  # noqa: C419
                break
        results = {str(mender.check.subject.record.name): Verdict(mender.check).result() for mender in menders}
        found = merge_verifications(results, len(menders))
        notes = list(dict.fromkeys(note for mender in menders for note in mender.notes))
        measurement = Measurement(found.passed, found.outputs, found.coverage, notes)
        return Built(package, measurement if prepared.precision == "auto" else None, found)


def _build(prepared: Prepared, folder: Path, choices: Sequence[Choice]) -> SavedPackage:
    def keep(node: Node) -> str | None:
        return next(filter(None, (choice.reason(node) for choice in choices)), None)

    graphs = prepared.graphs | {name: graph for choice in choices for name, graph in choice.graphs.items()}
    build(replace(prepared, graphs=graphs), folder, keep)
    return read_package(folder)


class Mender:
    """The precision of one model. The package decides whether it will do, and the emulation where to change it."""

    def __init__(self, member: Member, prepared: Prepared, expected: Expectation) -> None:
        self._member, self._aim, self._expected = member, member.record.aim, expected
        graphs, signatures = {name: prepared.graphs[name] for name in member.source.functions}, member.signatures
        goal = Goal(USUAL_SNR if self._aim.min_snr is None else self._aim.min_snr)
        scorer = Scorer(signatures, lambda name, probe: expected.judge(name, goal, probe.is_yours), goal.min_snr)
        self.search = Search(graphs, prepared.target, scorer)
        self._best: tuple[tuple[bool, float], Choice] | None = None
        self._changes: Iterator[bool] = iter(())
        if prepared.precision == "auto":
            self._changes = self._ever_wider()
            self._prepare([graph for name, graph in prepared.graphs.items() if name not in graphs])

    @property
    def notes(self) -> list[str]:
        scaled = self.search.scaled
        notes = [f"Powers of two keep {scaled:,} values within fp16's range."] if scaled else []
        if self._member.interface.io == "fp16" and any(finding.figures.nans for finding in self.check.findings):
            notes.append("With --io fp16, an output beyond ±65504 is infinite.")
        if not self.check.agrees and self._aim.compresses:
            notes.append("Use more bits or a larger --max-size, calibrate on real --inputs, or state a lower goal.")
        return notes

    def _prepare(self, others: Sequence[Graph]) -> None:
        """Mends what a run would not show: values near an end of fp16's range, and states that keep growing."""
        expected = self._expected
        binding = [probe for probe in expected.results if probe.demand is not Demand.NONE and not probe.repeats]
        probes = [expected.until(probe, len(probe.steps)) if probe.stretch > 1 else probe for probe in binding]
        self.search.keep_named(self._member.source.presets.exact)
        self.search.keep_states_exact({name for probe in binding for name in self._outgrowing(probe)})
        # The package is run on every probe. For a large language model, the longest are not emulated as well.
        is_brief = any(probe.skips and is_large(self._member.graphs[probe.steps[-1].function]) for probe in probes)
        self.search.fit_ranges(probes := [probe for probe in probes if not (is_brief and probe.skips)], others)
        # Compression and random numbers hide what fp16 loses, and rounding could keep a package's loop from ending.
        if self._aim.compresses or expected.random_results or expected.has_loops:
            self.search.widen([probe for probe in probes if not (is_brief and probe.is_chat)])

    def _outgrowing(self, probe: Probe) -> Iterator[str]:
        """A state is stored as it is, so no scale helps one that is too large for fp16, or is on its way there."""
        results, ports = self._expected.results[probe], next(iter(self._expected.signatures.values())).states
        for port in (port for port in ports if np.dtype(port.dtype).kind in "fc"):
            half, last = (
                peak(np.abs(results[n].get(state_key(port.name), np.zeros(1)))) for n in (len(results) // 2, -1)
            )
            if last >= LARGEST_SUM or (probe.stretch > 1 and last > max(_GROWTH * half, _LARGE_STATE)):
                yield port.feature

    def review(self, package: SavedPackage) -> bool:
        """Judges the package. Returns whether the choice has changed, so that it must be written again."""
        member, search = self._member, self.search
        self.check = check = Check(
            Subject(package, member.source, member.record, self._expected.signatures), self._expected
        )
        rank = check.agrees, math.inf if check.agrees else check.margin_db
        if self._best is None or rank > self._best[0] or check.agrees:
            self._best = rank, search.choice
        if not check.unfit and self._short_of_the_aim() and any(self._changes):
            return True
        self._changes = iter(())
        is_best, search.choice = search.choice is self._best[1], self._best[1]
        return not is_best

    def _short_of_the_aim(self) -> list[Finding]:
        """The worst finding of each probe that leaves too little room, and the worst probe first."""
        # Where near ties excuse the package, they may hide what fp16 loses. The emulation sets them all aside.
        tied = {probe for probe, allowance in self.check.allowances.items() if allowance is Allowance.TIES}
        # A decoder's probes are like its real inputs, and fp32 for mere room would take it off the Neural Engine.
        workflow = self._member.source.workflow
        needs_room = not (workflow.generate and not workflow.calls and self.check.agrees)
        findings = [one for one in self.check.findings if (needs_room and one.figures.room < 0) or one.probe in tied]
        found: dict[Probe, Finding] = {}
        for finding in sorted(findings, key=lambda one: one.figures.room):
            found.setdefault(finding.probe, finding)
        return list(found.values())

    def _ever_wider(self) -> Iterator[bool]:
        """Each step puts more in fp32, and yields whether it found any. The next is for a package that still fails."""
        search, probes = self.search, dict[tuple[Probe, int], Probe]()
        for extra in _TIGHTER:
            margin, goals = self.check.margin_db, self.check.goals
            if self._aim.compresses and -math.inf < margin < (0 if goals.yours.is_coarse else -_FP16_SHARE):
                return
            if self._drifts():
                yield search.keep_feedback_exact(products=extra > 0)
            if not self.check.agrees or not probes:
                worst = self._short_of_the_aim()[:_EMULATED]
                probes |= {one[:2]: self._expected.until(one.probe, one.end) for one in worst}
                yield search.widen(list(probes.values()), extra)
            if self.check.agrees:
                return
        for products in (False, True):
            workflow = self._member.source.workflow
            yield search.widen_all(products, states=bool(workflow.stream) or not workflow.memories)
            if self.check.agrees:
                return

    def _drifts(self) -> bool:
        """Whether the package fails only late in a run, so that rounding has added up in a state."""
        failed = [one for one in self.check.findings if not one.figures.passed]
        return bool(failed) and all(
            one.end > STATE_STEPS + 1 or one.figures.name.startswith(state_key("")) for one in failed
        )
