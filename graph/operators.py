"""Python's operators and NumPy's commonest methods, for values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import mil_lower.graph as g
from mil_lower.graph.errors import InvalidError

if TYPE_CHECKING:
    from collections.abc import Callable

    from mil_lower.graph.core import Value


def _binary(name: str, reflected: bool = False) -> Callable[[Any, Any], Value]:
    # Looked up at each call, because the ops are defined after Value.
    def method(self: Any, other: Any) -> Value:
        result: Value = getattr(g.ops, name)(*((other, self) if reflected else (self, other)))
        return result

    return method


class Operators:
    __slots__ = ()
    __array_ufunc__ = None  # Makes `array * value` come here, not loop over the array.

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("logical_and"), _binary("logical_and", True)
    __or__, __ror__ = _binary("logical_or"), _binary("logical_or", True)
    __xor__, __rxor__ = _binary("logical_xor"), _binary("logical_xor", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise InvalidError("a value has no truth until the model runs: use where() or cond()")

    def __iter__(self) -> NoReturn:
        raise InvalidError("a value cannot be iterated over: index it, or use split()")

    def __neg__(self: Any) -> Value:
        return g.ops.negative(self)

    def __abs__(self: Any) -> Value:
        return g.ops.absolute(self)

    def __invert__(self: Any) -> Value:
        return g.ops.logical_not(self)

    def __getitem__(self: Any, index: Any) -> Value:
        return g.ops.getitem(self, index)

    def astype(self: Any, dtype: Any) -> Value:
        return g.ops.cast(self, dtype)

    def reshape(self: Any, *shape: Any) -> Value:
        return g.ops.reshape(self, _sequence(shape))

    def transpose(self: Any, *axes: Any) -> Value:
        return g.ops.transpose(self, _sequence(axes) or None)

    @property
    def T(self: Any) -> Value:
        return g.ops.transpose(self)

    @property
    def mT(self: Any) -> Value:
        return g.ops.swapaxes(self, -1, -2)

    @property
    def real(self: Any) -> Value:
        return g.ops.real(self)

    @property
    def imag(self: Any) -> Value:
        return g.ops.imag(self)

    def conj(self: Any) -> Value:
        return g.ops.conjugate(self)

    def sum(self: Any, axis: Any = None, keepdims: bool = False) -> Value:
        return g.ops.reduce_sum(self, axis, keepdims)

    def mean(self: Any, axis: Any = None, keepdims: bool = False) -> Value:
        return g.ops.mean(self, axis, keepdims)

    def max(self: Any, axis: Any = None, keepdims: bool = False) -> Value:
        return g.ops.reduce_max(self, axis, keepdims)

    def min(self: Any, axis: Any = None, keepdims: bool = False) -> Value:
        return g.ops.reduce_min(self, axis, keepdims)


def _sequence(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments
