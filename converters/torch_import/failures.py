"""What PyTorch or a module prints and raises, as one short error."""

from __future__ import annotations

import io
import linecache
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from mil_lower.converters.torch_import.origins import brief, user_frame
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError

_BRANCH_ADVICE = (
    "Python's control flow cannot depend on a tensor's numbers: use torch.where, torch.cond or torch._check"
)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences PyTorch, which logs a trace and prints its graph so far before it raises."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def reported(failure: str) -> Iterator[None]:
    """Whatever PyTorch or the module raises becomes a short error with the user's source line."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        lines = [f"{failure}: {brief(error)}"]
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if frame := user_frame([frame for frame in frames if not frame[0].endswith("contextlib.py")]):
            lines.append(f"  {frame[0]}:{frame[1]}: {linecache.getline(*frame).strip()}".rstrip(": "))
        if isinstance(error, GuardOnDataDependentSymNode):
            raise UnsupportedError("\n".join([*lines, _BRANCH_ADVICE])) from error
        raise InvalidError("\n".join(lines)) from error
