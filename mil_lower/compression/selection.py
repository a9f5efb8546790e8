"""Which constants are a model's weights, and which of them the user asked to leave alone."""

from __future__ import annotations

import difflib
import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from mil_lower.compression.layers import Layer, Use
from mil_lower.converters.remembering import VALUES
from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.sharing import with_weights_replaced
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Layout, Role
from mil_lower.graph.weights import Weight
from mil_lower.progress import progress
from mil_lower.workflow.data import Workflow

LEAST_SIZE = 2048  # Elements. Below this, scales and palettes eat most of the gain.
_LARGEST_FILTER_BANK = 2**19


def find_layers(graphs: Iterable[Graph], spared: Set[Weight] = frozenset()) -> list[Layer]:
    """The large float constants that an op declares as its weights, such as a product's or an embedding lookup's."""
    uses: dict[Weight, list[Use]] = defaultdict(list)
    otherwise_read: set[Weight] = set()
    for graph in graphs:
        readers = Readers(graph.results)
        for node in nested(graph.nodes):
            declares = node.op.traits.weights
            rotates = node.op is ops.take and _only_rotates(node.output, readers)
            layouts = declares(node) if declares and not rotates else {}
            for index, value in enumerate(node.operands):
                if not isinstance(value.data, Weight) or value.dtype.kind != "f" or value.size < LEAST_SIZE:
                    continue
                if index in layouts:
                    uses[value.data].append(Use(node, index, Layout(*(axis % value.ndim for axis in layouts[index]))))
                if index not in layouts or (len(layouts) > 1 and all(v.is_constant for v in node.operands[:2])):
                    otherwise_read.add(value.data)
    return [
        Layer(weight, _name(found[0]), found, weight in otherwise_read)
        for weight, found in uses.items()
        if spared.isdisjoint(sources_of(weight)) and not _is_filter_bank(weight)
    ]


def frail_weights(
    layers: Sequence[Layer], graphs: Mapping[str, Graph], workflows: Sequence[Workflow]
) -> list[set[Weight]]:
    """Of models that generate, the weights that lose most for their size: the output layer's, and then the values'."""
    by_node = {use.node: layer.weight for layer in layers for use in layer.uses if use.input is not None}
    readers = [graphs[workflow.generate.functions[0].name] for workflow in workflows if workflow.generate]

    def nearest(values: Iterable[Value]) -> set[Weight]:
        """The weights of the last products before the values."""
        due, seen = list(values), set[Node]()
        while due:
            if (node := due.pop().node) and node not in seen:
                seen.add(node)
                due += [] if node.has(Role.CONTRACTS) else node.operands
        return {by_node[node] for node in seen if node in by_node}

    written = (value for graph in readers for name, value in graph.updates.items() if VALUES in name)
    return [nearest(value for graph in readers for value in graph.outputs.values()), nearest(written)]


def _is_filter_bank(weight: Weight) -> bool:
    """Whether the weight looks like mel filters: sparse and never negative. The log after them magnifies errors."""
    if weight.size > _LARGEST_FILTER_BANK:
        return False
    array = weight.load()
    return bool(array.min() >= 0 and np.count_nonzero(array) < array.size / 4)


def with_equal_weights_merged(graphs: Mapping[str, Graph], layers: Sequence[Layer]) -> dict[str, Graph]:
    """The graphs with equal weights as one, so that they get the same codes. Raises if a weight is not finite."""
    firsts: dict[Hashable, Weight] = {}
    duplicates: dict[Weight, Weight] = {}
    for layer in progress(layers, "Reading weights", "weight"):
        digest, is_finite = hashlib.sha256(), True
        for piece in layer.weight.pieces():
            digest.update(piece.view(np.uint8).data)
            is_finite &= bool(np.isfinite(piece).all())
        if not is_finite:
            raise InvalidError(
                f"the weight of '{layer.name}' holds an infinity or a NaN, so it cannot be compressed: "
                "name it or its node in --uncompressed"
            )
        content = layer.weight.dtype, layer.weight.shape, digest.digest()
        if (first := firsts.setdefault(content, layer.weight)) != layer.weight:
            duplicates[layer.weight] = first
    return with_weights_replaced(graphs, duplicates)


def _name(use: Use) -> str:
    """A name for the weight: one that `--uncompressed` takes, if the source gave any."""
    origin = use.node.origin
    return (origin and origin.name) or use.node.operands[use.index].name or f"{use.node.op.name} {list(use.shape)}"


def _only_rotates(rows: Value, readers: Readers) -> bool:
    """Whether looked-up rows only ever multiply other values, as the cosines and sines of a rotary embedding do."""

    def rotates(node: Node) -> bool:
        if node.op.moves or node.op in (ops.cast, ops.negative):
            return all(_only_rotates(value, readers) for value in node.outputs)
        if node.op is ops.multiply:
            return any(v is not rows and not v.is_constant and v.shape[-1:] == rows.shape[-1:] for v in node.operands)
        return node.op is ops.rope and node.operands[0] is not rows

    return bool(readers.of(rows)) and all(map(rotates, readers.of(rows)))


def named_weights(graphs: Iterable[Graph], patterns: Sequence[str]) -> set[Weight]:
    """The weights whose own name, or that of a node that reads them, matches a glob."""
    named: dict[str, set[Weight]] = defaultdict(set)
    for graph in graphs if patterns else ():
        behind: dict[Value, set[Weight]] = {}  # For a value that follows from constants: the weights among them.
        for node in nested(graph.nodes):
            for value in node.operands:
                if value.is_constant:
                    behind[value] = {value.data} if isinstance(value.data, Weight) else set()
                if value.name and behind.get(value):
                    named[value.name] |= behind[value]
            read = {weight for value in node.operands for weight in behind.get(value, ())}
            if read and node.origin:
                named[node.origin.name] |= read
            if all(value in behind for value in node.operands):
                behind |= dict.fromkeys(node.outputs, read)
    found: set[Weight] = set()
    for pattern in patterns:
        if not (matches := [name for name in named if name == pattern or fnmatchcase(name, pattern)]):
            near = difflib.get_close_matches(pattern, list(named), cutoff=0)
            hint = f": the nearest names are {', '.join(map(repr, near))}" if near else ""
            raise InvalidError(f"uncompressed '{pattern}' matches no weight, and no node that reads one{hint}")
        found.update(*(named[name] for name in matches))
    return found


def sources_of(item: Any) -> Iterator[Weight]:
    """A weight, and those that it was folded from, which its key holds."""
    if isinstance(item, Weight):
        yield item
        yield from sources_of(item.key)
    elif isinstance(item, tuple):
        for part in item:
            yield from sources_of(part)
