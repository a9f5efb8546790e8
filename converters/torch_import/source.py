"""The front end for a PyTorch module or an exported program."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch.export import ExportedProgram

from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_import import guards
from mil_lower.converters.torch_import.archive import load_program
from mil_lower.converters.torch_import.examples import as_samples, example_call, filler
from mil_lower.converters.torch_import.exporting import Flat
from mil_lower.converters.torch_import.importing import import_source
from mil_lower.converters.torch_import.program import declared_inputs
from mil_lower.converters.torch_import.reference import TorchReference
from mil_lower.converters.torch_import.scripts import Scripted, as_module, load_script
from mil_lower.converters.torch_import.sides import Sides
from mil_lower.converters.torch_import.tensors import dtype_of, tensor_of
from mil_lower.converters.torch_import.trials import Trials
from mil_lower.graph import dims, limits
from mil_lower.graph.binding import open_dims
from mil_lower.graph.constants import known
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph


def read_torch(model: Any, request: Request) -> Source:
    if isinstance(model, str | Path):
        model = load_program(Path(model)) if Path(model).suffix.lower() == ".pt2" else load_script(Path(model))
    if isinstance(model, torch.jit.ScriptFunction):
        model = as_module(model)
    if isinstance(model, torch.nn.Module):
        return read_module(model, request.inputs, request)
    return read_program(model, request)


def read_module(module: torch.nn.Module, inputs: Any, request: Request) -> Source:
    """Trace `module` on sample `inputs`: a mapping by the names of `forward`'s arguments, or a tuple of them.

    The samples give each input its dtype, and its shape unless the request gives another. Arguments that are not
    tensors become constants. Outputs are named as `structure.named_outputs` says.
    """
    request.refuse_context()
    module = Scripted(module) if isinstance(module, torch.jit.ScriptModule) else module
    call, graph = example_call(module, inputs, request, isinstance(module, Scripted)), Graph()
    declared = {
        name: (dtype_of(tensor.dtype), None if name in request.bindings.shapes else tuple(tensor.shape))
        for name, tensor in call.tensors.items()
    }
    values, _ = request.bindings.declare(graph, declared)
    limits.check_tensors((), values.values())
    fixed = {name: tensor_of(known(x), call.tensors[name].dtype) for name, x in values.items() if x.is_known}
    sides = Sides(flat := Flat(module, call, fixed), graph, values, request)
    source = (first := sides.trace()).source
    if not source.unsupported and not source.open_dims:
        with _as_flaw(source, request):
            source = sides.covering(sides.checked(first))
    if (zeros := flat.mode.zeros).are_used:
        reference = cast(TorchReference, source.open_reference())
        source.repairs = [zeros.REPAIR]
        source.open_unrepaired_reference = partial(replace, reference, around=zeros.left_out)
    source.as_samples = partial(as_samples, names=list(values), module=module)
    return source


def read_program(program: ExportedProgram, request: Request) -> Source:
    request.refuse_context()
    graph = Graph()
    values, sizes = request.bindings.declare(graph, declared_inputs(program))
    for symbol, size in sizes.items():
        if not (dims.at_most(symbol.low, size) and dims.at_most(size, symbol.high)):
            limit = "" if symbol.high == dims.UNBOUNDED else symbol.high
            raise InvalidError(f"the program was exported for dim '{symbol}' in {symbol.low}..{limit}")
    if not open_dims(graph):
        guards.check_exported_guards(program, values)
    source, _ = import_source(program, None, graph, values, request)
    source.as_samples = partial(as_samples, names=list(values))
    if not source.unsupported and not source.open_dims:  # Decompositions add guards of their own.
        sizes = guards.exported_sizes(program, values)
        sample = {name: filler(value.dtype, dims.substitute(value.shape, sizes)) for name, value in values.items()}
        with _as_flaw(source, request):
            guards.check_program(program, Trials(cast(TorchReference, source.open_reference()), sample, sizes))
    return source


@contextmanager
def _as_flaw(source: Source, request: Request) -> Iterator[None]:
    """While verifying, records an UnsupportedError as a failure of the package instead of raising it."""
    try:
        yield
    except UnsupportedError as error:
        if not request.verifying:
            raise
        source.flaws.append(str(error))
