"""Naming the node at which a package leaves its source, and the likely cause."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mil_lower.comparison.results import Divergence
from mil_lower.graph import ops as graph_ops
from mil_lower.graph.constants import known
from mil_lower.graph.core import Node, Origin, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.traits import Role
from mil_lower.graph.types import Array
from mil_lower.package.program import Function, Op
from mil_lower.precision.halving import LARGEST, SMALLEST_NORMAL
from mil_lower.simulator.constants import Constants
from mil_lower.verification.subject import Subject
from mil_lower.verification.tracing import Reading, Trace, span

_CLEAN, _SUSPECT, _STEP = 25, 10, 12  # In dB: two levels above the goal, and the least drop to blame on one node.
_ROUNDED = 55  # In dB: an ordinary fp16 op does better than this.
_ADVICE = "Convert with --precision auto and --inputs."


class Drop(NamedTuple):
    reading: Reading
    is_sharp: bool


def first_drop(readings: Trace, failed: Value, min_snr: float) -> Drop | None:
    """Follows the worst operands back from `failed`, and picks the first sharp drop in SNR on that path."""
    if failed not in readings:
        failed = next((value for value, reading in readings.items() if reading.snr_db < min_snr), failed)
    path = [readings[failed]] if failed in readings else []
    while path and (before := span(path[0].value, readings)[1]):
        path.insert(0, min(before, key=lambda reading: (reading.snr_db, reading.value.serial)))
    levels = [min(reading.snr_db, min_snr + _CLEAN) for reading in path]
    drops = [earlier - level for earlier, level in zip([min_snr + _CLEAN, *levels], levels, strict=False)]
    sharp = [p for p, drop in zip(path, drops, strict=True) if drop >= _STEP and p.snr_db < min_snr + _SUSPECT]
    gradual = [reading for reading in path if reading.snr_db < min_snr]
    if not path:
        return None
    sharp = [reading for reading in sharp if not (reading.half and reading.snr_db > _ROUNDED)]
    return Drop((sharp or gradual or path[-1:])[0], bool(sharp))


def states_at_fault(graph: Graph, readings: Trace, drop: Drop) -> list[str]:
    """The states that the drop may come straight from, of those that the graph only reads."""
    read = {value for node in span(drop.reading.value, readings)[0] for value in node.needs}
    return [name for name, value in graph.states.items() if value in read and name not in graph.updates]


def diagnose(subject: Subject, function: str, readings: Trace, drop: Drop) -> Divergence:
    reading, sharp = drop
    nodes, before = span(reading.value, readings)
    ops = _ops_behind(subject.function(function), reading.variable, {other.variable for other in before})
    nodes = [node for node in nodes if node.origin] or nodes
    main = next((node for node in reversed(nodes) if node.has(Role.CONTRACTS)), None)
    main = main or next((node for node in reversed(nodes) if not node.op.moves), nodes[-1])
    half = reading.half or any(value.dtype == "fp16" for op in ops for value in op.outputs)
    if changed := _changed_weight(subject, nodes, ops):
        main, cause = changed, "weights"
        detail = "The package holds other numbers than the model for a constant of this node. Convert it again."
    elif half and (found := _fault_of_fp16(reading, nodes, before)):
        cause, detail = found
    elif subject.record.aim.compresses and (not sharp or any(op.type.startswith("constexpr") for op in ops)):
        cause = "compression"
        stored = subject.record.aim.weights or "compressed"
        detail = f"The weights are {stored}. Use more bits, or leave this layer uncompressed."
    elif not sharp or (half and reading.snr_db > _ROUNDED):
        cause, detail = "rounding", f"Small errors add up from about here. {_ADVICE if half else ''}".strip()
    else:
        cause, detail = "computation", "Its operands agree with the reference much better than its result."
        if reading.value.dtype.kind not in "fc":
            detail += " It makes a decision, and a tie or a near tie may go either way; if there is none,"
        else:
            detail += " If --precision fp32 mends that, the op magnifies rounding; if not," if half else " Most likely"
        detail += " it was lowered wrongly: please report it."
    origin = main.origin or Origin(main.op.name, reading.value.name or "")
    others = dict.fromkeys(str(node.origin) for node in nodes if node.origin and node.origin != origin)
    return Divergence(origin.name, origin.op_type, cause, detail, reading.snr_db, list(others))


def _fault_of_fp16(reading: Reading, nodes: Sequence[Node], before: Sequence[Reading]) -> tuple[str, str] | None:
    steep = any(node.has(Role.STEEP | Role.NORMALIZES) or node.op is graph_ops.divide for node in nodes)
    sums = any(node.has(Role.ADDS | Role.SUMS | Role.CONTRACTS) and not node.has(Role.PICKS) for node in nodes)
    if reading.value.dtype.kind not in "fc":
        return "rounding", f"Rounding to fp16 changes this decision. {_ADVICE}"
    if steep and any(other.half and other.flushed for other in before):
        return "underflow", f"An operand has values under 1e-06, which fp16 rounds to zero or to a few bits. {_ADVICE}"
    if reading.nans:
        reach = f"Its result reaches {reading.peak:.3g}" if reading.peak > LARGEST else "A value in it grows too large"
        return "overflow", f"{reach}, and fp16 ends at 65504. {_ADVICE}"
    if 0 < reading.rms < SMALLEST_NORMAL / 4:
        return "underflow", f"Its result is around {reading.rms:.3g}, and fp16 loses bits below 6.1e-05. {_ADVICE}"
    largest = max((other.rms for other in before if other.value.dtype.kind == "f"), default=0)
    if sums and largest > 10 * reading.rms:
        return (
            "cancellation",
            f"Terms around {largest:.3g} cancel to {reading.rms:.3g}, which leaves few bits. {_ADVICE}",
        )
    return None


def _ops_behind(function: Function, variable: str, stops: set[str]) -> list[Op]:
    makers = {value.name: op for op in function.body.ops for value in op.outputs}
    found: dict[Op, None] = {}
    stack = [variable]
    while stack:
        if (name := stack.pop()) not in stops and (op := makers.get(name)) and op not in found:
            inside = [inner for block in op.blocks for inner in block.walk()]
            found |= dict.fromkeys([op, *inside])
            stack += [value.name for each in (op, *inside) for value in each.operands()]
    return list(found)


def _changed_weight(subject: Subject, nodes: Sequence[Node], ops: Sequence[Op]) -> Node | None:
    """The node with a constant that the package lacks, if the package has one of that size that the model lacks.

    Numbers are compared in sorted order, so layout does not matter.
    """
    theirs, wanted = [], set(ops)
    for part in subject.package.each:
        constants = Constants(part)
        values = [value for op in part.program.ops() if op in wanted for value in op.outputs]
        literals = [value.literal for value in values if value.literal and value.dtype in ("fp16", "fp32")]
        theirs += [np.sort(np.asarray(constants.decode(literal), np.float32), None) for literal in literals]
    ours = [(node, np.sort(array, None)) for node in nested(nodes) for array in _weights(node)]
    strays = [array for array in theirs if not any(_is_rounded(array, own) for _, own in ours)]
    lacking = [(node, own) for node, own in ours if not any(_is_rounded(array, own) for array in theirs)]
    return next((node for node, own in lacking if any(array.size == own.size for array in strays)), None)


def _weights(node: Node) -> Iterator[Array]:
    for value in node.operands:
        if value.dtype.kind == "f" and (array := known(value)) is not None and (np.abs(array) < 6e4).all():
            yield array.astype(np.float32)


def _is_rounded(stored: Array, own: Array) -> bool:
    """Both are sorted. The package may hold the numbers times a power of two."""
    if stored.size != own.size:
        return False
    ours, theirs = (float(np.abs(array).max(initial=0)) for array in (own, stored))
    factor = 2.0 ** round(math.log2(theirs / ours)) if ours and 0 < theirs < math.inf else 1
    return bool(np.allclose(stored, own * factor, rtol=2**-10, atol=2**-24))
