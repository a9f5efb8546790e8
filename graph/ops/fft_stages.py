"""Carrying out the plan of a Fourier transform in real matrix products.

Complex numbers are held as [..., parts, length]: a row of real parts over a row of imaginary ones. Real data has only
the first row. Tables are computed in float64 and rounded once, to the dtype of the data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.ops.fft_plan import Bluestein, Problem, plan
from mil_lower.graph.ops.linalg import matmul
from mil_lower.graph.ops.padding import pad_axis
from mil_lower.graph.ops.shapes import concatenate, flip, narrow, reshape, swapaxes
from mil_lower.graph.types import Array

# Values between stages are kept this much below their bound. It covers a modulus of up to √2 times a part, and the
# growth like log n of outputs that are computed in part and then dropped.
HEADROOM = 8


def transform(
    parts: Sequence[Value], n: int, outputs: int, output_parts: int, inverse: bool, scale: float, taper: Array | None
) -> list[Value]:
    """The first `outputs` of scale·Σ taper[j]·z[j]·exp(∓2πi·jk/n) along the last axis, as real and imaginary parts."""
    *leading, inputs = parts[0].shape
    rows = dims.product(leading)
    chosen = plan(Problem(n, planned_rows(rows), inputs, outputs, len(parts), output_parts))
    z = concatenate(parts, -1)
    if not isinstance(chosen, Bluestein) and len(chosen.radices) == 1:
        weights = scale if taper is None else scale * taper
        z = matmul(z, dense_matrix(n, inputs, outputs, len(parts), output_parts, inverse, weights), transpose_y=True)
        return [narrow(z, -1, part * outputs, outputs) for part in range(output_parts)]
    z = reshape(z, (rows, len(parts), inputs))
    z = z if taper is None else z * taper
    if isinstance(chosen, Bluestein):
        z = _bluestein(z, n, chosen, outputs, inverse, scale)
    else:
        z = _cooley_tukey(z, chosen.radices, outputs, output_parts, inverse, scale)
    flat = reshape(z, (*leading, z.shape[1] * z.shape[2]))
    return [narrow(flat, -1, part * z.shape[2], outputs) for part in range(output_parts)]


def planned_rows(rows: Dim) -> int:
    """A flexible number of transforms is planned for its largest."""
    return max(min(dims.bounds(rows)[1], dims.UNBOUNDED), 1)


def roots(powers: Array, n: int, inverse: bool = False) -> Array:
    """exp(∓2πi·powers/n). Zeros are exact, so that the real bins of a real signal have no imaginary part."""
    table = np.exp((2j if inverse else -2j) * np.pi * np.arange(n) / n)
    table.real[np.abs(table.real) < 1e-15] = 0
    table.imag[np.abs(table.imag) < 1e-15] = 0
    found: Array = table[powers % n]
    return found


def dense_matrix(
    n: int, inputs: int, outputs: int, input_parts: int, output_parts: int, inverse: bool, weights: Array | float
) -> Array:
    """The transform as a real matrix [output_parts·outputs, input_parts·inputs]. `weights` scale the inputs."""
    table = roots(np.outer(np.arange(outputs), np.arange(inputs)), n, inverse) * weights
    blocks = [[table.real, -table.imag], [table.imag, table.real]]
    return np.block([row[:input_parts] for row in blocks[:output_parts]])


def _turn(z: Value, table: Array, conjugate: bool = False) -> Value:
    """z times a complex table, or its conjugate. Both read the same constants."""
    if z.shape[-2] == 1:
        return z * np.stack([table.real, -table.imag if conjugate else table.imag], -2)
    straight, crossed = z * table.real[..., None, :], flip(z, -2) * np.stack([-table.imag, table.imag], -2)
    return straight - crossed if conjugate else straight + crossed


def _gains(terms: Sequence[int], scale: float) -> list[float]:
    """What each stage multiplies by, so that nothing on the way is larger than both the input and the result.

    A stage that divides by its number of terms takes a mean, so the input bounds it. Once all of `scale` is applied,
    a stage's values are means of results, so those bound it. Dividing any earlier would only invite underflow.
    """
    reached = [max(scale, 1 / math.prod(terms[:count])) / HEADROOM for count in range(1, len(terms))]
    return [after / before for before, after in zip([1, *reached], [*reached, scale], strict=True)]


def _cooley_tukey(z: Value, radices: Sequence[int], outputs: int, parts: int, inverse: bool, scale: float) -> Value:
    """[rows, parts, inputs] to [rows, parts, at least `outputs`]."""
    terms = [math.ceil(z.shape[-1] / math.prod(radices[1:])), *radices[1:]]
    z = _stages(reshape(z, (z.shape[0], 1, *z.shape[1:])), radices, _gains(terms, scale), outputs, parts, inverse)
    return reshape(z, (z.shape[0], parts, z.shape[1] // parts))


def _stages(z: Value, radices: Sequence[int], gains: Sequence[float], outputs: int, parts: int, inverse: bool) -> Value:
    """Transform [rows, lanes, parts, inputs] to [rows, parts·bins, lanes]: the lanes' bins come out interleaved."""
    rows, lanes, given, inputs = z.shape
    radix, rest = radices[0], math.prod(radices[1:])
    if len(radices) == 1:
        matrix = dense_matrix(radix, inputs, outputs, given, parts, inverse, gains[0])
        return matmul(matrix, reshape(z, (rows, lanes, given * inputs)), transpose_y=True)

    # Input rest·a + b adds to output p + radix·q. This stage sums over a, and leaves lane p to be summed over b.
    terms = math.ceil(inputs / rest)
    z = reshape(pad_axis(z, -1, 0, terms * rest - inputs), (rows * lanes, given * terms, rest))
    matrix = dense_matrix(radix, terms, radix, given, 2, inverse, gains[0])
    by_lane = matrix.reshape(2, radix, -1).swapaxes(0, 1).reshape(2 * radix, -1)
    z = reshape(matmul(by_lane, z), (rows * lanes, radix, 2, rest))
    z = _turn(z, roots(np.outer(np.arange(radix), np.arange(rest)), radix * rest), conjugate=inverse)
    z = _stages(z, radices[1:], gains[1:], math.ceil(outputs / radix), parts, inverse)
    return swapaxes(reshape(z, (rows, lanes, z.shape[1] * radix)), 1, 2)


def _bluestein(z: Value, n: int, chosen: Bluestein, outputs: int, inverse: bool, scale: float) -> Value:
    """Since 2jk = j² + k² − (k − j)², the transform is a convolution with a chirp, between two products with one."""
    inputs, length = z.shape[-1], math.prod(chosen.forward)

    def chirp(places: Array) -> Array:
        return roots(places * places, 2 * n, inverse)

    lags = np.arange(1 - inputs, outputs)
    kernel = np.zeros(length, complex)
    kernel[lags] = chirp(lags).conj()
    spectrum = np.fft.fft(kernel)
    peak = float(np.abs(spectrum).max())
    # The first term lets the input bound the padded spectrum, and by Parseval's theorem the second lets the result.
    gain = max(1 / inputs, scale / math.sqrt(inputs))
    z = _turn(z, chirp(np.arange(inputs)) / 2)
    z = _turn(_cooley_tukey(z, chosen.forward, length, 2, False, gain), spectrum / peak)
    z = _cooley_tukey(z, chosen.backward, outputs, 2, True, scale * peak / (gain * length))
    return _turn(narrow(z, -1, 0, outputs), 2 * chirp(np.arange(outputs)))
