"""Sparing PyTorch the algebra on flexible sizes that we have no use for. It would take most of an export's time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any
from unittest.mock import patch

import sympy
import torch

from mil_lower.converters.torch_import import private
from mil_lower.converters.torch_import.private import Sizes, formula_of


@lru_cache(maxsize=4096)
def is_hard(formula: Any) -> bool:
    """Whether PyTorch would take far longer to prove something of it than it takes us to try every size."""
    return bool(formula.has(*private.QUOTIENTS)) and not Sizes.from_data(formula)


@contextmanager
def quick_sizes() -> Iterator[None]:
    symbols_in, relations = cache(sympy.Basic.free_symbols.fget), sympy.core.relational
    with ExitStack() as stack:
        stack.enter_context(private.sparing_layouts(_RULES, _view))
        for owner, name, quicker in (
            # PyTorch asks these of the same few formulas many thousand times, and SymPy walks them anew each time.
            (sympy.Basic, "free_symbols", property(lambda formula: set(symbols_in(formula)))),
            (sympy.Expr, "is_number", property(cache(sympy.Expr.is_number.fget))),
            (sympy, "simplify", _cancelled),
            (relations, "is_eq", partial(_unless_hard, relations.is_eq)),
            (relations, "is_ge", partial(_unless_hard, relations.is_ge)),
        ):
            stack.enter_context(patch.object(owner, name, quicker))
        yield


def _cancelled(formula: Any, *_: Any, **__: Any) -> Any:
    """All that PyTorch wants of `simplify`, after it has divided a size by a common factor."""
    is_fraction = isinstance(formula, sympy.Expr) and formula.as_numer_denom()[1] != 1
    return sympy.cancel(formula) if is_fraction else sympy.sympify(formula)


def _unless_hard(decide: Callable[..., bool | None], a: Any, b: Any, *rest: Any) -> bool | None:
    if a != b and (is_hard(a) or is_hard(b)) and not (Sizes.from_data(a) or Sizes.from_data(b)):
        return None
    return decide(a, b, *rest)


def _view(x: torch.Tensor, shape: list[Any]) -> torch.Tensor | None:
    """A view of a tensor that is contiguous at all sizes. PyTorch would split and merge its axes one by one."""
    old, strides, new = (tuple(map(_formula, sizes)) for sizes in (x.shape, x.stride(), shape))
    if any(map(Sizes.from_data, (*old, *strides, *new))) or not _is_contiguous(old, strides) or x.numel() == 0:
        return None
    if new.count(-1) == 1 and 0 not in new:
        shape[new.index(-1)] = x.numel() // -math.prod(shape)
    if any(size < 0 for size in shape) or math.prod(shape) != x.numel():
        return None
    return x.as_strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], x.storage_offset())


def _formula(size: Any) -> Any:
    return formula_of(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)


@lru_cache(maxsize=1024)
def _is_contiguous(shape: tuple[Any, ...], strides: tuple[Any, ...]) -> bool:
    wanted = (sympy.Mul(*shape[axis + 1 :]) for axis in range(len(shape)))
    return all(n == 1 or a == b or _plain(a) == _plain(b) for n, a, b in zip(shape, strides, wanted, strict=True))


@lru_cache(maxsize=4096)
def _plain(formula: Any) -> Any:
    """Multiplied out. PyTorch puts `max(1, size)` in a stride, which only matters for a tensor without elements."""
    clamps = {clamp: clamp.args[1] for clamp in formula.atoms(private.MAX) if clamp.args[:-1] == (1,)}
    return sympy.expand_mul(formula.xreplace(clamps))


def _layer_norm(x: torch.Tensor, shape: Sequence[Any], *_: Any) -> tuple[torch.Tensor, ...]:
    for size, stated in zip(x.shape[-len(shape) :], shape, strict=True):
        private.assume(
            size == stated, lambda: f"a layer norm over {list(shape)} does not fit its input {list(x.shape)}"
        )
    moments = (*x.shape[: -len(shape)], *[1] * len(shape))
    return x.new_empty(x.shape), x.new_empty(moments), x.new_empty(moments)


# To find the shapes of these, PyTorch goes through every step of their formulas.
_RULES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.native_layer_norm.default: _layer_norm,
    torch.ops.aten.roll.default: lambda x, *_, **__: x.new_empty(x.shape),
}
