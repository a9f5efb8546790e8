"""What a package should compute, according to a runtime that has never seen the package."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Protocol

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, Value
from mil_lower.graph.evaluation import Evaluator, compute_without_fp16
from mil_lower.graph.function import Graph
from mil_lower.graph.in_place import write_patch, writes_in_place
from mil_lower.graph.interpreter import Apply
from mil_lower.graph.rows import rows_or_array
from mil_lower.graph.types import Array
from mil_lower.workflow.memories import with_copies
from mil_lower.workflow.paging import release, sparse_zeros

Watch = Callable[[str, Array], None]

SHARED_IMPORTER = "The graph evaluator shares the converter's importer, so it cannot show a fault in reading the model."


@dataclass(frozen=True)
class Step:
    """One prediction, under the source's names."""

    label: str
    function: str
    inputs: Mapping[str, Array]
    continues: bool = False  # From the state that the previous step left.
    state: Mapping[str, Array] = field(default_factory=dict)  # To set beforehand.
    skips_from: int = 0  # If not 0, a cache's slots from this one on are first given copies of the earlier ones.
    after_end: int = 0  # For a stream, the steps that have been given after the clip's end, with those of this call.
    # By input, the row of the earlier output of that name that each of its rows is, or -1. Both are [1, rows, width].
    picks: Mapping[str, Array] = field(default_factory=dict)
    is_rough: bool = False  # Only a gross error counts, unless the model is compressed.


def digest_of(steps: Sequence[Step]) -> bytes:
    """The same for steps that make the same calls."""
    digest = hashlib.sha1(usedforsecurity=False)
    for step in steps:
        for array in step.inputs.values():
            digest.update(f"{step.function}{array.shape}".encode())
            digest.update(np.ravel(array).view(np.uint8).data)
    return digest.digest()


def state_key(name: str) -> str:
    """The key under which a state stands among a step's outputs."""
    return f"state {name}"


def after_skipping(state: Mapping[str, Array], graph: Graph, step: Step) -> dict[str, Array]:
    """The states that change before the step."""
    writes = {name: value.made_by(ops.update_slice) for name, value in graph.updates.items()} if step.skips_from else {}
    caches = [name for name, node in writes.items() if node and not dims.is_static(*node.attrs["starts"])]
    return {name: with_copies(state[name], step.skips_from) for name in caches if name in state}


class Reference(Protocol):
    name: str
    notes: Sequence[str]  # What a user should know about this reference.
    independent: bool  # False if it runs the graph that the converter read, and so shares any fault in reading it.

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        """The outputs and states after each step. Before each, `watch` sees its tensors of those `names`."""


class Adapted:
    """Another reference, which knows the functions by `own_names`, and whose `results` are worked on further."""

    def __init__(
        self, inner: Reference, own_names: Mapping[str, str], results: Callable[[Step, Any], dict[str, Array]]
    ) -> None:
        self._inner, self._own_names, self._results = inner, own_names, results
        self.name, self.notes, self.independent = inner.name, inner.notes, inner.independent

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        is_renamed = any(new != old for new, old in self._own_names.items())
        own = [replace(step, function=self._own_names[step.function]) for step in steps] if is_renamed else steps
        return map(self._results, steps, self._inner.run(own, names, watch))


@dataclass
class GraphReference:
    """For a source that has no runtime of its own, or whose runtime cannot load it."""

    functions: Mapping[str, Graph]
    notes: Sequence[str] = ()
    name: str = "the graph evaluator"
    independent: bool = False
    apply: Apply[Array] = compute_without_fp16
    reuses_states: bool = False  # The caller does not keep them, so the next step may overwrite them.

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        def observe(value: Value, array: Array) -> None:
            if watch and value.name and value.name in names:
                watch(value.name, array.copy() if writes else array)

        def apply(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> Sequence[Array]:
            if node in writes:
                release()
                return [write_patch(arrays[0], arrays[1], attrs["starts"])]
            return self.apply(node, arrays, attrs)

        state: dict[str, Array] = {}
        writes_of = cache(lambda function: writes_in_place(self.functions[function]))
        for step in steps:
            graph = self.functions[step.function]
            state = (state if step.continues else {}) | dict(step.state)
            state |= after_skipping(state, graph, step)
            if (writes := writes_of(step.function)) and self.reuses_states:
                state |= {n: sparse_zeros(v.shape, v.dtype) for n, v in graph.states.items() if n not in state}
            elif writes:
                state |= {name: state[name].copy() for name in graph.updates if name in state}
            load = rows_or_array if self.apply is compute_without_fp16 and not watch else lambda weight: weight.load()
            evaluator = Evaluator(graph.arguments(step.inputs, state), apply, load)
            found = evaluator.run(graph.results, observe if watch else None)
            with np.errstate(over="ignore"):
                found = [
                    array.astype(value.dtype, copy=False) for array, value in zip(found, graph.results, strict=True)
                ]
            state.update(zip(graph.updates, found[len(graph.outputs) :], strict=True))
            yield dict(zip(graph.outputs, found, strict=False)) | {state_key(k): array for k, array in state.items()}
