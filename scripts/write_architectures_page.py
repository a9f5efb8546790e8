#!/usr/bin/env python3
"""Write docs/architectures.md by converting a small random checkpoint of each of transformers' causal models.

Name some model types to measure only those again. It needs the torch extra, and a system that can fork.
"""

from __future__ import annotations

import multiprocessing
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "architectures.md"
LEAST_DB, MOST_SECONDS = 30, 300
Result = tuple[str, str, str]
_HEAD = """# Architectures

<!-- Written by scripts/write_architectures_page.py. -->

These are the causal language models of transformers {version}. **{agree} of {tried} convert and agree with it.**
Another {untried} were not tried, because no small model of the type could be made. A multimodal type, such as
`gemma3`, needs `--task text-generation`, which [converts](convert.md#language-models) its text model alone.

`scripts/write_architectures_page.py` converts a random checkpoint of each type, 64 wide and with a layer of each kind,
at the default precision and a context of 128. The simulator reads 75 tokens and decodes 6 more. The package agrees if
its logits reach an SNR of {least} dB against transformers in fp32. Where two experts nearly tie, fp16 may choose the
other, and a random model then differs. A real checkpoint may use other settings, so run `verify` on yours.

| result | notes | `model_type` (dB) |
|---|---|---|
"""


def measure(model_type: str) -> Result:
    """Its result, its SNR and its notes."""
    import torch

    import mil_lower
    from mil_lower.package.reading import read_package
    from mil_lower.package.signatures import record_of
    from scripts.small_decoders import agreement, small_model

    with tempfile.TemporaryDirectory() as folder:
        try:
            model = small_model(model_type)
            model(torch.tensor([[3, 4, 5]]), use_cache=False)
            model.save_pretrained(folder)
        except Exception as error:
            print(f"{model_type}: {error!r:.300}", file=sys.stderr)
            return "not tried", "", ""
        try:
            mil_lower.convert(folder, package := Path(folder) / "m.mlpackage", context=128, task="text-generation")
        except mil_lower.Error as error:
            reason = str(error).removeprefix(f"{folder}: ").splitlines()[0].split("with a cache: ", 1)[-1]
            return "refused", "", f"`{reason[:140].replace('`', '').replace('|', '/')}{'…' * (len(reason) > 140)}`"
        decoder, decibels = record_of(read_package(package)).workflow.generate, agreement(model, package)
    notes = ["recurrent"] * decoder.recurrent + ["one token in each call"] * (decoder.chunk == 1)
    return "agrees" if decibels >= LEAST_DB else "differs", f"{decibels:.0f}", ", ".join(notes)


def measure_in_time(model_type: str) -> Result:
    signal.alarm(MOST_SECONDS)  # It ends this process.
    return measure(model_type)


def stored_results() -> dict[str, Result]:
    rows = re.findall(r"^\| ([^|]+) \| ([^|]*) \| (`[^|]+) \|$", PAGE.read_text(encoding="utf-8"), re.M)[1:]
    return {
        name: (result, decibels, notes)
        for result, notes, types in rows
        for name, decibels in re.findall(r"`([^`]+)`(?: \(([^)]+)\))?", types)
    }


def page(results: dict[str, Result], version: str) -> str:
    """Types with the same result and notes share a row."""
    rows: dict[tuple[str, str], list[str]] = {}
    for name, (result, decibels, notes) in sorted(results.items()):
        rows.setdefault((result, notes), []).append(f"`{name}` ({decibels})" if decibels else f"`{name}`")
    counts = Counter(result for result, _, _ in results.values())
    agree, untried = counts["agrees"], counts["not tried"]
    head = _HEAD.format(version=version, least=LEAST_DB, agree=agree, tried=len(results) - untried, untried=untried)
    return head + "".join(f"| {' | '.join(key)} | {', '.join(rows[key])} |\n" for key in sorted(rows))


def main(model_types: list[str]) -> None:
    sys.path[0] = str(ROOT)
    warnings.simplefilter("ignore")
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    measure("gpt2")  # Each process that is forked then has all the libraries loaded.
    results = {name: result for name, result in stored_results().items() if name in CLASSES} if model_types else {}
    for name in model_types or CLASSES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                results[name] = process.submit(measure_in_time, name).result()
            except Exception as error:
                results[name] = "fails", "", f"`{error!r:.140}`"
        print(name, *results[name], flush=True)
        PAGE.write_text(page(results, transformers.__version__), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
