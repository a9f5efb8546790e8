"""Choosing each weight's format, so that a package of a given size loses least."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from mil_lower.compression.record import UNCOMPRESSED
from mil_lower.graph.errors import InvalidError

# The formats from the smallest, each with its error power relative to the first's. A bit divides that by about four.
LADDER = {"palette4": 1.0, "palette6": 1 / 14, "int8": 1 / 120, UNCOMPRESSED: 0.0}
_UNITS = {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


class Candidate(NamedTuple):
    sizes: Mapping[str, int]  # In bytes, for each format of the ladder.
    sensitivity: float  # What the model loses if this weight alone has the first format.


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as "95MB"."""
    count = math.nan
    if isinstance(size, str) and (found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())):
        count = float(found[1]) * _UNITS.get(found[2], math.nan)
    elif isinstance(size, Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < math.inf:
        raise InvalidError(f"the size {size!r} is not a number of bytes, kB, MB or GB, such as 95MB")
    return round(count)


def format_size_up(size: int) -> str:
    """The size as text that `parse_size` takes, rounded up."""
    unit, name = (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{math.ceil(size / unit * 10) / 10:.1f}{name}"


def allot(candidates: Sequence[Candidate], spare: int) -> list[str]:
    """A format for each weight. The `spare` bytes go wherever a byte removes the most loss."""
    names, chosen = list(LADDER), [0] * len(candidates)
    offers: list[tuple[float, int, int]] = []

    def offer(index: int) -> None:
        if chosen[index] + 1 < len(names):
            (sizes, sensitivity), now, better = candidates[index], *names[chosen[index] : chosen[index] + 2]
            price = sizes[better] - sizes[now]
            heapq.heappush(offers, (sensitivity * (LADDER[better] - LADDER[now]) / max(price, 1), price, index))

    for index in range(len(candidates)):
        offer(index)
    while offers:
        _, price, index = heapq.heappop(offers)
        if price <= spare:
            spare, chosen[index] = spare - price, chosen[index] + 1
            offer(index)
    return [names[step] for step in chosen]
