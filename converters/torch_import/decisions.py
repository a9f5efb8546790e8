"""Noting where a module's own code decides something by a flexible size, while it is exported.

PyTorch's guards do not tell these from its own assumptions. They also leave out a test such as `n == 1`, since PyTorch
takes every flexible size to be above 1.
"""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental import sym_node

from mil_lower.converters.torch_import import examples
from mil_lower.converters.torch_import.origins import show_frame, user_frame

_BETWEEN = (torch.__file__, sym_node.__file__, __file__)  # What runs between `if n > 8:` and the answer.


class Decision(NamedTuple):
    condition: Any  # What held, in SymPy, over PyTorch's symbols.
    line: str  # In the user's code.
    is_own: bool  # That line asked. Otherwise PyTorch did, in an op that the line called.


@contextmanager
def noting_decisions(tensors: Sequence[torch.Tensor]) -> Iterator[list[Decision]]:
    decisions: list[Decision] = []
    flexible = [size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)]
    if not flexible:
        yield decisions
        return
    sizes = flexible[0].node.shape_env
    evaluate = sizes.evaluate_sym_node

    def noting(node: Any, *args: Any, **kwargs: Any) -> Any:
        asked, count = node.expr, len(sizes.guards)  # Evaluating it may replace its symbols.
        answer = evaluate(node, *args, **kwargs)
        if asked.free_symbols and (line := _line(itertools.islice(_callers(), 1))):
            held = (asked if answer else ~asked) if node.pytype is bool else sympy.Eq(asked, answer)
            decisions.append(Decision(held, line, True))
        decisions.extend(Decision(guard.expr, _line(_callers()), False) for guard in sizes.guards[count:])
        return answer

    sizes.evaluate_sym_node = noting
    try:
        yield decisions
    finally:
        del sizes.evaluate_sym_node


def _callers() -> Iterator[tuple[str, int]]:
    """The file and line of each frame, from the one that asked about a size out to the module's `forward`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if (file := frame.f_code.co_filename) == examples.__file__:
            return
        if file not in _BETWEEN:
            yield file, line


def _line(callers: Iterable[tuple[str, int]]) -> str:
    return show_frame(user_frame(list(callers)[::-1]))
