"""Arrays for a language model's cache that take little memory. A call touches only one layer's rows at a time."""

from __future__ import annotations

import math
import mmap
import tempfile
from weakref import WeakSet

import numpy as np

from mil_lower.graph.types import Array, DType

_LARGE = 1 << 23  # Bytes. Each array in a file takes a file descriptor.


class Pages(mmap.mmap):
    """Memory that we asked the system for, as opposed to a file that the caller has mapped."""


_in_files: WeakSet[Pages] = WeakSet()


def sparse_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros that take memory only where they are written.

    `np.zeros` asks Linux for huge pages, and one row in each would make them all real.
    """
    return np.ndarray(shape, dtype, Pages(-1, max(math.prod(shape), 1) * dtype.itemsize, access=mmap.ACCESS_COPY))


def paged_out(array: Array) -> Array:
    """If the array is large, a copy in a temporary file, which holds memory only from its use until `release`."""
    if array.nbytes < _LARGE:
        return array
    with tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(array).data)
        file.flush()
        _in_files.add(pages := Pages(file.fileno(), 0))
    return np.ndarray(array.shape, array.dtype, pages)


def release() -> None:
    for pages in list(_in_files):
        pages.madvise(mmap.MADV_DONTNEED)
