"""Noting where a module's own code decides something by a flexible size, while it is exported.

PyTorch's guards do not tell these from its own assumptions. They also leave out a test such as `n == 1`, since PyTorch
takes every flexible size to be above 1.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental import sym_node

from mil_lower.converters.torch_import.origins import show_frame, user_frame

_BETWEEN = (torch.__file__, sym_node.__file__)  # What runs between `if n > 8:` and the answer.


class Decision(NamedTuple):
    condition: Any  # What held, in SymPy, over PyTorch's symbols.
    line: str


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
        asked = node.expr  # Evaluating it may replace its symbols.
        answer = evaluate(node, *args, **kwargs)
        if asked.free_symbols and (line := _asking_line(sys._getframe(1))):
            is_test = node.pytype is bool
            decisions.append(Decision((asked if answer else ~asked) if is_test else sympy.Eq(asked, answer), line))
        return answer

    sizes.evaluate_sym_node = noting
    try:
        yield decisions
    finally:
        del sizes.evaluate_sym_node


def _asking_line(frame: FrameType) -> str:
    """Empty if it is PyTorch that asks."""
    while frame.f_back and frame.f_code.co_filename in _BETWEEN:
        frame = frame.f_back
    return show_frame(user_frame([(frame.f_code.co_filename, frame.f_lineno)]))
