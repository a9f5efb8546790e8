"""The token loop's own time in Swift, beside transformers' choice of a token from the same logits."""

from __future__ import annotations

import json
import statistics
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.converters.checkpoint.facts import decoder_functions
from mil_lower.generation.sampling import Sampling
from mil_lower.swift_package.writing import LIBRARY
from mil_lower.workflow.stages import Generate

_VOCABULARY, _TOKENS = 150_000, 200
_LOGITS = np.random.default_rng(0).normal(0, 3, _VOCABULARY).astype(np.float32)
_SETTINGS = {
    "greedy": Sampling(temperature=0),
    "top-p 0.9, top-k 50": Sampling(top_p=0.9),
    "top-p 0.9 of the whole vocabulary": Sampling(top_p=0.9, top_k=0),
}


def run() -> list[dict[str, Any]]:
    rows = zip(_SETTINGS, _swift(), map(_transformers, _SETTINGS.values()), strict=True)
    return [
        {"sampling": name, "Swift, ms": ours * 1e3, "transformers, ms": theirs * 1e3, "ratio": ours / theirs}
        for name, ours, theirs in rows
    ]


def _swift() -> list[float]:
    stage = Generate(decoder_functions(_TOKENS, 8), _TOKENS, _VOCABULARY)
    one = {"least": 1, "most": 1, "listed": []}
    inputs = [
        {"name": name, "feature": name, "scalar": "int32", "shape": [one] * rank}
        for name, rank in (("input_ids", 2), ("position", 1))
    ]
    settings = [asdict(sampling) | {"repetition_penalty": 1} for sampling in _SETTINGS.values()]
    model = {
        "functions": {reader.name: {"inputs": inputs, "outputs": {}} for reader in stage.functions},
        "generate": asdict(stage),
        "recommended": settings[0],
    }
    model |= {"is_multifunction": True, "compute_units": "ALL", "parts": [], "calls": []}
    model |= {"memories": {}, "chat_end_tokens": []}
    given = json.dumps({"model": model, "settings": settings, "logits": _LOGITS.tolist()})
    with tempfile.TemporaryDirectory() as folder:
        sources, program = [*LIBRARY.rglob("*.swift"), Path(__file__).with_suffix(".swift")], Path(folder) / "loop"
        subprocess.run(["swiftc", "-O", "-wmo", "-swift-version", "6", *sources, "-o", program], check=True)
        return list(map(float, subprocess.check_output([program], input=given, text=True).split()))


def _transformers(sampling: Sampling) -> float:
    import torch
    import transformers

    steps: list[Any] = [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    warp = transformers.LogitsProcessorList([*steps, transformers.TopPLogitsWarper(sampling.top_p)])
    logits, times = torch.from_numpy(_LOGITS)[None], []
    for _ in range(_TOKENS):
        start = time.perf_counter()
        scores = logits.clone()
        (warp(None, scores).softmax(-1).multinomial(1) if sampling.temperature else scores.argmax(-1)).item()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
