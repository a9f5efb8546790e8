"""A decoder's cache that its caller holds: it is passed to each call, and takes the rows that the call returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mil_lower.converters.reference import GraphReference, Step, state_key
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT16, Array

NEW_ROWS = {"key_cache": "new_keys", "value_cache": "new_values"}  # For each cache, the output with its new rows.


def spread(cache: Array) -> Array:
    """[layers, heads, slots, head size], with each empty slot given one of the others, as if a long text had been read.

    Empty slots would draw attention as no real text does. So would more of the first one, which models attend to most.
    """
    if cache.ndim != 4 or not (used := np.asarray(cache.any((0, 1, 3))))[1:].any():
        return cache
    slots = np.arange(len(used))
    slots[~used] = np.resize(slots[1:][used[1:]], np.count_nonzero(~used))
    return cache.take(slots, 2)


def spread_state(graphs: Mapping[str, Graph], steps: Sequence[Step]) -> dict[str, Array]:
    """The state after these steps, with its caches `spread`."""
    with np.errstate(all="ignore"):
        *_, last = GraphReference(graphs).run(steps)
    return {name: spread(last[key]) for name in graphs[steps[-1].function].states if (key := state_key(name)) in last}


class PassedCache:
    def __init__(self, shape: Sequence[int]) -> None:
        self._arrays = {name: np.zeros(shape, FLOAT16) for name in NEW_ROWS}

    def inputs(self, slots: int | None) -> dict[str, Array]:
        """The first `slots` slots, or all. These are views, which `store` changes."""
        return {name: array[:, :, :slots] for name, array in self._arrays.items()}

    def spread(self) -> None:
        self._arrays = {name: spread(array) for name, array in self._arrays.items()}

    def store(self, outputs: Mapping[str, Array], position: int) -> None:
        """Rows past the last slot come from padding, and are dropped."""
        for name, array in self._arrays.items():
            rows = outputs[NEW_ROWS[name]][:, :, : array.shape[2] - position]
            array[:, :, position : position + rows.shape[2]] = rows
