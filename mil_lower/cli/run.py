"""`mil-lower run`."""

from __future__ import annotations

import click

import mil_lower
from mil_lower.cli.common import Result, command


@command
@click.argument("package")
@click.option("--inputs", required=True, metavar="IN.npz", help="An array for each input, by name.")
@click.option("-o", "--output", metavar="OUT.npz", help="Where to save the outputs.")
@click.option("--runtime", type=click.Choice(["auto", "simulator", "coreml"]), default="auto", show_default=True)
def run(package: str, inputs: str, output: str | None, runtime: str) -> Result:
    """Run PACKAGE: on Core ML on macOS, and in the simulator elsewhere."""
    import numpy as np

    model = mil_lower.load(package, runtime=runtime)
    results = model.predict(dict(np.load(inputs)))
    if output:
        np.savez(output, **results)
    shapes = {name: {"dtype": array.dtype.name, "shape": list(array.shape)} for name, array in results.items()}
    return Result({"runtime": model.runtime, "outputs": shapes}, str(shapes))
