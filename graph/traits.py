"""What passes may assume of an op. Each op declares this beside its definition, and tests hold it to its word."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mil_lower.graph import dims, intervals
from mil_lower.graph.core import Node
from mil_lower.graph.dims import Shape
from mil_lower.graph.intervals import Interval
from mil_lower.graph.scaling import Scaling, scales
from mil_lower.graph.timing import Streams


class Role(enum.Flag):
    """The kinds of arithmetic that matter to the range and the rounding of a result."""

    NONE = 0
    ADDS = enum.auto()  # Its operands meet element by element on one scale, as in x + y or maximum(x, y).
    SUMS = enum.auto()  # It adds up one operand along some axes.
    PICKS = enum.auto()  # It keeps the largest or smallest elements, so a mask does not get through.
    CONTRACTS = enum.auto()  # It sums products of its operands, as a layer with weights does.
    COUNTS = enum.auto()  # Its result follows from sizes alone.
    BOUNDED = enum.auto()  # Its result is taken to be of ordinary size, whatever the size of the operands.
    SATURATES = enum.auto()  # All very negative operands give the same result.
    SUMS_EXPONENTIALS = enum.auto()  # It holds a sum in which every term can be 1.
    STEEP = enum.auto()  # Near zero, a small change in its first operand is a large one in the result.
    NORMALIZES = enum.auto()  # It divides its first operand by a measure of that operand's size.
    STEPS = enum.auto()  # Its result jumps, so that rounding an operand can change a decision.
    ROUNDS = enum.auto()  # It moves each float to the nearest point of a grid, such as a whole number or a code.
    PERIODIC = enum.auto()  # It needs its operand's absolute precision, not its relative one.
    SIGNS = enum.auto()  # Its result tells only on which side of zero the operand lies.
    ANGLE = enum.auto()  # Its result is the angle of a point, and jumps from π to −π across the negative axis.
    WRAPS = enum.auto()  # An integer result can leave the range of the operands' dtype.


class Layout(NamedTuple):
    """The axes of a weight that run over its layer's outputs and inputs."""

    outputs: int
    inputs: int


@dataclass(frozen=True, eq=False)
class Traits:
    """`Traits()` declares that nothing may be assumed."""

    role: Role = Role.NONE
    # How the results change when the operands are scaled.
    scaling: Scaling | None = None
    # Takes a node and an interval for each operand but its indices, and gives one for its first result.
    bounds: Callable[..., Interval] | None = None
    # The dims that are summed away for each element of the result.
    contracts: Callable[[Node], Shape] | None = None
    # By position, the operands that are a layer's weights if they are constant.
    weights: Callable[[Node], Mapping[int, Layout]] | None = None
    # The positions of operands that place something in a picture, more finely than fp16 can.
    coordinates: Callable[[Node], Sequence[int]] | None = None
    # Dims whose product is the number of multiply-accumulates, if that is not the result's and the contracted ones.
    cost: Callable[[Node], Shape] | None = None
    # What it does along an axis that is time.
    streams: Streams | None = None

    def streaming(self, streams: Streams) -> Traits:
        return replace(self, streams=streams)


UNDECLARED = Traits()  # The default, which a test forbids.
OPAQUE = Traits()  # For an op of which passes may assume nothing.
LAYER_SCALING = scales("a, b, a*b -> a*b")  # Of an input, a weight and a bias.
LINEAR = Traits(scaling=scales("a -> a"))
COPYING = Traits(scaling=scales("a -> a"), bounds=lambda node, *parts: intervals.hull(*parts))


def reduced_dims(node: Node) -> Shape:
    """`contracts` for an op whose attribute `axes` or `axis` names axes of its first operand."""
    return tuple(node.operands[0].shape[axis] for axis in node.attrs.get("axes") or (node.attrs["axis"],))


def terms_summed(node: Node) -> Interval:
    """The fewest and the most terms behind one element of the result."""
    contracts = node.op.traits.contracts
    return dims.bounds(dims.product(contracts(node))) if contracts else (1, 1)


def cost_dims(node: Node) -> Shape:
    """Dims whose product is the node's multiply-accumulates, without those inside its regions."""
    traits = node.op.traits
    if traits.cost:
        return traits.cost(node)
    return (*node.outputs[0].shape, *traits.contracts(node)) if node.has(Role.CONTRACTS) and traits.contracts else (0,)


def multiply_accumulates(node: Node) -> int:
    """The node's multiply-accumulates at the largest sizes."""
    return dims.most(*cost_dims(node))
