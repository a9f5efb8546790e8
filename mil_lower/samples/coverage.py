"""What a set of probes showed of a model, and so what it did not."""

from __future__ import annotations

from collections.abc import Mapping

from mil_lower.comparison.judging import Demand
from mil_lower.comparison.results import Coverage
from mil_lower.package.manifest import Signature
from mil_lower.samples.probes import Probe


def coverage(held: Mapping[Probe, bool], signatures: Mapping[str, Signature]) -> Coverage:
    """`held` says for each probe that was run whether its outputs passed."""
    binding = [probe for probe in held if probe.demand is not Demand.NONE]
    ranges = {name: sizes for signature in signatures.values() for name, sizes in signature.dims.items()}
    sizes = {name: sorted({probe.sizes[name] for probe in binding if name in probe.sizes}) for name in ranges}
    too_loud = [probe.magnitude for probe in held if probe.demand is Demand.NONE and not held[probe]]
    failed = min((magnitude for magnitude in too_loud if magnitude), default=None)
    passed = [probe.magnitude for probe in held if held[probe] and probe.magnitude]
    return Coverage(
        "yours" if any(probe.given for probe in held) else "generated",
        list(dict.fromkeys(probe.label.partition(",")[0] for probe in binding if not probe.is_yours)),
        sizes,
        ranges,
        max((magnitude for magnitude in passed if failed is None or magnitude < failed), default=None),
        failed,
    )
