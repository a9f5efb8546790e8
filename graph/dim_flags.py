"""The --dim flags that a message recommends."""

from __future__ import annotations

import bisect
import shlex
from collections.abc import Callable, Sequence

from mil_lower.graph import dims
from mil_lower.graph.dims import Dim, Symbol


def dim_flag(name: str, sizes: Sequence[int]) -> str:
    """The flag that gives a dim these sizes."""
    text = f"{sizes[0]}..{sizes[-1]}" if isinstance(sizes, range) and len(sizes) > 1 else ",".join(map(str, sizes))
    return f"--dim {shlex.quote(f'{name}={text}')}"


def narrower_ranges(needed: Sequence[Dim], suits: Callable[[int], bool], *, lower_high: bool = False) -> str:
    """Advice to raise the ranges' low ends, or else to lower their high ends, until each of the sizes suits.

    It assumes that sizes grow with the dims, and says less if they turn out not to.
    """
    sizes = tuple(dict.fromkeys(needed))
    ends = {symbol: symbol.low if lower_high else symbol.high for symbol in dims.symbols(sizes)}

    def works(point: dict[Symbol, int]) -> bool:
        return all(map(suits, dims.substitute(sizes, point)))

    if not works(ends):
        return "pass other sizes with --dim"
    flags = []
    for symbol in list(ends):
        options = (sorted(symbol.choices) or range(symbol.low, symbol.high + 1))[:: -1 if lower_high else 1]
        first = bisect.bisect_left(options, True, key=lambda n, symbol=symbol: works(ends | {symbol: n}))
        ends[symbol], kept = options[first], options[first:][:: -1 if lower_high else 1]
        flags += [dim_flag(symbol.name, kept)] if first > 0 else []
    return f"pass {' '.join(flags) or 'other sizes with --dim'}"
