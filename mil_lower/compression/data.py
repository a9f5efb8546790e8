"""The inputs on which a model is calibrated, and the other ones on which its loss is measured."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from mil_lower.compression.running.language import with_sampled_answers
from mil_lower.compression.running.sessions import Feed, Run
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import dims
from mil_lower.graph.function import Graph
from mil_lower.graph.phrases import counted
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.package.packing import pack, program_inputs
from mil_lower.progress import progress
from mil_lower.samples.sizes import Load, load_of
from mil_lower.samples.token_probes import prober_for
from mil_lower.workflow.data import Workflow

_GENERATED, _GENERATED_HELD_OUT, _MOST_HELD_OUT = 12, 4, 32  # Runs.
_CALIBRATION_WORK, _HELD_OUT_WORK = 2e12, 5e11  # In multiply-accumulates, as `work` counts them.
_MOST_HELD = 2**25  # Elements in the largest tensors of all runs, which go through the model side by side.
_SPLIT = 0.6  # Of the built-in photo, speech and text, the part before this is calibrated on, and the rest measured on.


class Model(NamedTuple):
    """One of the models of a package, with what the user gave for it."""

    source: Source
    workflow: Workflow  # The package's.
    signatures: Mapping[str, Signature]
    samples: Sequence[Sequence[Step]]
    tokens: Sequence[Array] = ()  # For a model that generates, all of each sample's.


class Data(NamedTuple):
    runs: Sequence[Run]
    description: str
    chats: int = 0  # So many of the last sequences in each call are chats, which are measured apart.


class DataSource(Protocol):
    def calibration(self, bits: int) -> Data:
        """For weights of which the coarsest have that many bits."""

    @property
    def held_out(self) -> Data: ...

    def trial(self, most_work: float) -> Sequence[Run]:
        """The last of the calibration data, as much as that work allows, and never none."""


@dataclass
class Samples:
    """The user's samples, of which every fourth is held out. Generated inputs stand in for what is lacking."""

    source: Source
    graphs: Mapping[str, Graph]
    signatures: Mapping[str, Signature]
    given: Sequence[Sequence[Step]]

    def calibration(self, bits: int) -> Data:
        return self._calibration

    @cached_property
    def _calibration(self) -> Data:
        if not self.given:
            return self._generated(0, _SPLIT, _GENERATED, _CALIBRATION_WORK)
        kept = [steps for number, steps in enumerate(self.given) if number not in self._held_out]
        return self._data(kept, _CALIBRATION_WORK, f"of your {counted(len(self.given), 'sample')}")

    @cached_property
    def held_out(self) -> Data:
        if not self._held_out:
            return self._generated(_SPLIT, 1, _GENERATED_HELD_OUT, _HELD_OUT_WORK)
        return self._data([self.given[number] for number in self._held_out], _HELD_OUT_WORK, "of your samples")

    def trial(self, most_work: float) -> Sequence[Run]:
        return self._within(self._calibration.runs[::-1], most_work)

    @property
    def _held_out(self) -> range:
        """The numbers of the held-out samples. They are spread evenly, since one function's may stand together."""
        count = len(self.given)
        return range(count - 1, 0, -max(4, count // _MOST_HELD_OUT))

    def _generated(self, start: float, end: float, count: int, most_work: float) -> Data:
        prober = prober_for(self.source, self.signatures)
        probes = prober.excerpts(start, end, count)
        kinds = ", ".join(dict.fromkeys(probe.label.partition(",")[0] for probe in probes))
        return self._data([probe.steps for probe in probes], most_work, f"generated inputs ({kinds})")

    def _data(self, runs: Sequence[Sequence[Step]], most_work: float, what: str) -> Data:
        found = self._within((run for steps in runs for run in self._runs(steps)), most_work)
        if self.source.workflow.calls and self.source.workflow.generate:
            found = list(
                with_sampled_answers(self.source.workflow, self.graphs, progress(found, "Sampling answers", "run"))
            )
            what += ", with the model's own answers"
        return Data(found, f"{min(len(found), len(runs))} {what}")

    def _runs(self, steps: Sequence[Step]) -> list[list[Feed]]:
        runs: list[list[Feed]] = []
        for step in steps:
            signature = self.signatures[step.function]
            state = {p.feature: pack(p, step.state[p.name]) for p in signature.states if p.name in step.state}
            runs += [] if runs and step.continues else [[]]
            runs[-1].append(Feed(step.function, program_inputs(signature, step.inputs), state))
        return runs

    def _within(self, runs: Iterable[Run], most_work: float) -> list[Run]:
        """The first runs that fit in `most_work` and in memory, and at least one for each function."""
        found, spent, held, reached = [], 0.0, 0.0, set[str]()
        for run in runs:
            loads = [self._load(feed) for feed in run]
            cost, size = sum(load.work for load in loads), max(load.largest for load in loads)
            fits = spent + cost <= most_work and held + size <= _MOST_HELD
            if fits or not reached.issuperset(feed.function for feed in run):
                found.append(run)
                spent, held = spent + cost, held + size
                reached.update(feed.function for feed in run)
        return found

    def _load(self, feed: Feed) -> Load:
        graph = self.graphs[feed.function]
        solved = (
            dims.solve(graph.inputs[name].shape, array.shape)
            for name, array in feed.inputs.items()
            if name in graph.inputs
        )
        return load_of(graph, {symbol: size for sizes in solved for symbol, size in sizes.items()})


@dataclass
class TextAndPictures:
    """For a language model that sees. Its decoder is measured on text, and its encoder by its own output."""

    text: DataSource
    pictures: Samples

    def calibration(self, bits: int) -> Data:
        return self._with(self.text.calibration(bits), self.pictures.calibration(bits), None)

    @cached_property
    def held_out(self) -> Data:
        return self._with(self.text.held_out, self.pictures.held_out, 1)

    def trial(self, most_work: float) -> Sequence[Run]:
        return [*self.text.trial(most_work / 2), *(run[:1] for run in self.pictures.trial(most_work / 2))]

    def _with(self, text: Data, pictures: Data, calls: int | None) -> Data:
        runs = [*text.runs, *(run[:calls] for run in pictures.runs)]
        return Data(runs, f"{text.description}, and {pictures.description}", text.chats)
