"""Converting real models: whole-process time and peak memory, beside onnx2coreml."""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.benchmarks import models
from scripts.benchmarks.measure import measure

RUNS = 3
_FP16, _DEFAULT, _BEST_PEER = "mil-lower, fp16", "mil-lower, default", "onnx2coreml, PyTorch hidden"
_PEER = "from onnx2coreml._cli import main; raise SystemExit(main())"
# coremltools imports these whenever they are installed. Hiding them shows the peer at its best.
_HIDE = "import sys; sys.modules.update(torch=None, transformers=None); "


def run() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        sources = {"ResNet-50": models.resnet50(), "MiniLM": _pinned_minilm(Path(folder)), "SmolLM2": models.smollm2()}
        return [row for name, path in sources.items() for row in _compare(name, path)]


def _pinned_minilm(folder: Path) -> Path:
    """onnx2coreml has no flag for dims, so both tools get a file that is fixed at 128 tokens."""
    import onnx

    model = onnx.load(models.minilm())
    for value in (*model.graph.input, *model.graph.output):
        for size, fixed in zip(value.type.tensor_type.shape.dim, (1, 128), strict=False):
            size.dim_value = fixed
    del model.graph.value_info[:]
    onnx.save(model, folder / "minilm.onnx")
    return folder / "minilm.onnx"


def _compare(name: str, path: Path) -> list[dict[str, Any]]:
    tools = {
        _FP16: (["-m", "mil_lower"], "fp16"),
        _DEFAULT: (["-m", "mil_lower"], "auto"),
        _BEST_PEER: (["-c", _HIDE + _PEER], "fp16"),
    }
    samples: dict[str, list[tuple[float, int]]] = {tool: [] for tool in tools}
    for _ in range(RUNS):
        for tool, (start, precision) in tools.items():  # In turn, so that a change in load hits all alike.
            with tempfile.TemporaryDirectory() as folder:
                flags = ["-o", f"{folder}/m.mlpackage", "--precision", precision]
                samples[tool].append(measure([sys.executable, *start, "convert", path, *flags]))
    medians = {
        tool: [statistics.median(column) for column in zip(*runs, strict=True)] for tool, runs in samples.items()
    }
    seconds, peak = medians[_BEST_PEER]
    return [
        {"model": name, "tool": tool, "seconds": time, "peak MB": memory / 1e6}
        | ({} if tool == _BEST_PEER else {"speed-up": seconds / time, "share of memory": memory / peak})
        for tool, (time, memory) in medians.items()
    ]
