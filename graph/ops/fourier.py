"""Discrete Fourier transforms, with the conventions of `numpy.fft`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.ops.complex_numbers import make_complex, parts_of
from mil_lower.graph.ops.control import cond
from mil_lower.graph.ops.fft_stages import transform
from mil_lower.graph.ops.padding import pad_axis, pad_to
from mil_lower.graph.ops.shapes import moveaxis, narrow
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import ACROSS_AXES
from mil_lower.graph.traits import Traits
from mil_lower.graph.types import FLOATS, Array, Type, as_axes, as_axis, with_dim

LONGEST = 2**24  # Tables take tens of bytes a point while they are computed.
_POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}  # A forward transform is divided by n to this power.


def scale_of(norm: str, n: int, inverse: bool) -> float:
    return float(n ** (_POWERS[norm] - 1 if inverse else -_POWERS[norm]))


def check_length(n: int, what: str) -> None:
    if n > LONGEST:
        raise UnsupportedError(f"{what} of {n:,} points is beyond the limit of {LONGEST:,}")


def awaits_bounds(*sizes: Dim) -> bool:
    """Whether a size depends on an input's dim that `convert` has yet to pin or bound. Checks then run again."""
    return any(symbol.source is None and symbol.high == dims.UNBOUNDED for symbol in dims.symbols(sizes))


def with_length(x: Value, length: Dim) -> Value:
    """`x` with its last axis cut, or padded with zeros."""
    most_missing = dims.bounds(length - x.shape[-1])[1]
    return narrow(pad_axis(x, -1, 0, max(most_missing, 0)), -1, 0, length)


def transform_cost(shape: Shape, axis: int, n: Dim) -> Shape:
    """Roughly the multiply-accumulates of the planner's stages: two of length √n, on real and imaginary parts."""
    return (*with_dim(shape, axis, n), 8 * math.isqrt(dims.most(n)))


def _lengths(n: Dim) -> list[int]:
    """Each length that a transform may have. It gets tables of its own for each."""
    if (listed := dims.listed(n)) is None:
        raise UnsupportedError(
            f"the FFT length is flexible ({dims.describe_sizes(n)}), and its tables need a fixed or a listed one"
        )
    return listed


def _dft_type(re: Type, im: Type | None = None, *, n: Dim, axis: int, inverse: bool, onesided: bool, norm: str) -> Any:
    if norm not in _POWERS:
        raise InvalidError(f"norm '{norm}' is not one of {', '.join(_POWERS)}")
    if not awaits_bounds(n):
        check_length(max(_lengths(n)), "an FFT")
    if dims.at_most(n, 0) or re.shape[axis] == 0:
        raise InvalidError(f"an FFT needs at least one point, not a length of {n} on an axis of {re.shape[axis]}")
    if onesided and not inverse and im is not None:
        raise InvalidError("a one-sided transform needs a real input")
    size = dims.normalize(dims.floor_div(n, 2) + 1) if onesided and not inverse else n
    return [Type(re.dtype, with_dim(re.shape, axis, size))] * (1 if onesided and inverse else 2)


def _dft(re: Array, im: Array | None = None, *, n: int, axis: int, inverse: bool, onesided: bool, norm: Any) -> Any:
    z = re.astype(float if im is None else complex)
    if im is not None:
        z.imag = im
    if onesided and inverse:
        return [np.fft.irfft(z, n, axis, norm)]
    found = (np.fft.rfft if onesided else np.fft.ifft if inverse else np.fft.fft)(z, n, axis, norm)
    return [found.real, found.imag]


@composite(
    FLOATS,
    infer=_dft_type,
    meaning=_dft,
    traits=Traits(
        scaling=scales("a -> a"),
        cost=lambda node: transform_cost(node.operands[0].shape, node.attrs["axis"], node.attrs["n"]),
        streams=ACROSS_AXES,
    ),
)
def dft(
    re: Value, im: Value | None = None, *, n: Dim, axis: int, inverse: bool, onesided: bool, norm: str
) -> tuple[Value, ...]:
    """Any of the four transforms, from real and imaginary parts to the same. A one-sided inverse gives one part."""
    if not dims.is_static(n):
        parts = [part for part in (re, im) if part is not None]
        return _by_length(parts, n, axis=axis, inverse=inverse, onesided=onesided, norm=norm)
    half, to_real, length = n // 2 + 1, onesided and inverse, re.shape[axis]
    inputs = min(half if to_real else n, dims.bounds(length)[1])
    parts = [with_length(moveaxis(part, axis, -1), inputs) for part in (re, im) if part is not None]
    scale, taper = scale_of(norm, n, inverse), None
    if to_real:  # Each bin stands for itself and its mirror image, unless they are one and the same.
        scale, taper = 2 * scale, np.where(2 * np.arange(inputs) % n == 0, 0.5, 1)
    found = transform(parts, n, half if onesided and not inverse else n, 1 if to_real else 2, inverse, scale, taper)
    return tuple(moveaxis(part, -1, axis) for part in found)


def _by_length(parts: list[Value], n: Dim, *, axis: int, **how: Any) -> tuple[Value, ...]:
    """A branch for each listed length. Each reads and gives the longest's shape, so all are valid at every length."""
    lengths, shape = _lengths(n), dft.types(parts, {"n": n, "axis": axis, **how})[0].shape
    room = with_dim(shape, axis, dims.most(shape[axis]))
    parts = [pad_to(part, with_dim(part.shape, axis, dims.most(part.shape[axis]))) for part in parts]

    def among(some: list[int]) -> Sequence[Value]:
        if len(some) == 1:
            return [pad_to(part, room) for part in dft(*parts, n=some[0], axis=axis, **how)]
        half = len(some) // 2
        return cond(as_value(n) < some[half], lambda: among(some[:half]), lambda: among(some[half:]))

    return tuple(narrow(part, axis, 0, shape[axis]) for part in among(lengths))


def default_length(size: Dim, to_real: bool) -> Dim:
    return dims.normalize(2 * (size - 1)) if to_real else size


def _along(x: Operand, n: Dim | None, axis: int, norm: str | None, *, inverse: bool, onesided: bool) -> Value:
    value = as_value(x)
    n = default_length(value.shape[as_axis(axis, value.ndim)], inverse and onesided) if n is None else dims.normalize(n)
    found = dft(*parts_of(value), n=n, axis=axis, inverse=inverse, onesided=onesided, norm=norm or "backward")
    return found[0] if len(found) == 1 else make_complex(*found)


def fft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """As `numpy.fft.fft`, for any length that is fixed or one of a list."""
    return _along(x, n, axis, norm, inverse=False, onesided=False)


def ifft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """As `numpy.fft.ifft`."""
    return _along(x, n, axis, norm, inverse=True, onesided=False)


def rfft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """As `numpy.fft.rfft`: the first n // 2 + 1 bins of a real signal."""
    return _along(x, n, axis, norm, inverse=False, onesided=True)


def irfft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    """As `numpy.fft.irfft`: `n` real samples, by default 2·(bins − 1)."""
    return _along(x, n, axis, norm, inverse=True, onesided=True)


Lengths = Sequence[int] | None


def _over(x: Operand, s: Lengths, axes: Lengths, norm: str | None, *, inverse: bool, onesided: bool) -> Value:
    value = as_value(x)
    listed = as_axes(range(-len(s), 0) if axes is None and s is not None else axes, value.ndim)
    if s is not None and len(s) != len(listed):
        raise InvalidError(f"the lengths {list(s)} do not match the axes {list(listed)}")
    if onesided and not listed:
        raise InvalidError("a real transform needs at least one axis")
    steps = list(zip(listed, [None] * len(listed) if s is None else s, strict=True))
    # The last axis listed is the one-sided one, so it comes where the data is real.
    for axis, n in steps if inverse else reversed(steps):
        n = value.shape[axis] if n == -1 else n
        value = _along(value, n, axis, norm, inverse=inverse, onesided=onesided and axis == listed[-1])
    return value


def fftn(x: Operand, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Value:
    """As `numpy.fft.fftn`."""
    return _over(x, s, axes, norm, inverse=False, onesided=False)


def ifftn(x: Operand, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Value:
    """As `numpy.fft.ifftn`."""
    return _over(x, s, axes, norm, inverse=True, onesided=False)


def rfftn(x: Operand, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Value:
    """As `numpy.fft.rfftn`."""
    return _over(x, s, axes, norm, inverse=False, onesided=True)


def irfftn(x: Operand, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Value:
    """As `numpy.fft.irfftn`."""
    return _over(x, s, axes, norm, inverse=True, onesided=True)


def fft2(x: Operand, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Value:
    """As `numpy.fft.fft2`."""
    return fftn(x, s, axes, norm)


def ifft2(x: Operand, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Value:
    """As `numpy.fft.ifft2`."""
    return ifftn(x, s, axes, norm)


def rfft2(x: Operand, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Value:
    """As `numpy.fft.rfft2`."""
    return rfftn(x, s, axes, norm)


def irfft2(x: Operand, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Value:
    """As `numpy.fft.irfft2`."""
    return irfftn(x, s, axes, norm)
