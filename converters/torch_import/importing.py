"""An exported program as a `Source`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from torch.export import ExportedProgram

from mil_lower.converters.recurrence import keep_as_state
from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_import.exporting import Flat
from mil_lower.converters.torch_import.failures import quietly, reported
from mil_lower.converters.torch_import.program import (
    changed_buffers,
    changed_weights,
    program_results,
    read_buffers,
    set_results,
)
from mil_lower.converters.torch_import.reference import TorchReference
from mil_lower.converters.torch_import.structure import WITNESS
from mil_lower.converters.torch_import.views import without_shared_writes
from mil_lower.graph import limits
from mil_lower.graph.binding import open_dims
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.workflow.data import SOLE_FUNCTION


def import_source(
    program: ExportedProgram,
    module: Flat | None,
    graph: Graph,
    inputs: Mapping[str, Value],
    request: Request,
    fed: Sequence[Value] | None = None,
) -> tuple[Source, dict[str, Value]]:
    """Also returns the witnesses. The program reads the `inputs`, or else what is `fed`."""
    limits.check_tensors((), inputs.values())
    outputs: dict[str, Value] = {}
    unsupported: list[str] = []
    with quietly():
        with reported("PyTorch cannot rewrite the model without its writes into tensors"):
            program = without_shared_writes(program, is_ours=module is not None)
        if module is None and (weights := changed_weights(program)):
            raise UnsupportedError(f"it changes '{weights[0]}': convert the module, or make that tensor a buffer")
        buffers = changed_buffers(program)
        try:
            held = read_buffers(graph, buffers)
            outputs, changed, unsupported = program_results(program, fed or list(inputs.values()), held)
            set_results(graph, {name: x for name, x in outputs.items() if not name.startswith(WITNESS)}, changed)
        except InvalidError:
            if not open_dims(graph):  # Otherwise they may be the cause, and are reported first.
                raise
    if not unsupported and not open_dims(graph):
        graph = keep_as_state(graph, request.state)
    source = Source(
        {SOLE_FUNCTION: graph},
        partial(TorchReference, program, module, graph, inputs, request.state, buffers),
        traced=module is not None,
        unsupported=unsupported,
    )
    return source, {name: value for name, value in outputs.items() if name.startswith(WITNESS)}
