"""SmolLM2 in each format of weights: the time and memory that converting takes, and the loss that it reports.

Words after a colon choose rows: `compression:135M,palette4`.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from mil_lower.compression.schemes import SCHEMES
from mil_lower.package.reading import read_package
from mil_lower.summary import summarize
from scripts.benchmarks.measure import measure_with_cpu

BUDGETS = {"135M": "95MB", "360M": "250MB"}
CONTEXT = 1024


def run(*words: str) -> list[dict[str, Any]]:
    formats = [*SCHEMES, "max-size"]
    if unknown := set(words) - {*BUDGETS, *formats}:
        sys.exit(f"there is no row {unknown.pop()}: choose from {', '.join([*BUDGETS, *formats])}")
    sizes, names = ([word for word in choices if word in words] or choices for choices in (list(BUDGETS), formats))
    return [_row(size, name) for size in sizes for name in names]


def _row(size: str, name: str) -> dict[str, Any]:
    checkpoint = snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=["*.json", "*.safetensors"])
    flags = ["--weights", name] if name in SCHEMES else ["--max-size", BUDGETS[size]]
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder) / "smol.mlpackage"
        command = [sys.executable, "-m", "mil_lower", "convert", checkpoint, "--context", str(CONTEXT), *flags]
        seconds, peak, cpu = measure_with_cpu([*command, "--keep-failed", "-o", package], timeout=3600)
        summary = summarize(package, read_package(package).program)
    assert summary.compression
    (loss,) = summary.compression.outputs
    row = {"SmolLM2": size, "flags": " ".join(flags), "seconds": seconds, "CPU seconds": cpu, "peak MB": peak / 1e6}
    row |= {"package MB": summary.size / 1e6, "KL": loss.kl, "perplexity": loss.perplexity, "top-1": loss.top1}
    print(row, file=sys.stderr, flush=True)  # Each takes minutes.
    return row
