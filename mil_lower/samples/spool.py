"""Keeping samples and results on disk, so that memory does not grow with their number."""

from __future__ import annotations

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from io import BufferedRandom
from typing import Any, TypeVar, overload

import numpy as np

T = TypeVar("T")
_LARGE, _IN_MEMORY = 1 << 20, 4 << 20  # In bytes.


class Spool:
    """A temporary file with no name, which goes when nothing refers to it. The first few MB stay in memory."""

    def __init__(self) -> None:
        self._room, self._lock = _IN_MEMORY, threading.Lock()

    @cached_property
    def _file(self) -> BufferedRandom:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def hold(self, items: Iterable[T] = ()) -> Spooled[T]:
        held: Spooled[T] = Spooled(self, [])
        for item in items:
            held.append(item)
        return held

    def _write(self, item: object) -> bytes | int:
        """The pickle, or where it is in the file. Large arrays follow it there, to be read straight into place."""
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            large.extend([data] if (data := buffer.raw()).nbytes >= _LARGE else [])
            return data.nbytes < _LARGE

        pickled = pickle.dumps(item, protocol=5, buffer_callback=is_small)
        with self._lock:
            if not large and len(pickled) <= self._room:
                self._room -= len(pickled)
                return pickled
            start = self._file.seek(0, os.SEEK_END)
            self._file.writelines([pickle.dumps((pickled, [data.nbytes for data in large])), *large])
        return start

    def _read(self, start: bytes | int) -> Any:
        if isinstance(start, bytes):
            return pickle.loads(start)
        with self._lock:
            self._file.seek(start)
            pickled, sizes = pickle.load(self._file)
            large = [np.empty(size, np.uint8) for size in sizes]
            for data in large:
                self._file.readinto(data.data)
        return pickle.loads(pickled, buffers=large)


class Spooled(Sequence[T]):
    """Each look at an item reads a new copy of it."""

    def __init__(self, spool: Spool, starts: list[bytes | int]) -> None:
        self._spool, self._starts = spool, starts

    def append(self, item: T) -> None:
        self._starts.append(self._spool._write(item))

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[T]:
        return map(self._spool._read, self._starts)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Spooled[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        found = self._starts[index]
        return Spooled(self._spool, found) if isinstance(found, list) else self._spool._read(found)
