"""Running nodes in NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Region, Value
from mil_lower.graph.dims import Symbol
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.interpreter import Apply, Interpreter
from mil_lower.graph.readers import Readers
from mil_lower.graph.types import FLOAT16, FLOAT32, Array
from mil_lower.graph.weights import Weight

Observer = Callable[[Value, Array], None]

_MOST_STEPS = 650_000  # More than a graph without loops can have.


def compute(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
    """A node's results, in the dtypes that it declares."""
    return node.op.compute(arrays, attrs, [value.dtype for value in node.outputs])


def compute_without_fp16(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
    """The same, but fp16 results stay in fp32. Only an explicit cast to fp16 rounds."""
    return node.op.compute(arrays, attrs, [FLOAT32 if v.dtype == FLOAT16 else v.dtype for v in node.outputs])


def countdown() -> Callable[[], None]:
    """A function to call for each node that is run. Generated inputs, or rounding, can keep a loop from ever ending."""
    steps = itertools.count()

    def step() -> None:
        if next(steps) > _MOST_STEPS:
            raise UnsupportedError("a loop runs too long")

    return step


class Evaluator(Interpreter[Array]):
    """Takes an array for each parameter. Their shapes give the flexible dims their sizes.

    `apply` gets each dim as an int, and each region as a function from arrays to a list of arrays.
    """

    def __init__(
        self,
        given: Mapping[Value, Array],
        apply: Apply[Array] = compute,
        load: Callable[[Weight], Array] = lambda weight: weight.load(),
    ) -> None:
        super().__init__(given, apply)
        self._load = load
        self._sizes: dict[Symbol, int] = {}
        for value, array in given.items():
            self._sizes |= dims.solve(value.shape, array.shape)

    def run(self, results: Sequence[Value], observe: Observer | None = None) -> list[Array]:
        for node in self.steps(Readers(results)):
            for value in node.outputs if observe else ():
                observe(value, self[value])  # type: ignore[misc]
        return [self[value] for value in results]

    def steps(self, readers: Readers) -> Iterator[Node]:
        """Runs the nodes that `readers` covers, and yields each, so that several evaluators can go side by side.

        The node's operands and results can be looked up until the next step. Arrays are freed after their last use.
        """
        for node in readers.nodes:
            self._step(node)
            yield node
            for value in node.needs:
                if value.node is not None and readers.is_last(node, value):
                    self._values.pop(value, None)

    def _unvisited(self, value: Value) -> Array:
        assert value.data is not None, f"{value} has no array"
        return self._load(value.data) if isinstance(value.data, Weight) else value.data

    def _attribute(self, attr: Any) -> Any:
        if not isinstance(attr, Region):
            self._sizes |= {s: int(self[s.source].item()) for s in dims.symbols(attr) if s.source is not None}
            return dims.substitute(attr, self._sizes)

        def run(*arguments: Array) -> list[Array]:
            self._values.update(zip(attr.parameters, map(np.asarray, arguments), strict=True))
            for node in attr.nodes:
                self._step(node)
            return [self[value] for value in attr.results]

        return run
