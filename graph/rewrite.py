"""The driver of every pass: copy a graph node by node, and let a rule replace nodes on the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.constants import as_dim
from mil_lower.graph.core import Node, Region, Value, located, nested, next_serial, walk
from mil_lower.graph.dims import Dim, Symbol
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Type

Replacement: TypeAlias = Value | Sequence[Value] | None
Rule: TypeAlias = Callable[[Node], Replacement]
Pass: TypeAlias = Callable[[Graph], Graph]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """A copy of `graph` without dead code or common subexpressions, and with `rules` applied.

    A rule sees a node whose operands are already rewritten. It returns values of the node's types, or None to pass.
    The nodes that it builds go through the rules in turn, so a rule must not rebuild what it matches.
    """
    return copy_graph(graph, Rewriter(rules))


def copy_graph(graph: Graph, rewriter: Rewriter) -> Graph:
    """A copy with the same inputs and states."""
    copy = Graph(graph.name)
    copy.inputs, copy.states = dict(graph.inputs), dict(graph.states)
    return copy_results(graph, copy, rewriter)


def copy_results(graph: Graph, copy: Graph, rewriter: Rewriter) -> Graph:
    results = rewriter.run(graph.results)
    copy.outputs = dict(zip(graph.outputs, results, strict=False))
    copy.updates = dict(zip(graph.updates, results[len(graph.outputs) :], strict=True))
    return copy


def inline(region: Region, *arguments: Value) -> list[Value]:
    """Build a region's body again, on other arguments."""
    return Rewriter(given=dict(zip(region.parameters, arguments, strict=True))).run(region.results, region.start)


class Rewriter:
    """`given` replaces values outright, and `sizes` the symbols of the inputs."""

    def __init__(
        self,
        rules: Sequence[Rule] = (),
        given: Mapping[Value, Value] | None = None,
        sizes: Mapping[Symbol, Dim] | None = None,
    ) -> None:
        self.rules, self.values, self.sizes = rules, dict(given or {}), dict(sizes or {})
        self.start = next_serial()
        self.seen: dict[Hashable, Sequence[Value]] = {}
        self.uses: Counter[Value] = Counter()  # Of the old values.
        self.counted: Counter[Value] = Counter()  # The same, handed on to what replaces them.

    def run(self, results: Sequence[Value], since: int = 0) -> list[Value]:
        nodes = walk(results, since)
        self.uses.update(results)
        self.uses.update(value for node in nested(nodes) for value in node.needs)
        return self._copy(nodes, results)

    def _copy(self, nodes: Iterable[Node], results: Sequence[Value]) -> list[Value]:
        for node in nodes:
            with located(node.origin):
                found = self._visit(node)
            for old, new in zip(node.outputs, found, strict=True):
                self.values[old] = new
                if new.serial > self.start:
                    new.name = new.name or old.name
                self.counted[new] += self.uses[old]
                new.uses = self.counted[new]
        return [self._value(value) for value in results]

    def _value(self, value: Value) -> Value:
        if (found := self.values.get(value)) is not None:
            return found
        if (data := value.data) is None:
            return value
        key = (value.type, data.tobytes()) if isinstance(data, np.ndarray) else data
        found = self.values[value] = self.seen.setdefault(key, [value])[0]
        self.counted[found] += self.uses[value]
        found.uses = self.counted[found]
        return found

    def _visit(self, node: Node) -> Sequence[Value]:
        operands = [self._value(value) for value in node.operands]
        attrs = node.attrs
        if node.symbols or node.regions:
            attrs = {name: self._attribute(attr) for name, attr in attrs.items()}
        key = (node.op, *[value.serial for value in operands], *attrs.items())
        if node.op.pure and key in self.seen:
            return self.seen[key]
        unchanged = attrs is node.attrs and all(a.type == b.type for a, b in zip(operands, node.operands, strict=True))
        types = [value.type for value in node.outputs] if unchanged else node.op.types(operands, attrs)
        found = node.op.fold(operands, attrs, types) or self._replace(Node(node.op, operands, attrs, types), node)
        self.seen[key] = found
        return found

    def _replace(self, node: Node, old: Node) -> Sequence[Value]:
        for value, before in zip(node.outputs, old.outputs, strict=True):
            value.name, value.uses = before.name, self.uses[before]
        for rule in self.rules:
            mark = next_serial()
            if (found := rule(node)) is not None:
                results = [found] if isinstance(found, Value) else found
                for new, value in zip(results, node.outputs, strict=True):
                    assert _agree(new.type, value.type), f"{node.op.name} of {value.type} was rewritten to {new.type}"
                return self._copy(walk(results, mark), results)
        return node.outputs

    def _attribute(self, attr: Any) -> Any:
        if isinstance(attr, Region):
            return self._region(attr)
        sizes = {}
        for symbol in dims.symbols(attr):
            if symbol.source is not None and (source := self._value(symbol.source)) is not symbol.source:
                sizes[symbol] = as_dim(source, symbol.low, symbol.high)
            elif symbol in self.sizes:
                sizes[symbol] = self.sizes[symbol]
        return dims.substitute(attr, sizes) if sizes else attr

    def _region(self, region: Region) -> Region:
        def body(*parameters: Value) -> list[Value]:
            self.values.update(zip(region.parameters, parameters, strict=True))
            return self._copy(region.nodes, region.results)

        count = len(self.seen)
        copy = Region(body, [Type(value.dtype, self._attribute(value.shape)) for value in region.parameters])
        while len(self.seen) > count:  # What was computed inside cannot be reused outside.
            self.seen.popitem()
        return copy


def _agree(a: Type, b: Type) -> bool:
    return a == b or (
        a.dtype == b.dtype and len(a.shape) == len(b.shape) and all(map(dims.may_equal, a.shape, b.shape))
    )
