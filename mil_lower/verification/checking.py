"""Running a package on the probes, and judging it. This is the verdict of both `convert` and `verify`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from mil_lower.comparison.arrays import Figures
from mil_lower.comparison.judging import ROUGH_SLACK, Case, Demand, Judge, is_drowned
from mil_lower.comparison.objects import OBJECTS
from mil_lower.comparison.results import Divergence, Verification
from mil_lower.converters.reference import Step, state_key
from mil_lower.graph.core import nested, walk
from mil_lower.package.names import identifier
from mil_lower.progress import progress
from mil_lower.samples.coverage import coverage
from mil_lower.samples.probes import Probe, batches
from mil_lower.samples.spool import Spool
from mil_lower.simulator.registry import UndefinedError
from mil_lower.verification.cases import Noises, cases_of, own_noise
from mil_lower.verification.diagnosis import diagnose, first_fall, states_at_fault
from mil_lower.verification.expecting import Expectation, Results
from mil_lower.verification.goals import goals_of
from mil_lower.verification.objects import judge_objects
from mil_lower.verification.pictures import unfit_images
from mil_lower.verification.subject import Subject, not_its_own
from mil_lower.verification.ties import Replay
from mil_lower.verification.tracing import Trace, span, trace

_NOTHING_COMPARED = "empty, all zeros or NaN in every case, so nothing was compared. Pass --inputs that stir it"


class Finding(NamedTuple):
    probe: Probe
    end: int  # How many of the probe's steps had run.
    figures: Figures


class Check:
    """The figures are computed at once. Tracing costs another run of each side, and waits until it is asked for."""

    def __init__(self, subject: Subject, expected: Expectation, runtime: str = "simulator") -> None:
        self.subject, self.expected, self.runtime, self.goals = subject, expected, runtime, goals_of(subject)
        self.tied: set[Probe] = set()  # Those that pass only for the near ties that could not be replayed.
        self._unsteady: set[Probe] = set()
        self._findings: dict[Probe, list[Finding]] = {}
        self._judges: dict[tuple[str, bool], Judge] = {}
        self._notes: list[str] = []
        self._first = next(probe for probe in expected.results if probe.demand is Demand.FULL)
        chaotic: dict[Probe, list[Finding]] = {}
        for batch in progress(list(batches(expected.results)), "Running the package", "batch"):
            runs = subject.run_together([probe.steps for probe in batch], runtime)
            for probe, (got, error) in zip(batch, runs, strict=True):
                if error and not self._must_run(probe):
                    self._notes.append(f"Left out: {probe.label}, for which {error}")
                elif self._judge_probe(probe, got, error):
                    chaotic[probe] = self._findings.pop(probe)
        if chaotic and any(probe.demand is Demand.FULL for probe in self._findings):
            self._notes += [f"Left out: {probe.label}, on which the source itself is chaotic." for probe in chaotic]
        elif chaotic:
            self._findings |= chaotic
            self._notes.append("The source itself is chaotic on the generated inputs. Pass --inputs.")
        self.findings = [
            one for found in self._findings.values() for one in found if one.probe.demand is not Demand.NONE
        ]
        self.findings += [*self._together(), *self._behind_unstirred()]
        self.unfit = list(unfit_images(expected))  # Faults of the settings, which no precision mends.
        self.agrees = all(finding.figures.passed for finding in self.findings)

    @property
    def margin_db(self) -> float:
        return min((finding.figures.rank[1] for finding in self.findings), default=math.inf)

    def judge(self, name: str, probe: Probe) -> Judge:
        if (key := (name, probe.is_yours)) not in self._judges:
            self._judges[key] = self.expected.judge(name, self.goals[probe.is_yours], probe.is_yours)
        return self._judges[key]

    def _must_run(self, probe: Probe) -> bool:
        """Otherwise it is odd data, such as a length of 0, that the model is not meant for."""
        usual = next(other for other in self.expected.results if other.is_yours == probe.is_yours)
        is_ordinary = probe.demand is Demand.FULL and probe.is_yours == self._first.is_yours
        return is_ordinary or probe.sizes != usual.sizes

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.subject, self.goals.yours.min_snr)

    def _judge_probe(self, probe: Probe, got: Results, error: UndefinedError | None) -> bool:
        """Returns whether it fails only where the source is too chaotic to say what is right."""
        noises: Noises = ()

        def cases() -> Iterator[tuple[int, dict[str, Case]]]:
            rows = cases_of(self.expected, probe, got, noises, self.subject.foreign)
            return ((number * probe.stretch, row) for number, row in enumerate(rows, 1))

        def judged() -> list[Finding]:
            return [
                Finding(probe, end, self.judge(key, probe)(case)) for end, row in cases() for key, case in row.items()
            ]

        def may_be_a_tie() -> bool:
            failed = [one.figures for one in found if not one.figures.passed]
            return bool(failed) and not error and not any(figures.nans for figures in failed)

        found = judged()
        if may_be_a_tie() and self.runtime == "simulator" and self.replay:
            with suppress(UndefinedError):
                got = Spool().hold(self.replay.run(self.expected.reference_for(probe), probe.steps))
                found = judged()
        if may_be_a_tie() and probe.demand is not Demand.NONE:
            loose = self.replay.loose if self.runtime == "simulator" else self.replay.all
            noise_until = partial(own_noise, self.expected, probe, loose, self.goals[probe.is_yours])
            # If nothing excuses the first failure, the rest of a long run can be spared.
            if any(noise_until(min(one.end for one in found if not one.figures.passed))):
                noises = noise_until(len(probe.steps))
                found = judged()
                (self.tied if loose else self._unsteady).add(probe)
        failed = {(one.end, one.figures.name) for one in found if not one.figures.passed}
        is_chaotic = may_be_a_tie() and any(noises) and not probe.given
        for end, row in cases() if probe.demand is Demand.FULL or is_chaotic else ():
            is_chaotic &= all(case.noise and is_drowned(case) for key, case in row.items() if (end, key) in failed)
            for key, case in row.items():
                self.judge(key, probe).count(case)
        step = probe.steps[len(got) if error else 0]
        if error:
            names = self.expected.results[probe][len(got)]
            found += [
                Finding(probe, len(got) + 1, Figures(key, step.label, None, None, 0, str(error))) for key in names
            ]
        elif probe.demand is Demand.FULL and self.subject.signatures[step.function].detector and not any(noises):
            want, goal = self.expected.results[probe][0], self.goals[probe.is_yours]
            found.append(Finding(probe, 1, judge_objects(self.subject, step, got[0], want, goal.min_snr, self.runtime)))
        self._findings[probe] = found
        return bool(is_chaotic)

    def _together(self) -> Iterator[Finding]:
        for (name, is_yours), judge in self._judges.items():
            if figures := judge.together():
                own = (one for one in self.findings if (one.figures.name, one.probe.is_yours) == (name, is_yours))
                ordinary = [one for one in own if one.probe.demand is Demand.FULL and one.figures.snr_db is not None]
                yield min(ordinary, key=lambda one: one.figures.snr_db or 0)._replace(figures=figures)

    def _behind_unstirred(self) -> Iterator[Finding]:
        """An output that stays empty or all zeros is judged by the tensors that lead to it."""
        for name in self.expected.unstirred:
            probe, end, figures = next(one for one in self.findings if one.figures.name == name)
            if self.subject.foreign:
                yield Finding(probe, end, Figures(name, figures.case, None, None, 0, _NOTHING_COMPARED))
                continue
            steps = self.expected.until(probe, end).steps
            output, decided = self.subject.source.functions[steps[-1].function].outputs[name], set(self.replay.all)
            for node in walk([output]):  # What follows a decision may differ by a near tie.
                decided |= {node} if any(value.node in decided for value in node.needs) else set()
            readings = trace(self.subject, self.expected.reference_for(probe), steps, scaled=True)
            stirred = {value: one for value, one in readings.items() if one.rms and value.node not in decided}
            before = (one for one in span(output, stirred)[1] if one.value.dtype.kind in "fc")
            worst = min(before, key=lambda one: one.varying_db, default=None)
            self._notes.append(f"'{name}' stayed empty, all zeros or NaN, so the tensors before it were compared.")
            if worst and (margin := worst.varying_db - max(self.goals[probe.is_yours].min_snr - ROUGH_SLACK, 0)) < 0:
                problem = f"'{worst.value.name}', which leads to it, has {worst.varying_db:.1f} dB"
                yield Finding(probe, end, Figures(name, figures.case, None, None, 0, problem, margin_db=margin))

    @cached_property
    def focus(self) -> Finding:
        """The worst output of the first step that fails, or else of any ordinary step."""
        if (failed := next((one for one in self.findings if not one.figures.passed), None)) is not None:
            found = [one for one in self.findings if one[:2] == failed[:2]]
        else:
            found = [one for one in self.findings if one.probe.demand is Demand.FULL]
        return min(found, key=lambda one: one.figures.rank)

    @cached_property
    def _steps(self) -> Sequence[Step]:
        return self.expected.until(*self.focus[:2]).steps

    @cached_property
    def readings(self) -> Trace:
        return {} if self.subject.foreign else self._trace(self.focus.probe, self._steps)

    def _trace(self, probe: Probe, steps: Sequence[Step]) -> Trace:
        return trace(self.subject, self.expected.reference_for(probe), steps)

    def check_same_model(self) -> None:
        """Two models can have the same inputs and outputs. The names of the package's ops tell them apart."""
        if self.subject.foreign or all(one.figures.passed for one in self._findings.get(self._first, ())):
            return
        name = self._steps[-1].function
        graph, signature = self.subject.source.functions[name], self.subject.signatures[name]
        ours = {identifier(node.origin.name) for node in nested(graph.nodes) if node.origin}
        ports = {identifier(port.name) for port in (*signature.inputs, *signature.outputs, *signature.states)}
        ops = self.subject.function(name).ops
        theirs = {op.source for op in ops if not op.is_constant and op.source != op.type} - ports
        if len(strange := sorted(theirs - ours)) > len(theirs) / 2:
            raise not_its_own(self.subject.package, f"its ops come from nodes that the model lacks, as '{strange[0]}'")

    def result(self) -> Verification:
        notes, goal = [*self.expected.notes, *self._notes], self.goals[self._first.is_yours]
        if self.runtime != "simulator" and any(signature.detector for signature in self.subject.signatures.values()):
            notes.append(f"Core ML shows only the {OBJECTS}, so the candidates before them are the simulator's.")
        if "replay" in vars(self) and self.replay.flips:
            node, share = max(self.replay.flips.items(), key=lambda pair: pair[1])
            notes.append(
                f"Near a tie, up to {share:.2%} of the results of {node.origin} fell the other way. "
                "The figures are for the source's decisions there."
            )
        if self.tied:
            notes.append("Near ties move the source's own results, and the package was allowed about as much.")
        for probe in (probe for probe in self._findings if probe in self._unsteady):
            notes.append(f"On {probe.label} the source magnifies its own rounding, and the package may do as much.")
        if any(probe.skips for probe in self._findings):
            notes.append("The end of the context was judged against the graph evaluator, on a cache of repeated rows.")
        # A failure if there is one. Otherwise the worst of the ordinary cases, and of those the user's.
        ranked = sorted(
            self.findings,
            key=lambda one: (one.figures.passed, -one.probe.demand, not one.probe.given, one.figures.rank),
        )
        outputs = dict.fromkeys((one.figures.name for one in self.findings), ranked[0].figures)
        outputs |= {one.figures.name: one.figures for one in reversed(ranked)} | {one.name: one for one in self.unfit}
        kinds = [self.judge(name, self._first).kind for name in outputs]
        kind = min(kinds, key=lambda kind: (kind != "tokens", kind != "embedding"))
        held = {probe: all(one.figures.passed for one in found) for probe, found in self._findings.items()}
        return Verification(
            passed=self.agrees and not self.unfit,
            min_snr=goal.min_snr,
            reference=self.expected.reference.name,
            runtime=self.runtime,
            cases=[label for probe in held if probe.demand is not Demand.NONE for label in self._labels(probe)],
            outputs=outputs,
            first_bad_node=None if self.agrees else self._divergence(notes),
            notes=notes,
            coverage=coverage(held, self.subject.signatures),
            unstirred=self.expected.unstirred,
            compute_units=self.subject.compute_units,
            max_kl=goal.max_kl,
            goal=goal.describe(kind),
        )

    def _labels(self, probe: Probe) -> list[str]:
        if probe.stretch > 1:
            return [f"{probe.label}, {len(probe.steps):,} steps"]
        return [step.label for step in probe.steps]

    def _divergence(self, notes: list[str]) -> Divergence | None:
        if self.subject.foreign:
            notes.append("Another tool made this package, so its tensors cannot be traced to the model's nodes.")
            return None
        if self.runtime != "simulator" and Check(self.subject, self.expected).agrees:
            notes.append("The same program agrees in the simulator, so the difference arises in Core ML on this Mac.")
            return None
        name, min_snr = self._steps[-1].function, self.goals[self.focus.probe.is_yours].min_snr
        graph = self.subject.source.functions[name]
        results = graph.outputs | {state_key(name): value for name, value in graph.updates.items()}
        if (failed := results.get(self.focus.figures.name)) is None:
            return None
        if (fall := first_fall(self.readings, failed, min_snr)) is None:
            return None
        inherited = (self._in_writer(state, min_snr) for state in states_at_fault(graph, self.readings, fall))
        return next(filter(None, inherited), None) or diagnose(self.subject, name, self.readings, fall)

    def _in_writer(self, state: str, min_snr: float) -> Divergence | None:
        """Where the last step that wrote a state goes wrong, as an encoder does for its decoder."""
        for count, step in reversed(list(enumerate(self._steps, 1))):
            if (update := self.subject.source.functions[step.function].updates.get(state)) is not None:
                readings = self._trace(self.focus.probe, self._steps[:count])
                worst = min(span(update, readings)[1], key=lambda reading: reading.snr_db, default=None)
                fall = first_fall(readings, worst.value, min_snr) if worst else None
                return diagnose(self.subject, step.function, readings, fall) if fall else None
        return None
