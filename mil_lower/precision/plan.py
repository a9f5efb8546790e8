"""The outcome of the analyses: which nodes stay in fp32 and why, and which masks are limited."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from typing import TypeAlias

from mil_lower.graph.core import Node, Value
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.ops.compressed import compressed_node

FORMULA = "its formula needs fp32"
RANGE = "a constant takes values outside fp16's range (rules B4, B5, B15)"
EPSILON = "an epsilon would vanish in fp16 (rule B15)"
SQUARES = "a long sum, or one of squares, can overflow fp16 (rule B21)"
EXACT = "index or phase arithmetic (rule B22)"
COORDINATES = "coordinates finer than fp16 (rule B22)"
MEMORY = "it updates or reads a state that fp16 cannot hold (rule A10)"
BRIDGE = "it is cheap, and lies between two parts in fp32"

Keep: TypeAlias = Callable[[Node], str | None]  # The caller's reason to keep a node in fp32, if it has one.


@dataclass
class Plan:
    fp32: dict[Node, str] = field(default_factory=dict)  # With the reason.
    limits: dict[tuple[Node, int], float] = field(default_factory=dict)  # For operands that are masks.
    scanned: set[Value] = field(default_factory=set)  # Constants whose range has been taken into account.
    keeps_infinities: bool = False  # The model looks for the NaNs that a row of -inf makes.
    logits: Set[Value] = frozenset()  # Only ever exponentiated, so that all very negative numbers are alike.

    def keeps_infinities_at(self, node: Node) -> bool:
        # Attention tells a row that is hidden by -inf from one that is only very negative.
        return self.keeps_infinities or node.op is attend


def floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.dtype.kind == "f"]


def is_weight(value: Value) -> bool:
    """Whether the value is stored in the package, plain or compressed."""
    return value.is_constant or compressed_node(value) is not None


def largest_code(compressed: Node) -> int:
    """How many times larger than its table's entries a compressed constant's numbers can be."""
    return 1 << int(compressed.attrs.get("bits", 0))
