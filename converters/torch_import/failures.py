"""What PyTorch or a module prints and raises, as one short error."""

from __future__ import annotations

import io
import linecache
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

from mil_lower.converters.torch_import.origins import brief, user_frame
from mil_lower.converters.torch_import.private import GuardOnDataDependentSymNode
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError

_NEEDS_NUMBER = "Python needs a data-dependent number"
LOOP_ADVICE = (
    "A loop's count or an op's setting cannot come from a tensor's numbers. Compute with the whole tensor and a mask, "
    "use torch.while_loop, or return the tensors before this step and finish it in the app"
)
_CHECK_ADVICE = "An export cannot follow this check, and the package would leave it out: remove it"
_ADVICE = {  # By a part of PyTorch's message.
    **dict.fromkeys(
        [".numpy() is not supported", "numpy.object_"],
        "An export cannot follow a tensor into NumPy: compute this with PyTorch's ops",
    ),
    "Cannot access data pointer": "An export cannot follow a tensor into compiled code: make that a custom op, and "
    "register an importer for it",
    "_Like": "A file that calls int() or float() on a flexible size cannot also use them as dtypes: write torch.int64 "
    "or torch.float64",
}


def quoted(frame: tuple[str, int]) -> str:
    """A line of a message that shows a line of source."""
    return f"  {frame[0]}:{frame[1]}: {linecache.getline(*frame).strip()}".rstrip(": ")


@contextmanager
def _no_debugger() -> Iterator[None]:
    """For `if x.isnan().any(): breakpoint()`."""
    with patch("sys.breakpointhook"), patch("pdb.set_trace"):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silences PyTorch, which logs a trace and prints its graph so far before it raises.

    So is the module, which is led down ways that the user's inputs do not take.
    """
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()), _no_debugger():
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
    except (Exception, SystemExit) as error:
        needs_number = any(isinstance(item, GuardOnDataDependentSymNode) for item in (error, error.__cause__))
        cause = "it exits" if isinstance(error, SystemExit) else _NEEDS_NUMBER if needs_number else brief(error)
        lines = [f"{failure}: {cause}"]
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if frame := user_frame([frame for frame in frames if not frame[0].endswith("contextlib.py")]):
            lines.append(quoted(frame))
        advice = (
            LOOP_ADVICE if needs_number else next((text for sign, text in _ADVICE.items() if sign in str(error)), "")
        )
        if not advice:
            raise InvalidError("\n".join(lines)) from error
        is_check = frame and re.search(r"^\s*assert\b|\bassert_\w+\(", linecache.getline(*frame))
        raise UnsupportedError("\n".join([*lines, _CHECK_ADVICE if is_check else advice])) from error
