"""Progress bars. They show on a terminal's standard error, for the command line only, once work has taken a while."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
show_progress: ContextVar[bool] = ContextVar("show_progress", default=False)


def _bar(what: str, **options: Any) -> Any:
    return tqdm(desc=what, delay=0.5, leave=False, disable=None if show_progress.get() else True, **options)


def progress(items: Iterable[T], what: str, unit: str) -> Iterable[T]:
    bar: Iterable[T] = _bar(what, iterable=items, unit=unit)
    return bar


@contextmanager
def meter(total_bytes: int, what: str) -> Iterator[Callable[[int], object]]:
    with _bar(what, total=total_bytes, unit="B", unit_scale=True) as bar:
        yield bar.update
