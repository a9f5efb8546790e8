"""Expanding a compressed weight, whole or only some of its rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.simulator.execution import Step
from mil_lower.simulator.weights import Rows, Weight


def expand(
    step: Step, parts: Mapping[str, Weight], shape: tuple[int, ...], index: int, rows: Rows | None = None
) -> Any:
    """One result of a constexpr op, which has this `shape`. `parts` are the op's arguments."""
    if rows is None or not splits_by_rows(step.op, parts, shape):
        whole = _run(step, {name: part.decode() for name, part in parts.items()})[index]
        return whole if rows is None else whole[rows]
    outputs = [(name, declared and replace(declared, shape=None)) for name, declared in step.outputs]
    return _run(replace(step, outputs=outputs), _arguments_for_rows(step.op, parts, shape, rows))[index]


def _run(step: Step, arguments: dict[str, Any]) -> list[Any]:
    for name, parameter in step.kernel.parameters.items():
        if parameter.convert and name in arguments:
            arguments[name] = parameter.convert(arguments[name])
    return replace(step, constants=arguments).run({})


def splits_by_rows(op: str, parts: Mapping[str, Weight], shape: tuple[int, ...]) -> bool:
    """Whether the op can give some rows without the rest. One for a sparse weight cannot."""
    if op == "constexpr_lut_to_dense":
        return parts["indices"].shape == shape or ("shape" in parts and math.prod(shape[1:]) % 8 == 0)
    return op in ("constexpr_affine_dequantize", "constexpr_blockwise_shift_scale")


def _arguments_for_rows(op: str, parts: Mapping[str, Weight], shape: tuple[int, ...], rows: Rows) -> dict[str, Any]:
    """The arguments with which the op gives only these rows."""
    if op == "constexpr_affine_dequantize":
        by_row = parts["axis"].decode().item() % len(shape) == 0
        split = ["quantized_data", "scale", "zero_point"] if by_row else ["quantized_data"]
    elif op == "constexpr_blockwise_shift_scale":
        split = ["data", "scale", "offset"]
    elif "shape" in parts:
        arguments = {name: part.decode() for name, part in parts.items()}  # Before iOS18, the indices are bytes.
        indices, sizes = arguments["indices"].reshape(shape[0], -1)[rows], arguments["shape"].copy()
        sizes[0] = len(indices)
        return arguments | {"indices": indices.ravel(), "shape": sizes}
    else:
        split = ["indices", "lut"]
    return {
        name: part.decode(_entries_for(rows, shape[0] // part.shape[0]))
        if name in split and math.prod(part.shape) > 1
        else part.decode()
        for name, part in parts.items()
    }


def _entries_for(rows: Rows, block: int) -> Rows:
    """Of a part that has one entry on its first axis for each `block` of rows."""
    if not isinstance(rows, slice):
        return rows // block
    is_whole = rows.start % block == rows.stop % block == 0
    return slice(rows.start // block, rows.stop // block) if is_whole else np.arange(rows.start, rows.stop) // block
