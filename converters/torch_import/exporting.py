"""Running `torch.export` on a module, and leaving the module as it was."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimConstraints

from mil_lower.converters.torch_import.decisions import Decision, noting_decisions
from mil_lower.converters.torch_import.eval_mode import EvalMode
from mil_lower.converters.torch_import.examples import Call
from mil_lower.converters.torch_import.failures import quietly, reported
from mil_lower.converters.torch_import.origins import WRAPPED
from mil_lower.converters.torch_import.snapshot import Snapshot
from mil_lower.converters.torch_import.stand_ins import StandIns
from mil_lower.converters.torch_import.structure import named_outputs
from mil_lower.graph import dims
from mil_lower.graph.dims import Shape, Symbol
from mil_lower.graph.errors import InvalidError, UnsupportedError


class Trace(NamedTuple):
    program: ExportedProgram
    sizes: dict[Symbol, int]  # Of the flexible dims, as they were traced.
    decisions: list[Decision]
    assigns: bool  # Whether the module changed an attribute that is not a buffer.


@dataclass
class _Notes:
    """What is recorded during an export. PyTorch restores a module's attributes and lists, but not this object."""

    decisions: list[Decision] = field(default_factory=list)
    assigns: bool = False


class Flat(torch.nn.Module):
    """A module as a function from a row of tensors to tensors by name. Call it within `mode.entered()`."""

    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.call, self.mode, self.notes, self.training = call, EvalMode(module), _Notes(), False

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        module = getattr(self, WRAPPED)
        if not torch.compiler.is_exporting():
            return _output_tensors(self.call.on(module, tensors))
        before = Snapshot(module)
        with StandIns(), noting_decisions(tensors) as self.notes.decisions:
            outputs = _output_tensors(self.call.on(module, tensors))
        outputs = before.write_assigned_buffers(outputs)
        self.notes.assigns = bool(before.changes() or self.mode.written_counters())
        before.restore()
        return outputs


def _output_tensors(result: Any) -> dict[str, torch.Tensor]:
    outputs = {name: _output_tensor(name, item) for name, item in named_outputs(result).items()}
    if not outputs:
        raise InvalidError("the module returns no tensor")
    return outputs


def _output_tensor(name: str, item: Any) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item
    for kinds, dtype in (
        (bool | torch.SymBool, torch.bool),
        (int | torch.SymInt, torch.int64),
        (float | torch.SymFloat, torch.float32),
    ):
        if isinstance(item, kinds):
            return torch.scalar_tensor(item, dtype=dtype)
    advice = "add 'use_cache': False to inputs" if "Cache" in type(item).__name__ else "return only tensors"
    raise UnsupportedError(f"output '{name}' is a {type(item).__name__}, which a package cannot return: {advice}")


def traced_sizes(call: Call, shapes: Mapping[str, Shape]) -> dict[Symbol, int]:
    """The size at which each flexible dim is traced: the sample's if it can be. PyTorch would fix a size of 1."""
    sizes: dict[Symbol, int] = {}
    for name, tensor in call.tensors.items():
        if len(shapes[name]) != tensor.ndim:
            raise InvalidError(f"input '{name}' is given shape {dims.show(shapes[name])}, but is {list(tensor.shape)}")
        for symbol, size in dims.solve(shapes[name], tensor.shape).items():
            allowed = [n for n in symbol.choices if n > 1] or [min(max(size, symbol.low, 2), symbol.high)]
            sizes.setdefault(symbol, min(allowed, key=lambda n: abs(n - size)))
    return sizes


def _lenient_solver() -> AbstractContextManager[object]:
    """PyTorch solves its guards only to word advice, and trips on an equality that holds for every size."""
    solve = DimConstraints.solve

    def lenient(constraints: DimConstraints) -> None:
        with suppress(AssertionError):
            solve(constraints)

    return patch.object(DimConstraints, "solve", lenient)


def export(flat: Flat, shapes: Mapping[str, Shape], sizes: dict[Symbol, int] | None = None) -> Trace:
    """Flexible axes are left to PyTorch to reason about. `guards.py` then checks what it assumed of them."""
    sizes = sizes or traced_sizes(flat.call, shapes)
    blanks = {name: t.new_zeros(dims.substitute(shapes[name], sizes)) for name, t in flat.call.tensors.items()}
    axes = tuple([Dim.STATIC if isinstance(n, int) else Dim.AUTO for n in shapes[name]] for name in blanks)
    with flat.mode.entered(), reported("PyTorch cannot export the module"), quietly(), _lenient_solver():
        program = torch.export.export(
            flat, tuple(blanks.values()), dynamic_shapes=(axes,) if sizes else None, strict=False
        )
    return Trace(program, sizes, flat.notes.decisions, flat.notes.assigns)
