"""Finding a module's conditions at other sizes, by a run on fake tensors. That is quicker than an export."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from mil_lower.converters.torch_import.aliases import ExportedAliases
from mil_lower.converters.torch_import.conditions import Condition, Sizes, conditions_of, conditions_on
from mil_lower.converters.torch_import.decisions import Decision, noting_decisions
from mil_lower.converters.torch_import.exporting import Flat, export, registered
from mil_lower.converters.torch_import.failures import quietly
from mil_lower.converters.torch_import.private import export_patches, faking, fixed_size
from mil_lower.converters.torch_import.scripts import following_script_functions
from mil_lower.converters.torch_import.stand_ins import StandIns
from mil_lower.graph import dims
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import Error


def conditions_at(flat: Flat, shapes: Mapping[str, Shape], sizes: Sizes) -> list[Condition]:
    """Those of a trace at these sizes, if there can be one."""
    if (found := _rehearsed(flat, shapes, sizes)) is not None:
        return found
    try:
        trace = export(flat, shapes, sizes)
    except Error:
        return []
    return conditions_of(trace.program, shapes.values(), trace.decisions)


def _rehearsed(flat: Flat, shapes: Mapping[str, Shape], sizes: Sizes) -> list[Condition] | None:
    """None if it takes an export, as when the module asks about a tensor's numbers."""
    blanks = [tensor.new_zeros(dims.substitute(shapes[name], sizes)) for name, tensor in flat.call.tensors.items()]
    flexible = [[not dims.is_static(size) for size in shape] for shape in shapes.values()]
    decisions: list[Decision] = []
    with flat.mode.entered(), quietly(), export_patches(), faking() as faked:
        try:
            inputs = tuple(map(faked, blanks, flexible))
            held = {path: faked(tensor, [False] * tensor.ndim) for path, tensor in registered(flat).items()}
            with (
                flat.lessons.numbers.replaced(),
                noting_decisions(decisions),
                following_script_functions(),
                StandIns(),
                ExportedAliases(flat.mode.buffers, flat.mode.module),
            ):
                torch.func.functional_call(flat, held, inputs, tie_weights=False)
        except Exception:
            return None
    # A size that has become a plain number hides the later decisions on it.
    if [[fixed_size(size) is None for size in fake.shape] for fake in inputs] != flexible:
        return None
    if any(decision.is_own and not decision.is_branch for decision in decisions):
        return None
    return conditions_on(inputs, shapes.values(), decisions)
