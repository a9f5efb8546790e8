"""transformers as the reference. It reads each whole sequence from position 0, so it shares nothing with our cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mil_lower.converters.decoder import PADDING, Decoder
from mil_lower.converters.hub.causal.caches import NotingCache
from mil_lower.converters.hub.causal.forward import logits_of
from mil_lower.converters.hub.loading import blaming, quietly
from mil_lower.converters.passed_cache import NEW_ROWS
from mil_lower.converters.reference import GraphReference, Step, Watch
from mil_lower.converters.torch_import.eval_mode import evaluating
from mil_lower.converters.torch_import.tensors import array_of
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT16, Array


class Reading(NamedTuple):
    """What a model gives and stores for a sequence."""

    ids: Sequence[int]
    logits: Array
    cache: NotingCache


def read(model: Any, ids: Sequence[int], context: int) -> Reading:
    """Tokens past the context are padding, and repeat its last position."""
    cache, others = NotingCache(model.config), {}
    if len(ids) > context:
        others = {"position_ids": torch.arange(len(ids)).clamp(max=context - 1)[None]}
    with blaming("transformers cannot run it"), evaluating(model), quietly():
        return Reading(ids, array_of(logits_of(model, cache, torch.tensor([ids]), **others)), cache)


@dataclass
class TransformersReference:
    model: Any
    decoder: Decoder
    functions: Mapping[str, Graph]
    centres: Mapping[int, Array]  # By layer, what the functions take from the keys that they store.
    name: str = "transformers"
    notes: Sequence[str] = ()
    independent: bool = True

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        if watch:  # Only the traced graph has names for the tensors inside.
            list(GraphReference(self.functions).run(steps, names, watch))
        sequences: list[list[int]] = [[]]
        for step in steps:
            new = [token for token in step.inputs["input_ids"].ravel().tolist() if token != PADDING]
            sequences.append(sequences[-1][: step.inputs["position"].item()] + new)
        reading = None
        for step, ids in zip(steps, sequences[1:], strict=True):
            if reading is None or reading.ids[: len(ids)] != ids:
                longest = max((other for other in sequences if other[: len(ids)] == ids), key=len)
                reading = read(self.model, longest, self.decoder.context)
            yield self._outputs(step, reading, len(ids))

    def _outputs(self, step: Step, reading: Reading, end: int) -> dict[str, Array]:
        position, outputs = step.inputs["position"], self.functions[step.function].outputs
        rows, tokens = slice(position.item(), end), step.inputs["input_ids"].size
        found = {"next_position": position + tokens}
        if "logits" in outputs:
            found["logits"] = _padded(reading.logits[:, rows], outputs["logits"].shape)
        for part, name in enumerate(NEW_ROWS.values()):
            if name in outputs:
                layers = [array_of(pair[part][0, :, rows]) for pair in reading.cache.rows]
                layers = [new - self.centres.get(at, 0) if part == 0 else new for at, new in enumerate(layers)]
                found[name] = np.stack([_padded(new, outputs[name].shape[1:]) for new in layers]).astype(FLOAT16)
        return {name: found[name] for name in outputs}


def _padded(array: Array, shape: Sequence[int]) -> Array:
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
