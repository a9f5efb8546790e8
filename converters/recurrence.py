"""`state={"past": "present"}`: turning an input and an output of a model into state."""

from __future__ import annotations

from collections.abc import Mapping

from mil_lower.graph import dims, ops
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.rewrite import Rewriter, copy_results


def keep_as_state(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """Each input becomes a state of the same name, which starts as zeros and takes the output's value after a call."""
    if not isinstance(pairs, Mapping):
        raise InvalidError(f"state must map inputs to outputs, as in {{'past': 'present'}}, not {pairs!r}")
    if not pairs:
        return graph
    for past, present in pairs.items():
        _check_pair(graph, past, present)
    copy = Graph(graph.name)
    copy.inputs = {name: value for name, value in graph.inputs.items() if name not in pairs}
    copy.states = graph.states | {past: graph.inputs[past] for past in pairs}
    copy_results(graph, copy, Rewriter())
    for past, present in pairs.items():
        # An output's size may be known only at run time, as after a Reshape to a computed shape.
        copy.update(past, ops.reshape(copy.outputs[present], copy.states[past].shape))
    # A prediction must return something, so a model that has no other output keeps these.
    copy.outputs = {name: value for name, value in copy.outputs.items() if name not in pairs.values()} or copy.outputs
    return copy


def _check_pair(graph: Graph, past: str, present: str) -> None:
    flag = f"--state {past}={present}"
    for kind, name, real in (("input", past, graph.inputs), ("output", present, graph.outputs)):
        if not isinstance(name, str) or name not in real:
            raise InvalidError(
                f"{flag}: the model has no {kind} '{name}'. Its {kind}s are {', '.join(map(repr, real))}"
            )
    before, after = graph.inputs[past], graph.outputs[present]
    if (
        before.dtype != after.dtype
        or before.ndim != after.ndim
        or not all(map(dims.may_equal, before.shape, after.shape))
        or (dims.is_static(*before.shape) and any(symbol.source is None for symbol in dims.symbols(after.shape)))
    ):
        raise InvalidError(
            f"{flag}: '{past}' is {before.type} but '{present}' is {after.type}, and a state has one fixed type "
            "(rule A10). If it grows from call to call, leave out --state and bound its dim with --dim NAME=1..N"
        )
    if flexible := dims.symbols(before.shape):
        raise InvalidError(
            f"{flag}: '{past}' is {before.type}, but a state has a fixed shape (rule A10): pass --dim {flexible[0]}=N"
        )
