"""Noting where a module's own code decides something by a flexible size, while it is exported.

PyTorch's guards do not tell these from its own assumptions. They also leave out a test such as `n == 1`, since PyTorch
takes every flexible size to be above 1.
"""

from __future__ import annotations

import dis
import itertools
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch

from mil_lower.converters.torch_import.frames import callers, user_place
from mil_lower.converters.torch_import.origins import is_users, show_frame
from mil_lower.converters.torch_import.private import Sizes, formula_of
from mil_lower.converters.torch_import.quick_sizes import is_hard, quick_sizes

_EXPORTS = itertools.count()  # Each export has the same names for its sizes, and must not find another's entries.


class Decision(NamedTuple):
    condition: Any  # What held, in SymPy, over PyTorch's symbols.
    line: str  # In the user's code.
    is_own: bool  # That line asked. Otherwise PyTorch did, in an op that the line called.
    is_branch: bool = False  # It asked for a yes or a no, and not for the number.


@contextmanager
def noting_decisions(decisions: list[Decision]) -> Iterator[None]:
    sizes, export = Sizes(), next(_EXPORTS)
    usual_hash = torch.SymInt.__hash__
    noted: set[Any] = set()

    def noting(asked: Any, kind: type, ask: Callable[[], Any]) -> Any:
        if not asked.free_symbols:
            return ask()
        if kind is bool and is_hard(asked) and not _asker() and (answer := sizes.traced_answer()) is not None:
            if asked not in noted:
                noted.add(asked)
                decisions.append(Decision(asked if answer else ~asked, show_frame(user_place()), False))
            return sympy.sympify(answer)
        count, answer = sizes.guard_count(), ask()
        if _asker():
            held = (asked if answer else ~asked) if kind is bool else sympy.Eq(asked, answer)
            decisions.append(Decision(held, show_frame(user_place()), True, kind is bool))
        decisions.extend(Decision(guard, show_frame(user_place()), False) for guard in sizes.guards(count))
        return answer

    def as_key(size: torch.SymInt) -> int:
        """A flexible size finds only what was stored under itself, so it is taken to differ from the other keys."""
        if (frame := _asker()) is None:
            return usual_hash(size)
        if not (formula := formula_of(size)).free_symbols:
            return hash(int(formula))
        if sizes.from_data(formula):  # No trial at other sizes would find the key that it equals.
            return hash(int(size))
        line = show_frame(user_place())
        decisions.extend(Decision(sympy.Ne(formula, key), line, True, True) for key in _keys_near(frame))
        return hash((formula, export))

    with sizes.answering(noting), quick_sizes(), patch.object(torch.SymInt, "__hash__", as_key):
        yield


def _asker() -> FrameType | None:
    frame = next(callers(), None)
    return frame if frame and is_users(frame.f_code.co_filename) else None


def _keys_near(frame: FrameType) -> list[int]:
    """The integers in the keys of the dicts and sets that the frame's code can name."""
    names = frame.f_code.co_names
    near = [*frame.f_code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, names)]
    for _ in range(2):  # As far as `self.config.sizes`.
        near += [getattr(item, name, None) for item in near if _has_fields(item) for name in names]
    keys = [key for item in near if isinstance(item, Mapping | Set) for key in _keys(item)]
    steps = itertools.pairwise(dis.get_instructions(frame.f_code))
    keys += [step.argval for step, after in steps if after.opname == "BUILD_CONST_KEY_MAP"]  # A dict's literal.
    return sorted(set(_integers(tuple(keys))))


def _keys(table: Any) -> Any:
    return dict.keys(table) if isinstance(table, dict) else table  # An OrderedDict would hash its keys again.


def _has_fields(item: Any) -> bool:
    return hasattr(item, "__dict__") and not isinstance(item, torch.Tensor | torch.SymInt) and item is not torch


def _integers(key: Any) -> Iterator[int]:
    if type(key) is int:
        yield key
    for part in key if isinstance(key, tuple) else ():
        yield from _integers(part)
