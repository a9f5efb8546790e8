"""The inputs on which a package is judged: the user's samples, variations on them, and generated ones.

The generated probes are the same with samples and without. Those that a verdict cannot do without are always run. The
others come in order of importance, until their work passes a budget.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.reference import Step, digest_of
from mil_lower.converters.source import Source
from mil_lower.graph import dims
from mil_lower.progress import meter
from mil_lower.samples.generating import Style
from mil_lower.samples.sizes import MOST_WORK, Load, Sizes, load_of
from mil_lower.samples.spool import Spool

STATE_STEPS = 3  # Calls in a row of a model with state.
BUDGET = 1.5e11  # Multiply-accumulates, for the probes that can be done without.
MOST_HELD, _MOST_TOGETHER = 2**24, 12  # Elements in the largest tensors of the probes that run side by side.
_MEASURED_CALLS = 256  # Of a run. The rest are taken to be like them.


@dataclass(frozen=True, eq=False)
class Probe:
    """A run of calls from zeroed state."""

    label: str
    steps: Sequence[Step]
    demand: Demand
    sizes: Mapping[str, int]  # Of the flexible dims.
    load: Load
    magnitude: float | None = None  # The largest in its inputs, if they are signals that can be louder or quieter.
    given: bool = False  # One of the user's samples, as it is.
    is_yours: bool = False  # One of them, or made from one.
    stretch: int = 1  # How many calls in a row are judged as one case.
    skips: bool = False  # It leaves out the middle of a context, which only the source's graphs can follow.
    repeats: bool = False  # It gives another probe's inputs to other functions.
    is_chat: bool = False  # Chats must meet the goal by themselves (rule N31).


def batches(probes: Iterable[Probe]) -> Iterator[list[Probe]]:
    """Groups that are small enough to run side by side, so that each weight is read once for all of a group."""
    batch: list[Probe] = []
    for probe in probes:
        if batch and (len(batch) == _MOST_TOGETHER or sum(p.load.largest for p in (*batch, probe)) > MOST_HELD):
            yield batch
            batch = []
        batch.append(probe)
    if batch:
        yield batch


def side_by_side(runs: Sequence[Sequence[Step]], what: str) -> Iterator[dict[int, Step]]:
    """By run, steps of one function to take together. Short runs wait for long ones, so that weights are read less."""
    done = [0] * len(runs)
    due = {number: steps[0] for number, steps in enumerate(runs) if len(steps)}
    with meter(sum(map(len, runs)), what, None) as advance:
        while due:
            longest = max(due, key=lambda number: len(runs[number]) - done[number])
            taken = {number: step for number, step in due.items() if step.function == due[longest].function}
            yield taken
            advance(len(taken))
            for number in taken:
                done[number] += 1
                if done[number] < len(runs[number]):
                    due[number] = runs[number][done[number]]
                else:
                    del due[number]


class Draft(NamedTuple):
    label: str
    steps: Iterable[Step]  # Not made unless the probe is taken.
    demand: Demand
    work: float = 0  # Against the budget. With none, the probe is always taken.
    stretch: int = 1
    skips: bool = False
    repeats: bool = False
    is_chat: bool = False


class Prober(ABC):
    """Takes probes within the budget. A subclass drafts those that suit one kind of model."""

    def __init__(self, source: Source, signals: Sequence[str] = ()) -> None:
        """`signals` names the inputs that can be louder or quieter."""
        self._source, self._signals, self._spool = source, signals, Spool()
        self._loads: dict[tuple[object, ...], Load] = {}

    def probes(self, samples: Sequence[Sequence[Step]] = (), more: int = 0) -> list[Probe]:
        """`samples` holds the calls for each of the user's samples. `more` asks for further ordinary inputs."""
        drafts = [Draft(steps[0].label, steps, Demand.FULL) for steps in samples]
        alone = [self._probe(draft, steps) for draft, steps in zip(drafts, samples, strict=True)]
        whole = (
            p if (new := self._completed(d)) is d else self._probe(new) for d, p in zip(drafts, alone, strict=True)
        )
        given = [replace(probe, given=True, is_yours=True) for probe in whole]
        varied = [replace(probe, is_yours=True) for probe in self._taken(self._variations(alone))] if given else []
        return [*given, *varied, *self._taken(self._generated(more))]

    def excerpts(self, start: float, end: float, count: int) -> list[Probe]:
        """Ordinary inputs with only that share of the photo, the speech and the text, or else their own noise."""
        drafts = list(map(self._completed, self._excerpts(start, end, count)))
        affordable = sum(work <= MOST_WORK for work in itertools.accumulate(draft.work for draft in drafts))
        return [self._probe(draft) for draft in drafts[: max(affordable, 1)]]

    def positive(self, sizes: Iterable[Mapping[str, int]]) -> list[Probe]:
        """For sizes at which the other probes were outside the model's domain."""
        return []

    def louder_probes(self) -> Iterator[Probe]:
        """More to try for an output that the usual probes left empty or all zeros."""
        return iter(())

    def _variations(self, given: Sequence[Probe]) -> Iterator[Draft]:
        return iter(())

    def _completed(self, draft: Draft) -> Draft:
        """With any calls that follow from its own."""
        return draft

    @abstractmethod
    def _generated(self, more: int) -> Iterator[Draft]: ...

    @abstractmethod
    def _excerpt(self, style: Style, seed: int) -> Draft: ...

    def _excerpts(self, start: float, end: float, count: int) -> Iterator[Draft]:
        for number in range(count):
            first = start + (end - start) * number / (2 * count)
            style = Style(padding=0, mirrors=bool(number % 2), excerpt=(first, first + (end - start) / 2))
            yield self._excerpt(style, seed=round(start * 1000) + number + 1)

    def _taken(self, drafts: Iterable[Draft]) -> list[Probe]:
        found: dict[tuple[int, bytes], Probe] = {}
        spent = 0.0
        for draft in map(self._completed, drafts):
            if spent + draft.work <= BUDGET:
                probe = self._probe(draft)
                key = len(probe.steps), digest_of(probe.steps[:STATE_STEPS])
                spent += draft.work * (found.setdefault(key, probe) is probe)
        return list(found.values())

    def _probe(self, draft: Draft, held: Sequence[Step] | None = None) -> Probe:
        steps = self._spool.hold(draft.steps) if held is None else held
        loads, peaks = [], []
        for step in steps[:_MEASURED_CALLS]:
            loads.append(self._load(step.function, self._sizes_of(step)))
            arrays = [np.abs(step.inputs[name]) for name in self._signals if name in step.inputs]
            peaks += [float(array.max(initial=0, where=np.isfinite(array))) for array in arrays]
        load = Load(sum(one.work for one in loads) * len(steps) / len(loads), max(one.largest for one in loads))
        sizes = {symbol.name: size for symbol, size in self._sizes_of(steps[0]).items()}
        magnitude = max(peaks, default=None)
        probe = Probe(draft.label, steps, draft.demand, sizes, load, magnitude)
        return replace(probe, stretch=draft.stretch, skips=draft.skips, repeats=draft.repeats, is_chat=draft.is_chat)

    def _sizes_of(self, step: Step) -> Sizes:
        inputs = self._source.functions[step.function].inputs
        return {s: n for name, v in inputs.items() for s, n in dims.solve(v.shape, step.inputs[name].shape).items()}

    def _load(self, function: str, sizes: Sizes) -> Load:
        if (key := (function, frozenset(sizes.items()))) not in self._loads:
            self._loads[key] = load_of(self._source.functions[function], sizes)
        return self._loads[key]
