"""SmolLM2 in each format of weights, ours and llama.cpp's: what converting takes, and what the weights lose.

Words after a colon choose rows: `compression:135M,palette4`.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from mil_lower.compression.text import Text
from mil_lower.conversion.members import read_members
from mil_lower.conversion.options import Options
from mil_lower.samples import recordings
from mil_lower.samples.chats import chat_tokens
from mil_lower.workflow.stages import IDS
from scripts.benchmarks.measure import measure_with_cpu

ROWS = {
    "1.7B": ["default", "palette6", "palette4", "Q6_K", "Q4_K_M"],
    "135M": ["default", "int8", "palette6", "max-size", "int4", "palette4"],
}
BUDGET, CONTEXT = "95MB", 1024
Row = dict[str, Any]


def run(*words: str) -> list[Row]:
    formats = list(dict.fromkeys(name for names in ROWS.values() for name in names))
    if unknown := set(words) - {*ROWS, *formats}:
        sys.exit(f"there is no row {unknown.pop()}: choose from {', '.join([*ROWS, *formats])}")
    sizes, chosen = ([word for word in choices if word in words] or choices for choices in (list(ROWS), formats))
    rows = []
    for size in sizes:
        for row in _rows(f"HuggingFaceTB/SmolLM2-{size}-Instruct", [name for name in ROWS[size] if name in chosen]):
            rows.append({"SmolLM2": size, **row})
            print(rows[-1], file=sys.stderr, flush=True)  # Each takes minutes.
    return rows


def _rows(model: str, names: list[str]) -> Iterator[Row]:
    checkpoint = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))
    yield from (_ours(checkpoint, name) for name in names if name.islower())
    if theirs := [name for name in names if not name.islower()]:
        yield from _theirs(checkpoint, theirs)


def _row(name: str, cpu: float, peak: int, size: int, text: float | None = None, chats: float | None = None) -> Row:
    cost = {"CPU seconds": cpu, "peak MB": peak / 1e6, "size MB": size / 1e6}
    return {"format": name, **cost, "KL on text": text, "KL on chats": chats}


def _ours(checkpoint: Path, name: str) -> Row:
    flags = ["--max-size", BUDGET] if name == "max-size" else [] if name == "default" else ["--weights", name]
    with tempfile.TemporaryDirectory() as folder:
        convert = [sys.executable, "-m", "mil_lower", "convert", checkpoint, "-o", f"{folder}/smol.mlpackage", "--json"]
        output, context = Path(folder) / "summary.json", ["--context", str(CONTEXT)] if flags else []
        _, peak, cpu = measure_with_cpu([*convert, *flags, *context], timeout=3600, output=output)
        summary = json.loads(output.read_text())
    record = summary.get("compression")
    losses = [record["outputs"][0]["kl"], record["chats"][0]["kl"]] if record else []
    return _row(" ".join(flags) or name, cpu, peak, summary["size"], *losses)


def _theirs(checkpoint: Path, names: list[str]) -> Iterator[Row]:
    """Calibrated on our text and chats. As ours are, the weights are measured in fp32 on the held-out ones."""
    import torch
    import transformers

    from scripts.benchmarks.llama_cpp import LlamaCpp

    (member,) = read_members(checkpoint, Options.of(context=CONTEXT), None, None)
    source, workflow = member.source, member.record.workflow
    assert workflow.generate
    held_out = Text(source, workflow, workflow.generate, member.graphs, (), 0).held_out
    ids = torch.from_numpy(np.concatenate([feed.inputs[IDS].array[:, 0] for feed in held_out.runs[0]], 1)).long()
    chats = transformers.AutoTokenizer.from_pretrained(checkpoint).decode(chat_tokens(source, "calibrated"))
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).requires_grad_(False)
    want = model(ids).logits.log_softmax(-1)
    with tempfile.TemporaryDirectory() as folder:
        peer = LlamaCpp(checkpoint, chats + recordings.read("calibration.txt"), Path(folder))
        for name in names:
            path, cost = peer.quantize(name)
            peer.load_into(model, path)
            kl = (want.exp() * (want - model(ids).logits.log_softmax(-1))).sum(-1)
            losses = (float(part.mean()) for part in (kl[: -held_out.chats], kl[-held_out.chats :]))
            yield _row(f"llama.cpp {name}", *cost, path.stat().st_size, *losses)
