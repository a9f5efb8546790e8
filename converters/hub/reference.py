"""transformers as the reference for a model that generates. It reads each whole sequence anew, without our cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mil_lower.converters.hub.loading import blaming, quietly
from mil_lower.converters.recording import DECODED_TOKENS, trial_steps
from mil_lower.converters.reference import GraphReference, Step, Watch
from mil_lower.converters.torch_import.eval_mode import evaluating
from mil_lower.converters.torch_import.tensors import array_of
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import IDS, LOGITS, PADDING, POSITION

_LARGEST_ERROR = 0.02  # Relative.


@dataclass
class TransformersReference:
    model: Any
    functions: Mapping[str, Graph]
    score: Callable[..., Any]  # The logits for a list of ids, given what `encode` returned as keywords.
    encode: Callable[[Mapping[str, Array]], Mapping[str, Any]] = lambda inputs: {}
    name: str = "transformers"
    notes: Sequence[str] = ()
    independent: bool = True

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        if watch:  # Only the graphs have names for the tensors inside.
            for _ in GraphReference(self.functions).run(steps, names, watch):
                pass
        sequences: list[list[int]] = [[]]
        for inputs in (step.inputs for step in steps):
            new = [token for token in inputs[IDS].ravel().tolist() if token != PADDING] if POSITION in inputs else []
            sequences.append(sequences[-1][: inputs[POSITION].item()] + new if new else [])
        source: Mapping[str, Any] = {}
        read, logits = list[int](), np.empty(0)
        for step, ids in zip(steps, sequences[1:], strict=True):
            output = self.functions[step.function].outputs.get(LOGITS)
            with blaming("transformers cannot run it"), evaluating(self.model), quietly():
                if not ids:
                    source, read = self.encode(step.inputs), []
                elif output is not None and read[: len(ids)] != ids:
                    read = max((other for other in sequences if other[: len(ids)] == ids), key=len)
                    logits = array_of(self.score(read, **source))
            if output is None:
                yield {}
                continue
            rows = logits[:, step.inputs[POSITION].item() : len(ids)]
            yield {LOGITS: np.pad(rows, [(0, new - old) for old, new in zip(rows.shape, output.shape, strict=True)])}


def check_tracing(reference: TransformersReference, workflow: Workflow) -> None:
    """A model can be traced and still be wrong, say if it takes its newest keys to be in the last slots.

    Each call is judged by its middle token, and the decoded tokens together, since a near tie between experts may go
    either way.
    """
    stage, errors = workflow.generate, dict[str, list[float]]()
    assert stage is not None
    second = 7 * (stage.last_position(stage.functions[0]) >= stage.chunk)
    length = min((stage.chunk + second if stage.chunk > 1 else DECODED_TOKENS) + DECODED_TOKENS, stage.context)
    steps = trial_steps(workflow, reference.functions, length)  # A whole chunk, and one with padding.
    with np.errstate(all="ignore"):
        for step, ours, theirs in zip(
            steps, GraphReference(reference.functions).run(steps), reference.run(steps), strict=True
        ):
            if LOGITS in theirs:
                is_chunk = len(ours[LOGITS][0]) > 1
                real = max(length - DECODED_TOKENS, 1) - step.inputs[POSITION].item() if is_chunk else 1
                for got, want in zip(ours[LOGITS][0], theirs[LOGITS][0, :real], strict=False):
                    error = np.linalg.norm(got - want) / (np.linalg.norm(want - want.mean()) + 1e-30)
                    errors.setdefault(step.label if is_chunk else step.function, []).append(error)
    error, label = max((float(np.nan_to_num(np.median(found), nan=np.inf)), label) for label, found in errors.items())
    if error > _LARGEST_ERROR:
        raise UnsupportedError(f"with a cache of fixed size, its logits are off by {error:.0%} in {label}")
