"""Settings of the Python process that make a conversion quicker. They are put back when the last one ends."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from mil_lower.graph import dims

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # A graph is many small objects that stay alive, so sweeps are mostly wasted.
_SWITCH_INTERVAL = 1e-4  # In seconds. The thread that writes weights waits this long after each NumPy call.
# Once it has freed a block of this size, glibc reuses the memory of smaller arrays, and does not fault in new pages.
_REUSED_BYTES = 31 << 20

_lock, _undo = threading.Lock(), ExitStack()
_running = 0


@contextmanager
def tuned_for_graphs() -> Iterator[None]:
    global _running
    with _lock:
        if not _running:
            _undo.callback(dims.clear_caches)
            _undo.callback(gc.set_threshold, *gc.get_threshold())
            _undo.callback(sys.setswitchinterval, sys.getswitchinterval())
            if 0 < gc.get_threshold()[0] < _OBJECTS_BETWEEN_COLLECTIONS:
                gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            sys.setswitchinterval(_SWITCH_INTERVAL)
        _running += 1
    np.empty(_REUSED_BYTES, np.uint8)
    try:
        yield
    finally:
        with _lock:
            _running -= 1
            if not _running:
                _undo.close()
