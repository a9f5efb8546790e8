"""An exported program's signature: its weights, inputs, changing buffers and outputs, as those of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from mil_lower.converters.refusals import MISSING
from mil_lower.converters.torch_import.driver import Importer
from mil_lower.converters.torch_import.origins import user_path
from mil_lower.converters.torch_import.private import formula_of, pytree, stated_bounds
from mil_lower.converters.torch_import.state import read_buffer, write_buffer
from mil_lower.converters.torch_import.structure import named_outputs
from mil_lower.converters.torch_import.tensors import constant_of, dtype_of
from mil_lower.graph import dims
from mil_lower.graph.binding import Declared
from mil_lower.graph.constants import as_value
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph


def _is_fed(spec: Any) -> bool:
    return spec.kind == InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument)


def recorded_inputs(program: ExportedProgram) -> dict[str, Any]:
    """The fake tensor of each input that a user feeds."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return {spec.arg.name: node.meta["val"] for spec, node in pairs if _is_fed(spec)}


def declared_inputs(program: ExportedProgram) -> Declared:
    """A flexible dim has the range that it was exported with, and is named after the first axis that has it."""
    symbols: dict[Any, dims.Dim] = {}
    declared = {}
    for name, recorded in recorded_inputs(program).items():
        if not isinstance(recorded, torch.Tensor):
            raise UnsupportedError(f"input '{name}' is a flexible Python number: export it as a tensor")
        sizes = [formula_of(size) if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in recorded.shape]
        for axis, size in enumerate(sizes):
            for symbol in size.free_symbols - symbols.keys():
                symbols[symbol] = dims.dim(f"{name}_dim{axis}", *_range(program, symbol, recorded.shape[axis]))
        declared[name] = dtype_of(recorded.dtype), tuple(dims.normalize(size.xreplace(symbols)) for size in sizes)
    return declared


def _range(program: ExportedProgram, symbol: Any, size: Any) -> tuple[int, int]:
    stated = program.range_constraints.get(symbol) or stated_bounds(size, symbol)
    return int(max(stated.lower, 1)), int(min(stated.upper, dims.UNBOUNDED))


def stored_tensor(program: ExportedProgram, target: str) -> Any:
    return program.constants[target] if target in program.constants else program.state_dict[target]


def changed_buffers(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The buffers that the program changes, by their paths."""
    targets = [spec.target for spec in program.graph_signature.output_specs if spec.kind == OutputKind.BUFFER_MUTATION]
    return {target: stored_tensor(program, target) for target in targets if target}


def changed_weights(program: ExportedProgram) -> list[str]:
    specs = program.graph_signature.output_specs
    return [str(spec.target) for spec in specs if spec.kind == OutputKind.PARAMETER_MUTATION]


def arguments(program: ExportedProgram, inputs: Sequence[Any], stored: Any) -> list[Any]:
    """What the program's graph takes: `inputs` in order, and `stored(path)` for each weight, buffer and constant."""
    supply, found = iter(inputs), []
    for spec in program.graph_signature.input_specs:
        if spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
            raise UnsupportedError(f"it reads '{spec.arg.name}', which is not a tensor")
        if isinstance(spec.arg, ConstantArgument):
            found.append(spec.arg.value)
        else:
            found.append(next(supply) if _is_fed(spec) else stored(spec.target))
    return found


def sort_results(program: ExportedProgram, results: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outputs by name, and the buffers' new values by path. A write into an input does not reach the caller."""
    outputs, buffers = [], {}
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        elif spec.kind == OutputKind.BUFFER_MUTATION:
            buffers[str(spec.target)] = result
        elif spec.kind == OutputKind.PARAMETER_MUTATION and getattr(result, "is_known", True):
            continue  # As when a weight is masked in each call. `check_weights` sees that it settles.
        elif spec.kind != OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedError(f"it changes '{user_path(str(spec.target))}': register that tensor as a buffer")
    return named_outputs(pytree.tree_unflatten(outputs, program.call_spec.out_spec)), buffers


def read_buffers(graph: Graph, buffers: Mapping[str, torch.Tensor]) -> dict[str, Value]:
    """Makes states of the buffers. Returns what each holds when a call starts."""
    return {path: read_buffer(graph, user_path(path), buffer) for path, buffer in buffers.items()}


def program_results(
    program: ExportedProgram, inputs: Sequence[Value], held: Mapping[str, Value]
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The outputs, the buffers' new values, and a line for each reason why some of those are missing."""
    weights = program.state_dict | program.constants

    def stored(path: str) -> Value:
        return held[path] if path in held else constant_of(weights[path], user_path(path))

    importer = Importer()
    results = importer.run(program.graph_module, arguments(program, inputs, stored))
    return *sort_results(program, results), importer.refusals.lines()


def set_results(graph: Graph, outputs: Mapping[str, Any], buffers: Mapping[str, Any]) -> None:
    for name, result in outputs.items():
        if result is not MISSING:
            graph.output(name, as_value(result))
    for path, result in buffers.items():
        if result is not MISSING:
            write_buffer(graph, user_path(path), result)
