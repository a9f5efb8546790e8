"""How one matrix becomes codes. The same matrix and moments always give the same bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mil_lower.comparison.losses import bounded_decibels
from mil_lower.compression.moments import Feedback, Moments
from mil_lower.compression.palettes import Histogram, Nearest, k_means
from mil_lower.compression.schemes import Form
from mil_lower.graph.ops.compressed import looked_up_by_rows
from mil_lower.graph.rows import Rows, blocks
from mil_lower.graph.types import FLOAT16, FLOAT32, Array
from mil_lower.graph.weights import flattened

Matrix: TypeAlias = Array | Rows
Rounder: TypeAlias = Callable[[Array, Any], tuple[Array, Array]]  # For some columns: codes, and what they stand for.

_CACHED = 2**16  # Elements worked on at a time, so that the temporaries stay in the CPU's cache.
_MOST_ROWS, _MOST_ROUNDED = 4096, 2**24  # Rows and elements that are rounded side by side.
_FITTED = 2**22  # Elements whose palettes are fitted together.
_BINS_PER_ENTRY, _FEWEST_BINS, _MOST_BINS = 16, 512, 2**14
_JUDGED_ROWS = 64
_EVENING = 0.7  # To what power the columns' differences in size are taken out.
_FEW_COLUMNS = 8  # They pass their errors on one by one.
_CLIPS = (1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48, 0.4, 0.32)
_WIDEST_ROWS, _WIDEST_COLUMNS = 2**6, 2**4  # How far a factor may be from 1, so that fp16 has room for it.


class Codes(NamedTuple):
    """The matrix is rows · decoded codes · columns."""

    codes: Array  # [channels, columns]
    table: Array  # Palettes as [count, entries], or else scales as [channels, blocks].
    rows: Array | None  # A factor for each output channel.
    columns: Array | None  # And for each input channel.

    def decoded(self, form: Form, first: int = 0) -> Array:
        """The numbers. `codes` may hold only some rows, from the `first`."""
        own = slice(first, first + len(self.codes))
        if form.palettes:
            found = looked_up_by_rows(self.codes, self.table, form.channels // form.palettes, first)
        else:
            found = self.codes.reshape(len(self.codes), form.blocks, -1) * self.table[own, :, None]
            found = found.reshape(self.codes.shape)
        if self.rows is not None:
            found *= self.rows[own, None]
        if self.columns is not None:
            found *= form.by_column(self.columns)
        return found


def encode(matrix: Matrix, form: Form, moments: Moments | None = None) -> Codes:
    """The codes for a matrix. With `moments`, later columns make up for each rounding error (GPTQ: Frantar, 2022)."""
    columns = _column_factors(matrix, form) if form.column_factors else None
    widths = np.ones(matrix.shape[1], FLOAT32) if columns is None else form.by_column(columns)
    importance, feedback = np.square(widths), None
    if moments:
        feedback = moments.feedback(widths.reshape(form.parts[1], -1)[0])
        pivots = feedback.pivots.mean(0) if form.parts[0] > 1 else feedback.pivots
        importance = np.resize(pivots / pivots.mean(), len(widths)).astype(FLOAT32)
    rows = _row_factors(matrix, widths, importance, form) if form.row_factors else None
    heights = np.ones(len(matrix), FLOAT32) if rows is None else rows

    def evened(start: int, stop: int) -> Array:
        block: Array = np.divide(matrix[start:stop], widths, dtype=FLOAT32)
        return block if rows is None else np.divide(block, rows[start:stop, None], out=block)

    even = Rows(matrix.shape, FLOAT32, evened)
    table = _palettes(even, np.square(heights), importance, form) if form.palettes else _scales(even, importance, form)
    codes = np.empty(matrix.shape, np.uint8 if form.palettes else np.int8)
    size = min(_MOST_ROWS * len(widths), _MOST_ROUNDED) if feedback else _CACHED
    for part in blocks(matrix, size if form.parts[0] == 1 else matrix.size):
        codes[part] = _round(even[part], form, table, part, feedback)
    return Codes(codes, table, rows, columns)


def snr_of(codes: Codes, matrix: Matrix, form: Form, moments: Moments | None) -> float:
    """The SNR in dB of the layer's result if `moments` is given, and else of its weights. Rows are sampled."""
    step = max(len(matrix) // _JUDGED_ROWS, 1) if form.parts[0] == 1 else 1
    exact = matrix[::step].astype(FLOAT32)
    got = [codes._replace(codes=codes.codes[row, None]).decoded(form, row) for row in range(0, len(matrix), step)]
    signal, noise = (
        moments.power(_in_parts(part, form.parts)) if moments else float(np.square(part, dtype=float).sum())
        for part in (exact, np.concatenate(got) - exact)
    )
    return round(bounded_decibels(signal, noise), 1)


def _in_parts(matrix: Array, parts: tuple[int, int]) -> Array:
    """The matrix as [parts, rows, columns]."""
    split = matrix.reshape(parts[0], len(matrix) // parts[0], parts[1], -1).swapaxes(1, 2)
    return split.reshape(-1, *split.shape[2:])


def _joined(split: Array, parts: tuple[int, int]) -> Array:
    return split.reshape(*parts, *split.shape[1:]).swapaxes(1, 2).reshape(parts[0] * split.shape[1], -1)


def _column_factors(matrix: Matrix, form: Form) -> Array:
    """Factors that bring the input channels to one size, so that a row's grid suits all of them."""
    assert form.column_factors
    power = np.zeros(matrix.shape[1])
    for part in blocks(matrix, _CACHED):
        squares = _relative_squares(np.abs(matrix[part], dtype=FLOAT32))[0]
        power += (1 / np.maximum(squares.mean(1), 1e-30)) @ squares
    power **= _EVENING
    sizes = np.sqrt(power.reshape(form.column_factors).mean((0, 2)))
    return _near_one(sizes[None], _WIDEST_COLUMNS).reshape(-1)


def _row_factors(matrix: Matrix, widths: Array, importance: Array, form: Form) -> Array:
    """Factors that bring the rows to one 4-norm, which heeds the largest numbers without being ruled by one."""
    sizes = np.empty(len(matrix))
    for part in blocks(matrix, _CACHED):
        squares, peaks = _relative_squares(np.abs(matrix[part] / widths, dtype=FLOAT32))
        sizes[part] = peaks * (np.square(squares, out=squares) @ importance) ** 0.25
    return _near_one(sizes.reshape(form.palettes, -1), _WIDEST_ROWS).reshape(-1)


def _relative_squares(sizes: Array) -> tuple[Array, Array]:
    """In place, the squares of magnitudes over their row's largest. And those largest."""
    peaks = np.maximum(sizes.max(1), 1e-30)
    sizes /= peaks[:, None]
    return np.square(sizes, out=sizes), peaks


def _near_one(sizes: Array, widest: float) -> Array:
    """Each row of `sizes` divided by its median, and kept within a factor of `widest` from 1."""
    usual = np.maximum(np.median(sizes, 1, keepdims=True), sizes.max(1, keepdims=True) / widest)
    return _as_half(np.maximum(sizes / np.where(usual > 0, usual, 1), 1 / widest))


def _palettes(matrix: Rows, by_row: Array, by_column: Array, form: Form) -> Array:
    """An error's importance is the product of its row's and its column's."""
    shared = len(matrix) // form.palettes
    bins = int(np.clip(shared * form.width // 64, max(_BINS_PER_ENTRY << form.bits, _FEWEST_BINS), _MOST_BINS))

    def histogram(first: int) -> Histogram:
        step = max(2 * _CACHED // form.width, 1)
        pieces = [slice(at, min(at + step, first + shared)) for at in range(first, first + shared, step)]
        read = lru_cache(1)(matrix.read)  # Most palettes have one piece.
        found = Histogram(max(np.abs(read(piece.start, piece.stop)).max() for piece in pieces), bins)
        for piece in pieces:
            found.add(read(piece.start, piece.stop), by_row[piece, None] * by_column)
        return found

    groups = (range(part.start, part.stop, shared) for part in blocks(matrix, _FITTED, shared))
    tables = [k_means(list(map(histogram, firsts)), 2**form.bits) for firsts in groups]
    return _as_half(np.concatenate(tables))


def _code_range(bits: int) -> tuple[int, int]:
    most = 2 ** (bits - 1) - 1
    return -most if bits == 8 else -most - 1, most  # With 4 bits, the odd code out is worth having.


def _scales(matrix: Rows, importance: Array, form: Form) -> Array:
    """Each block's scale. With 8 bits nothing is clipped. With 4, the clipping with the least error is chosen."""
    least, most = _code_range(form.bits)
    scales = np.empty((len(matrix), form.blocks), FLOAT32)
    for part in blocks(matrix, _CACHED):
        split = matrix[part].reshape(-1, form.blocks, form.width // form.blocks)
        whole = np.maximum(split.max(-1) / most, split.min(-1) / least)
        if form.bits < 8:
            split /= np.where(whole > 0, whole, 1)[..., None]
            errors = []
            for clip in _CLIPS:
                exact = split / np.float32(clip)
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


def _round(block: Array, form: Form, table: Array, rows: slice, feedback: Feedback | None) -> Array:
    """The codes for some `rows` of the matrix, from which its factors have been taken out."""
    exact = _in_parts(block, form.parts).mT
    del block
    if form.palettes:
        table_of = (np.arange(rows.start, rows.stop) * form.palettes // form.channels).reshape(form.parts[0], 1, -1)
        search = Nearest(table[table_of.min() : table_of.max() + 1], table_of - table_of.min())

        def nearest(numbers: Array, columns: Array | slice) -> tuple[Array, Array]:
            places = search(numbers)
            return places, search.entries.take(places, mode="clip")

    else:
        least, most = _code_range(form.bits)
        steps = table[rows].reshape(form.parts[0], -1, form.blocks).mT
        if form.blocks > 1:
            steps = _in_parts(table[rows].repeat(form.width // form.blocks, 1), form.parts).mT
            steps = _contiguous(steps) if feedback else steps

        def nearest(numbers: Array, columns: Array | slice) -> tuple[Array, Array]:
            step = steps[:, columns] if form.blocks > 1 else steps
            codes = np.minimum(np.maximum(np.rint(numbers / step), least), most)
            return codes, codes * step

    if feedback is None:
        codes = nearest(exact, slice(None))[0].astype(np.int16)
    else:
        exact = _contiguous(exact)[:, feedback.order]
        codes = _with_feedback(exact, feedback, nearest)[:, np.argsort(feedback.order)]
    return _joined(_contiguous((codes & (2**form.bits - 1) if form.palettes else codes).mT), form.parts)


def _contiguous(stack: Array) -> Array:
    return flattened(stack[0]).reshape(stack.shape) if len(stack) == 1 else np.ascontiguousarray(stack)


def _with_feedback(exact: Array, feedback: Feedback, nearest: Rounder) -> Array:
    """GPTQ's rounding of [parts, columns, rows]. Each column is rounded with its share of the errors so far added."""
    codes, errors, basis = np.empty(exact.shape, np.int16), np.ascontiguousarray(exact), feedback.basis
    in_basis = np.zeros((1, 1, 1) if basis is None else (len(exact), basis.shape[1], exact.shape[2]), FLOAT32)
    for own, corner, beyond in reversed(feedback.panels):
        aims = errors[:, own] + beyond @ (errors[:, own.stop :] if basis is None else in_basis)
        _round_panel(aims, errors[:, own], codes[:, own], corner, feedback.order[own], nearest)
        if basis is not None:
            in_basis += basis[..., own] @ errors[:, own]
    return codes


def _round_panel(aims: Array, errors: Array, codes: Array, shares: Array, columns: Array, nearest: Rounder) -> None:
    """Fills `codes`, and takes what they stand for from `errors`. Halving leaves most of the work to large products."""
    if len(columns) > _FEW_COLUMNS:
        first, last = slice(len(columns) // 2), slice(len(columns) // 2, None)
        _round_panel(aims[:, last], errors[:, last], codes[:, last], shares[:, last, last], columns[last], nearest)
        aims = aims[:, first] + shares[:, first, last] @ errors[:, last]
        _round_panel(aims, errors[:, first], codes[:, first], shares[:, first, first], columns[first], nearest)
        return
    for column in reversed(range(len(columns))):
        own, done = slice(column, column + 1), slice(column + 1, None)
        aim = aims[:, own] + shares[:, own, done] @ errors[:, done] if column + 1 < len(columns) else aims[:, own]
        codes[:, own], numbers = nearest(aim, columns[own])
        errors[:, own] -= numbers
