"""Constants that stay compressed. They never fold, and the precision pass treats them as any other constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from mil_lower.graph.composite import composite
from mil_lower.graph.constants import constant, known
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.elementwise import cast
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.shapes import reshape
from mil_lower.graph.rows import Rows
from mil_lower.graph.scaling import scales
from mil_lower.graph.traits import LINEAR, Traits
from mil_lower.graph.types import FLOAT32, FLOATS, INT32, Array, Type, require_kind
from mil_lower.graph.weights import SMALL, Weight

_CACHED = 2**15  # Codes that are looked up at a time.


def in_blocks(shape: tuple[int, ...], counts: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` with each axis split in two: which of `counts` blocks, and where in it."""
    return tuple(n for size, count in zip(shape, counts, strict=True) for n in (count, size // count))


def _scaled_type(codes: Type, scale: Type, zero: Type | None = None, *, bits: int) -> Type:
    require_kind(scale.dtype, FLOATS, "the scale")
    if codes.dtype.name not in ("int8", "uint8") or bits not in (4, 8):
        raise InvalidError("the codes must be int8 or uint8, and use 4 or 8 bits")
    if len(scale.shape) != len(codes.shape) or any(n % k for n, k in zip(codes.shape, scale.shape, strict=True)):
        raise InvalidError("each dim of the scale must divide that of the codes")
    if zero is not None and (zero.shape != scale.shape or zero.dtype not in (codes.dtype, scale.dtype)):
        raise InvalidError("the zero point must have the scale's shape, and its dtype or that of the codes")
    return Type(scale.dtype, codes.shape)


def _scaled(codes: Array, scale: Array, zero: Array | None = None, *, bits: int) -> Array:
    each = in_blocks(scale.shape, scale.shape)
    blocks = codes.reshape(in_blocks(codes.shape, scale.shape)).astype(scale.dtype)
    if zero is not None:
        blocks -= zero.reshape(each)
    blocks *= scale.reshape(each)
    return blocks.reshape(codes.shape)


def _scaled_rows(codes: Rows | Array, *tables: Array, bits: int) -> Rows | None:
    def read(start: int, stop: int) -> Array:
        own = np.arange(start, stop) * len(tables[0]) // len(codes)
        return _scaled(codes[start:stop], *(table[own].astype(FLOAT32) for table in tables), bits=bits)

    return Rows(codes.shape, FLOAT32, read) if isinstance(codes, Rows) else None


@composite(
    infer=_scaled_type,
    meaning=_scaled,
    on_rows=_scaled_rows,
    foldable=False,
    needs_fp32=True,
    traits=Traits(scaling=scales("a, 1 -> a")),
)
def scaled_codes(codes: Value, scale: Value, zero: Value | None = None, *, bits: int = 8) -> Value:
    """(codes - zero)·scale. Each axis is cut into as many equal blocks as the scale has entries along it."""
    each = in_blocks(scale.shape, scale.shape)
    blocks = reshape(cast(codes, scale.dtype), in_blocks(codes.shape, scale.shape))
    if zero is not None:
        blocks = blocks - reshape(cast(zero, scale.dtype), each)
    return reshape(blocks * reshape(scale, each), codes.shape)


def _palette_type(codes: Type, palette: Type) -> Type:
    require_kind(palette.dtype, FLOATS, "the palette")
    if codes.dtype != np.uint8 or palette.shape[-1:] not in ((16,), (64,), (256,)):
        raise InvalidError("the codes must be uint8, and a palette hold 16, 64 or 256 numbers")
    counts = palette_counts(codes.shape, palette.shape)
    if len(counts) != len(codes.shape) or any(n % k for n, k in zip(codes.shape, counts, strict=True)):
        raise InvalidError("the number of palettes along each axis must divide that dim of the codes")
    return Type(palette.dtype, codes.shape)


def palette_counts(codes: tuple[int, ...], palette: tuple[int, ...]) -> tuple[int, ...]:
    """From the shapes of the operands of `palette_codes`: how many palettes there are along each axis."""
    return palette[:-1] or (1,) * len(codes)


def _first_entries(codes: tuple[int, ...], palette: tuple[int, ...]) -> tuple[tuple[int, ...], Array]:
    """A shape for the codes, and where each one's palette starts if all are laid end to end."""
    counts = palette_counts(codes, palette)
    starts = np.arange(0, math.prod(palette), palette[-1], dtype=INT32)
    return in_blocks(codes, counts), starts.reshape(in_blocks(counts, counts))


def looked_up_by_rows(codes: Array, tables: Array, shared: int, first: int = 0) -> Array:
    """For `tables` that each serve `shared` rows. `codes` may hold only some rows, from the `first`."""
    found, step = np.empty(codes.shape, tables.dtype), max(_CACHED // math.prod(codes.shape[1:]), 1)
    for table in range(first // shared, -(-(first + len(codes)) // shared)):
        end = (table + 1) * shared - first
        for start in range(max(end - shared, 0), min(end, len(codes)), step):
            own = slice(start, min(start + step, end))
            tables[table].take(codes[own], out=found[own], mode="clip")
    return found


def _looked_up(codes: Array, palette: Array) -> Array:
    if codes.size and math.prod(counts := palette_counts(codes.shape, palette.shape)) == counts[0]:
        return looked_up_by_rows(codes, palette.reshape(counts[0], -1), len(codes) // counts[0])
    shape, starts = _first_entries(codes.shape, palette.shape)
    found: Array = palette.reshape(-1)[codes.reshape(shape) + starts]
    return found.reshape(codes.shape)


def _looked_up_rows(codes: Rows | Array, palette: Array) -> Rows | None:
    if not isinstance(codes, Rows) or palette_counts(codes.shape, palette.shape)[1] > 1:
        return None
    tables = palette.reshape(-1, palette.shape[-1]).astype(FLOAT32)
    shared = len(codes) // len(tables)
    return Rows(codes.shape, FLOAT32, lambda start, stop: looked_up_by_rows(codes[start:stop], tables, shared, start))


@composite(
    infer=_palette_type, meaning=_looked_up, on_rows=_looked_up_rows, foldable=False, needs_fp32=True, traits=LINEAR
)
def palette_codes(codes: Value, palette: Value) -> Value:
    """palette[codes]. A palette of [*counts, entries] cuts each axis into that many blocks, with a table for each."""
    shape, starts = _first_entries(codes.shape, palette.shape)
    return reshape(take(reshape(palette, -1), reshape(cast(codes, INT32), shape) + starts, wraps=False), codes.shape)


def compressed_node(value: Value) -> Node | None:
    """The node of a compressed constant. Its operands are the codes, then the scale or the palette."""
    node = value.made_by(scaled_codes) or value.made_by(palette_codes)
    return node if node and all(operand.is_constant for operand in node.operands) else None


def numbers(value: Value) -> Array:
    """The numbers of a value that follows from constants."""
    array = known(value)
    assert array is not None
    return array


def derived(value: Value, function: Callable[[Array], Any], key: Hashable, dtype: Any, shape: Any) -> Value:
    """A function of a value that follows from constants, as a lazy constant. `key` tells such functions apart."""
    source = value.data if isinstance(value.data, Weight) else value.serial
    return constant(Weight(np.dtype(dtype), tuple(shape), (key, source), lambda: np.asarray(function(numbers(value)))))


def folded(value: Value) -> Value:
    """A value that follows from constants, as one lazy constant, whatever else reads them."""
    if value.node is None:
        return value
    node = value.node
    operands = [folded(operand).data for operand in node.operands]
    keys = [(data.dtype, data.shape, data.tobytes()) if isinstance(data, np.ndarray) else data for data in operands]
    index = next(i for i, output in enumerate(node.outputs) if output is value)
    key = (node.op.name, index, *node.attrs.items(), *keys)
    weight = Weight(value.dtype, value.shape, key, lambda: numbers(value))
    lazy = any(isinstance(data, Weight) and data.size <= SMALL for data in operands)  # What is small yet lazy stays so.
    return Value(value.type, data=weight) if lazy else constant(weight)
