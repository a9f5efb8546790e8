"""Calls of a model's functions: one after another with their state, or side by side, node by node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mil_lower.compression.running.batches import Batch, Held, Padded, compute
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.evaluation import Evaluator, Memo, widened, without_fp16
from mil_lower.graph.function import Graph
from mil_lower.graph.readers import Readers
from mil_lower.graph.rows import rows_or_array
from mil_lower.graph.types import Array
from mil_lower.graph.weights import Weight

Given: TypeAlias = Mapping[Value, Held]  # For each input and state of a function.
Swaps: TypeAlias = Mapping[Weight, Callable[[], Array]]  # Other numbers for some weights.


@dataclass(frozen=True)
class Feed:
    """One call, under the package's names."""

    function: str
    inputs: Mapping[str, Held]
    state: Mapping[str, Array] = field(default_factory=dict)  # To set beforehand.
    following: Array | None = None  # For a model that generates, the token after each real one, as [sequences, tokens].
    stress: Array | None = None  # As `Moments.of` takes it, over the tokens of all sequences.


Run: TypeAlias = Sequence[Feed]  # Calls in a row, from zeroed state.


class Arguments(NamedTuple):
    given: Given
    stress: Array | None = None


def load_widened(weight: Weight) -> Array:
    return widened(rows_or_array(weight))


class Session:
    """Holds the state from call to call."""

    def __init__(self, graphs: Mapping[str, Graph], load: Callable[[Weight], Array] = load_widened) -> None:
        self._graphs, self._load = graphs, load
        self.held: dict[str, Held] = {}
        self._readers: dict[tuple[str, bool], Readers] = {}

    def given(self, feed: Feed) -> Given:
        graph = self._graphs[feed.function]
        count = next((len(held.array) for held in feed.inputs.values() if isinstance(held, Batch)), 0)
        self.held |= feed.state
        found = {}
        for name, value in (graph.inputs | graph.states).items():
            dtype, held = without_fp16(value.dtype), feed.inputs.get(name, self.held.get(name))
            if held is None:
                held = Padded(count, value.shape, dtype) if count else np.zeros(value.shape, dtype)
                self.held[name] = held
            found[value] = held.astype(dtype, copy=False) if isinstance(held, np.ndarray) else held
        return found

    def run(self, feed: Feed, *, for_state: bool = False) -> dict[str, Held]:
        """The outputs. `for_state` leaves them out, and the work that only they need."""
        outputs = {} if for_state else self._graphs[feed.function].outputs
        if (key := (feed.function, for_state)) not in self._readers:
            self._readers[key] = Readers([*outputs.values(), *self._graphs[feed.function].updates.values()])
        evaluator = Evaluator(self.given(feed), compute, self._load)
        with np.errstate(all="ignore"):
            evaluator.finish(self._readers[key])
        self.keep(feed, evaluator)
        return {name: evaluator[value] for name, value in outputs.items()}

    def keep(self, feed: Feed, evaluator: Evaluator) -> None:
        self.held |= {name: evaluator[value] for name, value in self._graphs[feed.function].updates.items()}


def run_variants(
    graphs: Mapping[str, Graph], run: Run, swaps: Sequence[Swaps], outputs: Callable[[str], Collection[str]]
) -> Iterator[list[dict[str, Held]]]:
    """For each call, its function's `outputs` under each of the `swaps`. Each has its own state."""
    sessions = [Session(graphs) for _ in swaps]
    for number, feed in enumerate(run, 1):
        values = {name: graphs[feed.function].outputs[name] for name in outputs(feed.function)}
        givens = [sessions[0].given(feed)]
        for session in sessions[1:]:
            session.held = sessions[0].held | session.held  # The same zeros, so that work on them is shared.
            givens.append(session.given(feed))
        readers = Readers([*values.values(), *(graphs[feed.function].updates.values() if number < len(run) else ())])
        both = SideBySide(readers, list(zip(givens, swaps, strict=True)))
        for _ in both:
            pass
        for session, evaluator in zip(sessions, both.evaluators, strict=True) if number < len(run) else ():
            session.keep(feed, evaluator)
        yield [{name: evaluator[value] for name, value in values.items()} for evaluator in both.evaluators]


def call_arguments(graphs: Mapping[str, Graph], runs: Sequence[Run]) -> dict[str, list[Arguments]]:
    """The inputs and state of each call, by function. Given these, the calls no longer depend on each other."""
    found: dict[str, list[Arguments]] = {}
    for run in runs:
        session = Session(graphs)
        for number, feed in enumerate(run, 1):
            found.setdefault(feed.function, []).append(Arguments(session.given(feed), feed.stress))
            if number < len(run):
                session.run(feed, for_state=True)
    return found


class SideBySide:
    """Several evaluations of one graph that take each node together, so that only its weight has to be in memory.

    Each has its own inputs and swaps. Those that agree on a node's operands compute it once.
    """

    def __init__(self, readers: Readers, runs: Sequence[tuple[Given, Swaps]]) -> None:
        self._readers, self._shared = readers, _SharedWork(_needed_layers(readers))
        self.evaluators = [Evaluator(given, self._shared.compute, self._shared.loader(swaps)) for given, swaps in runs]

    def __iter__(self) -> Iterator[Node]:
        """Yields each node before it runs. Its operands can be looked up then."""
        steps = [evaluator.steps(self._readers) for evaluator in self.evaluators]
        for node in self._readers.nodes:
            yield node
            self._shared.node = node
            with np.errstate(all="ignore"):
                for step in steps:
                    next(step)
            self._shared.cached.entries.clear()


@dataclass
class _SharedWork:
    """Caches a node's results among evaluators. It holds no reference to them, since a cycle would delay freeing."""

    needed: Mapping[Value, set[int]]
    node: Node | None = None  # The one that is running. The nodes of its loop or branch are not shared.
    cached: Memo = field(default_factory=Memo)

    def loader(self, swaps: Swaps) -> Callable[[Weight], Array]:
        def load(weight: Weight) -> Array:
            swap = swaps.get(weight)
            return self.cached(swap or weight, None, swap or (lambda: load_widened(weight)))

        return load

    def compute(self, node: Node, operands: list[Held], attrs: dict[str, Any]) -> Sequence[Held]:
        if node.regions or node is not self.node:
            return compute(node, operands, attrs)
        key = (node, *map(id, operands), *(attrs.values() if node.symbols else ()))
        return self.cached(key, operands, lambda: self._trimmed(node, compute(node, operands, attrs)))

    def _trimmed(self, node: Node, results: Sequence[Held]) -> Sequence[Held]:
        if not isinstance(cache := results[0], Padded) or (needed := self.needed.get(node.output)) is None:
            return results
        return [replace(cache, corners={index: cache.corners[index] for index in cache.corners.keys() & needed})]


def _needed_layers(readers: Readers) -> dict[Value, set[int]]:
    """For a cache that has just been written, the positions along its first axis that are still to be read."""
    found: dict[Value, set[int]] = {}

    def read_by(node: Node, cache: Value) -> set[int] | None:
        if node.op is ops.update_slice and node.operands[1] is not cache:
            return found.get(node.output)
        if node.op is ops.strided_slice and node.attrs["steps"][0] == 1:
            start, size = node.attrs["starts"][0], node.attrs["sizes"][0]
            return set(range(start, start + size)) if dims.is_static(start, size) else None
        return None

    for node in reversed(readers.nodes):
        if node.op is ops.update_slice and node.output.ndim and not readers.is_returned(cache := node.output):
            reads = [read_by(reader, cache) for reader in readers.of(cache)]
            if None not in reads:
                found[cache] = {index for read in reads for index in read or ()}
    return found
