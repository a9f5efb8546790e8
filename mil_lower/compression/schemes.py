"""How one weight becomes codes. Nothing here is random, so the same weight always gives the same bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.compressed import in_blocks
from mil_lower.graph.types import FLOAT16, FLOAT32, Array


class Scheme(NamedTuple):
    bits: int
    palette: bool = False
    blocks: tuple[int, ...] = ()  # The block sizes to try, in order. If none divides a row, the row is one block.


SCHEMES = {
    "int8": Scheme(8),
    "int4": Scheme(4, blocks=(32, *range(31, 15, -1), *range(33, 65))),
    "palette4": Scheme(4, palette=True),
    "palette6": Scheme(6, palette=True),
    "palette8": Scheme(8, palette=True),
}
_CHUNK = 2**18  # Elements worked on at a time, which bounds the temporaries and keeps them in the cache.
_LLOYD_ROUNDS = 100


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise InvalidError(f"weights '{name}' is not one of {', '.join(SCHEMES)}")
    return SCHEMES[name]


def scale_shape(scheme: Scheme, shape: tuple[int, ...], outputs: int, inputs: int) -> tuple[int, ...]:
    """A scale for each position along the axis `outputs`, and for each block along the axis `inputs`."""
    counts = [1] * len(shape)
    counts[inputs] = next((shape[inputs] // size for size in scheme.blocks if shape[inputs] % size == 0), 1)
    counts[outputs] = shape[outputs]
    return tuple(counts)


def quantize(weight: Array, counts: tuple[int, ...], bits: int) -> tuple[Array, Array]:
    """Signed codes, and scales of shape `counts`, each the least at which no number of its block is clipped."""
    most = 2 ** (bits - 1) - 1
    least = -most if bits == 8 else -most - 1  # With 4 bits, the odd code out is worth having.
    blocks = weight.reshape(in_blocks(weight.shape, counts))
    inside = tuple(range(1, blocks.ndim, 2))
    top, bottom = (reduce(blocks, inside, keepdims=True).astype(FLOAT32) for reduce in (np.max, np.min))
    scale = _as_half(np.maximum(top / most, bottom / least), upward=True)
    scale[scale == 0] = scale.max() or 1
    codes = np.empty(blocks.shape, np.int8)
    rows = max(_CHUNK * len(blocks) // weight.size, 1)
    for start in range(0, len(blocks), rows):
        part = slice(start, start + rows)
        codes[part] = np.clip(np.rint(blocks[part] / scale[part]), least, most)
    return codes.reshape(weight.shape), scale.reshape(counts)


def _as_half(numbers: Array, *, upward: bool = False) -> Array:
    """Rounded to fp16 if they are in its range, so that fp16 and fp32 packages hold the same weights."""
    if not 2**-17 <= np.abs(numbers).max() <= np.finfo(FLOAT16).max:
        return numbers.astype(FLOAT32)
    half = numbers.astype(FLOAT16)
    if upward:
        half.view(np.uint16)[half < numbers] += 1
    return half.astype(FLOAT32)


def palettize(weight: Array, bits: int) -> tuple[Array, Array]:
    """Codes, and the palette of 2^bits numbers that k-means finds for them."""
    # Clustering a histogram, with a bin for each fp16 number, makes a round's cost independent of the weight's size.
    flat = weight.reshape(-1)
    unit = np.ldexp(1.0, np.frexp(max(float(flat.max()), -float(flat.min())))[1] - 14)
    chunks = [slice(start, start + _CHUNK) for start in range(0, flat.size, _CHUNK)]
    bins, tally = np.empty(flat.size, np.uint16), np.zeros(2**16, np.int64)
    for chunk in chunks:
        bins[chunk] = (flat[chunk] / unit).astype(FLOAT16).view(np.uint16)
        tally += np.bincount(bins[chunk], minlength=2**16)
    used = np.flatnonzero(tally)
    points = used.astype(np.uint16).view(FLOAT16).astype(float)
    order = np.argsort(points, kind="stable")
    centres = _k_means(points[order], tally[used[order]], 2**bits)
    code_of = np.zeros(2**16, np.uint8)
    code_of[used] = np.searchsorted(_midpoints(centres), points)
    codes = np.concatenate([code_of[bins[chunk]] for chunk in chunks])
    return codes.reshape(weight.shape), _as_half(centres * unit)


def _midpoints(points: Array) -> Array:
    middle: Array = (points[1:] + points[:-1]) / 2
    return middle


def _k_means(points: Array, counts: Array, k: int) -> Array:
    """Lloyd's algorithm on sorted points, where a cluster is a run and its mean comes from two running sums."""
    if len(points) <= k:
        return np.pad(points, (0, k - len(points)), mode="edge")
    # The best centres lie about as densely as the cube root of the data's density (Panter and Dite, 1951).
    worth = np.cbrt(counts * np.gradient(points) ** 2)
    for _ in range(8):  # An outlier has no use for more than one.
        worth = np.minimum(worth, worth.sum() / k)
    share = np.cumsum(worth)
    places = np.searchsorted(share, (np.arange(k) + 0.5) / k * share[-1])
    # Each starts on a point of its own.
    spare = np.minimum(np.maximum.accumulate(places - np.arange(k)), len(points) - k)
    centres: Array = points[spare + np.arange(k)]
    mass, moment = (np.concatenate([[0], np.cumsum(terms)]) for terms in (counts, counts * points))
    for _ in range(_LLOYD_ROUNDS):
        edges = np.concatenate([[0], np.searchsorted(points, _midpoints(centres)), [len(points)]])
        sizes = np.diff(mass[edges])
        before, centres = centres, np.where(sizes > 0, np.diff(moment[edges]) / np.maximum(sizes, 1), centres)
        if np.array_equal(before, centres):
            break
    return centres
