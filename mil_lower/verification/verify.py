"""`mil_lower.verify`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mil_lower.comparison.merging import merge_verifications
from mil_lower.comparison.results import Verification
from mil_lower.converters.reference import Reference
from mil_lower.converters.several import share_of
from mil_lower.device.kit import check_kit_folder, write_kit
from mil_lower.graph.errors import InvalidError, about
from mil_lower.package.reading import read_package
from mil_lower.package.records import Aim
from mil_lower.process import tuned_for_graphs
from mil_lower.runtime.model import choose_compute_units, choose_runtime
from mil_lower.samples.given import read_given
from mil_lower.verification.checking import Check
from mil_lower.verification.expecting import Expectation
from mil_lower.verification.goals import check_goal
from mil_lower.verification.kits import kit_cases
from mil_lower.verification.pairing import pair
from mil_lower.verification.report import check_report_file, write_report
from mil_lower.verification.subject import Subject
from mil_lower.verification.verdict import Verdict

_UNREPAIRED = "The package computes the model as it is written. Converting it again would repair faults in that."


@tuned_for_graphs()
def verify(
    model: Any,
    package: str | os.PathLike[str],
    *,
    inputs: Any = None,
    min_snr: float | None = None,
    max_kl: float | None = None,
    runtime: str = "auto",
    compute_units: str | None = None,
    report: str | os.PathLike[str] | None = None,
    kit: str | os.PathLike[str] | None = None,
) -> Verification:
    """Compare a saved package with the model that it came from. docs/reference.md describes the result."""
    stated = Aim(min_snr, max_kl)
    runtime = choose_runtime(runtime)
    saved = read_package(package)
    saved.check_weights()
    compute_units = choose_compute_units(saved, runtime, compute_units)
    if report is not None:
        check_report_file(Path(report), saved)
    if kit is not None:
        check_kit_folder(kit)
    verdicts, results = [], {}
    if isinstance(model, Mapping) and not model:
        raise InvalidError("the mapping of models is empty")
    for name, one in model.items() if isinstance(model, Mapping) else [(None, model)]:
        given = inputs if name is None else share_of(inputs, name, saved.program.descriptions)
        with about(name), about(one):
            subject = replace(pair(one, saved, given, name), compute_units=compute_units)
        if stated.is_stated:
            aim = subject.record.aim
            aim = replace(aim, min_snr=min_snr, max_kl=max_kl, calibrated=aim.calibrated and given is not None)
            subject.record = replace(subject.record, aim=aim)
        verdicts.append(verdict := Verdict(_check(subject, given, runtime)))
        with about(one):
            verdict.check_same_model()
        results[str(name)] = verdict.result()
    result = merge_verifications(results, len(saved.program.descriptions) if isinstance(model, Mapping) else 1)
    if report is not None:
        write_report(Path(report), result, min(verdicts, key=lambda verdict: verdict.focus.figures.rank))
    if kit is not None:
        write_kit(kit, saved, [case for one in verdicts for case in kit_cases(one.check)], min_snr=result.min_snr)
    return result


def _check(subject: Subject, inputs: Any, runtime: str) -> Check:
    source, signatures, aim = subject.source, subject.signatures, subject.record.aim
    check_goal(source.workflow, aim)
    given = read_given(inputs, source, signatures, subject.record.reading.fix)

    def against(reference: Reference) -> Check:
        return Check(subject, Expectation(source, signatures, reference, given, aim.compresses), runtime)

    check, manifest = against(source.open_reference()), subject.package.manifest
    # A package that records no repair may compute the model as it is written.
    open_unrepaired = None if check.agrees or (manifest and manifest.repairs) else source.open_unrepaired_reference
    if open_unrepaired and (unrepaired := against(open_unrepaired())).agrees:
        unrepaired.expected.notes.append(_UNREPAIRED)
        return unrepaired
    return check
