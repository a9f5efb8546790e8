"""`mil-lower run`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mil_lower
from mil_lower.cli.common import Result, command, runtime_flags, speech_flags
from mil_lower.cli.values import Corners, Tap, WholeNumber

if TYPE_CHECKING:
    from mil_lower.cli.briefs import Brief
    from mil_lower.runtime.model import Model

_LOST_ADVICE = "Unless the source model gives them too, convert again with these --inputs."


@command
@click.argument("package")
@click.option(
    "--text", "texts", multiple=True, help="What to read. Give two for a pair, or a question and its context."
)
@click.option(
    "--inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A picture, audio or text file, an .npy for one input, or an .npz with an array for each. Repeatable.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="An .npz for the outputs, a .png that shows the answer, a .wav for audio, or an .srt or .vtt for subtitles.",
)
@click.option(
    "--max-tokens", type=WholeNumber(click.IntRange(0, sys.maxsize)), metavar="N", help="The most new tokens."
)
@click.option("--label", "labels", multiple=True, help="A class to choose, for zero-shot classes. Repeatable.")
@click.option("--function", metavar="NAME", help="Which model or function to run, in a package with several.")
@click.option(
    "--confidence",
    type=float,
    metavar="P",
    help="The least score of an object, a segment or a keypoint. For a detector's answer, 0.5 by default.",
)
@click.option(
    "--iou", type=float, metavar="P", help="A detector's iouThreshold. By default 0.45, and 1 for DETR's answer."
)
@click.option("--subtask", metavar="KIND", help="For a segmenter: panoptic, instance or semantic.")
@click.option("--point", "points", type=Tap(), multiple=True, help="A tap on an object, or with 0 off it. Repeatable.")
@click.option("--box", "boxes", type=Corners(), multiple=True, help="Where a subject is in the picture. Repeatable.")
@speech_flags
@runtime_flags
def run(
    package: str,
    texts: tuple[str, ...],
    inputs: tuple[str, ...],
    max_tokens: int | None,
    labels: tuple[str, ...],
    output: str | None,
    function: str | None,
    confidence: float | None,
    iou: float | None,
    language: str | None,
    task: str | None,
    timestamps: bool,
    subtask: str | None,
    points: tuple[list[float], ...],
    boxes: tuple[list[float], ...],
    runtime: str,
    compute_units: str | None,
    as_json: bool,
) -> Result:
    """Run PACKAGE on a text, a picture, a recording or arrays: on Core ML on macOS, and in the simulator elsewhere."""
    from mil_lower.cli.answers import answer_of
    from mil_lower.cli.briefs import brief_of
    from mil_lower.cli.objects import at_thresholds, draw_objects, find_objects, object_lines, thresholds_given
    from mil_lower.cli.outputs import (
        check_output_file,
        is_audio_file,
        is_picture_file,
        save_arrays,
        save_pictures,
        save_speech,
    )
    from mil_lower.cli.streams import run_stream, stream_for
    from mil_lower.cli.subtitles import is_subtitle_file, save_subtitles
    from mil_lower.graph.errors import InvalidError, about
    from mil_lower.package.reading import read_package

    if output:
        check_output_file(Path(output), inputs)
    saved = read_package(package)
    thresholds = thresholds_given(saved, function, confidence, iou)
    with about(package):
        model = mil_lower.load(package, runtime=runtime, compute_units=compute_units, function=function)
    options = {
        "max_new_tokens": max_tokens,
        "candidate_labels": list(labels) or None,
        "threshold": confidence,
        "iou": iou,
        "language": language,
        "task": task,
        "return_timestamps": timestamps or is_subtitle_file(output) or None,
        "subtask": subtask,
        "points": list(points) or None,
        "boxes": list(boxes) or None,
    }
    given: Mapping[str, Any] = {}
    draws = bool(output) and is_picture_file(Path(str(output)))
    if answered := answer_of(model, function, texts, inputs, options, draws):
        if output and not answered.outputs and not is_subtitle_file(output):
            raise InvalidError(f"{output}: a text that is generated has no arrays to save. Leave out -o, or use --json")
        results = at_thresholds(saved, answered.outputs, thresholds)
    elif pipeline := stream_for(model, function, inputs):
        briefs, answer, written = run_stream(pipeline, inputs, output, wants_answer=as_json and not output)
        data, lines = _in_brief(model, briefs, output)
        return _result(package, model, data | ({"answer": answer} if answer else {}), lines, written)
    else:
        given, results = _call_on_arrays(model, package, function, inputs, thresholds)

    data, lines = _in_brief(model, {name: brief_of(name, result) for name, result in results.items()}, output)
    if answered:
        data["answer"] = answered.data
        if not answered.shows_outputs:
            lines = answered.lines
        elif not any(isinstance(result, dict) for result in results.values()):  # A dictionary's brief is the answer.
            lines = [*answered.lines, *lines]
    files = [argument.partition("=")[2] for argument in inputs] + list(inputs)
    if seen := find_objects(saved, results, files, given):
        data["objects"] = [found._asdict() for found in seen.objects]
        lines = object_lines(seen.objects, answered.lines if answered else None, confidence)

    written = [output] if output else []
    if output and draws:
        picture = draw_objects(*seen) if seen else answered and answered.drawn
        drawn = {"answer": picture} if picture else results
        data["pictures"] = written = save_pictures(Path(output), drawn, inputs)
    elif output and answered and is_subtitle_file(output):
        save_subtitles(Path(output), answered.cues)
    elif output and answered and is_audio_file(Path(output)) and "sampling_rate" in answered.data:
        save_speech(Path(output), answered.data["audio"], answered.data["sampling_rate"])
    elif output:
        save_arrays(Path(output), results)
    return _result(package, model, data, lines, written)


def _in_brief(model: Model, briefs: Mapping[str, Brief], output: str | None) -> tuple[dict[str, Any], list[str]]:
    if lost := [name for name, brief in briefs.items() if brief.data.get("not_finite")]:
        click.echo(f"Warning: NaN or infinite values in {', '.join(lost)}. {_LOST_ADVICE}", err=True)
    data: dict[str, Any] = {"runtime": model.runtime, "compute_units": model.compute_units}
    data |= {"outputs": {name: brief.data for name, brief in briefs.items()}, "saved": output}
    return data, [line for brief in briefs.values() for line in brief.lines]


def _result(package: str, model: Model, data: dict[str, Any], lines: Sequence[str], written: Sequence[str]) -> Result:
    from mil_lower.compute_units import describe_run

    heading = f"{package}, run {describe_run(model.runtime, model.compute_units)}"
    return Result(
        data, "\n".join([heading, *(f"  {line}" for line in lines), *(f"Saved to {file}" for file in written)])
    )


def _call_on_arrays(
    model: Model, package: str, function: str | None, inputs: Sequence[str], thresholds: Mapping[str, float]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The inputs that the files hold, and the outputs."""
    import numpy as np

    from mil_lower.graph.errors import about
    from mil_lower.graph.types import Type
    from mil_lower.package.signatures import record_of, signature_of
    from mil_lower.samples.files import read_sample

    fixed, ports = record_of(model.package, function).reading.fix, signature_of(model.package, function).states
    states = {port.name: Type(np.dtype(port.dtype), tuple(map(int, port.shape))) for port in ports}
    given, start = read_sample(inputs, model.package, function, fixed, states)
    with about(package):
        state = model.make_state() if start else None
        if state:
            for name, array in start.items():
                state.write_state(name, array)
        return given, model.predict({**given, **thresholds}, state, function=function)
