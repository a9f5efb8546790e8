"""The front end for a PyTorch module or an exported program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch.export import ExportedProgram

from mil_lower.converters.recurrence import keep_as_state
from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_import import guards
from mil_lower.converters.torch_import.archive import load_program
from mil_lower.converters.torch_import.attributes import check_attributes, check_writes
from mil_lower.converters.torch_import.examples import as_samples, example_call, filler
from mil_lower.converters.torch_import.exporting import Flat, export
from mil_lower.converters.torch_import.failures import quietly, reported
from mil_lower.converters.torch_import.mutation import without_shared_writes
from mil_lower.converters.torch_import.program import declared_inputs, import_program
from mil_lower.converters.torch_import.reference import TorchReference
from mil_lower.converters.torch_import.tensors import array_of, dtype_of
from mil_lower.converters.torch_import.trials import Trials
from mil_lower.graph import dims, limits
from mil_lower.graph.binding import open_dims
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.workflow.data import SOLE_FUNCTION


def read_torch(model: Any, request: Request) -> Source:
    if isinstance(model, torch.nn.Module):
        return read_module(model, request.inputs, request)
    return read_program(model if isinstance(model, ExportedProgram) else load_program(Path(model)), request)


def read_module(module: torch.nn.Module, inputs: Any, request: Request) -> Source:
    """Trace `module` on sample `inputs`: a mapping by the names of `forward`'s arguments, or a tuple of them.

    The samples give each input its dtype, and its shape unless the request gives another. Arguments that are not
    tensors become constants. Outputs are named as `structure.named_outputs` says.
    """
    request.refuse_context()
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("PyTorch cannot export a TorchScript module: pass the module that it was made from")
    call, graph = example_call(module, inputs, request), Graph()
    declared = {
        name: (dtype_of(tensor.dtype), None if name in request.bindings.shapes else tuple(tensor.shape))
        for name, tensor in call.tensors.items()
    }
    values, _ = request.bindings.declare(graph, declared)
    limits.check_tensors((), values.values())
    flat = Flat(module, call)
    sample = {name: array_of(tensor) for name, tensor in call.tensors.items()}
    try:
        trace = export(flat, {name: value.shape for name, value in values.items()})
        guards.check_not_fixed(trace, values)
        source = _read(trace.program, flat, graph, values, request)
    except InvalidError:
        check_writes(flat, sample)  # PyTorch's own message for this does not name the attribute.
        raise
    source.as_samples = partial(as_samples, names=list(values), module=module)
    if not source.unsupported and not source.open_dims:
        trials = Trials(cast(TorchReference, source.open_reference()), sample, trace.sizes)
        with _as_flaw(source, request):
            if trace.assigns:
                check_attributes(flat, trials, trace.sizes)
            guards.check_trace(trace, flat, trials)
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
    source = _read(program, None, graph, values, request)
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


def _read(
    program: ExportedProgram, module: Flat | None, graph: Graph, inputs: Mapping[str, Value], request: Request
) -> Source:
    with quietly():
        with reported("PyTorch cannot rewrite the model without its writes into tensors"):
            program = without_shared_writes(program)
        try:
            unsupported = import_program(program, graph, inputs)
        except InvalidError:
            if not open_dims(graph):  # Otherwise they may be the cause, and are reported first.
                raise
            unsupported = []
    if not unsupported and not open_dims(graph):
        graph = keep_as_state(graph, request.state)
    return Source(
        {SOLE_FUNCTION: graph},
        partial(TorchReference, program, module, graph, inputs, request.state),
        traced=module is not None,
        unsupported=unsupported,
    )
