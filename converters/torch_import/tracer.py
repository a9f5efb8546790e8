"""A module as a function on graph values, for a front end that builds several graphs around it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.export import ExportedProgram

from mil_lower.converters.source import Request
from mil_lower.converters.torch_import import guards
from mil_lower.converters.torch_import.decompositions import Decompositions
from mil_lower.converters.torch_import.driver import Importer
from mil_lower.converters.torch_import.examples import example_call
from mil_lower.converters.torch_import.exporting import Flat, Trace, export
from mil_lower.converters.torch_import.failures import quietly, reported
from mil_lower.converters.torch_import.origins import user_path
from mil_lower.converters.torch_import.program import (
    arguments,
    changed_buffers,
    changed_weights,
    sort_results,
    stored_tensor,
)
from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.tensors import constant_of, torch_dtype
from mil_lower.converters.torch_import.views import without_shared_writes
from mil_lower.graph import dims
from mil_lower.graph.constants import as_value
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError


class Tracer:
    """Exporting is slow, so a program serves every call whose shapes it holds for.

    `varying` gives, for an argument of `forward`, the axis whose size is expected to differ from call to call.
    """

    def __init__(self, module: torch.nn.Module, varying: Mapping[str, int] | None = None) -> None:
        self._module, self._varying = module, varying or {}
        # Each with the names of its inputs: as exported, and without its writes.
        self._programs: list[tuple[list[str], Trace, ExportedProgram]] = []
        self._decompositions = Decompositions()

    def __call__(self, inputs: Mapping[str, Value], rules: ImportRules | None = None) -> dict[str, Value]:
        """The outputs by name. `inputs` have fixed shapes, and `rules` import the module's custom ops."""
        program = self._program(inputs)
        importer = Importer(rules, self._decompositions)

        def stored(path: str) -> Value:
            return constant_of(stored_tensor(program, path), user_path(path))

        with quietly():
            results = importer.run(program.graph_module, arguments(program, list(inputs.values()), stored))
        if importer.refusals:
            raise UnsupportedError("; ".join(importer.refusals.lines()))
        return {name: as_value(result) for name, result in sort_results(program, results)[0].items()}

    def _program(self, inputs: Mapping[str, Value]) -> ExportedProgram:
        for names, trace, functional in self._programs:
            if names == list(inputs) and guards.holds_for(trace, inputs):
                return functional
        blanks = {name: torch.zeros(value.shape, dtype=torch_dtype(value.dtype)) for name, value in inputs.items()}
        shapes = {name: list(value.shape) for name, value in inputs.items()}
        for name, axis in self._varying.items():
            if shapes[name][axis] > 1:
                shapes[name][axis] = dims.dim(name, 2, dims.UNBOUNDED)
        call = example_call(self._module, blanks, Request())
        flexible = {name: tuple(shape) for name, shape in shapes.items()}
        trace = export(Flat(self._module, call), flexible, may_drop=False)
        with reported("PyTorch cannot rewrite the model without its writes into tensors"), quietly():
            functional = without_shared_writes(trace.program, is_ours=True)
        if changed := [*changed_buffers(functional), *changed_weights(functional)]:
            raise UnsupportedError(f"it keeps state in '{user_path(changed[0])}'")
        self._programs.append((list(inputs), trace, functional))
        return functional
