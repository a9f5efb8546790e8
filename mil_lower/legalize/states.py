"""States that are kept exactly, although Core ML's are fp16 (rule A10).

While precision is chosen, such a state is float32 or int32 in the graph. Afterwards it is stored as fp16 digits.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Origin, Value, located
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.rewrite import Rewriter, copy_results
from mil_lower.graph.types import FLOAT16, FLOAT32, INT32, Type
from mil_lower.package.digits import BASE, EXPONENTS, LEADING_BITS, digit_count
from mil_lower.package.manifest import Signature


def widen_states(graph: Graph, names: Collection[str]) -> Graph:
    """The graph with those of its fp16 states in float32, and without the casts that rounded what is written to them.

    Functions that share a state must all be given its name.
    """
    if not (chosen := [name for name, value in graph.states.items() if name in names and value.dtype == FLOAT16]):
        return graph
    copy = graph.without_results()
    copy.states |= {name: Value(Type(FLOAT32, graph.states[name].shape), name=name) for name in chosen}
    written = {graph.updates[name] for name in chosen if name in graph.updates}
    for node in reversed(graph.nodes):
        if node.op.moves and not written.isdisjoint(node.outputs):
            written.update(value for value in node.operands if value.dtype == FLOAT16)

    def rebuild(node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        if node.op is ops.cast:
            return [ops.cast(operands[0], FLOAT32 if node.output in written else node.output.dtype)]
        dtypes = [value.dtype for value in node.operands]
        if node.op.moves and dtypes != [value.dtype for value in operands]:
            dtypes = [FLOAT32 if dtype == FLOAT16 else dtype for dtype in dtypes]
        return node.op.apply(*map(ops.cast, operands, dtypes), **attrs)

    given = {graph.states[name]: copy.states[name] for name in chosen}
    copy_results(graph, copy, Rewriter(given=given, apply=rebuild, restore=lambda new, old: ops.cast(new, old.dtype)))
    for name in copy.updates.keys() & chosen:
        rounding = copy.updates[name].made_by(ops.cast)
        with located(Origin("state", name)):
            copy.updates[name] = ops.cast(rounding.operands[0] if rounding else copy.updates[name], FLOAT32)
    return after_pass("widen_states", copy)


def store_as_digits(graph: Graph, signature: Signature) -> tuple[Graph, Signature]:
    """The graph with fp16 states only, and its signature. A number's digits lie side by side along the last axis."""
    if not (wide := {name: value for name, value in graph.states.items() if digit_count(value.dtype)}):
        return graph, signature
    copy, given = graph.without_results(), {}
    ports = {port.feature: port for port in signature.states}
    for name, value in wide.items():
        count = digit_count(value.dtype)
        shape = (*value.shape[:-1], value.shape[-1] * count)
        ports[name] = replace(ports[name], carried=list(map(int, shape)), digits=count)
        copy.states[name] = Value(Type(FLOAT16, shape), name=name)
        with located(Origin("state", ports[name].name)):
            rows = ops.cast(ops.reshape(copy.states[name], (-1, count)), value.dtype)
            given[value] = ops.reshape(_number(*(ops.narrow(rows, 1, i, 1) for i in range(count))), value.shape)
    copy_results(graph, copy, Rewriter(given=given))
    for name in [name for name in wide if name in copy.updates]:
        with located(Origin("state", ports[name].name)):
            rows = ops.concatenate(_digits(ops.reshape(copy.updates[name], (-1, 1))), 1)
            copy.updates[name] = ops.reshape(ops.cast(rows, FLOAT16), copy.states[name].shape)
    return after_pass("store_as_digits", copy), replace(signature, states=list(ports.values()))


def _number(a: Value, b: Value, c: Value, exponent: Value | None = None) -> Value:
    if exponent is None:
        return a + (b + c * BASE) * BASE
    return (a + (b + c * (1 / BASE)) * (1 / BASE)) * _two_to_the(exponent)


def _digits(x: Value) -> list[Value]:
    """The digits of `x`. No step rounds, so they depend neither on a device's rounding nor on the casts it keeps."""
    if x.dtype == INT32:
        return [x % BASE, x // BASE % BASE, x // BASE**2]
    finite = abs(x) < math.inf
    size = ops.maximum(ops.where(finite, abs(x), 1), 2.0 ** (EXPONENTS[0] + LEADING_BITS + 1))
    exponent = ops.floor(ops.log(size) * math.log2(math.e)) - (LEADING_BITS - 1)
    scaled = x * _two_to_the(-exponent)
    high = ops.floor(scaled)
    rest = ops.where(finite, scaled - high, 0) * BASE
    middle = ops.floor(rest)
    return [high, middle, ops.floor((rest - middle) * BASE), exponent]


def _two_to_the(exponent: Value) -> Value:
    """A power of two, read from a table because nothing says that MIL's exp2 is exact."""
    index = ops.cast(ops.floor(exponent - EXPONENTS[0]), INT32)
    return ops.take(constant(np.ldexp(1.0, EXPONENTS), FLOAT32), index, wraps=False)
