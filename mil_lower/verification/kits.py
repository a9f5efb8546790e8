"""The cases of a kit: a check's ordinary probes under the package's own names, with the judges that it used."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mil_lower.comparison.judging import Demand
from mil_lower.device.kit import Case
from mil_lower.graph.errors import UnsupportedError
from mil_lower.package.packing import pack
from mil_lower.verification.cases import own_noise
from mil_lower.verification.checking import Check
from mil_lower.verification.objects import object_case


def kit_cases(check: Check) -> Iterator[Case]:
    """Long runs and those that skip part of a context are left out. So are random outputs, and empty ones' padding."""
    subject, expected, decisions = check.subject, check.expected, check.replay.all
    for probe in dict.fromkeys(one.probe for one in check.findings if one.probe.demand is Demand.FULL):
        is_clip = (stream := subject.record.workflow.stream) and probe.stretch == len(probe.steps)
        if (probe.stretch > 1 and not is_clip) or probe.skips:
            continue
        # A device may decide near ties otherwise than the simulator did.
        is_noisy = not is_clip and (decisions or any(known is probe for known, *_ in expected.noises))
        noises = (
            own_noise(expected, probe, decisions, check.goals[probe.is_yours], len(probe.steps)) if is_noisy else ()
        )
        calls = zip(subject.recording(probe.steps), expected.results[probe], strict=True)
        for number, ((step, written), results) in enumerate(calls):
            if stream and step.after_end and not stream.padding:  # What it gives after the end means nothing.
                break
            if any(array.any() for array in step.state.values()):
                raise UnsupportedError(f"a kit starts from zeroed state: leave {list(step.state)} out of the inputs")
            if subject.signatures[step.function].detector:
                yield object_case(subject, step, results)
                continue
            wanted: dict[str, Any] = {
                **written
            }  # The next case passes the simulator's, so these stand in for their effect.
            judges = {name: check.judge(name, probe) for name in written}
            allowed: dict[str, float] = {}
            for port in subject.signatures[step.function].outputs:
                if port.name in expected.random[probe]:
                    continue
                array, judge = results[port.name], replace(check.judge(port.name, probe), name=port.feature)
                if noises and port.name in noises[number]:
                    allowed[port.feature] = noises[number][port.name]
                if allowed.get(port.feature) != math.inf or not array.size:  # Else near ties change its length.
                    wanted |= {feature: [array.shape[int(axis)]] for axis, feature in port.counts.items()}
                if port.image:
                    wanted[port.feature] = port.image.picture(port.image.nearest_planes(array))
                    judges[port.feature] = replace(judge, usual=0)
                elif array.size:
                    wanted[port.feature], judges[port.feature] = pack(replace(port, half=False), array), judge
            function = subject.function_name(step.function)
            yield Case(
                subject.packed(step),
                wanted,
                function,
                step.continues and any(one.state for one in subject.package.program.descriptions.values()),
                step.label,
                judges=judges,
                noises=allowed,
            )
