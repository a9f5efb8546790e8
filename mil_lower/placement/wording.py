"""Plans in words, for `convert`, `inspect` and the HTML report."""

from __future__ import annotations

from collections.abc import Sequence

from mil_lower.checks.findings import Finding
from mil_lower.compute_units import FALLBACK
from mil_lower.graph.phrases import first_few
from mil_lower.placement.plan import Break, Plan, Segment

_MOST_SEGMENTS = 12  # That are printed.
_MOST_NODES = 4  # That are named on a line.


def percent(share: float) -> str:
    """A share as a percentage. Only exactly 1 prints as 100%, and only exactly 0 as 0%."""
    return f"{share:.0%}" if share in (0, 1) or 0.01 <= share <= 0.99 else "<1%" if share < 0.5 else ">99%"


def headline(plans: Sequence[Plan], cautions: Sequence[Finding] = ()) -> str:
    """One line for one function, or for several with the range of their figures. `cautions` are of the layout."""
    eligible, placed = [plan.eligible_share for plan in plans], [plan.engine_share for plan in plans]
    segments = [plan.engine_segments for plan in plans]
    if not any(eligible):
        return "none of the arithmetic is eligible"
    start = f"{_span(percent(min(eligible)), percent(max(eligible)))} of the arithmetic is eligible"
    if caution := next((found for found in cautions if found.rule != "N20"), None):
        return f"{start}, but none would run there. `load` and the Swift use {FALLBACK}, since {caution}"
    if cautions:
        return f"{start}, but on iOS the package is too large to run there"
    if not any(segments):
        return f"{start}, but no segment is large enough to repay the move from the CPU"
    count = f"{_span(str(min(segments)), str(max(segments)))} segment{'' if set(segments) == {1} else 's'}"
    return f"{start}, and {_span(percent(min(placed)), percent(max(placed)))} would run there, in {count}"


def _span(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"


def describe_plans(plans: Sequence[Plan]) -> list[str]:
    """For each function, the segments in order, and then the breaks with their remedies."""
    lines = []
    for plan in plans:
        lines += _describe_segments(plan)
        first = next(other for other in plans if other.breaks == plan.breaks)
        if plan.breaks and first is not plan:
            lines.append(f"  Its breaks are the same as those of {first.function}.")
            continue
        for group in group_breaks(plan.breaks):
            others = likewise([found.source for found in group])
            lines += [f"  {as_finding(group[0])}{others}", f"    {advice(group[0])}"]
    return lines


def _describe_segments(plan: Plan) -> list[str]:
    lines = [f"{plan.function}: {headline([plan])}"]
    for number, segment in enumerate(plan.segments[:_MOST_SEGMENTS], 1):
        size = f"{len(segment.ops):>5,} op{'s' if len(segment.ops) > 1 else ' '} {percent(plan.share(segment.ops)):>5}"
        lines.append(f"  {number:>2}  {segment.unit:<3} {size}  {describe_segment(segment)}")
    if (hidden := len(plan.segments) - _MOST_SEGMENTS) > 0:
        lines.append(f"      and {hidden:,} more, which --json lists")
    if plan.fewest_segments > max(plan.engine_segments, 1):
        lines.append(f"  Holding every eligible product would take {plan.fewest_segments:,} segments.")
    return lines


def describe_segment(segment: Segment) -> str:
    nodes = _span(f"'{segment.first}'", f"'{segment.last}'")
    return f"{nodes} ({', '.join(segment.rules)})" if segment.rules else nodes


def group_breaks(breaks: Sequence[Break]) -> list[list[Break]]:
    """The breaks, grouped by problem and remedy."""
    groups: dict[tuple[str, str], list[Break]] = {}
    for found in breaks:
        groups.setdefault((found.problem, found.remedy), []).append(found)
    return list(groups.values())


def as_finding(found: Break) -> Finding:
    subject = f"the op {found.op}" if found.op else "the whole function"
    return Finding(found.rule, f"{subject} {found.problem}", found.source)


def advice(found: Break) -> str:
    return f"{found.remedy[0].upper()}{found.remedy[1:]}."


def likewise(sources: Sequence[str]) -> str:
    """What follows a line about the first of `sources`, to name the others."""
    return f"; likewise {first_few(sources[1:], _MOST_NODES - 1)}" if len(sources) > 1 else ""
