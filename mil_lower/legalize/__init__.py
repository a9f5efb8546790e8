"""Passes that bring a graph within what MIL can say, and what the Neural Engine can run.

Each is a function from a graph to a graph of the same meaning.
"""

from __future__ import annotations

from functools import partial

from mil_lower.graph.passes import simplify_algebra
from mil_lower.graph.passes.folding import fold_constants
from mil_lower.graph.passes.running import Pass
from mil_lower.legalize.attention import chunk_queries, tile_attention
from mil_lower.legalize.complex_numbers import remove_complex
from mil_lower.legalize.decompose import decompose
from mil_lower.legalize.empty import avoid_empty
from mil_lower.legalize.long_axes import cut_long_axes
from mil_lower.legalize.masks import keep_masks_in_fp16
from mil_lower.legalize.narrowing import narrow_dtypes, narrow_size_sources
from mil_lower.legalize.tables import fold_tables
from mil_lower.legalize.windows import absorb_same_padding
from mil_lower.lowering.target import Target


def before_precision(attention_tile: int | None) -> list[Pass]:
    """The passes to run before precision is chosen, which needs real values and whole composites."""
    return [partial(tile_attention, tile=attention_tile), remove_complex, simplify_algebra, fold_tables]


def after_precision(target: Target) -> list[Pass]:
    return [
        simplify_algebra,
        keep_masks_in_fp16,
        chunk_queries,
        partial(cut_long_axes, target=target),
        absorb_same_padding,
        partial(decompose, target=target),
        avoid_empty,
        narrow_dtypes,
        narrow_size_sources,
        partial(decompose, target=target),
        fold_constants,
    ]
