"""The shapes of a checkpoint's inputs: the user's where given, and defaults for the rest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.source import Request
from mil_lower.graph import dims
from mil_lower.graph.binding import Bindings
from mil_lower.graph.dims import Dim, Shape, Symbol
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array

_SEVERAL_LISTS_SINCE = 18  # Before this iOS, only one input may list its shapes (rule A4).


def choose_shapes(recipe: Recipe, request: Request) -> tuple[dict[str, Shape], dict[str, Any], list[str]]:
    """The shape of each input. And for the dims that the user left to us, what would ask for them again, and notes."""
    symbols = {name: Symbol(name, 1, dims.UNBOUNDED, ()) for name in recipe.sizes}
    declared = {
        name: (dtype, tuple(symbols[size] if isinstance(size, str) else size for size in shape))
        for name, (dtype, shape) in recipe.all_inputs.items()
    }
    _, asked = replace(request.bindings, fix={}).declare(Graph("inputs"), declared)
    chosen = {symbol: asked.get(symbol, symbol) for symbol in symbols.values()}
    left = [symbol for symbol, given in chosen.items() if dims.bounds(given)[1] == dims.UNBOUNDED]
    flexible = dims.symbols(tuple(given for symbol, given in chosen.items() if symbol not in left))
    # A model has lists or ranges, but not both (rule A4).
    has_list, has_range = any(s.choices for s in flexible), any(not s.choices for s in flexible)
    is_old = len(declared) - len(request.bindings.fix) > 1 and (request.ios or math.inf) < _SEVERAL_LISTS_SINCE
    defaults, notes = {}, []
    for symbol in left:
        size, users_name = recipe.sizes[symbol.name], chosen[symbol].name
        chosen[symbol] = _default(symbol.name, size, may_list=not (has_range or is_old), may_range=not has_list)
        defaults[users_name] = _as_argument(chosen[symbol])
        notes += [_default_note(symbol.name, size, chosen[symbol])] if size.unit else []
    for name, size in recipe.sizes.items():
        _check(name, chosen[symbols[name]], size)
    return {name: dims.substitute(shape, chosen) for name, (_, shape) in declared.items()}, defaults, notes


def as_bindings(shapes: Mapping[str, Shape], fix: Mapping[str, object]) -> Bindings:
    """The flags that would ask for these shapes."""
    flexible = {name: shape for name, shape in shapes.items() if not dims.is_static(*shape)}
    return Bindings(
        {name: [size if isinstance(size, int) else size.name for size in shape] for name, shape in flexible.items()},
        {s.name: _as_argument(s) for s in dims.symbols(tuple(flexible.values()))},
        fix,
    )


def examples(recipe: Recipe, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Arrays to trace with, of the allowed sizes that are nearest to the defaults."""

    def nearest(size: Dim, declared: int | str) -> int:
        if isinstance(size, int):
            return size
        wanted = recipe.sizes[str(declared)].traced or recipe.sizes[str(declared)].default
        allowed = size.choices or [min(max(wanted, size.low), size.high)]
        return int(min(allowed, key=lambda choice: abs(choice - wanted)))

    return {
        name: np.ones(tuple(map(nearest, shapes[name], declared)), dtype)
        for name, (dtype, declared) in recipe.all_inputs.items()
    }


def _as_argument(size: Dim) -> Any:
    return size if isinstance(size, int) else size.choices or f"{size.low}..{size.high}"


def _default(name: str, size: Size, *, may_list: bool, may_range: bool) -> Dim:
    if not size.others:
        return size.default
    if may_list and not isinstance(size.others, range):
        return dims.dim(name, choices=[size.default, *size.others])  # Core ML prepares for the first.
    low, high = min(size.default, size.others[0]), max(size.default, size.others[-1])
    return dims.dim(name, low, high) if may_range else size.default


def _default_note(name: str, size: Size, chosen: Dim) -> str:
    low, high = dims.bounds(chosen)
    listed = ", ".join(map(str, sorted(getattr(chosen, "choices", ()))))
    what = f"fixed at {high}" if low == high else f"one of {listed}" if listed else f"from {low} to {high}"
    why = f" {size.why}" if size.why and low < high else ""
    smaller = max(size.default // 2, size.least)
    return (
        f"No --dim was given for '{name}', so it is {what} {size.unit}.{why} To change that, pass "
        f"--dim {name}=N, a list such as {name}={smaller},{size.default}, "
        f"or a range such as {name}={smaller}..{size.default}."
    )


def _check(name: str, given: Dim, size: Size) -> None:
    low, high = dims.bounds(given)
    if size.most is not None and high > size.most:
        raise InvalidError(f"dim '{name}' is given {high}, but the model takes at most {size.most}")
    if low < size.least:
        raise InvalidError(f"dim '{name}' is given {low}, but the model needs at least {size.least}")
