"""The section A rules about single ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from mil_lower.checks.findings import Finding
from mil_lower.checks.interface import MAX_RANK
from mil_lower.package.program import Op, Value

# The parameters that carry data. An empty constant is allowed elsewhere, as a list of dims or axes.
_DATA_PARAMETERS = frozenset(
    {"x", "y", "a", "b", "cond", "values", "data", "indices", "updates", "update", "loop_vars"}
)


def broken_op_rules(op: Op, *, multifunction: bool) -> Iterator[Finding]:
    # A constant is checked at the op that reads it, because the parts of a compressed weight may have any rank.
    if op.is_constant:
        return
    for value in op.outputs:
        if value.rank > MAX_RANK or 0 in value.shape:
            yield from _bad_shape(op, "makes", value, is_data=True)
    for parameter, values in op.inputs.items():
        for value in values:
            if value.is_constant and (value.rank > MAX_RANK or 0 in value.shape):
                yield from _bad_shape(op, "reads", value, is_data=parameter in _DATA_PARAMETERS)
    if op.type in _RULES and (multifunction or op.type != "select"):
        rule, faults = _RULES[op.type]
        for fault in faults(op):
            yield Finding(rule, fault, op.source)


def _bad_shape(op: Op, verb: str, value: Value, *, is_data: bool) -> Iterator[Finding]:
    if value.rank > MAX_RANK:
        yield Finding("A1", f"{op.type} {verb} {value}, but the highest rank is {MAX_RANK}", op.source)
    # `shape` of a scalar rightly gives an empty list of dims.
    if 0 in value.shape and is_data and op.type != "shape":
        yield Finding("A6", f"{op.type} {verb} {value}, which has no elements", op.source)


def _conv(op: Op) -> Iterator[str]:
    if not op.arg("bias").is_constant:
        yield f"the bias of {op.type} must be a constant; add it afterwards"
    if not op.arg("weight").is_constant:
        if op.type == "conv_transpose":
            yield "the weight of conv_transpose must be a constant"
        elif any(dilation > 1 for dilation in op.ints("dilations")):
            yield "the weight of a dilated conv must be a constant"


def _pad(op: Op) -> Iterator[str]:
    x, mode, pads = op.arg("x"), op.text("mode") or "constant", op.ints("pad")
    if x.dtype not in ("fp16", "fp32", None):
        yield f"pad takes only floats, not {x}"
    if mode not in ("constant", "reflect", "replicate"):
        yield f"pad has no mode {mode!r}"
    elif mode != "constant":
        # Pads come in pairs, for the last axes.
        for back, (after, before, dim) in enumerate(zip(pads[::-2], pads[-2::-2], x.shape[::-1], strict=False)):
            widest = max(before, after)
            if widest and back >= 2:
                yield f"a {mode} pad works on the last two axes only, not on axis {x.rank - 1 - back} of {x}"
            elif dim is not None and widest > dim - (mode == "reflect"):
                yield f"a {mode} pad of {widest} is too wide for a dim of {dim}"


def _matmul(op: Op) -> Iterator[str]:
    x, y = op.arg("x"), op.arg("y")
    if min(x.rank, y.rank) == 1 and max(x.rank, y.rank) > 2:
        yield f"matmul of {x} and {y} has a vector beside a batch; expand the vector to rank 2"


def _cond(op: Op) -> Iterator[str]:
    pred = op.arg("pred")
    if pred.dtype is not None and (pred.dtype, pred.rank) != ("bool", 0):
        yield f"the predicate of cond is {pred}, but must be a scalar bool"
    if len(op.blocks) != 2 or len(op.blocks[0].outputs) != len(op.blocks[1].outputs):
        yield "cond needs two branches that return equally many values"
        return
    for a, b in zip(op.blocks[0].outputs, op.blocks[1].outputs, strict=True):
        if (a.dtype, a.rank) != (b.dtype, b.rank) or any(
            None not in dims and dims[0] != dims[1] for dims in zip(a.shape, b.shape, strict=True)
        ):
            yield f"one branch of cond returns {a} and the other {b}"


def _while_loop(op: Op) -> Iterator[str]:
    initial = op.inputs.get("loop_vars", [])
    if len(op.blocks) != 2 or len(op.blocks[1].outputs) != len(initial):
        yield "while_loop needs a condition, and a body that returns each loop variable"
        return
    condition, body = op.blocks
    for value in condition.outputs:
        # Apple's own tests run loops whose condition has the shape [1].
        if value.dtype is not None and (value.dtype, value.size) != ("bool", 1):
            yield f"the condition of while_loop is {value}, but must be one bool"
    local = set(body.defined())
    for first, following in zip(initial, body.outputs, strict=True):
        if (first.dtype, first.rank) != (following.dtype, following.rank):
            yield f"a loop variable starts as {first} and becomes {following}"
        if following not in local:
            yield f"the loop's body returns '{following.name}' from outside it; return an identity of it"


def _batch_norm(op: Op) -> Iterator[str]:
    if op.arg("x").rank == 5:
        yield "batch_norm of rank 5 ends the process; use mul and add"


def _linear(op: Op) -> Iterator[str]:
    if op.arg("x").dtype == "int32":
        yield "linear of int32 does not load; use matmul"


def _select(op: Op) -> Iterator[str]:
    # The reported failure is with tensors that broadcast. Scalars pass: coremltools writes every masked fill with one.
    operands = [value for value in map(op.arg, ("cond", "a", "b")) if value.rank]
    ranks = {value.rank for value in operands}
    if len(ranks) > 1 or any(
        1 in dims and set(dims) != {1} for dims in zip(*(value.shape for value in operands), strict=True)
    ):
        yield f"select cannot broadcast {', '.join(map(str, operands))} in a multifunction package; tile them"


def _gather(op: Op) -> Iterator[str]:
    if op.arg("x").rank == 5 and op.arg("indices").rank == 0 and not op.arg("indices").is_constant:
        yield f"gather of {op.arg('x')} by a scalar crashes; merge axes, and give the index the shape [1]"


def _layer_norm(op: Op) -> Iterator[str]:
    rank = op.arg("x").rank
    axes = sorted(axis + rank if axis < 0 else axis for axis in op.ints("axes"))
    if axes and axes[-1] - axes[0] >= len(axes):
        yield f"layer_norm over the axes {axes} crashes on the CPU; transpose them next to each other"


_RULES: dict[str, tuple[str, Callable[[Op], Iterator[str]]]] = {
    "conv": ("A11", _conv),
    "conv_transpose": ("A11", _conv),
    "pad": ("A12", _pad),
    "matmul": ("A13", _matmul),
    "cond": ("A17", _cond),
    "while_loop": ("A17", _while_loop),
    "batch_norm": ("A20", _batch_norm),
    "linear": ("A21", _linear),
    "select": ("A22", _select),
    "gather": ("A26", _gather),
    "layer_norm": ("A29", _layer_norm),
}
