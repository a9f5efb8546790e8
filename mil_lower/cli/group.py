"""The group of `mil-lower` commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from types import ModuleType

import click

from mil_lower.cli.common import run_cli
from mil_lower.cli.convert import convert
from mil_lower.cli.demo import demo
from mil_lower.cli.generate import generate
from mil_lower.cli.inspect import inspect
from mil_lower.cli.run import run
from mil_lower.cli.serve import serve
from mil_lower.cli.values import plain_word
from mil_lower.cli.verify import verify

# coremltools imports each of these if it is installed, which takes seconds. We use none of its front ends.
_UNWANTED = (
    "torch",
    "torchvision",
    "torchaudio",
    "torchao",
    "executorch",
    "transformers",
    "tensorflow",
    "sklearn",
    "xgboost",
    "libsvm",
    "scipy",
)
_REMOTE_DEVICES = "coremltools.models.ml_program.experimental"  # Imported for every user, with asyncio and ssl.


@click.group(
    commands=[convert, demo, generate, inspect, run, serve, verify],
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": plain_word},
)
@click.version_option(package_name="mil-lower")
def cli() -> None:
    """Convert a model to Core ML, and check the package without a Mac.

    Exit status: 0 done, 1 the numbers disagree, 2 bad or unsupported input, 70 a bug in mil-lower.
    """


def start() -> None:
    """Set the process up for a command, and run the one that `sys.argv` names."""
    for name in _UNWANTED:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    sys.modules.setdefault(_REMOTE_DEVICES, ModuleType(_REMOTE_DEVICES))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would miss PyTorch, which is only hidden.
    gc.set_threshold(1_000_000)  # Modules and graphs are many small objects that stay alive.
    atexit.register(gc.freeze)  # Spares the last collection, which would go through them all.
    run_cli(cli)
