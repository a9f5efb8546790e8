"""The interpreter on the graph's evaluator: the calls for rows of tokens, and text that a model writes itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.compression.running.batches import Batch, array_of, can_batch
from mil_lower.compression.running.sessions import Feed, Run, Session, load_widened
from mil_lower.converters.recording import Recorder, input_types
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.graph.weights import Weight
from mil_lower.progress import progress
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.interpreter import Interpreter
from mil_lower.workflow.rules import TokenRules
from mil_lower.workflow.sight import POSITIONS
from mil_lower.workflow.stages import IDS, LOGITS, POSITION
from mil_lower.workflow.windows import opening

_KEPT_WEIGHTS = 2**30  # Bytes that stay in memory from token to token. The others are read again for each.
_CACHE_BYTES = 2**30  # For the sequences that are written at once.
_LONGEST_ANSWER = 64


def reads_only_tokens(workflow: Workflow, graphs: Mapping[str, Graph]) -> bool:
    """Whether `scoring_calls` and `sample_text` can run the model on many rows at once."""
    readers = [one.name for one in getattr(workflow.generate, "functions", ()) if not one.looks]
    return not workflow.calls and all(can_batch(graphs[name], [POSITION, POSITIONS]) for name in readers)


def scoring_calls(workflow: Workflow, graphs: Mapping[str, Graph], rows: Array) -> Run:
    """The calls that predict all but the first of [sequences, tokens]."""
    run = []
    for steps in zip(*(Recorder(workflow, graphs, "").chunks(row.tolist()) for row in rows), strict=True):
        first, ids = steps[0], np.stack([step.inputs[IDS] for step in steps])
        following = rows[:, first.inputs[POSITION].item() + 1 :][:, : ids.shape[-1]]
        run.append(Feed(first.function, {**first.inputs, IDS: Batch(ids) if len(ids) > 1 else ids[0]}, {}, following))
    return run


def sample_text(
    workflow: Workflow, graphs: Mapping[str, Graph], prompts: Sequence[Array], length: int, seed: int
) -> Array:
    """[prompts, length]: each prompt, and then tokens that are drawn from the model's own distribution."""
    rows = np.stack([np.resize(prompt, length) for prompt in prompts]).astype(np.int32)
    known = np.array([len(prompt) for prompt in prompts])
    rng, kept = np.random.default_rng(seed), _KeptWeights()
    open_rows = np.flatnonzero(known < length)
    # In fp32, before and after a call. Only the filled slots count.
    held = sum(math.prod(m.shape) * (length / m.shape[2] if m.appends else 1) for m in workflow.memories.values())
    parts = math.ceil(len(open_rows) * 8 * held / _CACHE_BYTES)
    for part in np.array_split(open_rows, min(parts, len(open_rows))) if parts else ():
        engine = _ManyRows(Session(graphs, kept.load), rows[part], known[part], rng)
        interpreter = Interpreter(workflow, input_types(graphs), engine)
        written = interpreter.tokens(engine.rows[0, :1].tolist(), engine.choose, length - 1, [], TokenRules())
        for _ in zip(progress(range(length - 1), "Sampling text", "token"), written, strict=True):
            pass
        rows[part] = engine.rows
    return rows


class _ManyRows:
    """An engine that makes each call for all rows at once. The interpreter follows the first."""

    def __init__(self, session: Session, rows: Array, known: Array, rng: np.random.Generator) -> None:
        self.rows, self._session, self._known, self._rng = rows, session, known, rng

    def __call__(self, function: str, inputs: dict[str, Any]) -> dict[str, Array]:
        ids = Batch(self.rows[:, None, inputs[POSITION]])
        self._logits = array_of(self._session.run(Feed(function, inputs | {IDS: ids}))[LOGITS])
        return {LOGITS: self._logits[0]}

    def choose(self, scores: Array, ids: Sequence[int]) -> int:
        drawn = _draw(self._logits.reshape(len(self.rows), -1), self._rng)
        self.rows[:, len(ids)] = np.where(self._known > len(ids), self.rows[:, len(ids)], drawn)
        return int(self.rows[0, len(ids)])


def with_sampled_answers(workflow: Workflow, graphs: Mapping[str, Graph], runs: Iterable[Run]) -> Iterator[Run]:
    """Each run with the model's own answer to its source. Text that does not fit the source would tell little."""
    rng, kept, count = np.random.default_rng(0), _KeptWeights(), len(workflow.calls)
    for run in runs:
        session = Session(graphs, kept.load)
        interpreter = Interpreter(workflow, input_types(graphs), lambda *call, on=session: on.run(Feed(*call)))
        for feed in run[:count]:
            session.run(feed, for_state=True)
        stage = interpreter.stage
        prompt = run[count].inputs[IDS][0, : len(opening(workflow, next(iter(stage.languages), None)))].tolist()
        most = (min(stage.context, _LONGEST_ANSWER) // stage.chunk or 1) * stage.chunk + 1 - len(prompt)
        answer = interpreter.tokens(prompt, lambda scores, ids: int(_draw(scores[None], rng)[0]), most)
        yield [*run[:count], *scoring_calls(workflow, graphs, np.array([[*prompt, *answer]]))]


def _draw(logits: Array, rng: np.random.Generator) -> Array:
    with np.errstate(invalid="ignore"):
        totals = np.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1)
        drawn: Array = (totals < rng.random((len(totals), 1), FLOAT32) * totals[:, -1:]).sum(-1)
    return drawn


class _KeptWeights:
    def __init__(self) -> None:
        self._arrays: dict[Weight, Array] = {}
        self._room = _KEPT_WEIGHTS

    def load(self, weight: Weight) -> Array:
        if (array := self._arrays.get(weight)) is None:
            array = load_widened(weight)
            if isinstance(array, np.ndarray) and array.nbytes <= self._room:
                self._arrays[weight], self._room = array, self._room - array.nbytes
        return array
