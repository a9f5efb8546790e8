"""The section A rules about where an op's operand comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mil_lower.checks.findings import Finding
from mil_lower.package.program import Function, Op, Value

_ARITHMETIC = frozenset({"add", "sub", "mul", "real_div", "floor_div"})


def broken_dataflow_rules(function: Function) -> Iterator[Finding]:
    readers = [op for op in function.ops if op.type in ("write_state", "expand_dims")]
    makers = {value: op for op in function.ops for value in op.outputs} if readers else {}
    for op in readers:
        if op.type == "write_state":
            yield from _state_write(op, function, makers)
        elif (x := op.arg("x")).rank == 0 and not x.is_constant and x in makers and makers[x].type in _ARITHMETIC:
            message = f"the runtime holds the scalar result of {makers[x].type} at rank 1; use reshape, not expand_dims"
            yield Finding("A25", message, op.source)


def _state_write(op: Op, function: Function, makers: Mapping[Value, Op]) -> Iterator[Finding]:
    state, value = op.arg("input").name, op.arg("data")
    if value.is_constant and not _is_random(value, makers):
        yield Finding("A24", "a constant is written to the state; add it to zeros made from the state", state)
    while value not in function.body.outputs and value in makers and makers[value].type in ("cast", "identity"):
        value = makers[value].arg("x")
    if value in function.body.outputs:
        yield Finding("A23", f"the output is also written to the state '{state}'; return an identity of it", value.name)


def _is_random(value: Value, makers: Mapping[Value, Op]) -> bool:
    """Whether the op is random. Such an op has only constant operands, so its results pass for constants."""
    seen, stack = set(), [value]
    while stack:
        if (op := makers.get(stack.pop())) is not None and op not in seen:
            seen.add(op)
            stack += op.operands()
    return any(op.type.startswith("random_") for op in seen)
