"""Cutting a model into parts, each a package that the Neural Engine can hold (rules N20, N27).

A function keeps its name in every part that has some of it. The parts are called in turn, and each input of one is an
input of the whole or an earlier part's output of the same name. A state belongs to one part.
"""

from __future__ import annotations

from collections.abc import Mapping

from mil_lower.cutting.choosing import choose_cuts
from mil_lower.cutting.schedule import Schedule, stored_constants
from mil_lower.cutting.splitting import split
from mil_lower.graph.core import nested
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import after_pass


def weight_bytes(graphs: Mapping[str, Graph]) -> int:
    """About the size of their weight file."""
    nodes = (node for graph in graphs.values() for node in nested(graph.nodes))
    return sum({key: size for node in nodes for key, size in stored_constants(node).items()}.values())


def cut(graphs: Mapping[str, Graph], room: int, generates: bool) -> list[dict[str, Graph]]:
    """The fewest parts of at most `room` bytes that cuts at the narrowest places give. What cannot be cut is larger.

    A model that `generates` tokens has its token table and its last layer in parts of their own.
    """
    schedules = {name: Schedule(graph) for name, graph in graphs.items()}
    part_of, starts = choose_cuts(list(schedules.values()), room, generates)
    parts: dict[int, dict[str, Graph]] = {}
    for (name, schedule), own in zip(schedules.items(), starts, strict=True):
        for number, graph in split(schedule, own, part_of).items():
            parts.setdefault(number, {})[name] = after_pass("cut", graph)
    return [parts[number] for number in sorted(parts)]
