"""Running nodes in NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.core import Node, Region, Value
from mil_lower.graph.dims import Symbol
from mil_lower.graph.errors import Error, UnsupportedError
from mil_lower.graph.interpreter import Apply, Interpreter
from mil_lower.graph.readers import Readers
from mil_lower.graph.rows import Rows
from mil_lower.graph.types import FLOAT16, FLOAT32, Array, DType
from mil_lower.graph.weights import Weight

T = TypeVar("T")
Observer = Callable[[Value, Array], None]

INPUT_ERRORS = (Error, IndexError, ValueError)  # What running a model raises on inputs that it does not take.
_MOST_STEPS = 650_000  # More than a graph without loops can have.


def compute(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
    """A node's results, in the dtypes that it declares."""
    return node.op.compute(arrays, attrs, [value.dtype for value in node.outputs])


def compute_without_fp16(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
    """A node's results, with fp16 ones left in fp32. Only an explicit cast to fp16 rounds."""
    return node.op.compute(arrays, attrs, [without_fp16(value.dtype) for value in node.outputs])


def without_fp16(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT16 else dtype


def widened(array: Array) -> Array:
    """The array, as float32 if it is float16."""
    held: Any = array
    dtype = without_fp16(array.dtype)
    return cast(Array, held.mapped(widened, dtype)) if isinstance(held, Rows) else np.asarray(array, dtype)


def compute_seeded(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
    """`compute_without_fp16` with a fixed seed, so that two runs that are compared draw the same random numbers."""
    return compute_without_fp16(node, arrays, attrs if node.op.pure else attrs | {"seed": 0})


def countdown() -> Callable[[], None]:
    """Returns a function to call for each node that is run. It raises once a loop seems to be endless."""
    steps = itertools.count()

    def step() -> None:
        if next(steps) > _MOST_STEPS:
            raise UnsupportedError("a loop runs too long")

    return step


class Memo:
    """Caches results under keys that hold the ids of arrays."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, tuple[object, Any]] = {}

    def __call__(self, key: Hashable, keep: object, make: Callable[[], T]) -> T:
        """`keep` holds the arrays whose ids are in the key, so that no other array can get one of those ids."""
        if key not in self.entries:
            self.entries[key] = keep, make()
        found: T = self.entries[key][1]
        return found


class Evaluator(Interpreter[Array]):
    """Runs nodes on an array for each parameter. The arrays' shapes give the flexible dims their sizes.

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

    def finish(self, readers: Readers) -> None:
        """Runs all the nodes that `readers` covers. Their results can then be looked up."""
        for _ in self.steps(readers):
            pass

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
