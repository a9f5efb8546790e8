"""Computing in fp16 wherever that is sound, and in fp32 elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Origin, Value, located, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.compressed import compressed_node
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.rewrite import translate
from mil_lower.graph.types import FLOAT16, FLOAT32, DType, Type
from mil_lower.graph.weights import Weight
from mil_lower.precision.halving import LARGEST, halved
from mil_lower.precision.hazards import plan_precision
from mil_lower.precision.plan import Keep, Plan, floats, is_weight, largest_code


def choose_precision(
    graphs: Mapping[str, Graph], precision: str, keep_fp32: Keep = lambda node: None, *, scan_weights: bool = False
) -> tuple[dict[str, Graph], dict[Node, str]]:
    """The graphs in that precision, and the reason for each node that stays in fp32 among fp16 ones."""
    if precision == "fp32":
        return {name: to_fp32(graph) for name, graph in graphs.items()}, {}
    plans = {name: plan_precision(graph, keep_fp32, scan_weights=scan_weights) for name, graph in graphs.items()}
    reasons = {node: reason for plan in plans.values() for node, reason in plan.fp32.items()}
    return {name: apply_plan(graph, plans[name]) for name, graph in graphs.items()}, reasons


def to_fp32(graph: Graph) -> Graph:
    """Compute in fp32 what the source computes in fp16."""
    nodes = [node for node in nested(graph.nodes) if not node.op.moves and node.op is not ops.cast]
    if not any(value.dtype == FLOAT16 for node in nodes for value in node.operands):
        return graph
    return apply_plan(graph, Plan(dict.fromkeys(nodes, "")), default=FLOAT32)


def apply_plan(graph: Graph, plan: Plan, default: DType = FLOAT16) -> Graph:
    cast = translate(graph, _Caster(graph, plan, default), restore=lambda new, old: ops.cast(new, old.dtype))
    return after_pass("apply_plan", cast)


def halved_nodes(graph: Graph, plan: Plan, default: DType = FLOAT16) -> tuple[set[Node], set[Value]]:
    """The nodes that will compute in fp16, and the values that will be held in it.

    A node that only moves data does so in the dtype that the data has, if that is fp16 or a reader needs fp32.
    """
    nodes, needs_fp32 = list(nested(graph.nodes)), set(graph.outputs.values())
    needs_fp32.update(value for value in graph.updates.values() if value.dtype == FLOAT32)
    for node in reversed(nodes):
        if node in plan.fp32 or node.regions or (_copies(node) and node.outputs[0] in needs_fp32):
            needs_fp32.update(node.operands)
    found: set[Node] = set()
    held = {v for node in nodes for v in node.operands if v.dtype == FLOAT16 and (v.node is None or is_weight(v))}
    for node in nodes:
        data, results = floats(node.operands), floats(node.outputs)
        if node.regions or compressed_node(node.outputs[0]) or (node.op is ops.cast and data):
            passes_on = node.op is ops.cast and _widens(node) and data[0] in held
            held.update(value for value in results if value.dtype == FLOAT16 or passes_on)
            continue
        is_half = node not in plan.fp32 and default == FLOAT16
        if node.op.moves and data:
            computed = [value for value in data if not is_weight(value)]
            stays_fp32 = bool(computed) and held.isdisjoint(computed) and node.outputs[0] in needs_fp32
            needs_its_fill = node in plan.fp32 and bool(node.attrs.get("fill"))
            is_half = (held.issuperset(data) and not needs_its_fill) or (is_half and not stays_fp32)
        if is_half:
            found.add(node)
            held.update(results)
    return found, held


class _Caster:
    """Rebuilds each node in its own precision. A value stays as it was made, and each reader casts it if need be."""

    def __init__(self, graph: Graph, plan: Plan, default: DType) -> None:
        self.plan, self.halved = plan, halved_nodes(graph, plan, default)[0]

    def __call__(self, node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        if node.regions or compressed_node(node.outputs[0]):
            return node.op.apply(*map(ops.cast, operands, [value.dtype for value in node.operands]), **attrs)
        if node.op is ops.cast and floats(operands):
            return operands if _widens(node) else [ops.cast(operands[0], node.output.dtype)]
        dtype = FLOAT16 if node in self.halved else FLOAT32
        if "dtype" in attrs and np.dtype(attrs["dtype"]).kind == "f":
            attrs = attrs | {"dtype": dtype}
        return node.op.apply(*[self._operand(node, i, value, dtype) for i, value in enumerate(operands)], **attrs)

    def _operand(self, node: Node, index: int, value: Value, dtype: DType) -> Value:
        if value.dtype.kind != "f":
            return value
        if dtype == FLOAT16 and (limit := self.plan.limits.get((node, index))):
            with located((value.node and value.node.origin) or Origin("Mask", value.name or "mask")):
                return _limited_mask(value, limit, self.plan.keeps_infinities_at(node))
        if dtype == FLOAT16 != value.dtype and (own := compressed_node(value)):
            source = compressed_node(node.operands[index]) or own
            return own.with_operands(*[self._operand(source, i, part, dtype) for i, part in enumerate(own.operands)])[0]
        if dtype == FLOAT16 != value.dtype and isinstance(value.data, Weight):
            factor = largest_code(node) if compressed_node(node.outputs[0]) and index == 1 else 1
            checked = node.operands[index] not in self.plan.scanned
            return Value(Type(dtype, value.shape), data=halved(value.data, checked=checked, factor=factor))
        if dtype == FLOAT16 != value.dtype and isinstance(value.data, np.ndarray):
            # A finite constant that overflows here is a bound that is never reached.
            return constant(limited(value.data, LARGEST, True, np), dtype)
        return ops.cast(value, dtype)


def _widens(cast: Node) -> bool:
    return cast.output.dtype.kind == "f" and cast.output.dtype.itemsize > cast.operands[0].dtype.itemsize


def _copies(node: Node) -> bool:
    return node.op.moves or (node.op is ops.cast and len(floats((*node.operands, node.output))) == 2)


def _limited_mask(mask: Value, limit: float, keep_infinities: bool) -> Value:
    """The mask in fp16, clipped to ±limit. A choice among constants is rebuilt from clipped ones, without fp32."""
    if mask.data is not None:
        array = mask.data.load() if isinstance(mask.data, Weight) else mask.data
        return constant(limited(array, limit, keep_infinities, np), FLOAT16)
    if (node := mask.node) is None or not _picks_constants(mask):
        return ops.cast(limited(mask, limit, keep_infinities, ops), FLOAT16)
    parts = [_limited_mask(v, limit, keep_infinities) if v.dtype.kind == "f" else v for v in node.operands]
    return node.with_operands(*parts)[0]


def _picks_constants(value: Value, depth: int = 6) -> bool:
    if (node := value.node) is None or not depth:
        return value.is_constant
    moves = node.op.moves and "fill" not in node.attrs
    return moves and all(_picks_constants(operand, depth - 1) for operand in floats(node.operands))


def limited(x: Any, limit: float, keep_infinities: bool, library: Any) -> Any:
    clipped = library.clip(x, -limit, limit)
    return library.where(abs(x) == np.inf, x, clipped) if keep_infinities else clipped
