"""The compute units that a package is loaded with, unless the user names others."""

from __future__ import annotations

from collections.abc import Sequence

from mil_lower.package.reading import SavedPackage
from mil_lower.placement.cautions import layout_cautions
from mil_lower.placement.plan import Plan, plan_program

_MOSTLY = 0.9


def default_compute_units(package: SavedPackage, plans: Sequence[Plan] = ()) -> str:
    """With the GPU allowed, Core ML may prefer it, so a language model that suits the Neural Engine is denied it."""
    cautions = [caution for part in package.each for caution in layout_cautions(part.program, part.weight_bytes)]
    if any(caution.rule != "N20" for caution in cautions):
        return "CPU_AND_GPU"
    if cautions or not package.manifest or not all(record.workflow.generate for record in package.manifest.models):
        return "ALL"
    plans = plans or plan_program(package.program)
    suits = min(p.eligible_share for p in plans) >= _MOSTLY and max(p.engine_share for p in plans) >= _MOSTLY
    return "CPU_AND_NE" if suits else "ALL"
