"""How an op streams: what it does along an axis of an operand, if that axis is time.

An op gives this as its trait `streams`, and `graph/streaming/` has a rule for each answer. An elementwise op need not
say, and a composite that does not say streams as its formula does.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, TypeAlias

from mil_lower.graph.core import Node


class Way(enum.Enum):
    STEPWISE = enum.auto()  # Each step of the result follows from the same step of the operands.
    WHOLE = enum.auto()  # It needs the whole clip.
    RESHAPES = enum.auto()
    SLICES = enum.auto()
    PADS = enum.auto()
    JOINS = enum.auto()  # It puts its operands one after another.
    PICKS = enum.auto()  # Its second operand says which steps to read.
    RESIZES = enum.auto()
    COUNTS = enum.auto()  # It numbers the steps.
    ACCUMULATES = enum.auto()  # It is a running sum.
    RECURS = enum.auto()  # It takes a series and then states, and gives a series and then the last states.
    LOOPS = enum.auto()  # It may be a recurrent layer that is spelled out.
    ATTENDS = enum.auto()


class Window(NamedTuple):
    """Each step of the result is made from `span` steps, which lie `stride` after those of the step before."""

    span: int
    stride: int
    pads: tuple[int, int] = (0, 0)
    fill: float = 0
    unpadded: Mapping[str, Any] = {}  # The attributes with which the op leaves the padding out.
    unread: tuple[int, int] = (0, 0)  # The steps at each end of a window that have no effect.


class Spread(NamedTuple):
    """Each step adds to `span` steps of the result, which lie `stride` after those of the step before.

    A third operand is a bias for each channel.
    """

    span: int
    stride: int
    cut: int = 0  # The steps that are dropped at the start.
    uncut: Mapping[str, Any] = {}  # The attributes with which the op drops nothing at either end.


class Synthesis(NamedTuple):
    """Frames are multiplied by `window` and added up, and the sum is divided by that of the squared windows."""

    window: Any
    hop: int
    cut: int


Timing: TypeAlias = Way | Window | Spread | Synthesis
Streams: TypeAlias = Callable[[Node, int, int], Timing]  # Takes the position of the operand, and its axis of time.


def always(way: Way) -> Streams:
    return lambda node, operand, axis: way


def along(axes: Callable[[Node, int], Container[int]], way: Way = Way.WHOLE) -> Streams:
    """For an op that works along some axes of each operand, and on each position of the other axes by itself."""
    return lambda node, operand, axis: way if axis in axes(node, operand) else Way.STEPWISE


def named_axes(node: Node, operand: int) -> Container[int]:
    """Those that the attribute `axes` or `axis` names."""
    axes: tuple[int, ...] = node.attrs.get("axes") or (node.attrs["axis"],)
    return [axis % node.operands[operand].ndim for axis in axes]


def last_axis(node: Node, operand: int) -> Container[int]:
    return [node.operands[operand].ndim - 1]


STEPWISE = always(Way.STEPWISE)
ACROSS_AXES = along(named_axes)
