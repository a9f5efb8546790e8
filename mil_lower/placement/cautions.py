"""What may keep a package off the Neural Engine, or slow it there, although its ops are eligible."""

from __future__ import annotations

from collections.abc import Iterator

from mil_lower.checks.findings import Finding, in_rule_order
from mil_lower.checks.interface import size_ranges
from mil_lower.checks.loading import TWO_GIB
from mil_lower.package.program import Function, Op, Program
from mil_lower.placement.eligibility import PRODUCTS

_MOST_BYTES_ON_IOS, _MOST_BYTES_ON_MACOS = 10**9, 2 * 10**9
_LONGEST_AXIS_ON_OLDER_CHIPS = 16384
_ROW_BYTES = 64  # The Neural Engine pads a tensor's last axis to this (rule C3).
# Our own thresholds: padding is reported if it makes a tensor at least eight times larger, and at least 16 MiB.
_PADDING_FACTOR, _PADDED_BYTES = 8, 2**24


def find_cautions(program: Program, weight_bytes: int = 0) -> list[Finding]:
    """At most one finding per rule and source node. `weight_bytes` is the size of the weight files."""
    findings = layout_cautions(program, weight_bytes)
    if weight_bytes > TWO_GIB and _has_products(program):
        findings.append(Finding("A14", "the Neural Engine is likely to reject a weight file of over 2 GiB"))
    for function in program.functions.values():
        findings += _ranges(function)
        for op in function.ops:
            findings += _awkward_shapes(op)
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.rule, finding.source or finding.message), finding)
    return in_rule_order(first.values())


def layout_cautions(program: Program, weight_bytes: int) -> list[Finding]:
    """The sizes and the arrangements of state that are reported to fail on the Neural Engine."""
    findings = []
    if weight_bytes > _MOST_BYTES_ON_IOS and _has_products(program):
        where = "iOS and macOS" if weight_bytes > _MOST_BYTES_ON_MACOS else "iOS, and may on macOS"
        message = f"a package of {weight_bytes / 1e9:.2f} GB is likely to leave the Neural Engine on {where}"
        findings.append(Finding("N20", f"{message}; convert it with a smaller --part-size, or with --weights"))
    stateful = {name: described.state for name, described in program.descriptions.items() if described.state}
    for name, states in stateful.items():
        shapes = {state.name: list(state.type.stateType.arrayType.shape) for state in states}
        for state, shape in shapes.items():
            if shape and shape[-1] % 32:
                message = f"a state of {shape}, whose last dim is no multiple of 32, may fail on the Neural Engine"
                findings.append(Finding("C8", message, state))
        if len(states) == 1:
            continue
        if len(states) > 2 and any(op.type == "slice_update" for op in getattr(program.functions.get(name), "ops", ())):
            findings.append(Finding("C8", f"{len(states)} states with slice_update may fail on the Neural Engine"))
        if len(set(map(tuple, shapes.values()))) > 1:
            findings.append(Finding("N28", "states of unequal shapes are reported to fail on the Neural Engine"))
        if len(stateful) > 1:
            message = "functions that share more than one state are reported not to load on an iPhone's Neural Engine"
            findings.append(Finding("C11", message))
    return list(dict.fromkeys(findings))


def _has_products(program: Program) -> bool:
    """A part that only looks up tokens in their table runs on the CPU, whatever its size."""
    return any(op.type in PRODUCTS for op in program.ops())


def _ranges(function: Function) -> Iterator[Finding]:
    for feature in function.description.input:
        if any(lower != upper for lower, upper in size_ranges(feature)):
            message = "with a range of shapes the model may run off the Neural Engine; enumerated shapes qualify"
            yield Finding("C2", message, feature.name)


def _awkward_shapes(op: Op) -> Iterator[Finding]:
    if op.is_constant or op.type in ("cast", "identity"):
        return
    for value in op.outputs:
        if value.dtype != "fp16":
            continue
        if any(dim is not None and dim > _LONGEST_AXIS_ON_OLDER_CHIPS for dim in value.shape):
            message = f"{op.type} makes {value}; older chips may refuse a dim over {_LONGEST_AXIS_ON_OLDER_CHIPS:,}"
            yield Finding("C6", message, op.source)
        if value.shape and (last := value.shape[-1]):
            factor = _ROW_BYTES // (2 * last)
            if factor >= _PADDING_FACTOR and factor * value.nbytes >= _PADDED_BYTES:
                message = f"{op.type} makes {value}, which the Neural Engine is likely to pad {factor}-fold"
                yield Finding("C3", f"{message}; put a long axis last", op.source)
