"""Cutting attention into parts: tiles of keys to save memory, and chunks of queries for the Neural Engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.attention import attend, score_shape
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite, translate
from mil_lower.graph.types import FLOAT16

MOST_SCORES = 2**26  # 128 MiB in fp16. By default, an attention with more is tiled.
_SMALLEST_DEFAULT_TILE = 128
_MOST_TILES = 1024  # Each is a dozen ops of the program.
_CHUNK = 512  # Queries (rule N12).
_MOST_CHUNKS = 8  # Many more are reported to take too long to compile.


def tile_attention(graph: Graph, tile: int | None) -> Graph:
    """Score at most `tile` keys at a time. With None, tile only what has more than MOST_SCORES scores."""
    if tile is not None and (not isinstance(tile, Integral) or tile < 1):
        raise InvalidError(f"the attention tile must be a number of keys, 1 or more, not {tile!r}")

    def rule(node: Node, readers: Readers) -> Replacement:
        size = _tile_for(node, tile) if node.op is attend and node.attrs["tile"] is None else None
        return None if size is None else node.with_operands(*node.operands, tile=size)

    return rewrite(graph, rule) if any(node.op is attend for node in nested(graph.nodes)) else graph


def _tile_for(node: Node, asked: int | None) -> int | None:
    q, k, *_ = node.operands
    if asked is None:
        return _default_tile(q, k)
    if (keys := dims.bounds(k.shape[-2])[1]) > asked * _MOST_TILES:
        raise UnsupportedError(
            f"up to {keys} keys in tiles of {asked} make more than {_MOST_TILES} tiles: "
            "pass a larger --attention-tile, or bound the length with --dim"
        )
    return int(asked) if keys > asked else None


def _default_tile(q: Value, k: Value) -> int | None:
    *rows, keys = (dims.bounds(size)[1] for size in score_shape(q.shape, k.shape))
    if math.prod(rows) * keys <= MOST_SCORES or max(*rows, keys) >= dims.UNBOUNDED:
        return None
    fitting = max(MOST_SCORES // 2 // math.prod(rows), _SMALLEST_DEFAULT_TILE)
    size = 1 << (fitting.bit_length() - 1)
    return size if size < keys <= size * _MOST_TILES else None


def chunk_queries(graph: Graph) -> Graph:
    """Run each fp16 attention with a long, fixed count of queries a chunk of them at a time (rule N12)."""
    long = {node for node in nested(graph.nodes) if _has_long_queries(node)}
    if not long:
        return graph

    def apply(node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        if node not in long:
            return node.op.apply(*operands, **attrs)
        (q, k, v, offset, *masks), count = operands, operands[0].shape[-2]
        size = dims.ceil_div(count, min(dims.ceil_div(count, _CHUNK), _MOST_CHUNKS))
        chunks = []
        for start in range(0, count, size):
            own, *cut = (_rows(value, start, min(size, count - start)) for value in (q, *masks))
            # With fewer scores, a chunk needs fewer of the default tiles, and often none.
            tile = _default_tile(own, k) if attrs["tile"] == _default_tile(q, k) else attrs["tile"]
            chunks.append(attend.bind(own, k, v, offset + start, *cut, **attrs | {"tile": tile}))
        return [ops.concatenate(chunks, -2)]

    return translate(graph, apply)


def _has_long_queries(node: Node) -> bool:
    if node.op is not attend or node.output.dtype != FLOAT16:
        return False
    q, _, _, _, *masks = node.operands
    counts = [count for value in (q, *masks) for count in value.shape[-2:-1]]
    return dims.is_static(*counts) and counts[0] >= 2 * _CHUNK


def _rows(value: Value, start: int, size: int) -> Value:
    """Some rows of the queries or of a mask. A mask may have one row for all queries."""
    return value if value.ndim < 2 or value.shape[-2] == 1 else ops.narrow(value, -2, start, size)
