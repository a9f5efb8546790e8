#!/usr/bin/env python3
"""Measure mil-lower beside its peers, in one run on one machine.

Needs: pip install onnx2coreml==1.1.0 torch==2.13.0 transformers onnxscript gguf; pip install --no-deps foolbox==3.3.4
Compression also needs llama.cpp's commands, which conda-forge has.
"""

from __future__ import annotations

import argparse
import compileall
import importlib
import json
import sys
from pathlib import Path
from typing import Any

SUITES = ("conversion", "scaling", "fft", "decoding", "sampling", "tracing", "streaming", "compression", "calibration")


def table(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return "" if value is None else f"{value:,}" if type(value) is int else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key)) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _compile_bytecode() -> None:
    """pip did this for the peers. A checkout has no bytecode if Python is told not to write any."""
    for name in ("mil_lower", "mil_lower.graph", "mil_lower.converters"):
        compileall.compile_dir(importlib.import_module(name).__path__[0], quiet=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
    parser.epilog = "Compression takes about an hour. To choose some of its rows: compression:135M,int4,max-size"
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    arguments = parser.parse_args()
    if unknown := {suite.partition(":")[0] for suite in arguments.suites} - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}: choose from {', '.join(SUITES)}")
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    _compile_bytecode()
    results = {}
    for suite in arguments.suites or SUITES:
        name, *words = suite.replace(":", ",").split(",")
        if words and name != "compression":
            parser.error(f"the suite {name} has no rows to choose")
        results[suite] = importlib.import_module(f"scripts.benchmarks.{name}").run(*words)
        if not arguments.json:
            print(f"\n## {suite}\n\n{table(results[suite])}", flush=True)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
