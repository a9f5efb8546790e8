"""Complex arithmetic in terms of real and imaginary parts.

A part that is known to be zero is None, so that a real or purely imaginary operand costs no more than it must.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.op import AnyOp
from mil_lower.graph.ops.complex_numbers import phase_of
from mil_lower.graph.types import FLOAT32


class Parts(NamedTuple):
    """Each part broadcasts to the shape of the whole."""

    re: Value | None
    im: Value | None

    @property
    def filled(self) -> tuple[Value, Value]:
        zero = constant(0, FLOAT32)
        return zero if self.re is None else self.re, zero if self.im is None else self.im


def _plus(x: Value | None, y: Value | None) -> Value | None:
    return y if x is None else x if y is None else x + y


def _minus(x: Value | None, y: Value | None) -> Value | None:
    return x if y is None else -y if x is None else x - y


def add(x: Parts, y: Parts) -> Parts:
    return Parts(*map(_plus, x, y))


def subtract(x: Parts, y: Parts) -> Parts:
    return Parts(*map(_minus, x, y))


def negative(z: Parts) -> Parts:
    return subtract(Parts(None, None), z)


def multiply(x: Parts, y: Parts, product: Callable[[Value, Value], Value] = ops.multiply) -> Parts:
    def times(a: Value | None, b: Value | None) -> Value | None:
        return None if a is None or b is None else product(a, b)

    return Parts(_minus(times(x.re, y.re), times(x.im, y.im)), _plus(times(x.re, y.im), times(x.im, y.re)))


def divide(x: Parts, y: Parts) -> Parts:
    c, d = y.filled
    if y.im is not None:
        # With the divisor scaled to a larger part of 1, its squared modulus can neither overflow nor vanish.
        size = ops.maximum(abs(c), abs(d))
        c, d = c / size, d / size
        squared = c * c + d * d
        x, c = multiply(x, Parts(c / squared, -d / squared)), size
    return Parts(*(None if part is None else part / c for part in x))


def exp(z: Parts) -> Parts:
    turn = Parts(constant(1, FLOAT32), None) if z.im is None else Parts(ops.cos(z.im), ops.sin(z.im))
    return turn if z.re is None else multiply(Parts(ops.exp(z.re), None), turn)


def log(z: Parts) -> Parts:
    return Parts(ops.log(ops.modulus(*z.filled)), phase_of(*z.filled))


def sqrt(z: Parts) -> Parts:
    re, im = z.filled
    # The larger part of the root comes from a sum, and the smaller from a quotient, so nothing cancels.
    larger = ops.sqrt(ops.modulus(re, im) * 0.5 + abs(re) * 0.5)
    smaller = ops.where(larger == 0, 0, abs(im) / (2 * larger))
    height = ops.where(re < 0, larger, smaller)
    return Parts(ops.where(re < 0, smaller, larger), ops.where(im < 0, -height, height))


def power(z: Parts, exponent: Parts) -> Parts:
    whole = _whole_number(exponent)
    if whole is None:
        (re, im), (p, q) = z.filled, exponent.filled
        at_zero = Parts(ops.cast((p == 0) & (q == 0), FLOAT32), None).filled
        found = exp(multiply(log(z), exponent)).filled
        return Parts(*(ops.where((re == 0) & (im == 0), a, b) for a, b in zip(at_zero, found, strict=True)))
    result = Parts(constant(1, FLOAT32), None)
    z = z if whole >= 0 else divide(result, z)
    for bit in reversed(f"{abs(whole):b}"):
        result, z = multiply(result, z) if bit == "1" else result, multiply(z, z)
    return result


def _whole_number(z: Parts) -> int | None:
    data: Any = z.filled[0].data
    if z.im is not None or not isinstance(data, np.ndarray) or data.size != 1 or not float(data.item()).is_integer():
        return None
    return int(data.item())


def sin(z: Parts) -> Parts:
    re, im = z.filled
    return Parts(ops.sin(re) * ops.cosh(im), ops.cos(re) * ops.sinh(im))


def cos(z: Parts) -> Parts:
    re, im = z.filled
    return Parts(ops.cos(re) * ops.cosh(im), -ops.sin(re) * ops.sinh(im))


FORMULAS: dict[AnyOp, Callable[..., Parts]] = {
    ops.add: add,
    ops.subtract: subtract,
    ops.negative: negative,
    ops.multiply: multiply,
    ops.divide: divide,
    ops.exp: exp,
    ops.log: log,
    ops.sqrt: sqrt,
    ops.power: power,
    ops.sin: sin,
    ops.cos: cos,
}
