"""`mil-lower convert`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import mil_lower
from mil_lower.cli.app_flags import app_flags
from mil_lower.cli.common import Result, binding_flags, command, models, pairs
from mil_lower.cli.values import WholeNumber
from mil_lower.cli.verify import sample_flags


@command
@click.argument("model", nargs=-1, required=True, metavar="MODEL | NAME=MODEL...", callback=models)
@click.option("-o", "--output", metavar="OUT.mlpackage", help="Where to write. By default, MODEL's name, here.")
@click.option("--task", metavar="TASK", help="What a checkpoint is to do. By default it is read from its files.")
@binding_flags
@click.option(
    "--precision",
    type=click.Choice(["auto", "fp16", "fp32"]),
    default="auto",
    show_default=True,
    help="auto runs the package, and mends fp16 by scaling or with fp32. The others need --inputs or a goal to run.",
)
@click.option(
    "--target", metavar="OS", help="iOS16 to iOS26, or macOS13 to macOS26. By default, the oldest that serves."
)
@click.option(
    "--attention-tile",
    type=WholeNumber(),
    metavar="KEYS",
    help="Keys per attention tile. By default, only very large attentions are tiled.",
)
@click.option(
    "--state",
    metavar="INPUT=OUTPUT",
    multiple=True,
    callback=pairs,
    help="Keep an input and the output that feeds it inside Core ML: past=present.",
)
@click.option(
    "--stream",
    metavar="DIM=STEPS",
    multiple=True,
    callback=pairs,
    help="Make a model of whole clips take this many steps of the dim in each call: t=160.",
)
@click.option(
    "--context",
    type=WholeNumber(),
    metavar="TOKENS",
    help="A language model's longest sequence. By default 2048 at most.",
)
@click.option(
    "--cache",
    type=click.Choice(["state", "io"]),
    help="Where memories live: Core ML state (a language model's default), or inputs and outputs (a stream's).",
)
@click.option(
    "--weights",
    type=click.Choice(["int8", "int4", "int4-channel", "palette4", "palette6", "palette8"]),
    help="Store the weights in fewer bits.",
)
@click.option("--max-size", metavar="SIZE", help="Choose each weight's format so that the package fits: 95MB.")
@click.option(
    "--part-size",
    metavar="SIZE",
    help="The most weights in one package, by default 950MB. A larger model becomes a folder of packages.",
)
@click.option("--uncompressed", metavar="GLOB", multiple=True, help="Leave matching nodes or weights uncompressed.")
@sample_flags
@click.option("--force", is_flag=True, help="Replace an existing package.")
@click.option("--keep-failed", is_flag=True, help="Write the package even if it misses its goal.")
@app_flags
def convert(model: str | dict[str, str], output: str | None, **options: Any) -> Result:
    """Convert MODEL to an .mlpackage.

    MODEL is an ONNX file, a .pt2 or TorchScript file, or a checkpoint: a folder or a Hugging Face id. A LoRA
    adapter converts with its base.

    Several, each as NAME=MODEL, become the functions of one package, and adapters share their base's weights. A flag's
    value that starts with NAME: is for that one alone, as in --dim short:t=64.
    """
    default = "-".join(model) if isinstance(model, dict) else _model_name(model)
    options["labels"] = _labels(options["labels"], list(model) if isinstance(model, dict) else [])
    try:
        summary = mil_lower.convert(model, output or f"{default}.mlpackage", **options)
    except mil_lower.GoalError as error:
        reason = str(error).partition("\n")[0]
        return Result(error.summary.to_dict() | {"error": reason}, str(error.summary), 1, reason)
    return Result(summary.to_dict(), str(summary))


def _labels(files: Sequence[str], names: Sequence[str]) -> str | dict[str, str] | None:
    """The last file for each model."""
    from mil_lower.converters.several import qualified

    owned = dict(qualified(file, names) for file in files)
    by_model = {name: file for name in names if (file := owned.get(name, owned.get(None))) is not None}
    return by_model or owned.get(None)


def _model_name(model: str) -> str:
    from mil_lower.converters.checkpoint.files import is_checkpoint

    path = Path(os.path.abspath(model))
    return path.stem if not is_checkpoint(model) else path.parent.name if path.is_file() else path.name
