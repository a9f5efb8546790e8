"""Expanding a compressed weight, whole or only some of its rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mil_lower.simulator.execution import Step
from mil_lower.simulator.tensors import Array
from mil_lower.simulator.weights import Weight


def expand(
    step: Step, parts: Mapping[str, Weight], shape: tuple[int, ...], index: int, rows: Array | None = None
) -> Any:
    """One result of a constexpr op, which has this `shape`. `parts` are the op's arguments."""
    arguments = None if rows is None else _arguments_for_rows(step.op, parts, shape, rows)
    if arguments is None:
        whole = _run(step, {name: part.decode() for name, part in parts.items()})[index]
        return whole if rows is None else whole[rows]
    outputs = [(name, declared and replace(declared, shape=None)) for name, declared in step.outputs]
    return _run(replace(step, outputs=outputs), arguments)[index]


def _run(step: Step, arguments: dict[str, Any]) -> list[Any]:
    for name, parameter in step.kernel.parameters.items():
        if parameter.convert and name in arguments:
            arguments[name] = parameter.convert(arguments[name])
    return replace(step, constants=arguments).run({})


def _arguments_for_rows(
    op: str, parts: Mapping[str, Weight], shape: tuple[int, ...], rows: Array
) -> dict[str, Any] | None:
    """The arguments with which the op gives only these rows. None if it cannot, as for a sparse weight."""
    if op == "constexpr_affine_dequantize":
        by_row = parts["axis"].decode().item() % len(shape) == 0
        split = ["quantized_data", "scale", "zero_point"] if by_row else ["quantized_data"]
    elif op == "constexpr_blockwise_shift_scale":
        split = ["data", "scale", "offset"]
    elif op == "constexpr_lut_to_dense" and parts["indices"].shape == shape:
        split = ["indices", "lut"]
    elif op == "constexpr_lut_to_dense" and "shape" in parts and math.prod(shape[1:]) % 8 == 0:
        arguments = {name: part.decode() for name, part in parts.items()}  # Before iOS18, the indices are bytes.
        sizes = arguments["shape"].copy()
        sizes[0] = len(rows)
        return arguments | {"indices": arguments["indices"].reshape(shape[0], -1)[rows].ravel(), "shape": sizes}
    else:
        return None
    # Such a part has one entry on its first axis for each block of rows.
    return {
        name: part.decode(rows * part.shape[0] // shape[0])
        if name in split and math.prod(part.shape) > 1
        else part.decode()
        for name, part in parts.items()
    }
