"""Reading a small tensor as dims, by following the arithmetic that makes it back to shapes and to data."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, known
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import UNBOUNDED, Dim
from mil_lower.graph.op import contents
from mil_lower.graph.ranges import interval
from mil_lower.graph.types import BOOL, FLOAT16, FLOAT32, Array

_MOST_ELEMENTS, _DEEPEST = 64, 40
_FINEST = 256  # Float arithmetic on sizes is exact while it keeps to multiples of 1/256.


def trace_dims(value: Value, low: int = -UNBOUNDED) -> list[Dim]:
    """The elements of an integer value of fixed shape. Those that depend on data are symbols of at least `low`."""
    array = contents(value)
    array = known(value) if array is None else array
    if array is None:
        array = _Tracer().visit(value)
        if any(dims.bounds(size)[0] < low and dims.depends_on_data(size) for size in array.flat):
            array = np.where(_each(dims.depends_on_data, array), _symbols(value, low), array)
    return [dims.normalize(size) for size in array.flat]


def trace_number(value: Value) -> Any:
    """One number as an exact formula of dims, which may be a fraction. None if there is no such formula."""
    return _Tracer().visit(value).flat[0]


def trace_truth(flag: Value) -> Dim | None:
    """One bool as a dim that is 1 or 0, if it follows from comparisons of integers."""
    if (held := known(flag)) is not None:
        return int(held.item())
    if (node := flag.node) is None or any(value.size != 1 for value in node.operands):
        return None
    if node.op in _LOGIC:
        parts = [trace_truth(value) if value.dtype == BOOL else None for value in node.operands]
        return None if None in parts else dims.normalize(_LOGIC[node.op](*parts))
    if node.op not in COMPARISONS or node.operands[0].dtype.kind != "i":
        return None
    return COMPARISONS[node.op](*(trace_dims(value)[0] for value in node.operands))


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    """`function` on each element, where None stands for an unknown one."""

    def apply(*items: Any) -> Any:
        return None if any(item is None for item in items) else function(*items)

    return np.array(np.frompyfunc(apply, len(arrays), 1)(*arrays), object)


def _symbols(value: Value, least: int = -UNBOUNDED) -> Array:
    low, high = (int(min(max(bound, least), UNBOUNDED)) for bound in interval(value))
    sources = [value] if value.size == 1 else [ops.reshape(value, -1)[index] for index in range(value.size)]
    return np.array([as_dim(source, low, high) for source in sources], object).reshape(value.shape)


class _Tracer:
    def __init__(self) -> None:
        self.found: dict[Value, Array] = {}

    def visit(self, value: Value, depth: int = 0) -> Array:
        if value not in self.found:
            array = self._formulas(value, depth)
            array = np.full(value.shape, None, object) if array is None else np.array(array, object)
            unknown = np.array([item is None for item in array.flat], bool).reshape(array.shape)
            if value.dtype.kind in "iu" and unknown.any():
                array = np.where(unknown, _symbols(value), array)
            self.found[value] = array
        return self.found[value]

    def _formulas(self, value: Value, depth: int) -> Array | None:
        if (held := contents(value)) is not None:
            return _each(_exact, held) if held.dtype.kind == "f" else held.astype(object)
        node = value.node
        if node is None or depth == _DEEPEST or node.symbols or value.dtype == FLOAT16 or value.dtype.kind in "uc":
            return None
        if not all(dims.is_static(*v.shape) and v.size <= _MOST_ELEMENTS for v in node.operands):
            return None
        rule = _rule(node)
        if rule is None:
            return None
        arrays = [self.visit(operand, depth + 1) for operand in node.operands]
        if (position := node.op.indices) is not None:
            if not all(isinstance(item, int) for item in arrays[position].flat):
                return None
            arrays[position] = arrays[position].astype(node.operands[position].dtype)
        found = rule(*arrays, **node.attrs)
        rounds = found is not None and value.dtype == FLOAT32 and not node.op.moves
        return _each(_unless_rounded, np.array(found, object)) if rounds else found


def _rule(node: Node) -> Callable[..., Array | None] | None:
    source = node.operands[0].dtype if node.operands else None
    if node.op.moves and node.op.body is None:
        return node.op.meaning
    if node.op is ops.cast and node.output.dtype.itemsize >= 4:
        convert = _truncate if node.output.dtype.kind == "i" else _dyadic
        return None if source is None or source.kind == "b" else lambda x, dtype: _each(convert, x)
    if source is not None and source.kind == "f":
        return (lambda *arrays: _each(_ON_FLOATS[node.op], *arrays)) if node.op in _ON_FLOATS else None
    # A clamp on data is left as a symbol with its bounds, which keeps the formulas of later dims short.
    if source is None or source.kind != "i" or source.itemsize < 4 or node.op in (ops.maximum, ops.minimum):
        return None
    return node.op.on_dims


def _exact(number: float) -> Any:
    if not math.isfinite(number) or (fraction := Fraction(number)).denominator > _FINEST:
        return None
    return sympy.Rational(fraction.numerator, fraction.denominator)


def _dyadic(number: Any) -> Any:
    """The number, if a float holds it exactly."""
    bottom = sympy.sympify(number).as_numer_denom()[1]
    return sympy.sympify(number) if bottom.is_Integer and _FINEST % bottom == 0 else None


def _unless_rounded(number: Any) -> Any:
    """The number, unless at some sizes it has more digits than fp32. The package must then round as the source does."""
    top = sympy.sympify(number).as_numer_denom()[0]
    if _dyadic(number) is not None and (factor := int(top.as_content_primitive()[0])):
        top = top / (factor & -factor)  # A power of two changes only the exponent.
    fits = not dims.is_bounded(top) or max(map(abs, dims.bounds(dims.normalize(top)))) <= 2**24
    return number if fits else None


def _floor(number: Any) -> Dim:
    return dims.floor_div(*map(dims.normalize, sympy.sympify(number).as_numer_denom()))


def _truncate(number: Any) -> Dim | None:
    top, bottom = map(dims.normalize, sympy.sympify(number).as_numer_denom())
    return top if bottom == 1 else _floor(number) if dims.at_most(0, top) and dims.at_most(1, bottom) else None


def _exactly(function: Callable[[Any, Any], Any], rounds: bool = False) -> Callable[[Any, Any], Any]:
    """`function` on numbers that floats hold exactly. With `rounds`, the result may only be floored or ceiled."""

    def apply(a: Any, b: Any) -> Any:
        if _dyadic(a) is None or _dyadic(b) is None or (found := function(_dyadic(a), _dyadic(b))) is None:
            return None
        return found if rounds else _dyadic(found)

    return apply


_ON_FLOATS: dict[Any, Callable[..., Any]] = {
    ops.add: _exactly(lambda a, b: a + b),
    ops.subtract: _exactly(lambda a, b: a - b),
    ops.multiply: _exactly(lambda a, b: a * b),
    ops.divide: _exactly(lambda a, b: a / b if b.is_Rational and b != 0 else None, rounds=True),
    ops.negative: lambda x: -x,
    ops.floor: _floor,
    ops.ceil: lambda x: -_floor(-x),
}


def _below(a: Dim, b: Dim) -> Dim:
    return dims.minimum(dims.maximum(b - a, 0), 1)


# Each as a formula on dims, which is 1 where it holds and otherwise 0.
COMPARISONS: dict[Any, Callable[[Dim, Dim], Dim]] = {
    ops.less: _below,
    ops.less_equal: lambda a, b: _below(a, b + 1),
    ops.equal: lambda a, b: dims.normalize(1 - _below(a, b) - _below(b, a)),
    ops.not_equal: lambda a, b: dims.normalize(_below(a, b) + _below(b, a)),
}
_LOGIC: dict[Any, Callable[..., Dim]] = {
    ops.reshape: lambda x: x,
    ops.logical_not: lambda x: 1 - x,
    ops.logical_and: dims.minimum,
    ops.logical_or: dims.maximum,
}
