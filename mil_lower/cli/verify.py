"""`mil-lower verify`."""

from __future__ import annotations

from typing import Any

import click

import mil_lower
from mil_lower.cli.common import F, Result, command, models, runtime_flags


def sample_flags(function: F) -> F:
    min_snr = click.option(
        "--min-snr",
        type=float,
        metavar="DB",
        help="What each float output must reach. By default 35, or less with compressed weights.",
    )
    max_kl = click.option(
        "--max-kl",
        type=float,
        metavar="NATS",
        help="The mean KL divergence that a language model may have. By default 0.02, 0.15 or 0.5 with weights of 8, 6 "
        "or 4 bits.",
    )
    inputs = click.option(
        "--inputs",
        multiple=True,
        metavar="[NAME=]FILE",
        callback=lambda context, parameter, given: list(given) or None,  # A tuple would be a module's arguments.
        help="Sample inputs: an .npz with an array for each, or an .npy, picture or audio file for one. Repeatable. "
        "A folder holds a sample in each file, and a text model also takes a .txt file.",
    )
    return inputs(min_snr(max_kl(function)))


@command
@click.argument("model", nargs=-1, required=True, metavar="MODEL | NAME=MODEL...", callback=models)
@click.argument("package")
@sample_flags
@click.option("--report", metavar="OUT.html", help="Write a page with the error along the graph and the size by layer.")
@click.option("--kit", metavar="DIR", help="Write a folder with which anyone who has a Mac can check the package.")
@runtime_flags
def verify(model: str | dict[str, str], package: str, **options: Any) -> Result:
    """Compare PACKAGE with MODEL, and name the first node that diverges.

    It runs on generated inputs and on any --inputs. The goal is the one that the package was converted to.
    """
    result = mil_lower.verify(model, package, **options)
    written = {kind: options[kind] for kind in ("report", "kit") if options[kind]}
    lines = [str(result), *(f"Wrote the {kind} to {path}" for kind, path in written.items())]
    return Result(result.to_dict() | written, "\n".join(lines), int(not result.passed))
