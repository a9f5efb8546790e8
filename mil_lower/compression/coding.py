"""How one matrix becomes codes. Nothing here is random, so the same matrix and moments always give the same bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mil_lower.comparison.losses import bounded_decibels
from mil_lower.compression.moments import Feedback, Moments
from mil_lower.compression.palettes import Nearest, k_means
from mil_lower.compression.schemes import Form
from mil_lower.graph.types import FLOAT16, FLOAT32, Array

_CHUNK = 2**22  # Elements worked on at a time, which bounds the temporaries.
_MOST_POINTS = 2**18  # The most numbers that one palette is fitted to.
_JUDGED_ROWS = 128
_EVENING = 0.7  # To what power the columns' differences in size are taken out.
_PANEL = 64  # Columns whose errors are passed on together.
_CLIPS = (1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48, 0.4, 0.32)
_WIDEST_ROWS, _WIDEST_COLUMNS = 2**6, 2**4  # How far a factor may be from 1, so that fp16 has room for it.


class Codes(NamedTuple):
    """The matrix is rows · decoded codes · columns."""

    codes: Array  # [channels, columns]
    table: Array  # Palettes as [count, entries], or else scales as [channels, blocks].
    rows: Array | None  # A factor for each output channel.
    columns: Array | None  # And for each input channel.

    def decoded(self, form: Form) -> Array:
        if form.palettes:
            starts = np.arange(0, self.table.size, self.table.shape[1], dtype=np.int32)[:, None]
            matrix = self.table.reshape(-1)[self.codes.reshape(form.palettes, -1) + starts]
        else:
            matrix = self.codes.reshape(*self.table.shape, -1) * self.table[..., None]
        found: Array = matrix.reshape(self.codes.shape)
        if self.rows is not None:
            found *= self.rows[:, None]
        if self.columns is not None:
            found *= form.by_column(self.columns)
        return found


def encode(matrix: Array, form: Form, moments: Moments | None = None) -> Codes:
    """The codes for a matrix. With `moments`, later columns make up for each rounding error (GPTQ: Frantar, 2022)."""
    matrix = matrix.astype(FLOAT32, copy=False)
    columns = _column_factors(matrix, form) if form.column_factors else None
    widths = np.ones(matrix.shape[1], FLOAT32) if columns is None else form.by_column(columns)
    importance, feedback = np.square(widths), None
    if moments:
        feedback = moments.feedback(widths.reshape(form.parts[1], -1)[0])
        pivots = feedback.pivots.mean(0) if form.parts[0] > 1 else feedback.pivots
        importance *= np.resize(pivots / pivots.mean(), len(widths))
    if form.palettes:
        rows = _row_factors(matrix, widths, importance, form) if form.row_factors else None
        steps = np.ones((len(matrix), 1), FLOAT32) if rows is None else rows[:, None]
        table = _palettes(matrix, steps, widths, importance, form)
    else:
        rows = None
        steps = table = _scales(matrix, widths, importance, form)
    codes = np.empty(matrix.shape, np.uint8 if form.palettes else np.int8)
    for part in _chunks(matrix) if form.parts[0] == 1 else [slice(0, len(matrix))]:
        step = steps[part].repeat(len(widths) // steps.shape[1], 1) * widths
        codes[part] = _round(matrix[part], step, form, table, np.arange(len(matrix))[part], feedback)
    return Codes(codes, table, rows, columns)


def snr_of(codes: Codes, matrix: Array, form: Form, moments: Moments | None) -> float:
    """The SNR in dB of the layer's result if `moments` is given, and else of its weights. Rows are sampled."""
    rows = slice(None, None, max(len(matrix) // _JUDGED_ROWS, 1) if form.parts[0] == 1 else 1)
    exact = matrix[rows].astype(FLOAT32)
    signal, noise = (
        moments.power(_in_parts(part, form.parts)) if moments else float(np.square(part, dtype=float).sum())
        for part in (exact, codes.decoded(form)[rows] - exact)
    )
    return round(bounded_decibels(signal, noise), 1)


def _chunks(matrix: Array, multiple: int = 1) -> Iterator[slice]:
    count = max(_CHUNK // (matrix.shape[1] * multiple), 1) * multiple
    return (slice(start, start + count) for start in range(0, len(matrix), count))


def _in_parts(matrix: Array, parts: tuple[int, int]) -> Array:
    """The matrix as [parts, rows, columns]."""
    split = matrix.reshape(parts[0], len(matrix) // parts[0], parts[1], -1).swapaxes(1, 2)
    return split.reshape(-1, *split.shape[2:])


def _joined(split: Array, parts: tuple[int, int]) -> Array:
    return split.reshape(*parts, *split.shape[1:]).swapaxes(1, 2).reshape(parts[0] * split.shape[1], -1)


def _column_factors(matrix: Array, form: Form) -> Array:
    """Factors that bring the input channels to one size, so that a row's grid suits all of them."""
    assert form.column_factors
    power = np.zeros(matrix.shape[1])
    for part in _chunks(matrix):
        squares = np.square(matrix[part] / np.maximum(np.abs(matrix[part]).max(1, keepdims=True), 1e-30))
        power += (squares / np.maximum(squares.mean(1, keepdims=True), 1e-30)).sum(0)
    power **= _EVENING
    sizes = np.sqrt(power.reshape(form.column_factors).mean((0, 2)))
    return _near_one(sizes[None], _WIDEST_COLUMNS).reshape(-1)


def _row_factors(matrix: Array, widths: Array, importance: Array, form: Form) -> Array:
    """Factors that bring the rows to one 4-norm, which heeds the largest numbers without being ruled by one."""
    sizes = np.empty(len(matrix))
    for part in _chunks(matrix):
        block = np.abs(matrix[part] / widths)
        peaks = np.maximum(block.max(1), 1e-30)
        sizes[part] = peaks * (np.square(np.square(block / peaks[:, None])) @ importance) ** 0.25
    return _near_one(sizes.reshape(form.palettes, -1), _WIDEST_ROWS).reshape(-1)


def _near_one(sizes: Array, widest: float) -> Array:
    """Each row of `sizes` divided by its median, and kept within a factor of `widest` from 1."""
    usual = np.maximum(np.median(sizes, 1, keepdims=True), sizes.max(1, keepdims=True) / widest)
    return _as_half(np.maximum(sizes / np.where(usual > 0, usual, 1), 1 / widest))


def _palettes(matrix: Array, steps: Array, widths: Array, importance: Array, form: Form) -> Array:
    shared, tables = len(matrix) // form.palettes, []
    for part in _chunks(matrix, shared):
        points = (matrix[part] / (steps[part] * widths)).reshape(-1, shared * len(widths))
        picked: Array = np.arange(min(points.shape[1], _MOST_POINTS))[None]
        if points.shape[1] > _MOST_POINTS:
            picked = np.random.default_rng(0).integers(points.shape[1], size=(len(points), _MOST_POINTS))
            picked[:, 0], picked[:, 1] = points.argmin(1), points.argmax(1)
            points = np.take_along_axis(points, picked, 1)
        rows, columns = np.divmod(picked, len(widths))
        weights = np.square(np.take_along_axis(steps[part].reshape(-1, shared), rows, 1)) * importance[columns]
        tables.append(k_means(points, weights, 2**form.bits))
    return _as_half(np.concatenate(tables))


def _code_range(bits: int) -> tuple[int, int]:
    most = 2 ** (bits - 1) - 1
    return -most if bits == 8 else -most - 1, most  # With 4 bits, the odd code out is worth having.


def _scales(matrix: Array, widths: Array, importance: Array, form: Form) -> Array:
    """Each block's scale. With 8 bits nothing is clipped. With 4, the clipping with the least error is chosen."""
    least, most = _code_range(form.bits)
    scales = np.empty((len(matrix), form.blocks), FLOAT32)
    for part in _chunks(matrix):
        blocks = (matrix[part] / widths).reshape(-1, form.blocks, len(widths) // form.blocks)
        whole = np.maximum(blocks.max(-1) / most, blocks.min(-1) / least)
        if form.bits < 8:
            blocks /= np.where(whole > 0, whole, 1)[..., None]
            errors = []
            for clip in _CLIPS:
                exact = blocks / np.float32(clip)
                exact -= np.rint(exact).clip(least, most)
                errors.append(np.vecdot(np.square(exact, out=exact), importance.reshape(form.blocks, -1)) * clip**2)
            whole *= np.take(_CLIPS, np.argmin(errors, 0))
        scales[part] = whole
    scales = _as_half(scales, upward=True)
    scales[scales == 0] = scales.max() or 1
    return scales


def _as_half(numbers: Array, *, upward: bool = False) -> Array:
    """The numbers rounded to fp16 if they fit it, so that fp16 and fp32 packages hold the same weights."""
    if not 2**-17 <= np.abs(numbers).max() <= np.finfo(FLOAT16).max:
        return numbers.astype(FLOAT32)
    half = numbers.astype(FLOAT16)
    if upward:
        half.view(np.uint16)[half < numbers] += 1
    return half.astype(FLOAT32)


def _round(block: Array, step: Array, form: Form, table: Array, rows: Array, feedback: Feedback | None) -> Array:
    """The codes for some `rows` of the matrix, each of whose numbers is `step` times what its code stands for."""
    exact, step = _in_parts(block, form.parts), _in_parts(step, form.parts)
    if form.palettes:
        table_of = (rows * form.palettes // form.channels).reshape(form.parts[0], 1, -1)
        search = Nearest(table[table_of.min() : table_of.max() + 1], table_of - table_of.min())

        def nearest(numbers: Array) -> tuple[Array, Array]:
            places = search(numbers)
            return places & (2**form.bits - 1), search.entries[places]

    else:
        least, most = _code_range(form.bits)

        def nearest(numbers: Array) -> tuple[Array, Array]:
            codes = np.minimum(np.maximum(np.rint(numbers), least), most)
            return codes, codes

    if feedback is None:
        return _joined(nearest((exact / step).mT)[0].mT, form.parts)
    order = feedback.order
    codes = _with_feedback(exact.mT[:, order], step.mT[:, order], feedback.lower, nearest)
    return _joined(codes[:, np.argsort(order)].mT, form.parts)


def _with_feedback(exact: Array, step: Array, lower: Array, nearest: Callable[[Array], tuple[Array, Array]]) -> Array:
    """GPTQ's rounding of [parts, columns, rows]. Each column is rounded with its share of the errors so far added."""
    codes, errors = np.empty(exact.shape, np.int16), np.ascontiguousarray(exact)
    step, shares = np.ascontiguousarray(step), np.ascontiguousarray(lower.mT)
    for end in range(exact.shape[1], 0, -_PANEL):
        start = max(end - _PANEL, 0)
        aims = errors[:, start:end] + shares[:, start:end, end:] @ errors[:, end:]
        for column in range(end - 1, start - 1, -1):
            own, done = slice(column, column + 1), slice(column + 1, end)
            aim = aims[:, column - start, None] + shares[:, own, done] @ errors[:, done]
            codes[:, own], numbers = nearest(aim / step[:, own])
            errors[:, own] -= numbers * step[:, own]
    return codes
