"""Going through a model layer by layer, to code each weight for the inputs that it meets.

The inputs are the float model's. Fitting each layer to make up for the layers before it gained SmolLM2 little, took
twice as long and ruined Whisper. Only one layer's moments and weights are in memory at a time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

import numpy as np

from mil_lower.compression.layers import Layer, Use
from mil_lower.compression.moments import WIDE, Moments
from mil_lower.compression.running.batches import array_of
from mil_lower.compression.running.sessions import Arguments, SideBySide
from mil_lower.graph.core import Node, walk
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.function import Graph
from mil_lower.graph.readers import Readers
from mil_lower.graph.types import Array
from mil_lower.graph.weights import Weight
from mil_lower.progress import meter

Uses = Mapping[Node, list[tuple[Layer, Use]]]

_MOST_MOMENTS = 2**27  # Numbers in one layer's moments. A layer in many parts may be rounded without them.


def calibrate(
    graphs: Mapping[str, Graph],
    calls: Mapping[str, Sequence[Arguments]],
    layers: Sequence[Layer],
    code: Callable[[Layer, Moments | None], None],
) -> None:
    """Calls `code` once for each layer, with the moments of all its uses."""
    due: dict[Node, list[tuple[Layer, Use]]] = {}
    for layer in layers:
        for use in filter(partial(_can_measure, layer), layer.uses):
            due.setdefault(use.node, []).append((layer, use))
    wanted = {name: [node for node in graphs[name].nodes if node in due] for name in calls}
    wanted = _within_memory(wanted, due)
    left = Counter(layer.weight for nodes in wanted.values() for node in nodes for layer, _ in due[node])
    reads = [layer.weight.size for nodes in wanted.values() for node in nodes for layer, _ in due[node]]
    with meter(sum(reads) + sum(layer.weight.size for layer in layers), "Compressing", None) as advance:
        for layer in (layer for layer in layers if not left[layer.weight]):
            code(layer, None)
            advance(layer.weight.size)
        gathered: dict[Weight, Moments | None] = {}
        for name, own in calls.items():
            for layer, moments in _measured(wanted[name], own, due):
                gathered[layer.weight] = _total([gathered.get(layer.weight), moments])
                left[layer.weight] -= 1
                if not left[layer.weight]:
                    code(layer, gathered.pop(layer.weight))
                advance(layer.weight.size * (1 if left[layer.weight] else 2))


def _measured(nodes: Sequence[Node], calls: Sequence[Arguments], due: Uses) -> Iterator[tuple[Layer, Moments | None]]:
    """Runs all calls of one function side by side, and yields the moments at each use of a layer."""
    readers = Readers((), walk(value for node in nodes for value in node.outputs))
    together = SideBySide(readers, [(call.given, {}) for call in calls])
    last: tuple[object, Moments | None] = None, None  # Queries, keys and values have the same input.
    for node in islice((node for node in together if node in due), len(nodes)):
        for layer, use in due[node]:
            key = (id(use.input), node.op, use.index, use.layout, *node.attrs.items(), use.shape[2:], use.parts)
            if key != last[0]:
                sides = zip(together.evaluators, calls, strict=True)
                last = key, _total(_moments(use, evaluator, call.stress) for evaluator, call in sides)
            yield layer, last[1]


def _within_memory(wanted: dict[str, list[Node]], due: Uses) -> dict[str, list[Node]]:
    """A shared layer's moments wait for its last function. If too many would, it is measured in its first alone."""
    first: dict[Weight, str] = {}
    waiting: dict[Weight, int] = {}
    for name, nodes in wanted.items():
        for layer in (layer for node in nodes for layer, _ in due[node]):
            if first.setdefault(layer.weight, name) != name:
                waiting[layer.weight] = (layer.weight.size // layer.channels) ** 2
    if sum(waiting.values()) <= _MOST_MOMENTS:
        return wanted
    return {
        name: [node for node in nodes if any(first[layer.weight] == name for layer, _ in due[node])]
        for name, nodes in wanted.items()
    }


def _can_measure(layer: Layer, use: Use) -> bool:
    if use.input is None or (use.layout, use.parts) != (layer.layout, layer.uses[0].parts):
        return False
    rows, columns = use.parts
    width = layer.weight.size // layer.channels
    return rows * width * min(width // columns, WIDE) <= _MOST_MOMENTS


def _moments(use: Use, evaluator: Evaluator, stress: Array | None) -> Moments | None:
    assert use.input is not None
    vectors = use.vectors(x) if (x := np.asarray(array_of(evaluator[use.input]))).size else None
    if vectors is None:
        return None
    with np.errstate(all="ignore"):  # An expert of a mixture meets only some of the tokens.
        found = Moments.of(vectors, stress if stress is not None and stress.shape[1] == vectors.shape[1] else None)
    return found if found.is_sound else None


def _total(terms: Iterable[Moments | None]) -> Moments | None:
    total = None
    for term in filter(None, terms):
        total = total + term if total else term
    return total
