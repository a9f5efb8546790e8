"""Checking the objects that a detector's whole pipeline returns against the reference's candidates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from mil_lower.comparison.arrays import Figures
from mil_lower.comparison.judging import Demand
from mil_lower.comparison.objects import compare_objects
from mil_lower.converters.reference import Step
from mil_lower.device.kit import Case
from mil_lower.graph.types import Array
from mil_lower.package.candidates import BOXES, SCORES, misreadings
from mil_lower.package.stages import CONFIDENCE, CONFIDENCE_THRESHOLD, COORDINATES, THRESHOLDS
from mil_lower.simulator.stages import run_later_stages
from mil_lower.verification.expecting import Expectation
from mil_lower.verification.subject import Subject


def misread_candidates(expected: Expectation) -> Iterator[Figures]:
    """A failure if a detector's outputs were misread."""
    probe = next(probe for probe in expected.results if probe.demand is Demand.FULL)
    if detector := expected.signatures[probe.steps[0].function].detector:
        for name, problem in misreadings(detector, expected.results[probe][0]).items():
            yield Figures(name, probe.label, None, None, 0, problem)


def object_case(subject: Subject, step: Step, want: Mapping[str, Array]) -> Case:
    """A detector's case for the kit. If the model finds nothing, the threshold is lowered so that it does."""
    detector = subject.signatures[step.function].detector
    assert detector is not None
    best = float(np.nan_to_num(want[SCORES]).max())
    lowered = {CONFIDENCE_THRESHOLD: best / 2} if 0 < best < THRESHOLDS[CONFIDENCE_THRESHOLD] else {}
    candidates = {CONFIDENCE: want[SCORES][:, : detector.classes], COORDINATES: want[BOXES]}
    return Case(subject.packed(step) | lowered, candidates, name=step.label, thresholds=THRESHOLDS | lowered)


def judge_objects(
    subject: Subject, step: Step, got: Mapping[str, Array], want: Mapping[str, Array], min_snr: float, runtime: str
) -> Figures:
    """Compares the objects after suppression. The simulator starts from the program's candidates, in `got`."""
    case = object_case(subject, step, want)
    if runtime == "simulator":
        outputs = run_later_stages(subject.package, {**case.inputs, **got})
    else:
        outputs = subject.engine(runtime, step.function).predict(case.inputs)
    return compare_objects(step.label, outputs, case.expected, case.thresholds, min_snr)
