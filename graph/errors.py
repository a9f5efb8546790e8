"""The errors that a user can cause. Any other exception is a bug in mil-lower."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """Something about the model, the options or the files stops the work. The message says what to do."""

    located = False  # Whether the message already names the node.


class InvalidError(Error, ValueError):
    """The model, package, option or array is wrong."""


class UnsupportedError(Error):
    """The input is valid, but mil-lower or Core ML cannot express it."""


class GoalError(Error):
    """The package does not agree with its source well enough. `summary` is what `convert` would have returned."""

    def __init__(self, message: str, summary: Any = None) -> None:
        super().__init__(message)
        self.summary = summary


class UnknownNameError(InvalidError):
    """An option names an input, an output or a dim that the model lacks."""

    kind = name = ""

    @classmethod
    def of(cls, kind: str, name: str, known: str) -> UnknownNameError:
        error = cls(f"the model has no {kind} '{name}': {known}")
        error.kind, error.name = kind, name
        return error


@contextmanager
def about(model: object) -> Iterator[None]:
    """Errors raised inside name the model's file, if it has one."""
    try:
        yield
    except Error as error:
        if isinstance(model, str | os.PathLike) and not str(error).startswith(os.fspath(model)):
            error.args = (f"{os.fspath(model)}: {error}",)
        raise
