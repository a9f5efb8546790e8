"""Timestamp tokens: which may come next, and how they cut a window into segments.

With timestamps the model writes each segment as its start, its words and its end. A last start with no words after it
says that the window ends in the middle of a segment (Radford et al. 2022, sections 2.3 and 4.5).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mil_lower.graph.types import Array
from mil_lower.workflow.stages import Timestamps


class Span(NamedTuple):
    start: int  # In samples of the window.
    end: int
    tokens: list[int]  # With the timestamps.


def with_timestamp_rules(logits: Array, new: Sequence[int], timestamps: Timestamps, word_tokens: int) -> Array:
    """The scores for the token after the `new` ones, with -inf for those that would break the form."""
    scores, zero = logits.copy(), timestamps.off + 1
    latest = max([zero, *new])
    scores[timestamps.off] = -np.inf
    if not new:
        scores[:zero] = -np.inf
        if timestamps.latest_start is not None:
            scores[zero + timestamps.latest_start + 1 :] = -np.inf
    elif new[-1] < zero:  # Among a segment's words. It must not be empty.
        scores[zero : latest + 1] = -np.inf
    elif len(new) == 1 or new[-2] >= zero:  # After a segment's start.
        scores[zero:] = -np.inf
    else:  # After a segment's end.
        scores[:word_tokens] = scores[zero:latest] = -np.inf
    # Neighbouring timestamps share their probability, so they compete with the words as one.
    if np.logaddexp.reduce(scores[zero:]) > scores[:zero].max():
        scores[:zero] = -np.inf
    return scores


def whole_segments(tokens: list[int], timestamps: Timestamps, length: int) -> tuple[list[Span], int]:
    """Of a window of `length` samples, given its tokens without the end token. Also returns where the next starts."""
    zero = timestamps.off + 1

    def sample(token: int, otherwise: int) -> int:
        return min((token - zero) * timestamps.samples, length) if token >= zero else otherwise

    cuts = [at for at in range(1, len(tokens)) if min(tokens[at - 1 : at + 1]) >= zero]
    is_whole = not cuts or tokens[-2] < zero <= tokens[-1]
    ends = [*cuts, len(tokens)] if is_whole else cuts
    parts = [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False) if end > start]
    spans = [Span(sample(part[0], 0), sample(part[-1], length), part) for part in parts]
    return spans, length if is_whole else spans[-1].end
