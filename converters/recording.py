"""The calls that the interpreter makes on a sequence of tokens, as steps that any runtime can repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.converters.reference import Step
from mil_lower.graph.function import Graph
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.interpreter import Interpreter, Types
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.rows import longest
from mil_lower.workflow.stages import POSITION, Generate, Reader
from mil_lower.workflow.text import Text

DECODED_TOKENS = 3  # At the end of a sequence.
_SHORTEST_PROBE = 16


def input_types(graphs: Mapping[str, Graph]) -> Types:
    return {name: {key: value.type for key, value in graph.inputs.items()} for name, graph in graphs.items()}


def probe_length(stage: Generate) -> int:
    """Of a sequence that fills one chunk, and leaves a few tokens to decode."""
    return min(max(stage.chunk + DECODED_TOKENS, _SHORTEST_PROBE), stage.context)


class Recorder:
    """An engine that computes nothing. It starts with the calls for what is `given`, as `Interpreter.run` takes it."""

    def __init__(
        self, workflow: Workflow, graphs: Mapping[str, Graph], label: str, given: Mapping[str, Any] | None = None
    ) -> None:
        self._label, self._skips, self.steps = label, 0, list[Step]()
        self.interpreter = Interpreter(workflow, input_types(graphs), self._note)
        if given:
            self.interpreter.run(given)

    def sequence(self, ids: Sequence[int], fill: Reader | None = None, decodes: Sequence[Reader] = ()) -> list[Step]:
        """One function reads all but the last few tokens, and each of `decodes` one of those."""
        interpreter, (prefill, decode, *_) = self.interpreter, self.interpreter.stage.functions
        decodes = decodes or [decode] * DECODED_TOKENS
        interpreter.read(ids, filled := max(len(ids) - len(decodes), 1), fill or prefill)
        for end, function in zip(range(filled + 1, len(ids) + 1), decodes, strict=False):
            interpreter.read(ids, end, function)
        return self.steps

    def chunks(self, ids: Sequence[int]) -> list[Step]:
        """The calls that score all but the first token."""
        self.interpreter.read(ids, len(ids) - 1, self.interpreter.stage.functions[0])
        return self.steps

    def closing(self, ids: Sequence[int], skips: bool, decodes: Sequence[Reader] = ()) -> list[Step]:
        """A sequence that fills the context. With `skips`, only its first chunk and its last few are read."""
        interpreter, chunk = self.interpreter, self.interpreter.stage.chunk
        start = max(len(ids) - (len(decodes) or DECODED_TOKENS) - chunk, 0)
        if skips:
            interpreter.read(ids, chunk)
            interpreter.held, self._skips = list(ids[: start - chunk]), chunk
        interpreter.read(ids, start)
        return self.sequence(ids, decodes=decodes)

    def _note(self, function: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        where = f" at {inputs[POSITION].item()}" if POSITION in inputs else ""
        label = f"{self._label}, {function}{where}".removeprefix(", ")
        self.steps.append(Step(label, function, inputs, continues=bool(self.steps), skips_from=self._skips))
        self._skips = 0
        return {}


def trial_steps(workflow: Workflow, graphs: Mapping[str, Graph], tokens: int) -> list[Step]:
    """On random inputs, for a comparison of two forms of one model."""
    rng, stage, given = np.random.default_rng(0), workflow.generate, dict[str, Any]()
    assert stage is not None

    def ids(vocab_size: int, count: int) -> list[int]:
        return [int(token) for token in rng.integers(vocab_size // 16, vocab_size // 2 + 1, count)]

    for call in workflow.calls:
        for name, value in graphs[call.function].inputs.items():
            length = longest(value.type) - longest(value.type) // 2
            if isinstance(medium := workflow.inputs.get(name), Picture):
                given[name] = rng.uniform(-1, 1, value.shape).astype(value.dtype)
            elif isinstance(medium, Text | Audio):
                is_text = isinstance(medium, Text)
                given[name] = (
                    ids(getattr(medium, "vocab_size", 0), length) if is_text else rng.uniform(-0.1, 0.1, length)
                )
    sequence = [*stage.start[:1], *ids(stage.vocab_size, tokens)][: min(tokens, stage.context)]
    return Recorder(workflow, graphs, "", given).sequence(sequence)
