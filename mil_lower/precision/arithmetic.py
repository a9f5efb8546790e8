"""Computing one node in fp32, or as the package will. fp16 numbers are held as float32, which NumPy is fast with."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import Error
from mil_lower.graph.evaluation import Evaluator, Memo, compute_seeded, compute_without_fp16, widened
from mil_lower.graph.function import Graph
from mil_lower.graph.in_place import write_patch, writes_in_place
from mil_lower.graph.op import AnyOp
from mil_lower.graph.readers import Readers
from mil_lower.graph.rows import Rows, rows_or_array
from mil_lower.graph.traits import Role
from mil_lower.graph.types import FLOAT16, FLOAT32, Array, DType, Type
from mil_lower.graph.weights import Weight
from mil_lower.legalize.decompose import decompose
from mil_lower.lowering.target import Target
from mil_lower.precision.casting import halved_nodes, limited
from mil_lower.precision.halving import LARGEST
from mil_lower.precision.plan import Plan, floats, is_weight
from mil_lower.simulator.tensors import round_to_fp16


class Arithmetic:
    """Computes nodes exactly or rounded. Results are cached until `forget`, and shared among probes and precisions."""

    def __init__(self, graph: Graph, plan: Plan, target: Target) -> None:
        self.plan, self._target = plan, target
        self.halved, self._in_fp16 = halved_nodes(graph, plan)
        self._writes = writes_in_place(graph)
        self._cached = Memo()

    def forget(self) -> None:
        self._cached.entries.clear()

    def load(self, weight: Weight) -> Array:
        return self._cached(weight, None, lambda: widened(rows_or_array(weight)))

    def writes_state(self, node: Node) -> bool:
        return node in self._writes

    def as_state(self, value: Value, array: Array) -> Array:
        """The array to keep as a state: a copy, rounded if the state is fp16. One written in place needs neither."""
        is_own = array.flags.writeable and (array.flags.owndata or isinstance(array.base, mmap.mmap))
        return array if self._writes and is_own else _stored(value, array).copy()

    def exact(self, node: Node, arrays: list[Array], attrs: dict[str, Any]) -> Sequence[Array]:
        if node in self._writes:
            return [write_patch(arrays[0], _stored(node.output, arrays[1]), attrs["starts"])]
        if node.regions or node.symbols:
            return compute_seeded(node, arrays, attrs)
        return self._cached((node, *map(id, arrays)), arrays, lambda: compute_seeded(node, arrays, attrs))

    def rounded(self, node: Node, arrays: list[Array], attrs: dict[str, Any]) -> Sequence[Array]:
        if node not in self.halved and node.op is ops.floor_divide:
            return self._stepwise(node, arrays, attrs, FLOAT32) or self.exact(node, arrays, attrs)
        if node not in self.halved or node in self._writes:
            return self.exact(node, arrays, attrs)
        arrays = self.limited(node, arrays)
        if node.op.moves:  # Rounding the result instead spares rounding all of a table.
            results = self.exact(node, arrays, attrs)
            whole = any(value.dtype.kind == "f" and value not in self._in_fp16 for value in node.operands)
            return [_round(array) for array in results] if whole or node.attrs.get("fill") else results
        arrays = [self._operand(value, array) for value, array in zip(node.operands, arrays, strict=True)]
        if node.has(Role.PICKS):  # Its results are among its operands.
            return compute_seeded(node, arrays, attrs)
        if self._is_decomposed(node) and (stepwise := self._stepwise(node, arrays, attrs, FLOAT16)):
            return stepwise
        if node.op.elementwise:  # A slope, say, becomes a constant.
            attrs = {name: float(np.float16(attr)) if isinstance(attr, float) else attr for name, attr in attrs.items()}
        if epsilon := attrs.get("epsilon"):  # The lowering keeps it from rounding to zero.
            attrs = attrs | {"epsilon": float(max(np.float16(epsilon), np.finfo(FLOAT16).smallest_subnormal))}
        return [_round(array) for array in compute_seeded(node, arrays, attrs)]

    def limited(self, node: Node, arrays: list[Array]) -> list[Array]:
        """The operands, with masks limited as the package limits them."""
        limits = [self.plan.limits.get((node, index)) for index in range(len(arrays))]
        keeps = self.plan.keeps_infinities_at(node)
        return [limited(np.asarray(a), n, keeps, np) if n else a for a, n in zip(arrays, limits, strict=True)]

    def _is_decomposed(self, node: Node) -> bool:
        """Whether MIL takes several steps for the node in fp16. Some ops have a sound form only in fp32."""
        if node.op.body is None or not node.op.pure:
            return node.op is ops.floor_divide
        operands = [v if v.is_known or v.dtype.kind != "f" else Value(Type(FLOAT16, v.shape)) for v in node.operands]
        return self._target.rule_for(Node(node.op, operands, node.attrs, [v.type for v in node.outputs])) is None

    def _stepwise(self, node: Node, arrays: list[Array], attrs: dict[str, Any], dtype: DType) -> list[Array] | None:
        types = tuple(Type(dtype if array.dtype.kind == "f" else array.dtype, array.shape) for array in arrays)
        if not floats(node.operands) or not (decomposed := _decomposed(node.op, types, self._target, **attrs)):
            return None
        steps, readers = decomposed
        evaluator = Evaluator(dict(zip(steps.inputs.values(), arrays, strict=True)), _as_declared)
        evaluator.finish(readers)
        return [widened(evaluator[value]) for value in steps.results]

    def _operand(self, value: Value, array: Array) -> Array:
        if value in self._in_fp16 or array.dtype.kind != "f":
            return array
        if isinstance(value.data, np.ndarray):
            return self._cached(id(array), array, lambda: _round(limited(widened(array), LARGEST, True, np)))
        return self._cached(id(array), array, partial(_round, array)) if is_weight(value) else _round(array)


def _as_declared(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
    results = compute_without_fp16(node, arrays, attrs)
    return results if node.op.moves or node.outputs[0].dtype != FLOAT16 else [_round(array) for array in results]


@dims.cached
def _decomposed(op: AnyOp, types: tuple[Type, ...], target: Target, /, **attrs: Any) -> tuple[Graph, Readers] | None:
    """The graph of MIL's steps for an op, each of which rounds. None if they depend on the op's constants."""
    graph = Graph()
    try:
        operands = [graph.input(str(index), *type) for index, type in enumerate(types)]
        for index, value in enumerate(op.apply(*operands, **attrs)):
            graph.output(str(index), value)
        graph = decompose(graph, target)
    except Error:
        return None
    return graph, Readers(graph.results)


def _stored(value: Value, array: Array) -> Array:
    return _round(array) if value.dtype == FLOAT16 else np.asarray(array)


def _round(array: Array) -> Array:
    if array.dtype.kind != "f":
        return array
    held: Any = array
    if isinstance(held, Rows):
        return cast(Array, held.mapped(_round, FLOAT32))
    if array.ndim == 2 and array.flags.f_contiguous:
        return round_to_fp16(widened(array.T)).T
    return round_to_fp16(array.astype(FLOAT32, copy=False))
