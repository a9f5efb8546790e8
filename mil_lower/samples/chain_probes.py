"""Probes for a model of several functions, of which some may take the outputs of others."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import dims
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.samples.generating import Style
from mil_lower.samples.probes import Draft, Probe
from mil_lower.samples.tensor_probes import TensorProber


class ChainProber(TensorProber):
    """For a call that takes nothing from another. Each probe goes on with the calls that take its outputs.

    Their steps hold what the source gave. A package is run on its own outputs instead, as it will be in an app.
    """

    def __init__(self, source: Source, signatures: Mapping[str, Signature], function: str) -> None:
        super().__init__(source, signatures, function)
        known = set(self._graph.outputs)
        self._later = []
        for call in source.workflow.calls:
            if call.takes and known.issuperset(call.takes):
                self._later.append((call, TensorProber(source, signatures, call.function)))
                known |= set(source.functions[call.function].outputs)

    def _completed(self, draft: Draft) -> Draft:
        if not self._later:
            return draft
        more = sum(self._load(prober.function, prober._usual).work for _, prober in self._later) if draft.work else 0
        steps = (one for step in draft.steps for one in (step, *self._following(step)))
        return draft._replace(steps=steps, work=draft.work + more)

    def _following(self, first: Step) -> Iterator[Step]:
        """The steps after one of this prober's own function."""
        found, last = dict[str, Array](), first
        for call, prober in self._later:
            found |= self._outputs(last)
            taken, graph = {name: found[name] for name in call.takes}, self._source.functions[call.function]
            sizes = {
                s: n for name, x in taken.items() for s, n in dims.solve(graph.inputs[name].shape, x.shape).items()
            }
            inputs = prober._generator.inputs(Style(), {**prober._usual, **sizes}, np.random.default_rng(0))
            yield (last := Step(f"{first.label}, {call.function}", call.function, inputs | taken, continues=True))

    def _outputs(self, step: Step) -> dict[str, Array]:
        return next(self._source.open_reference().run([replace(step, continues=False)]))


class Probers:
    """One for each call that the user's input goes to. Each has a budget of its own."""

    def __init__(self, source: Source, signatures: Mapping[str, Signature]) -> None:
        self._each = [
            ChainProber(source, signatures, call.function) for call in source.workflow.calls if not call.takes
        ]

    def probes(self, samples: Sequence[Sequence[Step]] = (), more: int = 0) -> list[Probe]:
        own = ((one, [steps for steps in samples if steps[0].function == one.function]) for one in self._each)
        return sorted((p for one, given in own for p in one.probes(given, more)), key=lambda probe: not probe.is_yours)

    def excerpts(self, start: float, end: float, count: int) -> list[Probe]:
        """They take turns, so that the first few are of every function."""
        turns = itertools.zip_longest(*(one.excerpts(start, end, count) for one in self._each))
        return [probe for turn in turns for probe in turn if probe]

    def positive(self, sizes: Iterable[Mapping[str, int]]) -> list[Probe]:
        wanted = list(sizes)
        return [probe for one in self._each for probe in one.positive(wanted)]

    def louder_probes(self) -> Iterator[Probe]:
        return (probe for one in self._each for probe in one.louder_probes())
