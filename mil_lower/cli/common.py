"""What the commands share: how they end, and the flags that several take."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import click

from mil_lower.cli.interrupts import raise_if_interrupted
from mil_lower.cli.values import parse_numbers, warn_of_thousands

F = TypeVar("F", bound=Callable[..., Any])
BAD_INPUT, BUG = 2, 70  # The second is EX_SOFTWARE in sysexits.h.


class Result(NamedTuple):
    data: dict[str, Any]  # For --json.
    text: str
    status: int = 0
    error: str = ""  # For standard error, after the text.


def command(function: Callable[..., Result]) -> click.Command:
    """A command with `--json`. It gets `as_json` only if it has such a parameter."""

    @click.command(short_help=(function.__doc__ or "").partition("\n")[0])  # Wrapped, where click would cut it.
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
    @functools.wraps(function)
    def run(as_json: bool, **arguments: Any) -> None:
        from mil_lower.graph.errors import Error
        from mil_lower.progress import show_progress

        show_progress.set(True)
        if "as_json" in function.__annotations__:
            arguments["as_json"] = as_json
        try:
            # Under --json, whatever a library prints must not mix with the object.
            with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
                try:
                    result = function(**arguments)
                finally:
                    raise_if_interrupted()
            text = json.dumps(_finite(result.data)) if as_json else result.text
        except Error as error:
            _fail(str(error), as_json)
        except (click.ClickException, click.Abort, BrokenPipeError):
            raise
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), as_json)
        except MemoryError:
            _fail("this needs more than the limit of this machine's memory", as_json)
        except Exception as error:
            traceback.print_exc()
            cause = f"{type(error).__name__}: {error}"
            _fail(f"this is a bug in mil-lower ({cause}). Please report it, with the traceback", as_json, BUG)
        click.echo(text)
        if result.error:
            click.echo(f"error: {result.error}", err=True)
        sys.exit(result.status)

    return run


def run_cli(group: click.Group) -> None:
    """As `group()`, but a usage error respects `--json`, and an interruption stays a KeyboardInterrupt."""
    for stream in (sys.stdout, sys.stderr):  # Names need not fit the terminal's encoding.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(group.main(prog_name="mil-lower", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        if "--json" in sys.argv[1:]:
            click.echo(json.dumps({"error": error.format_message()}))
        sys.exit(BAD_INPUT)
    except click.Abort:
        raise KeyboardInterrupt from None


def _fail(message: str, as_json: bool, status: int = BAD_INPUT) -> NoReturn:
    click.echo(f"error: {message}", err=True)
    if as_json:
        click.echo(json.dumps({"error": message}))
    sys.exit(status)


def _finite(item: Any) -> Any:
    """JSON has no infinities or NaN, so they become the strings "inf", "-inf" and "nan"."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(value) for value in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def pairs(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    """A callback for a repeatable NAME=VALUE flag."""
    found: dict[str, str] = {}
    for text in given:
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name:
            raise click.BadParameter(f"'{text}' is not of the form {parameter.metavar}")
        if found.setdefault(name, value) != value:
            raise click.BadParameter(f"'{name}' is given twice, as {found[name]} and {value}")
    return found


def models(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> str | dict[str, str]:
    """A callback for one MODEL, or for NAME=MODEL once or more."""
    parts = [text.partition("=") for text in given]
    if len(given) == 1 and (os.path.exists(given[0]) or not parts[0][1] or not parts[0][0].isidentifier()):
        return given[0]
    if unnamed := [name for name, _, model in parts if not model]:
        raise click.UsageError(f"several models each need a function's name, as in NAME={unnamed[0]}")
    if len(found := {name: os.path.expanduser(model) for name, _, model in parts}) < len(given):
        raise click.UsageError("two models are given the same name")
    return found


def _fixed_values(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    return {name: parse_numbers(text) for name, text in pairs(context, parameter, given).items()}


def _dim_sizes(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    found = pairs(context, parameter, given)
    for name, sizes in found.items():
        warn_of_thousands(name, sizes)
    return found


def runtime_flags(function: F) -> F:
    runtime = click.option(
        "--runtime",
        type=click.Choice(["auto", "simulator", "coreml"]),
        default="auto",
        help="By default, Core ML on macOS and the simulator elsewhere.",
    )
    compute_units = click.option(
        "--compute-units",
        # Not from mil_lower.compute_units, whose imports would slow down --help.
        type=click.Choice(["CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE", "ALL"]),
        help="For Core ML, by default ALL, or CPU_AND_GPU with state. In the simulator, CPU_AND_NE and ALL give "
        "the Neural Engine's reported arithmetic, and CPU_ONLY the CPU's. Both are slow.",
    )
    return runtime(compute_units(function))


def binding_flags(function: F) -> F:
    for flag, name, metavar, callback, text in (
        ("--fix", "fix", "INPUT=VALUE", _fixed_values, "Turn an input into a constant: sr=16000."),
        ("--dim", "dims", "NAME=SIZES", _dim_sizes, "Pin, bound or list a named dim: t=64, t=1..256 or t=64,128."),
        ("--shape", "shapes", "INPUT=SHAPE", pairs, "Pin an input's shape: x=1x3x224x224."),
    ):
        function = click.option(flag, name, metavar=metavar, multiple=True, callback=callback, help=text)(function)
    return function


def speech_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    for flag in (
        click.option("--timestamps", is_flag=True, help="Give the times of a transcript's segments or words."),
        click.option("--task", type=click.Choice(["transcribe", "translate"]), help="Whisper translates into English."),
        click.option("--language", metavar="CODE", help="The language that is spoken, or the one to translate into."),
    ):
        function = flag(function)
    return function
