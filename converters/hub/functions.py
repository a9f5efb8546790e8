"""A recipe's several functions as one source."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

from mil_lower.converters.hub.loading import blaming, quietly
from mil_lower.converters.hub.recipe import Function
from mil_lower.converters.reference import Step, Watch, digest_of
from mil_lower.converters.source import Source
from mil_lower.converters.torch_import.eval_mode import evaluating
from mil_lower.converters.torch_import.tensors import array_of, tensor_of
from mil_lower.graph.types import Array
from mil_lower.workflow.data import SOLE_FUNCTION

_KEPT_BYTES = 2**27


def joined(sources: Mapping[str, Source], functions: Mapping[str, Function]) -> Source:
    """`sources` has each function as it was traced by itself."""
    graphs = {name: copy(source.functions[SOLE_FUNCTION]) for name, source in sources.items()}
    for name, graph in graphs.items():
        graph.name = name
    return Source(
        graphs,
        cache(lambda: _Reference(sources, functions)),
        traced=True,
        unsupported=[line for source in sources.values() for line in source.unsupported],
        flaws=[line for source in sources.values() for line in source.flaws],
    )


class _Reference:
    """It keeps its latest results, since a call whose outputs feed another is first run to make the probes."""

    name, independent = "transformers", True

    def __init__(self, sources: Mapping[str, Source], functions: Mapping[str, Function]) -> None:
        self.notes: Sequence[str] = ()
        self._modules = {name: source.open_reference() for name, source in sources.items()}
        self._functions, self._kept = functions, dict[bytes, dict[str, Array]]()

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        for step in steps:
            if watch and step.function == steps[-1].function:  # The names are of that function's tensors.
                self._of_module(step, names, watch)
            if (key := digest_of([step])) not in self._kept:
                while sum(array.nbytes for found in self._kept.values() for array in found.values()) > _KEPT_BYTES:
                    del self._kept[next(iter(self._kept))]
                self._kept[key] = self._results(step)
            yield dict(self._kept[key])

    def _results(self, step: Step) -> dict[str, Array]:
        if (function := self._functions[step.function]).reference is None:
            return self._of_module(step)
        with blaming("transformers cannot run it"), evaluating(function.module), quietly():
            found = function.reference(**{name: tensor_of(array) for name, array in step.inputs.items()})
        return {name: array_of(tensor).copy() for name, tensor in found.items()}

    def _of_module(self, step: Step, names: Collection[str] = (), watch: Watch | None = None) -> dict[str, Array]:
        alone = replace(step, function=SOLE_FUNCTION, continues=False)
        return next(self._modules[step.function].run([alone], names, watch))
