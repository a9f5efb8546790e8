"""A recording, in any form that a user has it in, as samples."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.graph.errors import about
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.samples.audio import read_recording


def samples_of(given: Any, rate: int) -> Array:
    """One channel at `rate` Hz."""
    if isinstance(given, str | os.PathLike):
        with about(given):
            return read_recording(Path(given).expanduser(), rate)
    return np.asarray(given, FLOAT32)
