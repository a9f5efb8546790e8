"""Giving a graph inputs and outputs that Core ML can carry: float or int32 arrays of rank 1 to 5 (rules A2, A5)."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.dim_flags import dim_flag
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.feeds import describe_range
from mil_lower.graph.function import Graph
from mil_lower.graph.op import sizes
from mil_lower.graph.rewrite import Rewriter, copy_results
from mil_lower.graph.types import BOOL, COMPLEX64, FLOAT16, FLOAT32, INT32, Type
from mil_lower.legalize.dim_ranges import require_workable_ranges
from mil_lower.legalize.empty import filled, filled_shape, may_be_empty
from mil_lower.legalize.large_sizes import avoid_large_sizes
from mil_lower.legalize.narrowing import narrowed, relabel
from mil_lower.lowering.target import Target
from mil_lower.package.manifest import Port, Signature
from mil_lower.package.names import Namer
from mil_lower.package.packing import carried_dtype


def wrap_boundary(graph: Graph, target: Target, halved: Collection[str] = ()) -> tuple[Graph, Signature]:
    """The graph under the package's names and types, and the mapping back to the source's.

    The float inputs and outputs that `halved` names are carried as fp16. For the outputs, `halve_outputs` sees to it.
    """
    require_workable_ranges(graph)
    graph = avoid_large_sizes(graph)  # While int64 sizes can still be told from the package's int32.
    outer, namer = Graph(graph.name), Namer()
    symbols = dims.symbols(tuple(value.shape for value in graph.inputs.values()))
    signature = Signature(dims={symbol.name: describe_range(symbol) for symbol in symbols})
    given: dict[Value, Value] = {}
    for name, value in graph.states.items():
        with located(Origin("state", name)):
            port = _port(name, namer.claim(name), value.type, target)
            dtype = INT32 if value.dtype.kind in "iu" else FLOAT16  # `store_as_digits` sees to the integers.
            given[value] = _unpack(outer.state(port.feature, dtype, _carried_shape(value.type, target)), value.type)
            signature.states.append(port)
    for name, value in graph.inputs.items():
        with located(Origin("input", name)):
            port = _port(name, namer.claim(name), value.type, target, name in halved)
            dtype = FLOAT16 if port.half else carried_dtype(value.dtype)
            carried = outer.input(port.feature, dtype, _carried_shape(value.type, target))
            given[value] = _unpack(carried, value.type)
            signature.inputs.append(port)
    if not outer.inputs:  # Core ML cannot load a model without one (rule A15).
        signature.filler = namer.claim("unused")
        outer.input(signature.filler, "float32", (1,))

    inner = copy_results(graph, Graph(), Rewriter(given=given))
    for name, value in inner.outputs.items():
        with located(Origin("output", name)):
            port = _port(name, namer.claim(name), value.type, target, name in halved)
            outer.output(port.feature, _pack(value, target))
            shapes = {"shape": value.shape, "carried": outer.outputs[port.feature].shape}
            port.ranges = {key: list(map(dims.describe_sizes, s)) for key, s in shapes.items() if dims.symbols(s)}
            for axis, size in enumerate(value.shape):
                if dims.depends_on_data(size) and may_be_empty((size,)):
                    port.counts[str(axis)] = namer.claim(f"{name}_count")
                    outer.output(port.counts[str(axis)], sizes([size], INT32))
            signature.outputs.append(port)
    for port in signature.states:
        if port.name in inner.updates:
            with located(Origin("state", port.name)):
                new = _pack(inner.updates[port.name], target)
                outer.update(port.feature, ops.cast(new, outer.states[port.feature].dtype))
    return outer, signature


def halve_outputs(graph: Graph, signature: Signature) -> Graph:
    """Casts outputs to fp16. It runs after precision is chosen, so that measuring sees unrounded fp32 results."""
    copy, halved = graph.without_results(), {port.feature: port.name for port in signature.outputs if port.half}
    copy.outputs, copy.updates = dict(graph.outputs), graph.updates
    for feature, name in halved.items():
        with located(Origin("output", name)):
            copy.outputs[feature] = ops.cast(graph.outputs[feature], FLOAT16)
    return copy


def _port(name: str, feature: str, type: Type, target: Target, halved: bool = False) -> Port:
    def spelled(shape: Shape) -> list[int | str]:
        return [size if isinstance(size, int) else "?" if dims.depends_on_data(size) else str(size) for size in shape]

    if 0 in type.shape:
        raise UnsupportedError(
            f"it is {type}, and Core ML cannot carry an empty tensor (rule A6): "
            "remove it from the model, or pass --fix if it is an input"
        )
    half = halved and type.dtype.kind in "fc" and type.dtype != FLOAT16
    return Port(name, feature, type.dtype.name, spelled(type.shape), spelled(_carried_shape(type, target)), half=half)


def _carried_shape(type: Type, target: Target) -> Shape:
    shape = list(type.shape or (1,))
    if type.dtype == COMPLEX64:
        shape[-1] *= 2
    while len(shape) > target.max_rank:
        pairs = [i for i in range(len(shape) - 1) if dims.is_static(*shape[i : i + 2]) or 1 in shape[i : i + 2]]
        if not pairs:
            raise UnsupportedError(
                f"it is {type}, and Core ML carries at most rank {target.max_rank} (rule A1): {_pins(shape, target)}"
            )
        shape[pairs[0] : pairs[0] + 2] = [shape[pairs[0]] * shape[pairs[0] + 1]]
    return tuple(shape)


def _pins(shape: list[Dim], target: Target) -> str:
    """Advice to fix the fewest dims that leave enough fixed axes side by side."""
    symbols = [symbol for symbol in dims.symbols(tuple(shape)) if symbol.source is None]
    for count in range(1, len(symbols) + 1):
        for chosen in itertools.combinations(symbols, count):
            fixed = [dims.is_static(size) for size in dims.substitute(tuple(shape), {s: s.high for s in chosen})]
            if len(shape) - sum(a and b for a, b in itertools.pairwise(fixed)) <= target.max_rank:
                return f"pass {' '.join(dim_flag(s.name, [s.high]) for s in chosen)}, or other fixed sizes"
    return "reshape it in the model"


def _unpack(carried: Value, type: Type) -> Value:
    if type.dtype == COMPLEX64:
        *leading, last = type.shape or (1,)
        pairs = ops.reshape(ops.cast(carried, FLOAT32), (*leading, 2 * last))
        return ops.reshape(ops.view_as_complex(pairs), type.shape)
    value = ops.reshape(carried, type.shape)
    return relabel(value, type.dtype) if type.dtype.kind in "iu" else ops.cast(value, type.dtype)


def _pack(value: Value, target: Target) -> Value:
    """The value in the dtype and shape that the package returns. A length that turns out to be 0 is padded to 1."""
    shape = _carried_shape(Type(value.dtype, filled_shape(value.shape)), target)
    if value.dtype == COMPLEX64:
        pairs = ops.view_as_real(ops.with_rank(value, max(value.ndim, 1)))
        value = ops.reshape(pairs, (*value.shape, 2)) if may_be_empty(value.shape) else pairs
    elif value.is_constant and value.dtype != BOOL:
        value = narrowed(value)
    return ops.reshape(filled(ops.cast(value, carried_dtype(value.dtype))), shape)
