#!/usr/bin/env python3
"""Write docs/architectures.md by converting a small random checkpoint of each type that transformers lists for a task.

Name some tasks, model types or pairs such as depth-estimation:dpt to measure only those again. It needs the torch
extra, torchvision for some image processors, and a system that can fork.
"""

from __future__ import annotations

import multiprocessing
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)

import mil_lower  # noqa: E402
from mil_lower.package.reading import read_package  # noqa: E402
from mil_lower.package.signatures import record_of  # noqa: E402
from scripts import small_decoders, small_pairs, small_pictures, small_vision_language  # noqa: E402

PAGE = ROOT / "docs" / "architectures.md"
MOST_SECONDS = 300
Result = tuple[str, str, str]  # The verdict, the figure and notes.
_HEAD = """# Architectures

<!-- Written by scripts/write_architectures_page.py. -->

For each task, these are the types that transformers {version} lists. `scripts/write_architectures_page.py` converts a
small random checkpoint of each at the default precision, and compares the simulator with transformers in fp32. A type
is not tried if no small model of it could be made. A real checkpoint may use other settings, so run `verify` on yours.
"""


def _picture_notes(summary: Any) -> list[str]:
    marks = {"frames a picture in a way": "resized in the nearest way", "several sizes": "one size"}
    return [note for mark, note in marks.items() if mark in str(summary)]


def _seeing_notes(summary: Any) -> list[str]:
    marks = {
        "The nearest": "resized in the nearest way",
        "pads each": "padded",
        "several pictures": "each picture alone",
    }
    return [note for mark, note in marks.items() if mark in " ".join(str(summary).split())]


def _decoder_notes(summary: Any) -> list[str]:
    decoder = record_of(read_package(summary.package)).workflow.generate
    return ["recurrent"] * decoder.recurrent + ["one token in each call"] * (decoder.chunk == 1)


class Table(NamedTuple):
    loaders: Sequence[str]  # transformers' classes that list the task's types.
    method: str  # For the page.
    # Of what `save` returns, and the package. None if it would say nothing. A text beside it limits what agrees.
    figure: Callable[[Any, Path], float | tuple[float, str] | None]
    least: float = 30  # For it to agree.
    unit: str = "dB"
    save: Callable[[Path, str, Sequence[str]], object] = small_pictures.save_small  # A folder, a type and the loaders.
    options: Mapping[str, Any] = {}  # For `convert`.
    notes: Callable[[Any], list[str]] = _picture_notes  # Of the summary.


TABLES = {
    "text-generation": Table(
        ["AutoModelForCausalLM"],
        "Each is 64 wide, with a layer of each kind and a context of 128. The simulator reads 75 tokens and decodes 6 "
        "more, and the figure is the SNR of their logits. Where two experts nearly tie, fp16 may choose the other, and "
        "a random model then differs. A multimodal type has `--task text-generation`, which "
        "[converts](convert.md#language-models) its text model alone.",
        small_decoders.agreement,
        save=small_decoders.save_small,
        options={"context": 128, "task": "text-generation"},
        notes=_decoder_notes,
    ),
    "image-text-to-text": Table(
        ["AutoModelForImageTextToText"],
        "Each has `--precision fp16` and a context of 512, and its processor's sizes are scaled down. The figure is "
        "the SNR of five tokens' logits in a chat with a wide and a tall photo, or after one photo if it has no chat "
        "template. If that falls short, each photo is tried alone, and then one that the package has resized for both. "
        "Small towers stand in for timm's.",
        small_vision_language.widest_agreement,
        save=small_vision_language.save_small,
        options={"context": 512, "precision": "fp16"},
        notes=_seeing_notes,
    ),
    "depth-estimation": Table(
        ["AutoModelForDepthEstimation"],
        "The figure is the SNR of a photo's depth about its mean.",
        small_pictures.depth_snr,
    ),
    "image-segmentation": Table(
        [f"AutoModelFor{kind}Segmentation" for kind in ("Semantic", "Universal", "Instance")],
        "The figure is the share of a photo's pixels that get the same label.",
        small_pictures.same_pixels,
        least=98,
        unit="%",
    ),
    "image-to-image": Table(
        ["AutoModelForImageToImage"],
        "The figure is the SNR about the mean, for a photo of two tiles.",
        small_pictures.picture_snr,
    ),
    "keypoint-detection": Table(
        ["AutoModelForPoseEstimation"],
        "The figure is the share of the keypoints in two boxes that are within a pixel.",
        small_pictures.same_points,
        least=90,
        unit="%",
    ),
    "zero-shot-image-classification": Table(
        ["AutoModelForZeroShotImageClassification"],
        "The figure is the SNR of six labels' log scores about their mean.",
        small_pairs.class_snr,
        save=small_pairs.save_matcher,
    ),
    "mask-generation": Table(
        ["AutoModelForMaskGeneration"],
        "The figure is the masks' intersection over union, for the worst of a tap, a box and both.",
        small_pairs.same_masks,
        least=98,
        unit="%",
        save=small_pairs.save_prompted,
    ),
}


def measure(task: str, model_type: str) -> Result:
    table = TABLES[task]
    with tempfile.TemporaryDirectory() as folder:
        try:
            saved = table.save(Path(folder), model_type, table.loaders)
        except Exception as error:
            print(f"{model_type}: {error!r:.300}", file=sys.stderr)
            return "not tried", "", ""
        try:
            summary = mil_lower.convert(folder, Path(folder) / "m.mlpackage", **table.options)
        except mil_lower.Error as error:
            print(f"{model_type}: {error}", file=sys.stderr)
            reason = str(error).removeprefix(f"{folder}: ").splitlines()[0]
            reason = re.split("with (?:a cache|its pictures): ", reason, maxsplit=1)[-1]
            return "refused", "", _quoted(reason)
        figure, notes = table.figure(saved, Path(summary.package)), table.notes(summary)
    if figure is None:
        return "not tried", "", "it converts, but a random model's answer is constant"
    figure, limit = figure if isinstance(figure, tuple) else (figure, "")
    return f"agrees {limit}".strip() if figure >= table.least else "differs", f"{figure:.0f}", ", ".join(notes)


def _quoted(reason: str) -> str:
    return f"`{reason[:140].replace('`', '').replace('|', '/')}{'…' * (len(reason) > 140)}`"


def measure_in_time(task: str, model_type: str) -> Result:
    signal.alarm(MOST_SECONDS)  # It ends this process.
    return measure(task, model_type)


def stored_results() -> dict[str, dict[str, Result]]:
    """By task, and then by type."""
    sections = re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", PAGE.read_text(encoding="utf-8"), re.M | re.S)
    return {
        task: {
            name: (result, figure, notes)
            for result, notes, types in re.findall(r"^\| ([^|]+) \| ([^|]*) \| (`[^|]+) \|$", text, re.M)[1:]
            for name, figure in re.findall(r"`([^`]+)`(?: \(([^)]+)\))?", types)
        }
        for task, text in sections
    }


def section(task: str, results: Mapping[str, Result]) -> str:
    """Types with the same result and notes share a row."""
    table, rows = TABLES[task], dict[tuple[str, str], list[str]]()
    for name, (result, figure, notes) in sorted(results.items()):
        rows.setdefault((result, notes), []).append(f"`{name}` ({figure})" if figure else f"`{name}`")
    counts = Counter(result for result, _, _ in results.values())
    least = f"{table.least:g} {table.unit}".replace(" %", "%")
    limited = sum(count for result, count in counts.items() if result.startswith("agrees "))
    more = f", and {limited} more within a limit" * bool(limited)
    return (
        f"\n## {task}\n\n**{counts['agrees']} of {len(results) - counts['not tried']} convert and agree{more}.** "
        f"{table.method} It must reach {least}.\n\n| result | notes | `model_type` ({table.unit}) |\n|---|---|---|\n"
    ) + "".join(f"| {' | '.join(key)} | {', '.join(rows[key])} |\n" for key in sorted(rows))


def main(asked: list[str]) -> None:
    warnings.simplefilter("ignore")
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    listed = dict.fromkeys(
        (task, name)
        for task, table in TABLES.items()
        for loader in table.loaders
        for name in getattr(transformers, loader)._model_mapping._model_mapping
    )
    chosen = [(task, name) for task, name in listed if not asked or {task, name, f"{task}:{name}"} & set(asked)]
    if unknown := set(asked) - {word for task, name in chosen for word in (task, name, f"{task}:{name}")}:
        sys.exit(f"No such task or type: {', '.join(sorted(unknown))}")
    if len(chosen) > 1:
        measure("text-generation", "gpt2")  # Each process that is forked then has all the libraries loaded.
    for task, name in chosen:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                result = process.submit(measure_in_time, task, name).result()
            except Exception as error:
                result = "fails", "", _quoted(repr(error))
        print(task, name, *result, flush=True)
        results = stored_results()
        results.setdefault(task, {})[name] = result
        kept = {one: {n: row for n, row in results.get(one, {}).items() if (one, n) in listed} for one in TABLES}
        sections = [section(one, rows) for one, rows in kept.items() if rows]
        PAGE.write_text(_HEAD.format(version=transformers.__version__) + "".join(sections), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
