"""How far an emulation in fp16 is from the same graph in fp32."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from mil_lower.comparison.judging import GENERATED_SPARE, ROUGH_SLACK, Case, Demand, Judge
from mil_lower.graph.core import Node, Value
from mil_lower.graph.function import Graph
from mil_lower.package.manifest import Signature
from mil_lower.package.packing import unpack_outputs
from mil_lower.precision.emulation import Emulation
from mil_lower.precision.plan import floats
from mil_lower.samples.probes import Probe

Margins: TypeAlias = dict[str | Node, float]  # In dB, for each output by feature, and each node that decides.


@dataclass
class Scorer:
    signatures: Mapping[str, Signature]
    judge: Callable[[str, Probe], Judge]
    min_snr: float

    def margins(self, emulation: Emulation) -> Margins:
        probe, found = emulation.probe, Margins()
        for step, rounded, exact in zip(probe.steps, emulation.rounded, emulation.exact, strict=False):
            signature = replace(self.signatures[step.function], classifier=None)
            with np.errstate(over="ignore"):
                halved = {
                    port.feature: rounded[port.feature].astype(np.float16) for port in signature.outputs if port.half
                }
                got, want = unpack_outputs(signature, rounded | halved), unpack_outputs(signature, exact)
            for port in signature.outputs:
                case = Case(step.label, got[port.name], want[port.name], probe.demand)
                found[port.feature] = min(self.judge(port.name, probe)(case).room, found.get(port.feature, math.inf))
        if probe.demand is Demand.FINITE:
            return found
        spare = 0 if probe.is_yours else GENERATED_SPARE
        needed = self.min_snr + (spare if probe.demand is Demand.FULL else -ROUGH_SLACK)
        return found | {node: snr - needed for node, snr in emulation.flips.items()}


def blamed(graph: Graph, errors: Mapping[str | Node, float]) -> dict[Value, float]:
    """The `errors` by value of `graph`: an output's goes to that output, and a decision's to its operands."""
    found = {graph.outputs[key]: e for key, e in errors.items() if isinstance(key, str) and key in graph.outputs}
    return found | {v: e for key, e in errors.items() if isinstance(key, Node) for v in floats(key.operands)}
