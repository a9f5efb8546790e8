#!/usr/bin/env python3
"""Write docs/architectures.md by converting a small random checkpoint of each of transformers' causal models.

Name some model types to measure only those rows again. It needs the torch extra, and a system that can fork.
"""

from __future__ import annotations

import multiprocessing
import re
import signal
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "architectures.md"
LEAST_DB, MOST_SECONDS = 30, 300
_HEAD = """# Architectures

<!-- Written by scripts/write_architectures_page.py. -->

This page lists every `model_type` that transformers {version} has a causal language model for. **{agree} of {tried}
convert and agree with transformers.** Another {untried} were not tried, because the script could not make a small model
of that type. [Language models](language-models.md) tells how to convert one.

`scripts/write_architectures_page.py` makes a random checkpoint of each type, 64 wide and with a layer of each kind. It
converts that at the default precision, with a context of 128. In the simulator it fills the cache with 75 tokens and
decodes 6 more. The package agrees if their logits are within {least} dB of those that transformers gives for the whole
sequence in fp32. Where two experts nearly tie, fp16 may choose the other, and a random model then differs.
A real checkpoint may use settings that the small one lacks, so run `verify` on yours. A multimodal type, such as
`gemma3`, needs `--task text-generation`, and its row is for its text model alone.

| `model_type` | result | dB | notes |
|---|---|---|---|
"""


def measure(model_type: str) -> tuple[str, str, str]:
    """The cells of its row."""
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


def measure_in_time(model_type: str) -> tuple[str, str, str]:
    signal.alarm(MOST_SECONDS)  # It ends this process.
    return measure(model_type)


def main(model_types: list[str]) -> None:
    sys.path[0] = str(ROOT)
    warnings.simplefilter("ignore")
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    measure("gpt2")  # Each process that is forked then has all the libraries loaded.
    stored = re.findall(
        r"^\| `([^`]+)` \| ([^|]*) \| ([^|]*) \| ([^|]*) \|$", PAGE.read_text() if model_types else "", re.M
    )
    rows = {name: tuple(cells) for name, *cells in stored if name in CLASSES}
    for name in model_types or CLASSES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                rows[name] = process.submit(measure_in_time, name).result()
            except Exception as error:
                rows[name] = "fails", "", f"`{error!r:.140}`"
        print(name, *rows[name], flush=True)
        results = [cells[0] for cells in rows.values()]
        counts = {"agree": results.count("agrees"), "untried": results.count("not tried")}
        head = _HEAD.format(
            version=transformers.__version__, least=LEAST_DB, tried=len(rows) - counts["untried"], **counts
        )
        PAGE.write_text(head + "".join(f"| `{name}` | {' | '.join(rows[name])} |\n" for name in sorted(rows)))


if __name__ == "__main__":
    main(sys.argv[1:])
