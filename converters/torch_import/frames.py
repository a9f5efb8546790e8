"""The Python frames of a module that is running."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from mil_lower.converters.torch_import import examples
from mil_lower.converters.torch_import.origins import is_ours, user_frame
from mil_lower.converters.torch_import.private import ASKING_FILES


def callers() -> Iterator[FrameType]:
    """From the frame that called into this front end, or asked for a symbolic number, out to `forward`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (file := frame.f_code.co_filename) == examples.__file__:
            return
        if file not in ASKING_FILES and not is_ours(file) and frame.f_code is not Tensor.__contains__.__code__:
            yield frame


def place_of(frame: FrameType) -> tuple[str, int]:
    return frame.f_code.co_filename, frame.f_lineno


def user_place() -> tuple[str, int] | None:
    return user_frame([place_of(frame) for frame in callers()][::-1])
