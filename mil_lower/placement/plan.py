"""A function's estimated plan: its ops in segments, each on one unit, and what keeps ops off the Neural Engine."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mil_lower.package.program import Function, Op, Program, Value
from mil_lower.placement.costs import CostModel
from mil_lower.placement.eligibility import FP32, Obstacle, find_obstacles
from mil_lower.placement.search import cheapest_path

_NO_REMEDY = "nothing needs doing, since it comes before or after all the products"


class PlacedOp(NamedTuple):
    op: Op
    obstacle: Obstacle | None  # None if the op is eligible.
    macs: int
    unit: str  # "NE" or "CPU".


@dataclass(frozen=True)
class Break:
    """A source node with an op that is not eligible. `source` and `op` are empty if it concerns the whole function."""

    source: str
    op: str
    rule: str
    problem: str
    remedy: str


@dataclass(frozen=True)
class Segment:
    """Ops that follow one another on one unit."""

    unit: str
    ops: list[PlacedOp]

    @property
    def macs(self) -> int:
        return sum(placed.macs for placed in self.ops)

    @property
    def first(self) -> str:
        return self.ops[0].op.source

    @property
    def last(self) -> str:
        return self.ops[-1].op.source

    @property
    def rules(self) -> list[str]:
        """Why it is on the CPU. Rule N1 stands for eligible work that is too small to pay for the moves."""
        rules = [placed.obstacle.rule for placed in self.ops if placed.obstacle]
        too_small = self.unit == "CPU" and (not rules or any(p.macs and not p.obstacle for p in self.ops))
        return list(dict.fromkeys([*rules, "N1"] if too_small else rules))


@dataclass(frozen=True)
class Plan:
    """Where one function's ops would run under `CPU_AND_NE`. With the GPU allowed, Core ML may give it any part."""

    function: str
    ops: list[PlacedOp]
    parts: Sequence[Plan] = ()  # If the function is in several packages.

    @cached_property
    def segments(self) -> list[Segment]:
        if self.parts:
            return [segment for part in self.parts for segment in part.segments]
        return [Segment(unit, list(ops)) for unit, ops in itertools.groupby(self.ops, lambda placed: placed.unit)]

    @property
    def engine_segments(self) -> int:
        return sum(segment.unit == "NE" for segment in self.segments)

    @cached_property
    def macs(self) -> int:
        return sum(placed.macs for placed in self.ops)

    def share(self, ops: Iterable[PlacedOp]) -> float:
        """The part of the arithmetic that `ops` do: of the multiply-accumulates, or of the ops if there are none."""
        if self.macs:
            return sum(placed.macs for placed in ops) / self.macs
        return sum(1 for _ in ops) / max(len(self.ops), 1)

    @property
    def eligible_share(self) -> float:
        return self.share(placed for placed in self.ops if placed.obstacle is None)

    @property
    def engine_share(self) -> float:
        return self.share(placed for placed in self.ops if placed.unit == "NE")

    @cached_property
    def fewest_segments(self) -> int:
        """How many Neural Engine segments it takes to hold every eligible product, with the ops in their best order.

        It rests on eligibility alone, so it holds whatever the costs are.
        """
        if self.parts:
            return sum(part.fewest_segments for part in self.parts)
        # Each op joins the earliest stage that its operands allow. Odd stages are the Neural Engine's.
        stages: dict[Value, int] = {}
        stages_with_products = set()
        for op, obstacle, macs, _ in self.ops:
            read = [value for each in (op, *(o for b in op.blocks for o in b.walk())) for value in each.operands()]
            earliest = max((stages.get(value, 0) for value in read), default=0)
            stage = earliest + (earliest % 2 != (obstacle is None))
            stages |= dict.fromkeys(op.outputs, stage)
            if macs and obstacle is None:
                stages_with_products.add(stage)
        return len(stages_with_products)

    @cached_property
    def breaks(self) -> list[Break]:
        """The breaks in the order of the ops, at most one for each source node and problem."""
        found: dict[tuple[str, Obstacle], Break] = {}
        has_fp16 = any(value.dtype == "fp16" for p in self.ops if p.op.type != "cast" for value in p.op.outputs)
        at_an_end = {op for part in self.parts or [self] for op in part._outside_products()} if self.macs else set()
        for op, obstacle, _, _ in self.ops:
            if obstacle is FP32 and not has_fp16:
                found[("", obstacle)] = Break("", "", *obstacle)
            elif obstacle is not None:
                if op in at_an_end:
                    obstacle = obstacle._replace(remedy=_NO_REMEDY)
                found.setdefault((op.source, obstacle), Break(op.source, op.type, *obstacle))
        return list(found.values())

    def _outside_products(self) -> list[Op]:
        products = [index for index, placed in enumerate(self.ops) if placed.macs] or [0, -1]
        return [placed.op for index, placed in enumerate(self.ops) if not products[0] <= index <= products[-1]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "macs": self.macs,
            "eligible_share": self.eligible_share,
            "engine_share": self.engine_share,
            "engine_segments": self.engine_segments,
            "fewest_segments": self.fewest_segments,
            "segments": [
                {"unit": s.unit, "ops": len(s.ops), "macs": s.macs, "first": s.first, "last": s.last, "rules": s.rules}
                for s in self.segments
            ],
            "breaks": [asdict(found) for found in self.breaks],
        }


def plan_function(function: Function) -> Plan:
    """The estimated placement of one function. The ops of a branch or a loop count once."""
    if parts := list(map(plan_function, function.parts)):
        return Plan(function.name, [placed for part in parts for placed in part.ops], parts)
    obstacles, model = find_obstacles(function), CostModel(function)
    costs = [model.cost(op) for op in obstacles]
    pairs = zip(costs, obstacles.values(), strict=True)
    path = cheapest_path([(cost.cpu, math.inf if obstacle else cost.engine) for cost, obstacle in pairs])
    ops = [
        PlacedOp(op, obstacle, cost.macs, "NE" if is_on_engine else "CPU")
        for (op, obstacle), cost, is_on_engine in zip(obstacles.items(), costs, path, strict=True)
    ]
    return Plan(function.name, ops)


def plan_program(program: Program) -> list[Plan]:
    return [plan_function(function) for function in program.functions.values()]
