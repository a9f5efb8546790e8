"""What PyTorch or a module prints and raises, as one short error."""

from __future__ import annotations

import io
import linecache
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from mil_lower.converters.torch_import.origins import brief, user_frame
from mil_lower.converters.torch_import.private import GuardOnDataDependentSymNode
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError

_NEEDS_NUMBER = "Python needs a data-dependent number"
_NUMBER_ADVICE = (
    "A loop's count or an op's setting cannot come from a tensor's numbers: compute with the whole tensor and a mask, "
    "or use torch.while_loop"
)
_ADVICE = {  # By a part of PyTorch's message.
    ".numpy() is not supported": "An export cannot follow a tensor into NumPy: compute this with PyTorch's ops",
    "Cannot access data pointer": "An export cannot follow a tensor into compiled code: make that a custom op, and "
    "register an importer for it",
    "_Like": "A file that calls int() or float() on a flexible size cannot also use them as dtypes: write torch.int64 "
    "or torch.float64",
}


def quoted(frame: tuple[str, int]) -> str:
    """A line of a message that shows a line of source."""
    return f"  {frame[0]}:{frame[1]}: {linecache.getline(*frame).strip()}".rstrip(": ")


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
        is_branch = isinstance(error, GuardOnDataDependentSymNode)
        lines = [f"{failure}: {_NEEDS_NUMBER if is_branch else brief(error)}"]
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if frame := user_frame([frame for frame in frames if not frame[0].endswith("contextlib.py")]):
            lines.append(quoted(frame))
        if is_branch:
            raise UnsupportedError("\n".join([*lines, _NUMBER_ADVICE])) from error
        if advice := next((advice for sign, advice in _ADVICE.items() if sign in str(error)), None):
            raise UnsupportedError("\n".join([*lines, advice])) from error
        raise InvalidError("\n".join(lines)) from error
