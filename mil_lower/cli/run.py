"""`mil-lower run`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

import mil_lower
from mil_lower.cli.common import Result, command, runtime_flags
from mil_lower.cli.values import WholeNumber

_TOP = 5
_SHOWN = 8  # An output with up to this many numbers is printed whole.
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
    help="An .npz for the outputs, or a .png for an image or the boxes.",
)
@click.option(
    "--max-tokens", type=WholeNumber(click.IntRange(0, sys.maxsize)), metavar="N", help="The most new tokens."
)
@click.option("--label", "labels", multiple=True, help="A class to choose, for a model of entailment. Repeatable.")
@click.option("--function", metavar="NAME", help="Which function to run, in a package with several.")
@click.option("--confidence", type=float, metavar="P", help="A detector's confidenceThreshold. By default 0.25.")
@click.option("--iou", type=float, metavar="P", help="A detector's iouThreshold. By default 0.45.")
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
    runtime: str,
    compute_units: str | None,
) -> Result:
    """Run PACKAGE on a text, a picture, a recording or arrays: on Core ML on macOS, and in the simulator elsewhere."""
    import numpy as np
    from PIL import Image

    from mil_lower.cli.answers import answer_of
    from mil_lower.cli.objects import draw_objects, list_objects, picture_given, thresholds_given
    from mil_lower.cli.outputs import PICTURE_FORMATS, check_output_file, save_arrays, save_pictures
    from mil_lower.compute_units import describe_run
    from mil_lower.graph.errors import about
    from mil_lower.graph.types import Type
    from mil_lower.package.reading import read_package
    from mil_lower.package.signatures import record_of, signature_of
    from mil_lower.package.stages import suppression_of
    from mil_lower.samples.files import read_sample

    input_files = [argument.partition("=")[2] for argument in inputs] + list(inputs)
    if output:
        check_output_file(Path(output), input_files)
    saved = read_package(package)
    suppression = suppression_of(saved.spec)
    thresholds = thresholds_given(suppression, confidence, iou)
    with about(package):
        model = mil_lower.load(package, runtime=runtime, compute_units=compute_units)
    options = {
        "max_new_tokens": max_tokens,
        "candidate_labels": list(labels) or None,
        "threshold": confidence,
        "iou": iou,
    }
    given: dict[str, Any] = {}
    if answered := answer_of(model, function, texts, inputs, options):
        results = answered.outputs
    else:
        fixed, ports = record_of(saved, function).reading.fix, signature_of(saved, function).states
        states = {port.name: Type(np.dtype(port.dtype), tuple(map(int, port.shape))) for port in ports}
        given, start = read_sample(inputs, saved, function, fixed, states)
        with about(package):
            state = model.make_state() if start else None
            if state:
                for name, array in start.items():
                    state.write_state(name, array)
            results = model.predict({**given, **thresholds}, state, function=function)

    arrays, pictures, entries, lines = {}, {}, dict[str, dict[str, Any]](), []
    for name, result in results.items():
        if isinstance(result, dict):
            top = sorted(result.items(), key=lambda item: -item[1])[:_TOP]
            arrays[name] = np.array(list(result.items()), [("label", np.array(list(result)).dtype), ("value", float)])
            entries[name] = {"top": [{"label": label, "probability": value} for label, value in top]}
            if count := int(np.sum(~np.isfinite(list(result.values())))):
                entries[name]["not_finite"] = count
            lines += [f"  {name}:", *(f"    {value:.4f}  {label}" for label, value in top)]
        elif isinstance(result, Image.Image):
            arrays[name], pictures[name] = np.asarray(result), result
            entries[name] = {"image": result.mode, "width": result.width, "height": result.height}
            lines.append(f"  {name}: {result.mode} image, {result.width}x{result.height}")
        else:
            arrays[name] = np.asarray(result)
            entries[name], text = _described(arrays[name])
            lines.append(f"  {name}: {text}")
    if lost := [name for name, entry in entries.items() if entry.get("not_finite")]:
        click.echo(f"Warning: NaN or infinite values in {', '.join(lost)}. {_LOST_ADVICE}", err=True)
    data: dict[str, Any] = {"runtime": model.runtime, "compute_units": model.compute_units}
    data |= {"outputs": entries, "saved": output}
    as_picture = output is not None and Path(output).suffix.lower() in PICTURE_FORMATS
    if suppression is not None and (photo := picture_given(saved, input_files, given)):
        objects = list_objects(suppression, results, photo.size)
        data["objects"] = [found._asdict() for found in objects]
        lines = [f"  {found}" for found in objects] or ["  No object reaches the threshold. --confidence lowers it."]
        pictures = {"objects": draw_objects(photo, objects)} if as_picture else {}
    if answered:
        data["answer"], lines = answered.data, [f"  {line}" for line in answered.lines]
    files = [output] if output else []
    if output and as_picture:
        data["pictures"] = files = save_pictures(Path(output), pictures, input_files)
    elif output:
        save_arrays(Path(output), arrays)
    where = describe_run(model.runtime, model.compute_units)
    lines = [f"{package}, run {where}", *lines, *(f"Saved to {file}" for file in files)]
    return Result(data, "\n".join(lines))


def _described(array: Any) -> tuple[dict[str, Any], str]:
    """An output in brief, as JSON data and as text."""
    import numpy as np

    if array.dtype.kind == "U":
        return {"value": array.tolist()}, str(array)
    entry: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
    text = f"{array.dtype}{list(array.shape)}"
    numbers = np.abs(array) if array.dtype.kind == "c" else array
    finite = numbers[np.isfinite(numbers)]
    if finite.size < array.size:
        entry["not_finite"] = array.size - finite.size
    if array.size <= _SHOWN:
        entry["value"] = (np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array).tolist()
        return entry, f"{text} = {np.array2string(array.ravel(), separator=', ', precision=5, max_line_width=200)}"
    if finite.size:
        entry |= {"min": finite.min().item(), "max": finite.max().item(), "mean": float(finite.mean(dtype=float))}
        what = "magnitudes " * (array.dtype.kind == "c")
        text += f", {what}{entry['min']:.5g} to {entry['max']:.5g}, mean {entry['mean']:.5g}"
    return entry, text + f", {array.size - finite.size:,} NaN or infinite" * (finite.size < array.size)
