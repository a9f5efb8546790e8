"""Running nodes in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Region, Value, located, walk
from mil_lower.graph.dims import Symbol
from mil_lower.graph.types import Array
from mil_lower.graph.weights import Weight

Observer = Callable[[Value, Array], None]


class Evaluator:
    """Takes an array for each parameter. Their shapes give the symbols their values."""

    def __init__(self, given: Mapping[Value, Array], observe: Observer | None = None) -> None:
        self.arrays, self.observe = dict(given), observe
        self.sizes: dict[Symbol, int] = {}
        for value, array in given.items():
            self.sizes |= dims.solve(value.shape, array.shape)

    def run(self, results: Sequence[Value]) -> list[Array]:
        nodes = walk(results)
        last_use = {value: node for node in nodes for value in node.needs if value.node is not None}
        sources = {symbol.source for node in nodes for symbol in node.symbols}
        kept = {*results, *sources}
        for node in nodes:
            self._step(node)
            if self.observe:
                for value in node.outputs:
                    self.observe(value, self.arrays[value])
            for value in node.needs:
                if last_use.get(value) is node and value not in kept:
                    self.arrays.pop(value, None)
        return [self._array(value) for value in results]

    def _array(self, value: Value) -> Array:
        if value.data is None:
            return self.arrays[value]
        return value.data.load() if isinstance(value.data, Weight) else value.data

    def _step(self, node: Node) -> None:
        attrs = node.attrs
        if node.symbols or node.regions:
            self.sizes |= {s: int(self._array(s.source).item()) for s in node.symbols if s.source is not None}
            attrs = {name: self._attribute(attr) for name, attr in attrs.items()}
        with located(node.origin):
            results = node.op.compute([*map(self._array, node.operands)], attrs, [v.dtype for v in node.outputs])
        self.arrays.update(zip(node.outputs, results, strict=True))

    def _attribute(self, attr: Any) -> Any:
        if not isinstance(attr, Region):
            return dims.substitute(attr, self.sizes)

        def run(*arguments: Array) -> list[Array]:
            self.arrays.update(zip(attr.parameters, map(np.asarray, arguments), strict=True))
            for node in attr.nodes:
                self._step(node)
            return [self._array(value) for value in attr.results]

        return run
