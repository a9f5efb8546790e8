"""The formats that a weight can be stored in, and the shape that each takes for a given layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mil_lower.compression.layers import Layer
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.package.records import Aim


class Scheme(NamedTuple):
    bits: int
    palette: bool = False
    blocks: tuple[int, ...] = ()  # The block sizes to try, in order. If none divides a row, the row is one block.


SCHEMES = {
    "int8": Scheme(8),
    "int4": Scheme(4, blocks=(32, *range(31, 15, -1), *range(33, 65))),
    "int4-channel": Scheme(4),
    "palette4": Scheme(4, palette=True),
    "palette6": Scheme(6, palette=True),
    "palette8": Scheme(8, palette=True),
}
_GROUPS = (16, 32, 64, 128, 256, *range(8, 256))  # Channels to a palette, in order of preference (rule N24).
_PALETTE_SHARE = 1 / 48  # The most that palettes may add to the codes' size.


class Form(NamedTuple):
    """A scheme, fitted to one layer's matrix."""

    scheme: str
    channels: int
    width: int
    parts: tuple[int, int] = (1, 1)  # As in `Use`.
    palettes: int = 0  # Each serves a run of channels. Without any, the codes are integers with scales.
    blocks: int = 1  # Scales in each row.
    row_factors: bool = False
    column_factors: tuple[int, int, int] | None = None  # A row as [stacked matrices, input channels, taps].

    @property
    def bits(self) -> int:
        return SCHEMES[self.scheme].bits

    @property
    def table_shape(self) -> tuple[int, int]:
        return (self.palettes, 2**self.bits) if self.palettes else (self.channels, self.blocks)

    def by_column(self, factors: Array) -> Array:
        assert self.column_factors
        return np.broadcast_to(factors[:, None], self.column_factors).reshape(-1)

    @property
    def factors(self) -> int:
        return (self.channels if self.row_factors else 0) + (self.column_factors[1] if self.column_factors else 0)

    def size(self, float_bytes: int) -> int:
        """The stored size in bytes."""
        floats = math.prod(self.table_shape) + self.factors
        zero_points = self.channels if self.scheme == "int8" else 0
        return math.ceil(self.channels * self.width * self.bits / 8) + floats * float_bytes + zero_points


def check_compression(aim: Aim, uncompressed: Sequence[str]) -> None:
    if aim.weights not in (None, *SCHEMES):
        raise InvalidError(f"weights '{aim.weights}' is not one of {', '.join(SCHEMES)}")
    if aim.weights and aim.max_size:
        raise InvalidError("--max-size chooses each weight's format itself: leave out --weights")
    if uncompressed and not aim.compresses:
        raise InvalidError("uncompressed has no meaning unless weights are compressed: add --weights or --max-size")


def form_of(layer: Layer, name: str, ios: int) -> Form:
    scheme, shape, (outputs, inputs) = SCHEMES[name], layer.weight.shape, layer.layout
    channels, width = layer.channels, layer.weight.size // layer.channels
    form = Form(name, channels, width, layer.uses[0].parts)
    stacked = math.prod(size for axis, size in enumerate(shape[:inputs]) if axis != outputs)
    if scheme.palette:
        least = 2 ** (scheme.bits + 4) / (scheme.bits * width * _PALETTE_SHARE)
        group = next((n for n in _GROUPS if n >= least and channels % n == 0 and ios >= 18), channels)
        form = form._replace(palettes=channels // group)
    elif stacked == 1:
        form = form._replace(blocks=next((shape[inputs] // n for n in scheme.blocks if shape[inputs] % n == 0), 1))
    if scheme.bits < 8 and not scheme.blocks:
        form = form._replace(row_factors=scheme.palette and layer.all_uses(lambda use: use.takes_scales))
        if layer.all_uses(lambda use: use.takes_column_scales):
            form = form._replace(column_factors=(stacked, shape[inputs], width // (stacked * shape[inputs])))
    return form
