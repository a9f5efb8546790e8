"""The short-time Fourier transform and its inverse, with the conventions of `torch.stft` and `torch.istft`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import Operand, as_value, constant, known
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.ops.complex_numbers import make_complex, parts_of
from mil_lower.graph.ops.convolution import conv
from mil_lower.graph.ops.elementwise import cast
from mil_lower.graph.ops.fft_plan import Problem, prefers_convolution
from mil_lower.graph.ops.fft_stages import dense_matrix, planned_rows, transform
from mil_lower.graph.ops.fourier import awaits_bounds, check_length, dft, scale_of, transform_cost, with_length
from mil_lower.graph.ops.framing import frame, frame_count, framed, overlap_add, overlapped
from mil_lower.graph.ops.padding import pad_axis
from mil_lower.graph.ops.shapes import broadcast_to, narrow, reshape
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import Synthesis, Way, Window
from mil_lower.graph.traits import LINEAR, Traits
from mil_lower.graph.types import COMPLEX64, FLOAT16, FLOAT32, FLOATS, REALS, Array, Type, require_kind
from mil_lower.graph.weights import Weight

_WINDOWS = {"hann": np.hanning, "hamming": np.hamming, "blackman": np.blackman, "bartlett": np.bartlett}
_PAD_MODES = {"replicate": "edge", "circular": "wrap"}  # PyTorch's names for NumPy's modes.
ZERO_ENVELOPE = 1e-11  # Where PyTorch draws the line.
_FAINT_ENVELOPE = 1e-3  # Below this, quiet samples times the squared window underflow fp16.


def _windowed_dft_type(x: Type, *, window: Weight, hop: int, bins: int, norm: str) -> list[Type]:
    return [Type(x.dtype, (*x.shape[:-1], bins, frame_count(x.shape[-1], window.size, hop)))] * 2


def _windowed_dft(x: Array, *, window: Weight, hop: int, bins: int, norm: Any) -> list[Array]:
    frames = framed(x, length=window.size, hop=hop) * window.load()
    found = (np.fft.fft if bins == window.size else np.fft.rfft)(frames, norm=norm).mT
    return [found.real, found.imag]


def _analysis_timing(node: Node, operand: int, axis: int) -> Window | Way:
    if axis < node.operands[0].ndim - 1:
        return Way.STEPWISE
    counts = node.attrs["window"].load() != 0
    return Window(len(counts), node.attrs["hop"], unread=(int(counts.argmax()), int(counts[::-1].argmax())))


@composite(
    FLOATS,
    infer=_windowed_dft_type,
    meaning=_windowed_dft,
    traits=Traits(
        scaling=scales("a -> a"),
        cost=lambda node: transform_cost(node.outputs[0].shape, node.outputs[0].ndim - 2, node.attrs["window"].size),
        streams=_analysis_timing,
    ),
)
def windowed_dft(x: Value, window: Weight, hop: int, bins: int, norm: str) -> tuple[Value, ...]:
    """The parts of the STFT [..., bins, frames] of a real signal. The window stays in float64 until it is used."""
    *leading, samples = x.shape
    n, rows, count = window.size, dims.product(leading), frame_count(samples, window.size, hop)
    scale = scale_of(norm, n, inverse=False)
    if not prefers_convolution(Problem(n, planned_rows(rows * count), n, bins, input_parts=1)):
        return tuple(part.mT for part in transform([frame(x, n, hop)], n, bins, 2, False, scale, window.load()))
    kernel = constant(dense_matrix(n, n, bins, 1, 2, False, scale * window.load())[:, None], x.dtype)
    both = conv(reshape(x, (rows, 1, samples)), kernel, strides=[hop])
    return tuple(reshape(narrow(both, 1, start, bins), (*leading, bins, count)) for start in (0, bins))


def short_time_parts(
    parts: Sequence[Value], window: Array | Value, hop: int, onesided: bool, norm: str = "backward"
) -> tuple[Value, ...]:
    """The STFT [..., bins, frames] of a signal's real and imaginary parts, with no padding."""
    (n,) = window.shape
    if not isinstance(window, Value) and len(parts) == 1:
        return windowed_dft(parts[0], Weight.of(window.astype(float)), hop, n // 2 + 1 if onesided else n, norm)
    frames = [frame(part, n, hop) * window for part in parts]
    return tuple(part.mT for part in dft(*frames, n=n, axis=-1, inverse=False, onesided=onesided, norm=norm))


def _envelope(window: Array, count: int, hop: int) -> Array:
    return overlapped(np.broadcast_to(window * window, (count, len(window))), hop=hop)


def _faintest(window: Array, count: Dim, hop: int, start: int, length: Dim) -> tuple[float, int]:
    """The lowest sum of squared windows over the samples that are kept, for any number of frames, and its sample."""
    low, high = dims.bounds(count)
    beyond = dims.bounds(start + length - (count - 1) * hop)[1]  # How far past the last frame's start they reach.
    found = [(math.inf, 0)]
    # More frames than this only repeat the middle.
    for frames in range(max(low, 1), min(high, max(low, 2 * math.ceil(len(window) / hop) + 1)) + 1):
        end = min((frames - 1) * hop + beyond, start + dims.bounds(length)[1])
        if (kept := _envelope(window, frames, hop)[start:end]).size:
            found.append((float(kept.min()), int(kept.argmin())))
    return min(found)


def _resynthesize_type(frames: Type, *, window: Weight, hop: int, start: int, length: Dim) -> Type:
    count = frames.shape[-2]
    if not awaits_bounds(count, length):
        lowest, sample = _faintest(window.load(), count, hop, start, length)
        if lowest < ZERO_ENVELOPE:
            raise InvalidError(
                f"at a hop of {hop}, the overlap-add of this window of {window.size} is {lowest:.2g} at sample "
                f"{sample}, so the inverse STFT would divide by zero: use a shorter hop, center=True, or a window "
                "without zeros"
            )
    return Type(frames.dtype, (*frames.shape[:-2], length))


def _synthesis_timing(node: Node, operand: int, axis: int) -> Synthesis | Way:
    if axis == (frames := node.operands[0].ndim - 2):
        return Synthesis(node.attrs["window"].load(), node.attrs["hop"], node.attrs["start"])
    return Way.STEPWISE if axis < frames else Way.WHOLE


@composite(FLOATS, infer=_resynthesize_type, traits=LINEAR.streaming(_synthesis_timing))
def resynthesize(frames: Value, window: Weight, hop: int, start: int, length: Dim) -> Value:
    """`length` samples from `start` of the signal whose windowed frames are nearest to `frames`."""
    weights = window.load()
    if frames.dtype == FLOAT16 and _faintest(weights, frames.shape[-2], hop, start, length)[0] < _FAINT_ENVELOPE:
        return cast(_least_squares(cast(frames, FLOAT32), weights, hop, start, length), FLOAT16)
    return _least_squares(frames, weights, hop, start, length)


def _least_squares(frames: Value, window: Array | Value, hop: int, start: int, length: Dim) -> Value:
    count, n = frames.shape[-2:]
    total = overlap_add(frames * window, hop)
    kept = dims.minimum(length, total.shape[-1] - start)
    if isinstance(window, Value) or not dims.is_static(count, kept):
        squares = window * window if isinstance(window, Value) else constant(window * window, frames.dtype)
        envelope = narrow(overlap_add(broadcast_to(squares, (count, n)), hop), 0, start, kept)
    else:
        envelope = constant(_envelope(window, count, hop)[start : start + kept], frames.dtype)
    return with_length(narrow(total, -1, start, kept) / envelope, length)


def _settings(n_fft: int, hop: int | None, win_length: int | None, window: Any) -> tuple[int, Array | Value]:
    """The hop, and the window in the middle of `n_fft` samples: an array unless it is computed at run time."""
    if dims.symbols((n_fft, hop, win_length)):
        raise UnsupportedError(f"an STFT needs a fixed n_fft, hop and win_length, not {n_fft}, {hop} and {win_length}")
    n_fft = dims.normalize(n_fft)
    check_length(n_fft, "a frame")
    hop = dims.normalize(n_fft // 4 if hop is None else hop)
    size = dims.normalize(n_fft if win_length is None else win_length)
    if hop < 1 or not 1 <= size <= n_fft:
        raise InvalidError(f"an STFT needs hop >= 1 and 1 <= win_length <= n_fft, not {hop}, {size} and {n_fft}")
    if isinstance(window, str):
        if window not in _WINDOWS:
            raise InvalidError(f"window '{window}' is not one of {', '.join(_WINDOWS)}: pass its values as an array")
        window = _WINDOWS[window](size + 1)[:-1] if size > 1 else None
    if not isinstance(window, Value):
        window = np.ones(size) if window is None else np.asarray(window)
    elif (values := known(window)) is not None:
        window = values
    require_kind(window.dtype, REALS, "a window")
    if window.shape != (size,):
        raise InvalidError(f"the window has shape {dims.show(window.shape)}, but win_length is {size}")
    before, after = (n_fft - size) // 2, (n_fft - size + 1) // 2
    if isinstance(window, Value):
        return hop, pad_axis(cast(window, FLOAT32), 0, before, after)
    return hop, np.pad(window.astype(float), (before, after))


def stft(
    x: Operand,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Value:
    """As `torch.stft`: [..., samples] to complex [..., bins, frames]. The number of samples may be flexible.

    `window` is an array, a value, or the periodic "hann", "hamming", "blackman" or "bartlett". None is all ones.
    """
    hop, window = _settings(n_fft, hop, win_length, window)
    parts = parts_of(as_value(x))
    if parts[0].ndim == 0:
        raise InvalidError("stft takes [..., samples], not a scalar")
    if center:
        parts = [pad_axis(part, -1, n_fft // 2, n_fft // 2, _PAD_MODES.get(pad_mode, pad_mode)) for part in parts]
    onesided = len(parts) == 1 if onesided is None else onesided
    return make_complex(*short_time_parts(parts, window, hop, onesided, "ortho" if normalized else "backward"))


def istft(
    z: Operand,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Dim | None = None,
    return_complex: bool = False,
) -> Value:
    """As `torch.istft`: complex [..., bins, frames] to [..., samples]. `length` may be a flexible dim."""
    hop, window = _settings(n_fft, hop, win_length, window)
    spectrum = as_value(z)
    if spectrum.dtype != COMPLEX64 or spectrum.ndim < 2:
        raise InvalidError(f"istft takes complex [..., bins, frames], not {spectrum.type}")
    *_, bins, count = spectrum.shape
    onesided = bins != n_fft if onesided is None else onesided
    if bins != (expected := n_fft // 2 + 1 if onesided else n_fft):
        raise InvalidError(f"istft with an n_fft of {n_fft} takes {expected} bins, not the {bins} of {spectrum.type}")
    if onesided and return_complex:
        raise InvalidError("istft of a one-sided spectrum is real: leave out return_complex")
    start = n_fft // 2 if center else 0
    length = dims.normalize((count - 1) * hop + n_fft - 2 * start if length is None else length)
    if dims.at_most(length, 0):
        raise InvalidError(f"istft of {count} frames would give {length} samples: pass a positive length")

    parts = [part.mT for part in parts_of(spectrum)]
    norm = "ortho" if normalized else "backward"
    frames = dft(*parts, n=n_fft, axis=-1, inverse=True, onesided=not return_complex, norm=norm)
    if isinstance(window, Value):
        signal = [_least_squares(part, window, hop, start, length) for part in frames]
    else:
        signal = [resynthesize(part, Weight.of(window), hop, start, length) for part in frames]
    return make_complex(*signal) if return_complex else signal[0]
