"""Finding the nodes that fp16 would break whatever the inputs, and the masks that it can hold once they are limited."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.compressed import compressed_node
from mil_lower.graph.weights import Weight
from mil_lower.legalize.halving import LARGEST, SMALLEST_NORMAL, VANISHING
from mil_lower.legalize.magnitudes import (
    ADDITIVE,
    PRODUCTS,
    SUMS,
    Estimate,
    estimate,
    of_constant,
    only_moves,
    smallest,
    terms_summed,
)

MASK = 1e4  # What a mask such as -3.4e38 becomes, so that several can be added (rule B5).

_COMPARISONS = {"equal", "not_equal", "less", "less_equal"}
_STEPS = _COMPARISONS | {"floor", "ceil", "rint", "round_away", "floor_divide", "fmod", "argmax", "argmin", "top_k"}
_PERIODIC = {"sin", "cos", "tan"}
_ROOTS = {"sqrt", "rsqrt", "log", "power"}
_SATURATING = {"softmax", "sigmoid", "exp"}

FORMULA = "its formula needs fp32"
RANGE = "a constant takes values outside fp16's range (rules B4, B5, B15)"
EPSILON = "an epsilon would vanish in fp16 (rule B15)"
SQUARES = "a long sum, or one of squares, can overflow fp16 (rule B21)"
EXACT = "index or phase arithmetic (rule B22)"

Keep: TypeAlias = Callable[[Node], str | None]  # The caller's reason to keep a node in fp32, if it has one.


@dataclass
class Plan:
    fp32: dict[Node, str] = field(default_factory=dict)  # With the reason.
    limits: dict[tuple[Node, int], float] = field(default_factory=dict)  # For operands that are masks.
    scanned: set[Value] = field(default_factory=set)  # Constants whose range has been taken into account.
    keeps_infinities: bool = False  # The model looks for the NaNs that a row of -inf makes.


def plan_precision(graph: Graph, keep_fp32: Keep, *, scan_weights: bool = False) -> Plan:
    """Weights are read only where they may be masks, unless `scan_weights`."""
    return _Planner(graph, keep_fp32, scan_weights).plan


def floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.dtype.kind == "f"]


def is_weight(value: Value) -> bool:
    return value.is_constant or compressed_node(value) is not None


def largest_code(compressed: Node) -> int:
    """How many times larger than its table's entries a compressed constant's numbers can be."""
    return 1 << int(compressed.attrs.get("bits", 0))


class _Planner:
    def __init__(self, graph: Graph, keep_fp32: Keep, scan_weights: bool) -> None:
        self.plan, self.scan_weights = Plan(), scan_weights
        self.nodes = [node for node in nested(graph.nodes) if not compressed_node(node.outputs[0])]
        self.inputs = set(graph.inputs.values())
        self.leaving = {*graph.results, *(v for node in self.nodes for r in node.regions for v in r.results)}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                self.readers[value].append(node)
        self.estimates: dict[Value, Estimate] = {}
        self.logits: set[Value] = set()  # Only exponentiated, so all very negative numbers are alike.
        self.rooted: set[Value] = set()  # On the way to a root, a logarithm or a divisor.
        self.wide: dict[Value, str] = {}  # May leave fp16's range, though the estimated scale does not.
        for node in reversed(self.nodes):
            self._look_ahead(node)
        for node in self.nodes:
            self._decide(node, keep_fp32(node))
        self._keep_exact()

    def _look_ahead(self, node: Node) -> None:
        name = node.op.name
        if (name in ("equal", "not_equal") and node.operands[0] is node.operands[1]) or name == "isnan":
            self.plan.keeps_infinities = True
        for value in floats(node.outputs):
            readers = self.readers[value]
            if value not in self.leaving and all(self._saturates(reader, value) for reader in readers):
                self.logits.add(value)
            if any(self._takes_root(reader, value) for reader in readers):
                self.rooted.add(value)

    def _saturates(self, reader: Node, value: Value) -> bool:
        name = reader.op.name
        if name in _SATURATING or (name == "attend" and all(value is not v for v in reader.operands[:3])):
            return True
        shifts = name in ("add", "maximum", "cast") or (name == "subtract" and value is reader.operands[0])
        return (shifts or only_moves(reader)) and reader.outputs[0] in self.logits

    def _takes_root(self, reader: Node, value: Value) -> bool:
        if reader.op.name in _ROOTS or (reader.op.name == "divide" and value is reader.operands[1]):
            return True
        return _is_linear(reader) and reader.outputs[0] in self.rooted

    def _estimate(self, value: Value, reader: Node) -> Estimate:
        if compressed := compressed_node(value):
            table = self._estimate(compressed.operands[1], compressed)
            return table._replace(scale=LARGEST) if table.scale * largest_code(compressed) > LARGEST else table
        if value.data is None:
            return self.estimates.get(value, Estimate())
        if value not in self.plan.scanned:
            may_be_mask = reader.op.elementwise or reader.op.name in ("attend", "strided_slice")
            if isinstance(value.data, Weight) and not (value.dtype.kind == "f" and (may_be_mask or self.scan_weights)):
                return Estimate(fixed=True)
            self.estimates[value] = of_constant(value.data.load() if isinstance(value.data, Weight) else value.data)
            self.plan.scanned.add(value)
        return self.estimates[value]

    def _decide(self, node: Node, asked: str | None) -> None:
        if node.regions:
            self._pass_through(node)
            return
        operands = {i: self._estimate(v, node) for i, v in enumerate(node.operands) if i != node.op.indices}
        limits = {} if asked or node.op.needs_fp32 else self._masks(node, operands)
        operands |= {i: operands[i]._replace(scale=1.0, mask=False) for i in limits}
        result = estimate(node, list(operands.values()))
        self.estimates.update(dict.fromkeys(node.outputs, result))
        if not floats((*node.operands, *node.outputs)):
            return
        spreading = self._spreading(node)
        reason = FORMULA if node.op.needs_fp32 else spreading or self._hazard(node, operands, result)
        if kept := asked or reason:
            self.plan.fp32[node] = kept
        if not reason:
            self.plan.limits.update({(node, index): limit for index, limit in limits.items()})
        elif limits:
            self.estimates[node.outputs[0]] = result._replace(scale=LARGEST, mask=True)

    def _pass_through(self, node: Node) -> None:
        for index, value in enumerate(node.outputs):
            ends = [region.results[index] for region in node.regions if len(region.results) == len(node.outputs)]
            found = [self._estimate(end, node) for end in ends if end.dtype == value.dtype]
            self.estimates[value] = max(found, key=lambda e: e.scale)._replace(fixed=False)

    def _masks(self, node: Node, operands: dict[int, Estimate]) -> dict[int, float]:
        """The operands to limit, where a mask meets the scores or the softmax. It is built in fp32 up to there."""
        name = node.op.name
        masks = [i for i, e in operands.items() if node.operands[i].dtype.kind == "f" and (e.huge or e.mask)]
        if name in ("softmax", "sigmoid"):
            return {i: LARGEST for i in masks if operands[i].mask}
        if name != "attend" and not (
            (name in ("add", "subtract", "where") and node.outputs[0] in self.logits)
            and any(e.learned and i not in masks for i, e in operands.items())
        ):
            return {}
        masks += [i for i in operands if node.operands[i].dtype.kind == "f" and self._is_input(node.operands[i])]
        return {i: MASK for i in masks if (i >= 4 if name == "attend" else not operands[i].learned)}

    def _is_input(self, value: Value) -> bool:
        while value.node is not None and value.node.op.moves and len(value.node.operands) == 1:
            value = value.node.operands[0]
        return value in self.inputs

    def _hazard(self, node: Node, operands: dict[int, Estimate], result: Estimate) -> str | None:
        name = node.op.name
        if floats(node.outputs) and (result.huge or (result.tiny and not result.fixed)):
            return EXACT if result.counted and not result.mask else RANGE
        for index, found in operands.items():
            value = node.operands[index]
            if value.dtype.kind != "f":
                continue
            if found.huge and not (value.is_constant and _is_loose_bound(node, index)):
                return RANGE
            vanishes = node.op.elementwise or (index < 2 and found.scale < (VANISHING if found.fixed else 1e-7))
            if found.tiny and vanishes and name not in ADDITIVE and not only_moves(node):
                return RANGE
        if name == "divide" and (smallest(node.operands[1]) or 1) < SMALLEST_NORMAL:
            return RANGE
        numbers = [attr for attr in node.attrs.values() if isinstance(attr, float) and name != "attend"]
        if any(LARGEST < abs(number) < np.inf for number in numbers):
            return RANGE
        if name in ("logsumexp", "log_softmax") and terms_summed(node) > LARGEST:
            return RANGE  # Each term of the sum within can be 1.
        if name == "layer_norm" and node.attrs["epsilon"] < 1e-6 * 0.99 and not result.learned:
            return EPSILON  # After a product with weights, a row's variance is far above any such epsilon.
        if name == "cast" and node.operands[0].dtype.kind in "iu" and node.operands[0].dtype.itemsize > 1:
            return EXACT if not result.fixed else None
        kept = [self.plan.fp32.get(value.node) for value in floats(node.operands) if value.node]
        if name == "arange" or (result.counted and name not in PRODUCTS and EXACT in kept):
            return EXACT
        return None

    def _spreading(self, node: Node) -> str | None:
        """Follows epsilons and sums of squares from where they start to the root or division that ends them."""
        name, result = node.op.name, node.outputs[0]
        reason = next((self.wide[value] for value in node.operands if value in self.wide), None)
        if reason is None:
            if name in ADDITIVE and result in self.rooted and any(map(_is_epsilon, node.operands)):
                reason = EPSILON
            elif _is_long_sum(node) or (_is_square(result) and any(map(_sums_squares, self.readers[result]))):
                reason = SQUARES
            if reason:
                self.wide[result] = reason
            return reason
        if name in PRODUCTS and result not in self.rooted:
            return None
        alone = all(value in self.wide or value.is_constant for value in floats(node.operands))
        if (_is_linear(node) and alone) or (
            result in self.rooted and (_is_linear(node) or name in {*PRODUCTS, "sqrt"})
        ):
            self.wide[result] = reason
        return reason

    def _keep_exact(self) -> None:
        """Keeps what leads to a step or a phase, if that starts from counts, running sums or the inputs themselves."""
        wanted: set[Value] = set()
        for node in reversed(self.nodes):
            name, data = node.op.name, floats(node.operands)
            if node.regions:
                if wanted.intersection(node.outputs):
                    wanted.update(data, *(floats(region.results) for region in node.regions))
                if node.op.name == "while_loop":  # A counter that fp16 stops at 2048 would never end the loop.
                    test, body = node.regions
                    carried = zip(test.parameters, body.results, node.operands, strict=True)
                    wanted.update(
                        v for one, *ends in carried if self.readers[one] or one.size == 1 for v in floats(ends)
                    )
                continue
            found = [self.estimates.get(value, Estimate()) for value in data]
            steps = name in _STEPS or name in _PERIODIC or (name == "cast" and node.output.dtype.kind in "iub")
            if steps and found and (any(e.indexed for e in found) or not any(e.learned for e in found)):
                keep = True
            else:
                learned = self.estimates[node.outputs[0]].learned
                simple = node.op.elementwise or only_moves(node) or name in SUMS or name == "resize"
                keep = not wanted.isdisjoint(node.outputs) and (simple or not learned) and not _is_lookup(node)
            if keep:
                self.plan.fp32.setdefault(node, EXACT)
                wanted.update(data)


def _is_linear(node: Node) -> bool:
    scales = node.op.name in ("multiply", "divide") and node.operands[1].is_constant
    scales |= node.op.name == "multiply" and node.operands[0].is_constant
    return scales or only_moves(node) or node.op.name in ADDITIVE or node.op.name in SUMS


def _is_lookup(node: Node) -> bool:
    """A table this large is an embedding, and would double the package."""
    return node.op.indices == 1 and is_weight(node.operands[0]) and bool(node.operands[0].size > 2**20)


def _is_epsilon(value: Value) -> bool:
    return value.dtype.kind == "f" and value.size == 1 and (smallest(value) or 1) < VANISHING


def _is_long_sum(node: Node) -> bool:
    return node.op.name == "reduce_sum" and node.output.dtype.kind == "f" and terms_summed(node) > LARGEST / 4


def _is_square(value: Value) -> bool:
    node = value.node
    return node is not None and node.op.name == "multiply" and node.operands[0] is node.operands[1]


def _sums_squares(reader: Node) -> bool:
    name = reader.op.name
    return name in SUMS or name == "sqrt" or (name == "add" and all(map(_is_square, reader.operands)))


def _is_loose_bound(node: Node, index: int) -> bool:
    """Whether the constant is a limit that no fp16 number reaches."""
    bound = node.operands[index].data
    if not isinstance(bound, np.ndarray):
        return False
    lower = node.op.name == "maximum" or (node.op.name, index) == ("clip", 1)
    upper = node.op.name == "minimum" or (node.op.name, index) == ("clip", 2)
    return bool((lower and (bound < LARGEST).all()) or (upper and (bound > -LARGEST).all()))
