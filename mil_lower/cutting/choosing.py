"""Where to cut. The anchors of all functions are put in one order, and a cut is the index of a part's first anchor."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from mil_lower.cutting.schedule import Schedule, State
from mil_lower.graph.traits import Role
from mil_lower.workflow.stages import LOGITS

Size: TypeAlias = Callable[[int, int], int]  # The bytes of weights from one anchor up to another.


def choose_cuts(
    schedules: Sequence[Schedule], room: int, generates: bool
) -> tuple[dict[Hashable, int], list[list[int]]]:
    """The part of each anchor, and for each function the positions at which the parts after the first begin."""
    index = {anchor: at for at, anchor in enumerate(_common_order(schedules))}
    positions = [_positions(schedule, index) for schedule in schedules]
    possible = [at for at in range(1, len(index)) if all(at in own for own in positions)]
    widths = {at: sum(own[at][1] for own in positions) for at in possible}
    constants: list[dict[Hashable, int]] = [{} for _ in range(len(index) + 1)]  # By the last possible cut before them.
    for schedule, own in zip(schedules, positions, strict=True):
        starts = [own[at][0] for at in possible]
        for position, step in enumerate(schedule.steps):
            passed = bisect.bisect_right(starts, position)
            constants[possible[passed - 1] if passed else 0] |= step.constants

    @cache
    def size(start: int, stop: int) -> int:
        return sum({key: count for own in constants[start:stop] for key, count in own.items()}.values())

    ends = [0, *(at for at in (_ends(schedules, index) if generates else ()) if at in widths), len(index)]
    cuts = [
        end
        for start, stop in itertools.pairwise(sorted(set(ends)))
        for end in _balanced([start, *_blocks(start, stop, widths, size, room)], size, room)
    ][:-1]
    part_of = {anchor: bisect.bisect_right(cuts, at) for anchor, at in index.items()}
    return part_of, [[own[at][0] for at in cuts] for own in positions]


def _common_order(schedules: Sequence[Schedule]) -> list[Hashable]:
    """An anchor that the earlier functions lack goes just before the next one that they have."""
    order: list[Hashable] = []
    for schedule in schedules:
        before: dict[Hashable, list[Hashable]] = {anchor: [] for anchor in order}
        new: list[Hashable] = []
        for anchor in dict.fromkeys(anchor for step in schedule.steps for anchor in step.anchors):
            if anchor in before:
                before[anchor], new = new, []
            else:
                new.append(anchor)
        order = [each for anchor in order for each in (*before[anchor], anchor)] + new
    return order


def _positions(schedule: Schedule, index: Mapping[Hashable, int]) -> dict[int, tuple[int, float]]:
    """For each cut that the function allows, the narrowest position for it, and the bytes that pass there."""
    count, widths = len(schedule.steps), schedule.widths()
    first, last = np.full(len(index), count), np.full(len(index), -1)
    for position, step in enumerate(schedule.steps):
        for at in (index[anchor] for anchor in step.anchors):
            first[at], last[at] = min(first[at], position), position
    lows, highs = np.maximum.accumulate(last) + 1, np.minimum.accumulate(first[::-1])[::-1]
    found = {}
    for at in range(1, len(index)):
        if (between := widths[lows[at - 1] : highs[at] + 1]).size and between.min() < np.inf:
            found[at] = int(lows[at - 1] + between.argmin()), float(between.min())
    return found


def _ends(schedules: Sequence[Schedule], index: Mapping[Hashable, int]) -> list[int]:
    """The cuts after the lookups at the start, and before the products of the last layer, which share their operand."""
    states = [at for anchor, at in index.items() if isinstance(anchor, State)]
    products, heads = list[int](), list[int]()
    for schedule in schedules:  # Each of several models may have a head of its own.
        steps = [step for step in schedule.steps if step.anchors and step.node and step.node.has(Role.CONTRACTS)]
        operands = {index[step.anchors[-1]]: step.needs[0] for step in steps}
        products += operands
        if LOGITS in schedule.graph.outputs:
            heads += [at for at, operand in operands.items() if operand is operands[max(operands)]]
    return [min([*states, *products], default=0), min(heads, default=0)]


def _blocks(start: int, stop: int, widths: Mapping[int, float], size: Size, room: int) -> list[int]:
    """The ends of blocks that fit. One that does not is cut at all of its narrowest places, such as between layers."""
    ends, pending = [start], [stop]
    while pending:
        inside = {at: widths[at] for at in range(ends[-1] + 1, pending[-1]) if at in widths}
        if inside and size(ends[-1], pending[-1]) > room:
            least = min(inside.values())
            pending += [at for at in reversed(inside) if inside[at] == least]
        else:
            ends.append(pending.pop())
    return ends[1:]


def _balanced(bounds: Sequence[int], size: Size, room: int) -> list[int]:
    """The ends of the fewest parts that hold these blocks, with the largest part as small as it can be."""

    def filled(limit: int) -> list[int]:
        ends = [bounds[0]]
        for start, stop in itertools.pairwise(bounds[1:]):
            ends += [start] if size(ends[-1], stop) > limit else []
        return [*ends[1:], bounds[-1]]

    fewest = len(filled(room))
    return filled(bisect.bisect_left(range(room), True, key=lambda limit: len(filled(limit)) <= fewest))
