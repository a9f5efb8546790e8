"""Dims: sizes that are ints, or SymPy expressions over bounded symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np
import sympy

from mil_lower.graph.errors import InvalidError

if TYPE_CHECKING:
    from mil_lower.graph.core import Value

Dim: TypeAlias = Any  # An int or a sympy.Expr. SymPy has no type annotations.
Shape: TypeAlias = tuple[Dim, ...]
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

UNBOUNDED = 2**31 - 1
_MOST_POINTS = 2**20  # Up to this many combinations of symbol values, questions are settled by trying them all.
_MOST_SHOWN = 6  # A longer list of sizes is shown as its range.


_CACHES: list[Any] = []
_EXTREMES: dict[object, tuple[int, int] | None] = {}


def cached(function: F) -> F:
    """Remembers the results of a function whose arguments may hold dims, until `clear_caches`."""
    _CACHES.append(lru_cache(maxsize=4096)(function))
    return cast(F, _CACHES[-1])


def clear_caches() -> None:
    """Empties the caches. A dim that depends on data refers to its graph, and would keep all the weights alive."""
    for cache in _CACHES:
        cache.cache_clear()
    _EXTREMES.clear()
    sympy.core.cache.clear_cache()


class Symbol(sympy.Symbol):  # type: ignore[misc]
    """An integer in `low..high`. An input's shape gives its value, or else the scalar `source` does at run time."""

    __slots__ = ("choices", "high", "low", "source")
    low: int
    high: int
    choices: tuple[int, ...]
    source: Value | None

    def __new__(
        cls, name: str, low: int, high: int, choices: tuple[int, ...] = (), source: Value | None = None
    ) -> Symbol:
        symbol: Symbol = sympy.Symbol.__xnew__(cls, name, integer=True)
        symbol.low, symbol.high, symbol.choices, symbol.source = low, high, choices, source
        return symbol

    def _hashable_content(self) -> tuple[Any, ...]:
        return (self.name, -1 if self.source is None else self.source.serial, self.low, self.high, self.choices)

    def _sympystr(self, printer: object) -> str:
        return str(self.name) if self.source is None else describe_sizes(self)


def dim(name: str, low: int = 1, high: int | None = None, *, choices: Sequence[int] = ()) -> Dim:
    """A flexible dim for the shape of an input: any size from `low` to `high`, or one of `choices`."""
    sizes = tuple(dict.fromkeys(map(operator.index, choices)))
    if sizes:
        low, high = min(sizes), max(sizes)
    high = UNBOUNDED if high is None else high
    if not 1 <= low <= high <= UNBOUNDED:
        hint = ". For a decoder's empty past, start from one masked position (docs/onnx.md)"
        raise InvalidError(
            f"dim '{name}' is given {low}..{high}; Core ML needs 1 <= low <= high < 2^31 (rule A3)"
            + (hint if low == 0 else "")
        )
    return low if low == high else Symbol(name, low, high, sizes)


def is_static(*sizes: Dim) -> bool:
    return all(isinstance(size, int) for size in sizes)


def symbols(item: object) -> list[Symbol]:
    """The symbols in a dim or in nested tuples of dims, in a repeatable order."""
    if isinstance(item, tuple):
        return list(dict.fromkeys(s for part in item if not isinstance(part, int) for s in symbols(part)))
    return list(_symbols_in(item)) if isinstance(item, sympy.Expr) else []


@cached
def _symbols_in(size: Dim) -> list[Symbol]:
    return sorted(size.free_symbols, key=Symbol._hashable_content)


def is_bounded(size: Dim) -> bool:
    """Whether each of its symbols has a stated range. One that has none is taken to be small, as real sizes are."""
    return all(symbol.low > -UNBOUNDED and symbol.high < UNBOUNDED for symbol in symbols(size))


def depends_on_data(size: Dim) -> bool:
    return any(symbol.source is not None for symbol in symbols(size))


def substitute(item: Any, values: Mapping[Symbol, Dim]) -> Any:
    """Replace symbols in a dim or in nested tuples of dims. Anything else is returned as it is."""
    if isinstance(item, tuple):
        return tuple(substitute(part, values) for part in item)
    if not isinstance(item, sympy.Expr):
        return item
    return interpret(item, lambda leaf: values.get(leaf, leaf), apply_step)


def apply_step(step: str, a: Dim, b: Dim) -> Dim:
    """One of the steps of `interpret`, on dims themselves."""
    return _ON_DIMS[step](a, b)


def interpret(size: Dim, leaf: Callable[[Any], T], combine: Callable[[str, T, T], T]) -> T:
    """Compute a dim in another algebra. `leaf` takes an int or a Symbol; `combine` takes one of
    "add", "mul", "floor_div", "maximum" and "minimum", and two results."""

    found: dict[Any, T] = {}  # A formula may hold one part many times.

    def visit(part: Any) -> T:
        if part not in found:
            if isinstance(part, int | sympy.Integer | Symbol):
                found[part] = leaf(part if isinstance(part, Symbol) else int(part))
            else:
                step, parts = _last_step(part)
                found[part] = reduce(partial(combine, step), map(visit, parts))
        return found[part]

    try:
        return visit(size)
    finally:
        found.clear()  # The function refers to itself, which would keep large tables alive.


@cached
def _last_step(size: Dim) -> tuple[str, Sequence[Dim]]:
    """The step of `interpret` that gives this formula, and its operands. One operand alone is the result."""
    if isinstance(size, sympy.ceiling):
        return "add", [-sympy.floor(-size.args[0], evaluate=False)]
    whole = size.args[0] if isinstance(size, sympy.floor) else size
    top, bottom = whole.as_numer_denom()
    if bottom != 1:
        return "floor_div", [top, bottom]
    if whole is not size:
        return "add", [whole]
    if isinstance(size, sympy.Mod):
        return "add", [size.args[0] - size.args[1] * (size.args[0] // size.args[1])]
    if isinstance(size, sympy.Pow) and size.exp.is_Integer:
        return "mul", [size.base] * int(size.exp)
    if size.func in _STEPS:
        return _STEPS[size.func], size.args
    raise InvalidError(f"{size} is not a size: use ints, dims, +, -, *, // and %")


def normalize(size: Dim) -> Dim:
    if type(size) is int or type(size) is Symbol:
        return size
    if isinstance(size, np.integer | sympy.Integer):
        return int(size)
    if not isinstance(size, sympy.Expr):
        raise InvalidError(f"{size!r} is not a size: expected an int or a dim")
    return _simplify(size)


@cached
def _simplify(size: Dim) -> Dim:
    """Floors and clamps that are constant, affine or one quotient over the whole range of their symbols become so."""
    if not size.has(sympy.floor, sympy.Max, sympy.Min, sympy.Mod) or (extremes := _extremes(size)) is None:
        return size
    if extremes[0] == extremes[1]:
        return extremes[0]
    if len(names := symbols(size)) == 1 and (table := _table(size)) is not None:
        points = _points(names[0])
        slope = int((table[1] - table[0]) // (points[1] - points[0]))
        offset = int(table[0] - slope * points[0])
        if np.array_equal(table, slope * points + offset):
            return slope * names[0] + offset
        if len(rises := points[1:][np.diff(table) != 0]) > 1 and (width := int(rises[1] - rises[0])) > 1:
            shift = int(width * (table[0] + 1) - rises[0])
            if np.array_equal(table, (points + shift) // width):
                return _floor(names[0] + shift, width)
    return size


def _points(symbol: Symbol) -> np.ndarray:
    return np.array(symbol.choices) if symbol.choices else np.arange(symbol.low, symbol.high + 1)


def _table(size: Dim) -> np.ndarray | None:
    names = symbols(size)
    if math.prod(len(s.choices) or s.high - s.low + 1 for s in names) > _MOST_POINTS:
        return None
    grid = dict(zip(names, np.ix_(*map(_points, names)), strict=True))
    with np.errstate(divide="ignore"):
        return np.asarray(interpret(size, lambda leaf: grid.get(leaf, leaf), lambda op, a, b: _ON_ARRAYS[op](a, b)))


def _extremes(size: Dim) -> tuple[int, int] | None:
    """The least and most of `_table(size)`. They are cached by the formula's form, since each pass renames symbols."""
    numbers = {symbol: number for number, symbol in enumerate(symbols(size))}

    def form(part: Any) -> object:
        if isinstance(part, Symbol):
            return numbers[part], part.low, part.high, part.choices
        return (part.func, *map(form, part.args)) if part.args else part

    if (key := form(size)) not in _EXTREMES:
        table = _table(size)
        _EXTREMES[key] = None if table is None else (int(table.min()), int(table.max()))
    return _EXTREMES[key]


def bounds(size: Dim) -> tuple[int, int]:
    """A lowest and a highest value. They always hold, but are not always reached."""
    if isinstance(size, int):
        return size, size
    return (size.low, size.high) if isinstance(size, Symbol) else _bounds(size)


@cached
def _bounds(size: Dim) -> tuple[int, int]:
    return _extremes(size) or _bounds_of_lines(size) or interpret(size, bounds, step_bounds)


def step_bounds(step: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    """One of the steps of `interpret`, on the bounds of its operands."""
    others: Sequence[int] = b
    if step == "floor_div":  # A quotient is at its most extreme beside a divisor of zero.
        others = [y for y in (*b, -1, 1) if y and b[0] <= y <= b[1]] or [1]
    corners = [apply_step(step, x, y) for x in a for y in others]
    return min(corners), max(corners)


def _bounds_of_lines(size: Dim) -> tuple[int, int] | None:
    """Exact bounds of clamped lines in one symbol, however wide its range: far from 0 they no longer bend."""

    def combine(step: str, a: tuple[float, int], b: tuple[float, int]) -> tuple[float, int]:
        """The degree, and a bound on the offset of every piece."""
        if step == "mul":
            return a[0] + b[0], a[1] * b[1]
        return math.inf if step == "floor_div" else max(a[0], b[0]), a[1] + b[1]

    if len(names := symbols(size)) != 1:
        return None
    degree, reach = interpret(size, lambda leaf: (0.0, abs(leaf)) if isinstance(leaf, int) else (1.0, 0), combine)
    if degree > 1 or reach > _MOST_POINTS:
        return None
    low, high = names[0].low, names[0].high
    points = np.clip(np.concatenate([[low, high], np.arange(-reach - 1, reach + 2)]), low, high)
    table = interpret(
        size, lambda leaf: leaf if isinstance(leaf, int) else points, lambda op, a, b: _ON_ARRAYS[op](a, b)
    )
    return int(np.min(table)), int(np.max(table))


def affine(size: Dim) -> tuple[Symbol, int, int] | None:
    """(s, k, c) if the dim is k·s + c for a symbol s. An input's axis of that size tells what s is."""
    if len(names := symbols(size)) != 1:
        return None
    offset, rest = size.as_coeff_Add()
    slope, symbol = rest.as_coeff_Mul()
    return (names[0], int(slope), int(offset)) if symbol == names[0] and slope.is_Integer else None


def solve(shape: Shape, found: Sequence[int]) -> dict[Symbol, int]:
    """What an array's shape says of the symbols in its declared one."""
    lines = [(affine(size), n) for size, n in zip(shape, found, strict=False) if not isinstance(size, int)]
    return {line[0]: (n - line[2]) // line[1] for line, n in lines if line}


def _difference(a: Dim, b: Dim) -> tuple[int, int]:
    """Bounds of a - b. SymPy is slow, so it is left out where one of the two is a number."""
    if isinstance(a, int) or isinstance(b, int):
        (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
        return a_low - b_high, a_high - b_low
    return bounds(a - b)


def same(a: Dim, b: Dim) -> bool:
    """Whether the two are certainly equal."""
    if a is b or a == b:
        return True
    plain = all(isinstance(size, int | Symbol) for size in (a, b))
    return (_difference(a, b) if plain else bounds(sympy.expand(a - b))) == (0, 0)


def may_equal(a: Dim, b: Dim) -> bool:
    low, high = _difference(a, b)
    return low <= 0 <= high


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b for certain."""
    return _difference(b, a)[0] >= 0


def same_shape(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(same, a, b)))


def surest(sizes: Iterable[Dim]) -> Dim:
    """Of dims that must be equal at run time, the first of those that are known soonest."""
    return min(sizes, key=lambda size: 0 if isinstance(size, int) else 1 + depends_on_data(size))


def maximum(a: Dim, b: Dim) -> Dim:
    return normalize(b if at_most(a, b) else a if at_most(b, a) else sympy.Max(a, b, evaluate=False))


def minimum(a: Dim, b: Dim) -> Dim:
    return normalize(a if at_most(a, b) else b if at_most(b, a) else sympy.Min(a, b, evaluate=False))


def floor_div(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise InvalidError("a size is divided by zero")
    if is_static(a, b):
        return a // b
    if b == 1:
        return normalize(a)
    if symbols(b):
        return normalize(sympy.floor(sympy.cancel(a / b)))
    return normalize(_floor(a, int(b)) if b > 0 else _floor(-a, -int(b)))


@cached
def _floor(a: Dim, b: int) -> Dim:
    """⌊a / b⌋ for b > 0, in a form that equal quotients share: with one floor, and an offset from 0 to below 1."""
    offset, rest = sympy.expand(a).as_coeff_Add()
    sign, inner = rest.as_coeff_Mul()
    if isinstance(inner, sympy.floor) and abs(sign) == 1:
        top, bottom = inner.args[0].as_numer_denom()
        if bottom.is_Integer:  # ⌊(⌊x / m⌋ + c) / b⌋ = ⌊(x + c·m) / (m·b)⌋, and -⌊x / m⌋ = ⌊(m - 1 - x) / m⌋.
            return _floor((top if sign == 1 else bottom - 1 - top) + offset * bottom, b * int(bottom))
    return sympy.floor(sympy.expand((rest + offset % b) / sympy.Integer(b))) + offset // b


def ceil_div(a: Dim, b: int) -> Dim:
    return floor_div(a + b - 1, b)


def product(sizes: Iterable[Dim]) -> Dim:
    return normalize(math.prod(sizes))


def most(*sizes: Dim) -> int:
    """The largest that a product of dims can be."""
    return math.prod(int(bounds(size)[1]) for size in sizes)


def broadcast(*shapes: Shape) -> Shape:
    def join(a: Dim, b: Dim) -> Dim:
        if a == 1 or b == 1 or same(a, b):
            return b if a == 1 else a
        if not (may_equal(a, b) or may_equal(a, 1) or may_equal(b, 1)):
            raise InvalidError(f"shapes {' and '.join(map(show, shapes))} do not broadcast")
        certain = [size for size in sorted((a, b), key=is_static, reverse=True) if not may_equal(size, 1)]
        if certain or min(bounds(a)[0], bounds(b)[0]) > 0:
            return certain[0] if certain else maximum(a, b)
        parts = {*_broadcast_parts(a), *_broadcast_parts(b)}  # 0 and 1 give 0, so the larger is not always right.
        return normalize(sympy.Max(*parts, evaluate=False) * sympy.Min(1, *parts, evaluate=False))

    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    return tuple(reduce(join, sizes) for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True))


def _broadcast_parts(size: Dim) -> Sequence[Dim]:
    """The dims that `broadcast` made this one from, so that joining one of them again changes nothing."""
    factors = {factor.func: factor.args for factor in size.args} if size.is_Mul and len(size.args) == 2 else {}
    parts: Sequence[Dim] = factors.get(sympy.Max, ())
    return parts if parts and set(factors.get(sympy.Min, ())) == {sympy.Integer(1), *parts} else [size]


def listed(size: Dim) -> list[int] | None:
    """Each value that the dim may have, in order, if it is fixed or follows from dims with listed sizes."""
    if isinstance(size, int):
        return [size]
    table = _table(size) if all(symbol.choices for symbol in symbols(size)) else None
    return None if table is None else np.unique(table).tolist()


def describe_sizes(size: Dim) -> str:
    """The values that a dim may have: "4..1499", "9 or 17", or "0.." if there is no upper bound."""
    low, high = bounds(size)
    if (values := listed(size)) is not None and len(values) <= _MOST_SHOWN:
        return " or ".join(map(str, values))
    is_open = high >= UNBOUNDED or (not is_bounded(size) and high > _MOST_POINTS)
    return f"{max(low, 0)}..{'' if is_open else high}"


def describe(size: Dim) -> str:
    """A dim for a message. An input's dim or "2*t + 1" stays so, and any other becomes the values that it has."""
    is_plain = not isinstance(size, sympy.Expr) or (affine(size) and not depends_on_data(size))
    return str(size) if is_plain else describe_sizes(size)


def show(shape: Shape) -> str:
    return f"[{', '.join(map(describe, shape))}]"


_STEPS = {sympy.Add: "add", sympy.Mul: "mul", sympy.Max: "maximum", sympy.Min: "minimum"}
_ON_DIMS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": lambda a, b: normalize(a + b),
    "mul": lambda a, b: normalize(a * b),
    "floor_div": floor_div,
    "maximum": maximum,
    "minimum": minimum,
}
_ON_ARRAYS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "floor_div": np.floor_divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
