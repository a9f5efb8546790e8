"""Ordering a function's ops so that it changes compute unit as seldom as its dependencies allow (rules N1, N21)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mil_lower.apple import Var, internals, types
from mil_lower.placement.eligibility import CPU_ONLY

_WIDE = (types.fp32, types.int32)
_WRITES = ("slice_update", "coreml_update_state")


def group_by_unit(function: Any) -> None:
    """Give each op the earliest stage that it can run in, and sort by that. Even stages are the CPU's.

    Say a model looks up tokens, runs a layer, turns an integer position into a mask, and runs another layer. The mask
    depends on no layer, so it joins the lookup in stage 0, and both layers are in stage 1.
    """
    ops = list(function.operations)
    constants = {op for op in ops if op.op_type.startswith("const")}
    reads = {op: list(_operands(op)) for op in ops if op.op_type != "const"}
    stages: dict[Any, int] = {}
    # For each state, and each value that is read from one, that state.
    state_of = {var: var for var in function.inputs.values() if types.is_state(var.sym_type)}
    latest_use: dict[Var, int] = {}  # By state. A write must stay behind all that read the old contents.
    for op in (op for op in ops if op not in constants):
        operands = [var for var in reads[op] if var.op not in constants]
        earliest = max((stages.get(var.op, 0) for var in operands), default=0)
        states = [state_of[var] for var in operands if var in state_of]
        if op.op_type in _WRITES:
            earliest = max([earliest, *(latest_use.get(state, 0) for state in states)])
        stages[op] = earliest + (earliest % 2 == _needs_cpu(op, operands))
        for state in states:
            latest_use[state] = max(latest_use.get(state, 0), stages[op])
        if op.op_type in ("read_state", "coreml_update_state"):
            state_of[op.outputs[0]] = op.inputs.get("state") or op.inputs["input"]
    found = list(stages.values())
    if found == sorted(found):
        return
    for op in reversed(ops):  # A constant goes with its first reader.
        stage = stages.setdefault(op, 0)
        for var in reads.get(op, ()):
            if var.op in constants:
                stages[var.op] = min(stages.get(var.op, stage), stage)
    internals.set_operations(function, sorted(ops, key=stages.__getitem__))


def _operands(op: Any) -> Iterator[Var]:
    """An op's operands, and those of the ops in its branches or its loop."""
    yield from op.get_flattened_inputs()
    for block in op.blocks:
        for inner in block.operations:
            yield from _operands(inner)


def _needs_cpu(op: Any, computed: list[Var]) -> bool:
    if op.op_type in CPU_ONLY or op.blocks:
        return True
    # A cache is written at an int32 position without leaving the Neural Engine (rule N16).
    values = op.outputs if op.op_type in _WRITES else (*computed, *op.outputs)
    return any(var.dtype in _WIDE for var in values)
