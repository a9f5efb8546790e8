"""Progress bars. They show on a terminal's standard error, for the command line only, once work has taken a while."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_SHARE_ONLY = "{l_bar}{bar}| {elapsed} so far, {remaining} left"
show_progress: ContextVar[bool] = ContextVar("show_progress", default=False)


def _bar(what: str, **options: Any) -> Any:
    return tqdm(desc=what, delay=0.5, leave=False, disable=None if show_progress.get() else True, **options)


def progress(items: Iterable[T], what: str, unit: str) -> Iterable[T]:
    bar: Iterable[T] = _bar(what, iterable=items, unit=unit)
    return bar


@contextmanager
def meter(total: float, what: str, unit: str | None = "B") -> Iterator[Callable[[float], object]]:
    """Gives a function to call with each amount that is done. Without a `unit`, only the share and the times show."""
    layout = {"unit": unit, "unit_scale": unit == "B"} if unit else {"bar_format": _SHARE_ONLY}
    with _bar(what, total=total, smoothing=0, **layout) as bar:
        yield bar.update
