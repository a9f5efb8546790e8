"""What a trace assumes of the flexible dims, and the search for sizes that meet or break such conditions."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram

from mil_lower.converters.torch_import import private
from mil_lower.converters.torch_import.decisions import Decision
from mil_lower.converters.torch_import.formulas import is_formula
from mil_lower.converters.torch_import.origins import show_frame, user_frame
from mil_lower.converters.torch_import.program import recorded_inputs
from mil_lower.graph import dims
from mil_lower.graph.dim_flags import dim_flag
from mil_lower.graph.dims import Dim, Shape, Symbol

Sizes = dict[Symbol, int]
Ranges = Mapping[Symbol, Sequence[int]]

# How many points one search tries. Of a longer range it takes both ends, a spread, and the numbers in the conditions.
_MOST_POINTS = 20_000
_MOST_POINTS_FOR_OWN = 1_000_000
_MOST_LISTED = 6
_SYMBOL = re.compile(r"\b(?:s|u|zf|zuf)\d+\b")
_SAVED_SIZE = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")  # As in L['xs'][0].size()[1].
_SOURCE_LINE = re.compile(r"(\S+\.py):(\d+) in ")


@dataclass(frozen=True)
class Condition:
    symbols: tuple[Symbol, ...]
    source: str  # In Python, with s0, s1 and so on for the symbols.
    line: str = ""  # In the user's code.
    is_own: bool = False  # The module's code decided by it. Otherwise PyTorch assumed it.
    is_branch: bool = False  # It has just one other side, unlike the count of a loop.

    @cached_property
    def holds(self) -> Callable[..., bool]:
        """The condition as a function of the symbols, evaluated as PyTorch evaluates guards."""
        names = ", ".join(f"s{index}" for index in range(len(self.symbols)))
        function = eval(f"lambda {names}: {self.source}", dict(private.GUARD_NAMES))

        def safely(*sizes: int) -> bool:
            try:
                return bool(function(*sizes))
            except ZeroDivisionError:
                return False

        return safely

    def holds_at(self, sizes: Sizes) -> bool:
        return self.holds(*(sizes[symbol] for symbol in self.symbols))

    def negated(self) -> Condition:
        return replace(self, source=f"not ({self.source})")

    def __str__(self) -> str:
        text = _SYMBOL.sub(lambda found: str(self.symbols[int(found[0][1:])]), self.source)
        return f"{text} ({self.line})" if self.line else text


def above_one(symbol: Symbol) -> Condition:
    """The condition that a size exceeds 1. PyTorch assumes it of every flexible size, without a guard."""
    return Condition((symbol,), "s0 > 1", is_branch=True)


def conditions_of(
    program: ExportedProgram, shapes: Iterable[Shape], decisions: Sequence[Decision] = ()
) -> list[Condition]:
    """The trace's conditions on inputs of these shapes. The module's own come first, in the order it met them."""
    return conditions_on(recorded_inputs(program).values(), shapes, decisions, _guards(program))


def conditions_on(
    fakes: Iterable[Any], shapes: Iterable[Shape], decisions: Sequence[Decision], guards: Iterable[tuple[str, str]] = ()
) -> list[Condition]:
    ours: dict[str, Dim] = {}
    for shape, recorded in zip(shapes, fakes, strict=True):
        for size, theirs in zip(shape, recorded.shape, strict=True):
            if isinstance(theirs, torch.SymInt) and (symbol := private.first_formula_of(theirs)).is_Symbol:
                ours[symbol.name] = size
    noted = [decision._replace(condition=private.as_python(decision.condition)) for decision in decisions]
    noted.sort(key=lambda decision: not decision.is_own)
    found: dict[tuple[Any, str], Condition] = {}
    for source, line, is_own, is_branch in [
        *noted,
        *(Decision(source, line, False) for source, line in guards),
    ]:
        if (theirs := _SYMBOL.findall(source)) and all(name in ours for name in theirs):
            symbols = tuple(dims.symbols(tuple(ours[name] for name in theirs)))
            parts = {name: _as_source(ours[name], symbols) for name in theirs}
            source = _SYMBOL.sub(lambda name, parts=parts: parts[name[0]], source)  # type: ignore[misc]
            found.setdefault((symbols, source), Condition(symbols, source, line, is_own, is_branch))
    return list(found.values())


@dims.cached
def _as_source(size: Dim, symbols: tuple[Symbol, ...]) -> str:
    if isinstance(size, int):
        return str(size)
    text = sympy.pycode(size.xreplace({symbol: sympy.Symbol(f"s{index}") for index, symbol in enumerate(symbols)}))
    return str(text) if isinstance(size, Symbol) else f"({text})"


def _guards(program: ExportedProgram) -> Iterator[tuple[str, str]]:
    """Each guard as Python source over PyTorch's symbols, and where it arose."""
    recorded = recorded_inputs(program)
    guards = next(filter(None, map(private.guards_of, recorded.values())), [])
    for formula, place in sorted(guards, key=lambda guard: not _line(guard[1])):
        yield private.as_python(formula), _line(place)

    def size(found: re.Match[str]) -> str:
        tensor = recorded.get("_".join(re.findall(r"\w+", found[1])).lower())
        return f"({tensor.shape[int(found[2])]})" if tensor is not None and int(found[2]) < tensor.ndim else found[0]

    for saved in private.saved_guards(program) or program.graph_module.meta.get("saved_guards", ()):
        if is_formula(source := _SAVED_SIZE.sub(size, saved)):
            yield source, ""


def _line(place: str) -> str:
    frames = [(file, int(line)) for file, line in _SOURCE_LINE.findall(place)]
    return show_frame(
        user_frame([frame for frame in frames if not frame[0].lstrip("(").startswith(("_", "fx/", "utils/"))])
    )


def is_certain(condition: Condition, ranges: Ranges) -> bool:
    """Whether a quick look at all sizes at once shows that it holds at each. Most conditions do."""
    if math.prod(len(ranges[symbol]) for symbol in condition.symbols) > _MOST_POINTS_FOR_OWN:
        return False
    grid = np.ix_(*(np.array(ranges[symbol], float) for symbol in condition.symbols))
    names = {f"s{index}": sizes for index, sizes in enumerate(grid)} | {"min": np.minimum, "max": np.maximum}
    try:
        with np.errstate(all="raise"):
            return bool(np.all(eval(condition.source, names)))
    except (ArithmeticError, NameError, TypeError, ValueError):  # It has more than arithmetic.
        return False


def declared_ranges(shapes: Iterable[Shape]) -> dict[Symbol, Sequence[int]]:
    return {s: sorted(s.choices) or range(s.low, s.high + 1) for s in dims.symbols(tuple(shapes))}


def points(ranges: Ranges, conditions: Sequence[Condition], usual: Sizes, largest: bool = False) -> Iterator[Sizes]:
    """Sizes at which all the conditions hold, from the smallest or from the largest.

    The dims of the last condition vary, and each other is as near to its `usual` size as it can be.
    """
    numbers = {int(n) + step for c in conditions for n in re.findall(r"\b\d+\b", c.source) for step in (-1, 0, 1)}
    joint = [condition for condition in conditions if len(condition.symbols) != 1]
    varying = conditions[-1].symbols
    searched = list(dict.fromkeys([*varying, *(symbol for condition in joint for symbol in condition.symbols)]))
    most = _MOST_POINTS_FOR_OWN if any(condition.is_own for condition in joint) else _MOST_POINTS
    allowed = {}
    for symbol in dict.fromkeys(symbol for condition in conditions for symbol in condition.symbols):
        kept = _thinned(ranges[symbol], _MOST_POINTS, numbers | {usual[symbol]})
        for condition in conditions[::-1]:
            kept = list(filter(condition.holds, kept)) if condition.symbols == (symbol,) else kept
        if not kept:
            return
        if joint and symbol in searched:
            kept = _thinned(kept, int(most ** (1 / len(searched))), numbers | {usual[symbol]})
        if symbol in varying:
            allowed[symbol] = kept[::-1] if largest else kept
        else:
            allowed[symbol] = sorted(kept, key=lambda size, near=usual[symbol]: abs(size - near))  # type: ignore[misc]
    found: Iterator[tuple[int, ...]] = itertools.product(*(allowed[symbol] for symbol in searched))
    for condition in joint[::-1]:
        found = _meeting(found, condition, [searched.index(symbol) for symbol in condition.symbols])
    for point in found:
        yield usual | {symbol: kept[0] for symbol, kept in allowed.items()} | dict(zip(searched, point, strict=True))


def _meeting(found: Iterator[tuple[int, ...]], condition: Condition, places: list[int]) -> Iterator[tuple[int, ...]]:
    holds = condition.holds
    if places == list(range(len(places))):
        return (point for point in found if holds(*point[: len(places)]))
    return (point for point in found if holds(*map(point.__getitem__, places)))


def _thinned(sizes: Sequence[int], most: int, wanted: set[int]) -> list[int]:
    if len(sizes) <= most:
        return list(sizes)
    share = max(most // 3, 2)
    spread = sizes[:: math.ceil(len(sizes) / share)]
    return sorted({*sizes[:share], *spread, *sizes[-share:], *(size for size in wanted if size in sizes)})


def flags_that_hold(ranges: Ranges, conditions: Sequence[Condition], traced: Sizes) -> str:
    """The --dim flags for wide ranges around the `traced` sizes, in which all the conditions hold."""
    involved = [symbol for symbol in ranges if any(symbol in condition.symbols for condition in conditions)]
    chosen = {**ranges, **{symbol: [traced[symbol]] for symbol in involved}}

    def works(symbol: Symbol, sizes: Sequence[int]) -> bool:
        return not any(any(points(chosen | {symbol: sizes}, [c.negated()], traced)) for c in conditions)

    for symbol in involved:
        chosen[symbol] = _widest(symbol, ranges[symbol], traced[symbol], works, may_list=len(ranges) == 1)
    return " ".join(dim_flag(s.name, chosen[s]) for s in involved if len(chosen[s]) < len(ranges[s]))


def _widest(
    symbol: Symbol, sizes: Sequence[int], traced: int, works: Callable[[Symbol, Sequence[int]], bool], may_list: bool
) -> Sequence[int]:
    """The most sizes around `traced` that work. They may be a list only if no other dim is a range (rule A4)."""
    if symbol.choices:
        return [size for size in sizes if works(symbol, [size])]
    at = sizes.index(traced)
    start = bisect.bisect_left(range(at), True, key=lambda index: works(symbol, sizes[index : at + 1]))
    stops = range(at + 2, len(sizes) + 1)
    stop = at + 1 + bisect.bisect_left(stops, True, key=lambda n: not works(symbol, sizes[start:n]))
    if stop - start > 1 or not may_list:
        return sizes[start:stop]
    return list(itertools.islice((size for size in sizes[at : at + 1024] if works(symbol, [size])), _MOST_LISTED))
