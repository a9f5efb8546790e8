"""What a package has to reach: the goal that the user stated, or else the one that suits its weights."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mil_lower.comparison.judging import USUAL_SNR, Goal
from mil_lower.compression.record import Compression
from mil_lower.compression.schemes import SCHEMES
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError
from mil_lower.package.manifest import Manifest
from mil_lower.package.options import Options
from mil_lower.verification.subject import Subject

# By the fewest bits that a weight has. An ordinary model meets these, and a ruined one does not.
_COARSE = {8: Goal(12, 0.02, True), 6: Goal(9, 0.15, True), 4: Goal(6, 0.5, True)}


class Goals(NamedTuple):
    generated: Goal
    yours: Goal


def check_goal(source: Source, options: Options) -> None:
    if options.max_kl is not None and not (source.decoder or source.encoder_decoder):
        raise InvalidError("--max-kl is for language models: give this model's goal as --min-snr")


def goals_of(subject: Subject) -> Goals:
    options, bits = subject.options, _fewest_bits(subject)

    def coarse(bits: int) -> Goal:
        return _COARSE[bits] if subject.source.decoder or subject.source.encoder_decoder else _without_kl(bits)

    if options.min_snr is not None:
        goal = Goal(float(options.min_snr), options.max_kl)
    elif options.max_kl is not None:
        goal = replace(_COARSE[4], max_kl=options.max_kl)
    else:
        goal = coarse(bits) if bits else Goal(USUAL_SNR)
    # Codes that are fitted to the user's data do worse on other data. There they only must not ruin the model.
    return Goals(coarse(4) if bits and options.calibrated else goal, goal)


def _without_kl(bits: int) -> Goal:
    return replace(_COARSE[bits], max_kl=None)


def _fewest_bits(subject: Subject) -> int | None:
    """None if no weight is compressed at the user's wish."""
    is_coded = subject.options.compresses and any(
        op.type.startswith("constexpr") for op in subject.package.program.ops()
    )
    manifest = Manifest.of(subject.package.spec) if is_coded else None
    layers = Compression.from_json(manifest.compression).layers if manifest and manifest.compression else []
    formats = {subject.options.weights, *(layer.format for layer in layers)} if is_coded else set()
    return min((scheme.bits for name, scheme in SCHEMES.items() if name in formats), default=None)
