"""Deciding whether a kernel may write into its operand.

In MIL a scatter makes a new tensor. A loop that fills a buffer row by row would therefore copy the whole buffer in each
iteration, and a decoder would copy its cache for each token. The copy is needless if nothing else can see the old
contents.

Python's reference counts tell when that is so, as they do for NumPy's own reuse of temporary arrays. Whatever can see
an array's memory (a live variable, a view, a list, a state, an observer, the caller) holds a reference to it. So an
unexpected reference can cost a copy, but cannot change a result.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from mil_lower.workflow.paging import Pages


def make_writable(arguments: dict[str, Any], parameter: str, spare_references: int = 0) -> None:
    """Replaces `arguments[parameter]`, an array or a list, by a copy unless only `arguments` can see it.

    `spare_references` counts the other holders that are known never to read it again.
    """
    if not is_unshared(arguments, parameter, spare_references):
        arguments[parameter] = _copy(arguments[parameter])


def copy_views(values: dict[str, Any], array: Any) -> None:
    """Replaces the values that show a part of `array` by copies, such as one layer's keys in a whole cache."""
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.size < array.size and np.may_share_memory(value, array):
            values[name] = value.copy()


def is_unshared(holder: Any, key: str | int, spare_references: int = 0) -> bool:
    """Whether only `holder`, a dict or a list, can see the memory of `holder[key]`."""
    return _count(holder, key) <= _ONE_HOLDER + spare_references and _has_own_memory(holder[key])


def _count(holder: Any, key: str | int) -> int:
    return sys.getrefcount(holder[key])


_ONE_HOLDER = _count({"": object()}, "")  # Measured, because the count includes the call's own references.


def _has_own_memory(value: Any) -> bool:
    """False for an array that is read-only, or is a view of memory that something else can see."""
    if not isinstance(value, np.ndarray):
        return True
    if not (value.flags.writeable and value.flags.c_contiguous):
        return False
    if value.base is None:
        return bool(value.flags.owndata)
    # A view, such as a reshape's result, is as good as its base if it is the base's only holder.
    if sys.getrefcount(value.base) != _ONE_HOLDER:
        return False
    return isinstance(value.base, Pages) or (isinstance(value.base, np.ndarray) and _has_own_memory(value.base))


def _copy(value: Any) -> Any:
    return value.copy()
