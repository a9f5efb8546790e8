"""The sizes at which to try a model with flexible dims, and how much work a call at those sizes is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from mil_lower.graph import dims
from mil_lower.graph.core import nested
from mil_lower.graph.dims import Dim, Symbol
from mil_lower.graph.function import Graph
from mil_lower.graph.traits import cost_dims
from mil_lower.graph.weights import Weight
from mil_lower.samples.guessing import Kind

Sizes = Mapping[Symbol, int]

MOST_WORK = 2e12  # Multiply-accumulates in one call. A flexible dim is not tried beyond this.
_LARGE = 1.5e8  # Elements in a model's weights.
_USUAL = {Kind.AUDIO: 32000, Kind.PICTURE: 224}
_USUAL_BATCH, _USUAL_LENGTH = 2, 47
_MOST_CORNERS = 4
_UNKNOWN_LENGTH = 256  # Stands in for a length that depends on data.
_PER_ELEMENT, _PER_NODE = 40, 20_000  # In multiply-accumulates, which BLAS does much faster than NumPy does the rest.
_PER_HELD, _MOST_ELEMENTS = 1000, 2**27  # For the largest tensor, which is stored and compared.


class Load(NamedTuple):
    """What it takes to evaluate some calls. It does not depend on the machine."""

    work: float  # About how long, in multiply-accumulates.
    largest: float  # Elements in the largest tensor.


def usual_sizes(graph: Graph, kinds: Mapping[str, Kind]) -> Sizes:
    """Sizes that the model is likely to meet. Lengths differ from dim to dim, so that a mix-up of two would show."""
    found: dict[Symbol, int] = {}
    batches = _batches(graph)
    for name, value in graph.inputs.items():
        for symbol in dims.symbols(value.shape):
            wanted = _USUAL_BATCH if symbol in batches else _USUAL.get(kinds[name], _USUAL_LENGTH + 2 * len(found))
            if symbol.choices and kinds[name] is Kind.TOKENS and symbol not in batches:
                found.setdefault(symbol, symbol.choices[0])  # The default. The shortest would leave little to judge.
            elif symbol.choices:
                found.setdefault(symbol, min(symbol.choices, key=lambda choice: abs(choice - wanted)))
            else:
                middle = (symbol.low + symbol.high + 1) // 2
                found.setdefault(symbol, max(symbol.low, wanted if wanted < symbol.high else middle))
    return _within_reach(graph, found)


def _batches(graph: Graph) -> set[Symbol]:
    firsts = dims.symbols(tuple(value.shape[0] for value in graph.inputs.values() if value.ndim > 1))
    return {symbol for symbol in firsts if symbol.high <= 64 or "batch" in symbol.name.lower()}


def highest_sizes(graph: Graph, usual: Sizes, cheap_work: float) -> list[Sizes]:
    """Sizes that between them have each dim at its upper bound, or as near to it as can be run."""
    lowest, batches = {symbol: symbol.low for symbol in usual}, _batches(graph)

    def raised(symbols: Iterable[Symbol]) -> Sizes:
        return lowest | {symbol: symbol.high for symbol in symbols}

    if work(graph, raised(usual)) <= cheap_work:
        return [raised(usual)]
    # The rows of a batch do not meet, but a height and a width do.
    groups = [[symbol for symbol in usual if (symbol in batches) == is_batch] for is_batch in (False, True)]
    if work(graph, raised(groups[0])) > MOST_WORK:
        groups[:1] = [[symbol] for symbol in groups[0]]
    return [_within_reach(graph, raised(group)) for group in groups if group]


def corner_sizes(graph: Graph, usual: Sizes) -> list[Sizes]:
    """Each dim at its upper bound while the others are at their lower ones, if there are a few beside the batch."""
    lengths = [symbol for symbol in usual if symbol not in _batches(graph)]
    return [{s: s.high if s is high else s.low for s in usual} for high in lengths if 1 < len(lengths) <= _MOST_CORNERS]


def _within_reach(graph: Graph, sizes: Sizes) -> Sizes:
    """The same, or smaller by halves while a call is too large to run."""

    def halved(symbol: Symbol, size: int) -> int:
        if symbol.choices:
            return max((choice for choice in symbol.choices if choice < size), default=size)
        return max(size // 2, symbol.low)

    while work(graph, sizes) > MOST_WORK and (smaller := {s: halved(s, n) for s, n in sizes.items()}) != sizes:
        sizes = smaller
    return sizes


def is_large(graph: Graph) -> bool:
    """Whether a language model takes so long that it is given fewer tokens, where that loses little."""
    constants = {
        value.data for node in nested(graph.nodes) for value in node.operands if isinstance(value.data, Weight)
    }
    return sum(weight.size for weight in constants) > _LARGE


def work(graph: Graph, sizes: Sizes) -> float:
    return load_of(graph, sizes).work


def load_of(graph: Graph, sizes: Sizes) -> Load:
    @cache
    def count(*shape: Dim) -> float:
        guesses = {s: min(s.high, max(s.low, _UNKNOWN_LENGTH)) for s in dims.symbols(shape) if s not in sizes}
        return float(dims.most(*dims.substitute(shape, {**sizes, **guesses})))

    nodes = [node for node in nested(graph.nodes) if not node.is_known]
    elements = [count(*node.outputs[0].shape) for node in nodes]
    largest = max([*elements, *(count(*value.shape) for value in graph.inputs.values())], default=0)
    computed = sum(size for node, size in zip(nodes, elements, strict=True) if not node.op.moves)
    products = sum(count(*cost_dims(node)) for node in nodes)
    total = products + _PER_NODE * len(nodes) + _PER_ELEMENT * computed + _PER_HELD * largest
    return Load(math.inf if largest > _MOST_ELEMENTS else total, largest)
