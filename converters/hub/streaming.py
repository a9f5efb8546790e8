"""A transformers model whose weights stay in the checkpoint's files.

transformers' own loader runs on `Streamed` tensors, so it renames, merges and ties them as it always does.
"""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any

import torch
from safetensors.torch import _TYPES as DTYPES

from mil_lower.converters.checkpoint.facts import quantized
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.tensors import Entry, read_entries
from mil_lower.converters.hub.loading import LOADING, blaming, gaps_after_tuning, refuse_gaps
from mil_lower.converters.torch_import.streamed import Streamed
from mil_lower.graph.weights import SMALL

_FLOATS = ("BF16", "F16", "F32", "F64")
_CODES = re.compile(r"(weight|blocks|packed)$")  # How quantizers name the tensors that stand for weights.


def stream_model(files: Files, config: Any, model_class: Any, purpose: str) -> tuple[Any, list[str]]:
    """The model in float32, and the names of the tensors that it has no place for."""
    tensors = {name: _tensor(name, entry) for name, entry in read_entries(files).items()}
    with blaming("transformers cannot load it"):
        model, report = model_class.from_pretrained(None, config=config, state_dict=tensors, **LOADING)
    mismatched, missing = gaps_after_tuning(model, files, report)
    # An encoder's pooler is often left out, as no decoder reads it. If one does, NaN makes the check of its trace fail.
    for name in (poolers := [name for name in missing if ".pooler." in name]):
        model.get_parameter(name).data.fill_(math.nan)
    refuse_gaps(mismatched, set(missing).difference(poolers), purpose)
    return model.eval().requires_grad_(False), sorted(report["unexpected_keys"])


def _tensor(name: str, entry: Entry) -> torch.Tensor:
    if entry.dtype not in _FLOATS and (entry.dtype not in DTYPES or entry.dtype[0] == "F" or _CODES.search(name)):
        raise quantized(f"tensor '{name}' is {entry.dtype}")
    if math.prod(entry.shape) <= SMALL:
        return _read(entry)
    blank = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")
    tensor = Streamed.like(blank, entry, partial(_read, entry))
    tensor.load_range = partial(_read_range, entry)
    return tensor


def _read_range(entry: Entry, start: int, stop: int) -> torch.Tensor:
    size = DTYPES[entry.dtype].itemsize
    return _read(
        entry._replace(offset=entry.offset + start * size, length=(stop - start) * size, shape=(stop - start,))
    )


def _read(entry: Entry) -> torch.Tensor:
    if not entry.length:
        return torch.empty(entry.shape, dtype=DTYPES[entry.dtype])
    return torch.from_numpy(entry.file.read(entry.offset, entry.length)).view(DTYPES[entry.dtype]).view(entry.shape)
