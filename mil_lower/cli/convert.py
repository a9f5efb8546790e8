"""`mil-lower convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import mil_lower
from mil_lower.cli.common import Result, binding_flags, command


@command
@click.argument("model")
@click.option("-o", "--output", metavar="OUT.mlpackage", help="Where to write. By default, MODEL's name, here.")
@binding_flags
@click.option("--precision", type=click.Choice(["auto", "fp16", "fp32"]), default="auto", show_default=True)
@click.option(
    "--target", metavar="OS", help="iOS16 to iOS26, or macOS13 to macOS26. By default, the oldest that serves."
)
@click.option(
    "--attention-tile",
    type=int,
    metavar="KEYS",
    help="Keys per attention tile. By default, only very large attentions are tiled.",
)
@click.option("--force", is_flag=True, help="Replace an existing package.")
def convert(model: str, output: str | None, **options: Any) -> Result:
    """Convert MODEL to an .mlpackage."""
    summary = mil_lower.convert(model, output or f"{Path(model).stem}.mlpackage", **options)
    return Result(summary.to_dict(), str(summary))
