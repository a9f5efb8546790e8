"""transformers as the reference for a model that generates. It reads each whole sequence anew, without our cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from mil_lower.converters.hub.caching.forward import Showing
from mil_lower.converters.hub.loading import blaming, quietly
from mil_lower.converters.recording import DECODED_TOKENS, trial_steps
from mil_lower.converters.reference import GraphReference, Step, Watch, digest_of
from mil_lower.converters.torch_import.eval_mode import evaluating
from mil_lower.converters.torch_import.tensors import array_of
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import IDS, LOGITS, PADDING, POSITION

_FAILS = "transformers cannot run it"
LARGEST_ERROR = 0.02  # Relative.


@dataclass
class TransformersReference:
    model: Any
    functions: Mapping[str, Graph]
    score: Callable[..., Any]  # The logits for a list of ids, given what `encode` returned as keywords.
    encode: Callable[[Mapping[str, Array]], Mapping[str, Any]] = lambda inputs: {}
    see: Callable[[Mapping[str, Array]], dict[str, Array]] | None = None  # The encoder of a prompt's pictures.
    showing: Showing = lambda inputs, start: nullcontext()  # What then gives `score` the inputs beside the tokens.
    name: str = "transformers"
    notes: Sequence[str] = ()
    independent: bool = True
    _seen: dict[bytes, dict[str, Array]] = field(default_factory=dict)  # A probe is made from them, and then run.

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        if watch:  # Only the graphs have names for the tensors inside.
            for _ in GraphReference(self.functions).run(steps, names, watch):
                pass
        sequences: list[list[_Token]] = [[]]
        for number, inputs in enumerate(step.inputs for step in steps):
            ids = [token for token in inputs[IDS].ravel().tolist() if token != PADDING] if POSITION in inputs else []
            new = [_Token(token, (number, n) if len(inputs) > 2 else None) for n, token in enumerate(ids)]
            sequences.append(sequences[-1][: inputs[POSITION].item()] + new if new else [])
        source: Mapping[str, Any] = {}
        read, logits = list[_Token](), np.empty(0)
        for step, tokens in zip(steps, sequences[1:], strict=True):
            output, found = self.functions[step.function].outputs.get(LOGITS), {}
            if not tokens and self.see:
                with blaming(_FAILS), quietly():
                    key = digest_of([step])
                    found = self._seen[key] = self._seen.get(key) or self.see(step.inputs)
            elif not tokens:
                with blaming(_FAILS), evaluating(self.model), quietly():
                    source, read = self.encode(step.inputs), []
            elif output is not None and read[: len(tokens)] != tokens:
                read = max((other for other in sequences if other[: len(tokens)] == tokens), key=len)
                with blaming(_FAILS), evaluating(self.model), quietly(), self.showing(_beside(read, steps), 0):
                    logits = array_of(self.score([token.id for token in read], **source))
            if output is not None:
                rows = logits[:, step.inputs[POSITION].item() : len(tokens)]
                found = {LOGITS: np.pad(rows, [(0, b - a) for a, b in zip(rows.shape, output.shape, strict=True)])}
            yield found


class _Token(NamedTuple):
    id: int
    place: tuple[int, int] | None  # If its call has further inputs, the number of that step, and its own number there.


def _beside(tokens: Sequence[_Token], steps: Sequence[Step]) -> dict[str, torch.Tensor]:
    """Those further inputs, for a whole sequence. The tokens lie along axis 1. Those that had none get zeros."""
    found: dict[str, Array] = {}
    inputs = cache(lambda number: steps[number].inputs)
    for at, (number, own) in ((at, token.place) for at, token in enumerate(tokens) if token.place):
        for name, array in inputs(number).items():
            if name not in (IDS, POSITION):
                if name not in found:
                    found[name] = np.zeros((len(array), len(tokens), *array.shape[2:]), array.dtype)
                found[name][:, at] = array[:, own]
    return {name: torch.from_numpy(array) for name, array in found.items()}


def relative_errors(got: Array, want: Array) -> Array:
    """Of each row that both have, beside its spread."""
    got, want = got[: len(want)], want[: len(got)]
    spread = np.linalg.norm(want - want.mean(-1, keepdims=True), axis=-1)
    return np.asarray(np.nan_to_num(np.linalg.norm(got - want, axis=-1) / (spread + 1e-30), nan=np.inf))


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
                found = relative_errors(ours[LOGITS][0], theirs[LOGITS][0, :real])
                errors.setdefault(step.label if is_chunk else step.function, []).extend(found)
    error, label = max((float(np.median(found)), label) for label, found in errors.items())
    if error > LARGEST_ERROR:
        raise UnsupportedError(f"with a cache of fixed size, its logits are off by {error:.0%} in {label}")
