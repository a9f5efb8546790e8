"""Judging a package's results for one probe. Where they differ, near ties and the source's own noise are set aside."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mil_lower.comparison.arrays import Figures
from mil_lower.comparison.judging import Case, Demand, Goal, Judge, is_mostly_noise, is_within_noise
from mil_lower.samples.probes import Probe
from mil_lower.samples.spool import Spool
from mil_lower.simulator.registry import UndefinedError
from mil_lower.verification.cases import Noises, cases_of, own_noise
from mil_lower.verification.expecting import Expectation, Results
from mil_lower.verification.objects import judge_objects
from mil_lower.verification.subject import Subject
from mil_lower.verification.ties import Replay


class Finding(NamedTuple):
    probe: Probe
    end: int  # How many of the probe's steps had run.
    figures: Figures


class Allowance(enum.Enum):
    """Why a package may differ from the source on a probe."""

    NONE = enum.auto()
    TIES = enum.auto()  # Near ties that could not be replayed move the source's own results.
    ROUNDING = enum.auto()  # So does fp32's rounding.


class Outcome:
    """The findings for one probe. `got` holds the package's results, up to any `error` that stopped it."""

    def __init__(
        self,
        subject: Subject,
        expected: Expectation,
        probe: Probe,
        judge: Callable[[str], Judge],
        got: Results,
        error: UndefinedError | None,
    ) -> None:
        self._subject, self._expected, self._probe, self._judge = subject, expected, probe, judge
        self._got = got
        self._noises: Noises = ()
        # Failures where the source moves so far that they prove nothing, and whether the package is as near as it.
        self.chaotic: dict[Finding, bool] = {}
        self.allowance, self.findings = Allowance.NONE, self._judged()
        if error:
            label, names = probe.steps[len(got)].label, expected.results[probe][len(got)]
            self.findings += [Finding(probe, len(got) + 1, Figures(n, label, None, None, 0, str(error))) for n in names]

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.figures.passed]

    def set_ties_aside(self, replay: Replay, goal: Goal, runtime: str) -> None:
        """Judges a failed run again, with near ties replayed and the source's own noise allowed for."""
        probe, expected, is_simulated = self._probe, self._expected, runtime == "simulator"
        if is_simulated and replay:
            with suppress(UndefinedError):
                self._got = Spool().hold(replay.run(expected.reference_for(probe), probe.steps))
                self.findings = self._judged()
        if not self.failed or probe.demand is Demand.NONE or any(one.figures.nans for one in self.failed):
            return
        loose = replay.loose if is_simulated else replay.all
        noise_until = partial(own_noise, expected, probe, loose, goal)
        # If nothing excuses the first failure, the rest of a long run can be spared.
        if any(noise_until(min(one.end for one in self.failed))):
            self._noises = noise_until(len(probe.steps))
            self.allowance, self.findings = Allowance.TIES if loose else Allowance.ROUNDING, self._judged()
            failed = {(one.end, one.figures.name): one for one in self.failed}
            for end, key, case in () if probe.given and loose else self._cases():
                if (end, key) in failed and case.noise and is_mostly_noise(case):
                    self.chaotic[failed[end, key]] = not loose and is_within_noise(case)

    def finish(self, goal: Goal, runtime: str) -> None:
        """Counts an ordinary probe towards the judgement of all together, and checks a detector's objects."""
        probe, step = self._probe, self._probe.steps[0]
        if probe.demand is not Demand.FULL:
            return
        for _, key, case in self._cases():
            self._judge(key).count(case)
        if self._got and self._subject.signatures[step.function].detector and self.allowance is Allowance.NONE:
            want = self._expected.results[probe][0]
            objects = judge_objects(self._subject, step, self._got[0], want, goal.min_snr, runtime)
            self.findings.append(Finding(probe, 1, objects))

    def _cases(self) -> Iterator[tuple[int, str, Case]]:
        rows = cases_of(self._expected, self._probe, self._got, self._noises, self._subject.foreign)
        for number, row in enumerate(rows, 1):
            yield from ((number * self._probe.stretch, key, case) for key, case in row.items())

    def _judged(self) -> list[Finding]:
        return [Finding(self._probe, end, self._judge(key)(case)) for end, key, case in self._cases()]
