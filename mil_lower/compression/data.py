"""The inputs on which a model is calibrated, and the other ones on which its loss is measured."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mil_lower.compression.running.language import reads_only_tokens, sample_text, scoring_calls, with_sampled_answers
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
from mil_lower.samples import recordings
from mil_lower.samples.generating import Style, tokens
from mil_lower.samples.sizes import Load, load_of, work
from mil_lower.samples.token_probes import prober_for
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import Generate

_ROW, _ROWS_IN_A_RUN = 64, 16  # Tokens in a row that is calibrated on, and rows that run as one batch.
_FEWEST_TOKENS, _USUAL_TOKENS, _MOST_TOKENS = 512, 4096, 8192
_HELD_OUT_ROW, _HELD_OUT_TOKENS = 256, 1024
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


class DataSource(Protocol):
    @property
    def calibration(self) -> Data: ...

    @property
    def held_out(self) -> Data: ...

    def trial(self, most_work: float) -> Sequence[Run]:
        """The last of the calibration data, as much as that work allows, and never none."""


def data_source_for(model: Model, graphs: Mapping[str, Graph], widest: int) -> DataSource:
    """The data that suits the model. `widest` is the most inputs that any layer has."""
    source, workflow = model.source, model.workflow
    if workflow.generate and reads_only_tokens(workflow, graphs):
        return Text(workflow, workflow.generate, graphs, source.tokenizer, model.tokens, widest)
    return Samples(source, graphs, model.signatures, model.samples)


@dataclass
class Samples:
    """The user's samples, of which every fourth is held out. Generated inputs stand in for what is lacking."""

    source: Source
    graphs: Mapping[str, Graph]
    signatures: Mapping[str, Signature]
    given: Sequence[Sequence[Step]]

    @cached_property
    def calibration(self) -> Data:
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
        return self._within(self.calibration.runs[::-1], most_work)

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
class Text:
    """Data for a language model: the user's tokens, filled up with text that the model samples."""

    workflow: Workflow
    stage: Generate
    graphs: Mapping[str, Graph]
    tokenizer: Path | bytes | None
    prompts: Sequence[Array]
    widest: int

    @cached_property
    def calibration(self) -> Data:
        rows, given = self._rows
        runs = [
            scoring_calls(self.workflow, self.graphs, rows[at : at + _ROWS_IN_A_RUN])
            for at in range(0, len(rows), _ROWS_IN_A_RUN)
        ]
        own = rows[:, 1:].size - given
        parts = (given, "of your tokens"), (own, "tokens that the model sampled")
        return Data(runs, " and ".join(f"{count:,} {what}" for count, what in parts if count))

    @cached_property
    def held_out(self) -> Data:
        ids, what = self._held_out_text, "of your text"
        if not ids.size and self._passages:
            ids, what = np.array(self._passages.ids), "of built-in English text"
        length = min(_HELD_OUT_ROW, self.stage.context, ids.size - 1) + 1
        if length > len(self._prefix) + 1:
            rows = np.stack([row for row in self._cut(ids, length) if len(row) == length])
            rows = rows[: _HELD_OUT_TOKENS // (length - 1)]
        else:
            length, what = min(_ROW, self.stage.context) + 1, "that the model sampled"
            count = min(self._tokens, _HELD_OUT_TOKENS) // (length - 1)
            rows = sample_text(self.workflow, self.graphs, self._first_tokens(count, 1), length, 1)
        return Data([scoring_calls(self.workflow, self.graphs, rows)], f"{rows[:, 1:].size:,} tokens {what}")

    def trial(self, most_work: float) -> Sequence[Run]:
        rows, length = self._rows[0], min(_ROW, self.stage.context)
        count = int(most_work / (work(self.graphs[self.stage.functions[0].name], {}) * length / self.stage.chunk))
        return [scoring_calls(self.workflow, self.graphs, rows[-min(max(count, 1), _ROWS_IN_A_RUN) :, : length + 1])]

    @property
    def _tokens(self) -> int:
        """How many tokens to calibrate on. A layer should meet more vectors than it has inputs."""
        return min(max(min(8 * self.widest, _USUAL_TOKENS), self.widest * 3 // 2, _FEWEST_TOKENS), _MOST_TOKENS)

    @cached_property
    def _passages(self) -> Any:
        found = recordings.encoded(self.tokenizer, recordings.passages()) if self.tokenizer else None
        return found if found and max(found.ids) < self.stage.vocab_size else None

    @cached_property
    def _prefix(self) -> Array:
        """The tokens that the model expects at the start of any text."""
        if not (found := self._passages):
            return np.zeros(0, int)
        return np.array(found.ids[: min(int(np.argmin(found.special_tokens_mask)), self.stage.context // 2)], int)

    @cached_property
    def _held_out_text(self) -> Array:
        """The start of the user's first text, if that is long enough to spare it for measuring."""
        first = self.prompts[0] if self.prompts else np.zeros(0, int)
        return first[: _HELD_OUT_TOKENS + _ROW if len(first) > 2 * _HELD_OUT_TOKENS else 0]

    @cached_property
    def _rows(self) -> tuple[Array, int]:
        """The rows of tokens to calibrate on, and how many of their tokens are the user's."""
        length = min(_ROW, self.stage.context) + 1
        count = -(-self._tokens // (length - 1))
        texts = [ids if number else ids[len(self._held_out_text) :] for number, ids in enumerate(self.prompts)]
        given = [row for ids in texts for row in self._cut(ids, length)]
        given = [given[n * len(given) // count] for n in range(count)] if len(given) > count else given
        rows = sample_text(self.workflow, self.graphs, [*given, *self._first_tokens(count - len(given), 0)], length, 0)
        return rows, sum(min(len(row), length - 1) for row in given)

    def _cut(self, ids: Array, length: int) -> list[Array]:
        """Rows that each start as a text does. The last may be shorter."""
        opening = self._prefix
        ids = ids[len(opening) :] if np.array_equal(ids[: len(opening)], opening) else ids
        step = length - len(opening)
        return [np.concatenate([opening, ids[at : at + step]]) for at in range(0, len(ids), step)]

    def _first_tokens(self, count: int, seed: int) -> list[Array]:
        """A random common token to start each row. From one beginning a chat model would always say much the same."""
        firsts = tokens(Style(), count, self.stage.vocab_size, None, np.random.default_rng(seed))
        return [np.append(self._prefix, token) for token in firsts]
