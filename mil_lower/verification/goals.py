"""What a package has to reach: the goal that the user stated, or else the one that suits its weights."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mil_lower.comparison.judging import USUAL_SNR, Goal
from mil_lower.compression.record import Compression
from mil_lower.compression.schemes import SCHEMES
from mil_lower.graph.errors import InvalidError
from mil_lower.package.records import Aim
from mil_lower.verification.subject import Subject
from mil_lower.workflow.data import Workflow

# By the fewest bits that a weight has. An ordinary model meets these, and a ruined one does not.
_COARSE = {8: Goal(12, 0.02, True), 6: Goal(9, 0.15, True), 4: Goal(6, 0.5, True)}


class Goals(NamedTuple):
    generated: Goal
    yours: Goal


def check_goal(workflow: Workflow, aim: Aim) -> None:
    if aim.max_kl is not None and not workflow.generate:
        raise InvalidError("--max-kl is for language models: give this model's goal as --min-snr")


def goals_of(subject: Subject) -> Goals:
    aim, bits = subject.record.aim, _fewest_bits(subject)

    def coarse(bits: int) -> Goal:
        return _COARSE[bits] if subject.record.workflow.generate else replace(_COARSE[bits], max_kl=None)

    if aim.min_snr is not None:
        goal = Goal(float(aim.min_snr), aim.max_kl)
    elif aim.max_kl is not None:
        goal = replace(_COARSE[4], max_kl=aim.max_kl)
    else:
        goal = coarse(bits) if bits else Goal(USUAL_SNR)
    # Codes that are fitted to the user's data do worse on other data. There they only must not ruin the model.
    return Goals(coarse(4) if bits and aim.calibrated else goal, goal)


def _fewest_bits(subject: Subject) -> int | None:
    """None if no weight is compressed at the user's wish."""
    is_coded = subject.record.aim.compresses and any(
        op.type.startswith("constexpr") for op in subject.package.program.ops()
    )
    layers = found.layers if is_coded and (found := Compression.of(subject.package)) else []
    formats = {subject.record.aim.weights, *(layer.format for layer in layers)} if is_coded else set()
    return min((scheme.bits for name, scheme in SCHEMES.items() if name in formats), default=None)
