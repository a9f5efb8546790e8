"""Making complex values, and taking them apart."""

from __future__ import annotations

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.elementwise import cast, real_abs, sqrt
from mil_lower.graph.ops.indexing import slice_axis
from mil_lower.graph.ops.shapes import interleave, zeros
from mil_lower.graph.types import COMPLEX64, FLOAT32, FLOATS, Array, Type, require_kind


def _join(re: Array, im: Array) -> Array:
    z = np.empty(np.broadcast_shapes(re.shape, im.shape), COMPLEX64)
    z.real, z.imag = re, im  # re + 1j * im would spread an infinite part to the other as NaN.
    return z


@primitive(lambda re, im: Type(COMPLEX64, dims.broadcast(re.shape, im.shape)), _join, elementwise=True)
def make_complex(re: Operand, im: Operand) -> Value:
    """re + i·im."""
    return make_complex.bind(cast(re, FLOAT32), cast(im, FLOAT32))


@primitive(lambda z: Type(FLOAT32, z.shape), np.real, elementwise=True)
def real(z: Operand) -> Value:
    value = as_value(z)
    return real.bind(value) if value.dtype == COMPLEX64 else value


@primitive(lambda z: Type(FLOAT32, z.shape), np.imag, elementwise=True)
def imag(z: Operand) -> Value:
    value = as_value(z)
    return imag.bind(value) if value.dtype == COMPLEX64 else zeros(value.shape, value.dtype)


@composite(FLOATS)
def view_as_complex(x: Value) -> Value:
    """Floats [..., 2n] that hold re, im, re, im, ... as complex [..., n]."""
    if x.ndim == 0 or not dims.same(x.shape[-1], 2 * dims.floor_div(x.shape[-1], 2)):
        raise InvalidError("the last dim must be even")
    return make_complex(slice_axis(x, -1, 0, None, 2), slice_axis(x, -1, 1, None, 2))


@composite("c")
def view_as_real(z: Value) -> Value:
    """Complex [..., n] as floats [..., 2n] that hold re, im, re, im, ..."""
    if z.ndim == 0:
        raise InvalidError("a scalar has no last axis")
    return interleave(real(z), imag(z))


@composite("c", elementwise=True)
def conjugate(z: Value) -> Value:
    return make_complex(real(z), -imag(z))


@composite("c", elementwise=True)
def norm_sq(z: Value) -> Value:
    """re² + im²."""
    return real(z) * real(z) + imag(z) * imag(z)


@composite(elementwise=True)
def norm_sq_backward(z: Value, g: Value) -> Value:
    """g·z for real g: the Wirtinger derivative of `norm_sq`, with no factor 2."""
    require_kind(z.dtype, "c", "z")
    require_kind(g.dtype, FLOATS, "g")
    return make_complex(real(z) * g, imag(z) * g)


def absolute(x: Value) -> Value:
    return sqrt(norm_sq(x)) if x.dtype == COMPLEX64 else real_abs(x)
