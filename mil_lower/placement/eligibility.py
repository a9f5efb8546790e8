"""Which ops the Neural Engine can take at all. The limits are those reported for an M4 (rules N2 and N3)."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from mil_lower.checks.interface import size_ranges
from mil_lower.package.program import Function, Op, Type, Value


class Obstacle(NamedTuple):
    """Why an op is not eligible. `problem` continues a sentence that starts with the op's type."""

    rule: str
    problem: str
    remedy: str


LONGEST_AXIS, LONGEST_INNER_AXIS = 65536, 32768
_WIDEST_KERNEL, _HIGHEST_KERNEL, _WIDEST_MAX_POOL = 15, 31, 8

_MOVE = "move it to the start or the end of the model, or into the app"
FP32 = Obstacle("C1", "computes in fp32", "--precision auto keeps in fp32 only what needs it; try sample --inputs too")
_INT32 = Obstacle("N2", "works on int32", "do all integer work at the start of the model")
_RUN_TIME_INDEX = Obstacle("N2", "takes an index computed at run time", f"make the index constant, or {_MOVE}")
_RUN_TIME_SHAPE = Obstacle("C2", "takes a shape computed at run time", "pin the dims with --dim NAME=64")
_RANGE = Obstacle("C2", "has a dim that may be any size in a range", "pin it, or list its sizes: --dim NAME=64,128")
_LONG_AXIS = Obstacle("N3", f"has an axis longer than {LONGEST_AXIS:,}", "cut the axis into parts")
_LONG_SUM = Obstacle("N3", f"sums over more than {LONGEST_INNER_AXIS:,} elements", "cut the inner axis into parts")
_LARGE_KERNEL = Obstacle(
    "N3", f"has a kernel over {_WIDEST_KERNEL} wide or {_HIGHEST_KERNEL} high", "cut the kernel into parts"
)
_WIDE_POOL = Obstacle("N3", f"has a kernel over {_WIDEST_MAX_POOL} wide", "pool in several steps")
_BLOCK_SCALES = Obstacle("N23", "reads a weight with a scale per block", "choose --weights int4-channel or a palette")
_CONTROL_FLOW = Obstacle("N2", "is control flow, which we assume the CPU runs", "settle it with --fix, or unroll it")
_IN_A_BLOCK = Obstacle("N2", "is inside a branch or a loop, which we assume the CPU runs", _CONTROL_FLOW.remedy)

_REPORTED = (
    "reduce_argmax argsort cumsum mod reduce_prod tan asin acos sinh cosh atanh rnn gru lstm band_part one_hot "
    "non_zero range_1d sliding_windows crop_resize random_normal"
)
# No plan shows these. Each is like a reported op, or works on lists or labels.
_ASSUMED = (
    "reduce_argmin random_uniform random_bernoulli random_categorical non_maximum_suppression classify "
    "make_list list_length list_write list_read list_gather list_scatter"
)
CPU_ONLY = {
    **dict.fromkeys(_REPORTED.split(), Obstacle("N2", "does not run on the Neural Engine", _MOVE)),
    **dict.fromkeys(_ASSUMED.split(), Obstacle("N2", "is assumed not to run on the Neural Engine", _MOVE)),
    **dict.fromkeys(
        ("scatter", "scatter_nd", "scatter_along_axis"),
        Obstacle("N2", "does not run on the Neural Engine", "write a slice, or blend with a mask (rule N16)"),
    ),
}
# A cache that is written at an int32 position stays on the Neural Engine (rule N16), and so does `topk` (rule N2).
_TAKES_ANY_INTEGERS = frozenset({"slice_update", "topk"})
_INDEX_PARAMETERS = ("indices", "begin", "end")
_IS_INT32, _IS_FP32, _IS_FLEXIBLE, _IS_LONG = 1, 2, 4, 8  # Bits for what a tensor's type may have against it.

PRODUCTS = frozenset({"conv", "conv_transpose", "linear", "matmul", "einsum", "scaled_dot_product_attention"})
"""The ops that multiply and accumulate."""


def find_obstacles(function: Function) -> dict[Op, Obstacle | None]:
    """For each op that is not a constant, in order, why it is not eligible, or None if it is."""
    has_ranges = any(low != high for feature in function.description.input for low, high in size_ranges(feature))
    block_scaled: set[Value] = set()
    found: dict[Op, Obstacle | None] = {}
    for op in function.body.ops:
        if op.type == "const":
            continue
        if op.is_constant:
            if _has_block_scales(op) or not block_scaled.isdisjoint(op.operands()):
                block_scaled.update(op.outputs)
        elif op.blocks:
            found[op] = _CONTROL_FLOW
            found |= {inner: _IN_A_BLOCK for block in op.blocks for inner in block.walk() if not inner.is_constant}
        elif block_scaled and op.type in PRODUCTS and not block_scaled.isdisjoint(op.operands()):
            found[op] = _BLOCK_SCALES
        else:
            found[op] = CPU_ONLY.get(op.type) or _tensor_obstacle(op, has_ranges) or _size_obstacle(op)
    return found


def _has_block_scales(op: Op) -> bool:
    # Per-channel scales vary along one axis only.
    return op.type.endswith("blockwise_shift_scale") and sum(dim != 1 for dim in op.arg("scale").shape) > 1


def _tensor_obstacle(op: Op, has_ranges: bool) -> Obstacle | None:
    """What rules out any op: the dtypes and dims of the tensors that it reads and makes at run time."""
    if op.type == "identity":  # It only renames.
        return None
    found = 0
    for value in op.outputs:
        found |= _traits(value.type)
    for values in op.inputs.values():
        for value in values:
            if not value.is_constant:
                found |= _traits(value.type)
            elif op.type in PRODUCTS and value.dtype == "fp32":
                found |= _IS_FP32
    if found & _IS_INT32 and op.type not in _TAKES_ANY_INTEGERS:
        if any(not op.arg(name).is_constant for name in _INDEX_PARAMETERS if name in op.inputs):
            return _RUN_TIME_INDEX
        return _INT32 if op.arg("shape").is_constant else _RUN_TIME_SHAPE
    if op.type == "gather" and not op.arg("indices").is_constant:  # Also with int16 indices.
        return _RUN_TIME_INDEX
    if found & _IS_FP32 and op.type != "cast":
        return FP32
    if found & _IS_FLEXIBLE and has_ranges:
        return _RANGE
    return _LONG_AXIS if found & _IS_LONG else None


@lru_cache(maxsize=4096)  # A program has thousands of tensors, but few types.
def _traits(declared: Type) -> int:
    return (
        (_IS_INT32 if declared.dtype == "int32" else 0)
        | (_IS_FP32 if declared.dtype == "fp32" else 0)
        | (_IS_FLEXIBLE if None in declared.shape else 0)
        | (_IS_LONG if any((dim or 0) > LONGEST_AXIS for dim in declared.shape) else 0)
    )


def _size_obstacle(op: Op) -> Obstacle | None:
    """The limits of particular ops. A kernel with one axis is taken to lie along the width."""
    if op.type in ("matmul", "linear"):
        return _LONG_SUM if (inner_dim(op) or 0) > LONGEST_INNER_AXIS else None
    if op.type == "conv":
        height, width = (dim or 1 for dim in (1, 1, *op.arg("weight").shape[2:])[-2:])
        fits = (height <= _HIGHEST_KERNEL and width <= _WIDEST_KERNEL) or height == width == 16
        return None if fits else _LARGE_KERNEL
    if op.type == "max_pool":
        return _WIDE_POOL if [1, *op.ints("kernel_sizes")][-1] > _WIDEST_MAX_POOL else None
    return None


def inner_dim(op: Op) -> int | None:
    """The length of the axis that a `matmul` or a `linear` sums over. None if it is flexible."""
    shape = op.arg("x").shape or (1,)
    flag = op.arg("transpose_x").literal
    return shape[-2] if len(shape) > 1 and flag is not None and any(flag.elements()) else shape[-1]
