"""Probes for a model of several functions, of which some may take the outputs of others."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mil_lower.converters.recording import input_types
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import dims
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.samples.generating import Style
from mil_lower.samples.probes import Draft, Probe
from mil_lower.samples.tensor_probes import TensorProber
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.points import Points, Prompt
from mil_lower.workflow.rows import longest

_PROMPTS = {  # In shares of the picture's sides. In our photo they mean the coffee, the cup and the spoon.
    "a tap": Prompt([(0.47, 0.41)], [1]),
    "a box": Prompt(box=(0.18, 0.04, 0.78, 0.78)),
    "taps in a box": Prompt([(0.66, 0.72), (0.62, 0.31), (0.78, 0.21)], [1, 0, 1], (0.56, 0.16, 0.82, 0.82)),
}


class ChainProber(TensorProber):
    """For a call that takes nothing from another. Each probe goes on with the calls that take its outputs.

    Their steps hold what the source gave. If a step continues, a package reads its own outputs, as it will in an app.
    """

    def __init__(self, source: Source, signatures: Mapping[str, Signature], function: str) -> None:
        super().__init__(source, signatures, function)
        known = set(self._graph.outputs)
        self._later = []
        for call in source.workflow.calls:
            if call.takes and known.issuperset(call.takes):
                self._later.append((call, TensorProber(source, signatures, call.function)))
                known |= set(source.functions[call.function].outputs)

    def probes(self, samples: Sequence[Sequence[Step]] = (), more: int = 0) -> list[Probe]:
        """Steps that do not continue are probes of their own, so that mending one does not repeat the first call."""
        found = []
        for probe in super().probes(samples, more):
            starts = [number for number, step in enumerate(probe.steps) if not (number and step.continues)]
            for start, end in itertools.pairwise([*starts, len(probe.steps)]):
                steps = probe.steps[start:end]
                own = self._probe(Draft(probe.label, steps, probe.demand), steps)
                found.append(replace(probe, steps=steps, load=own.load, sizes=own.sizes))
        return found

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
            last = Step(f"{first.label}, {call.function}", call.function, inputs | taken, continues=True)
            alone = [
                Step(f"{first.label}, {label}", call.function, inputs | taken | own)
                for label, own in self._prompts(first, call.function)
            ]
            # A prompt can lie between two objects, and then the least noise in the picture's embedding moves its mask.
            # So prompts meet the goal on the source's embedding, and on the package's own must have no gross error.
            yield replace(last, inputs=alone[0].inputs, is_rough=True) if alone else last
            yield from alone

    def _prompts(self, first: Step, function: str) -> list[tuple[str, dict[str, Array]]]:
        """For a function that takes points on the picture of the first step."""
        workflow, types, found = self._source.workflow, input_types(self._source.functions)[function], []
        for name, points in workflow.media(Points).items():
            ((key, picture),) = workflow.media(Picture).items()
            size = np.array([first.inputs[key].shape[picture.layout.index(axis)] for axis in "WH"])
            for label, (places, labels, box) in _PROMPTS.items() if name in types else ():
                most, pixels = longest(types[points.labels]), np.reshape(places, (-1, 2)) * size
                prompt = Prompt(pixels[:most].tolist(), labels[:most], (box * np.tile(size, 2)).tolist())
                found.append((label, points.tensors(name, {name: prompt}, types)))
        return found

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
