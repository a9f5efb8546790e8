"""Computing a size without a large number on the way.

44100·t // 16001 is small, but its product passes int32 when t is 48,696, and 2²⁴ (rule B33) long before. So a large
sum of products is never computed. It is divided term by term, and digit by digit, as on paper.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from mil_lower.graph import dims
from mil_lower.graph.dims import UNBOUNDED, Dim
from mil_lower.graph.errors import UnsupportedError

_EXACT = 2**24
_LEAST_BASE = 16  # With smaller digits, staying below 2²⁴ is not worth the ops.
_BASE = 2**12


@dataclass(frozen=True, eq=False)
class Term:
    """An int or a symbol, or one of the steps of `dims.interpret` on two other terms."""

    what: Any
    operands: tuple[Term, ...]
    low: int
    high: int
    peak: int  # The largest magnitude that it or any of its parts may have.

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


@dims.cached
def in_small_steps(size: Dim) -> Term:
    if not dims.is_bounded(size):
        return dims.interpret(size, _leaf, _step)
    term, (low, high) = dims.interpret(size, _leaf, _careful_step), dims.bounds(size)
    if term.peak <= UNBOUNDED or high - low > UNBOUNDED // 4 or max(-low, high) > UNBOUNDED:
        return term
    # Large terms cancel, as they do in a remainder. What is left is its own remainder by any larger number.
    return _add(_divide(_add(term, _leaf(-low)), _leaf(high - low + 1))[1], _leaf(low))


def _leaf(what: Any) -> Term:
    low, high = dims.bounds(what)
    return Term(what, (), low, high, max(-low, high))


def _step(step: str, a: Term, b: Term) -> Term:
    low, high = dims.step_bounds(step, (a.low, a.high), (b.low, b.high))
    return _leaf(low) if low == high else Term(step, (a, b), low, high, max(-low, high, a.peak, b.peak))


def _add(a: Term, b: Term) -> Term:
    return b if a.magnitude == 0 else a if b.magnitude == 0 else _step("add", a, b)


def _times(a: Term, b: Term) -> Term:
    return b if a.low == a.high == 1 else a if b.low == b.high == 1 else _step("mul", a, b)


def _minus(a: Term, b: Term) -> Term:
    return _add(a, _times(b, _leaf(-1)))


def _clip(term: Term, low: int, high: int) -> Term:
    return _step("minimum", _step("maximum", term, _leaf(low)), _leaf(high))


def _careful_step(step: str, a: Term, b: Term) -> Term:
    if step == "floor_div" and a.peak > _EXACT and b.low > 0:
        return _divide(a, b)[0]
    if step in ("maximum", "minimum") and max(a.peak, b.peak) > UNBOUNDED:
        excess = _minus(a, b)
        excess = _times(excess, _is_positive(excess))
        return _add(b, excess) if step == "maximum" else _minus(a, excess)
    return _step(step, a, b)


def _is_positive(term: Term) -> Term:
    """1 if the term is positive, else 0. A large term is first divided, rounding up, which keeps that answer."""
    for _ in range(term.peak.bit_length()):
        if term.peak > UNBOUNDED:
            term = _divide(_add(term, _leaf(_BASE - 1)), _leaf(_BASE))[0]
    return _clip(term, 0, 1)


def _divide(top: Term, divisor: Term) -> tuple[Term, Term]:
    """The quotient and the remainder. Only the quotient may still be a large sum of products."""
    limit = _EXACT if 2 * _LEAST_BASE * divisor.high <= _EXACT else UNBOUNDED
    if top.peak <= limit or top.what not in ("add", "mul"):
        return _divide_at_once(top, divisor)
    if divisor.peak > UNBOUNDED // 4:
        raise UnsupportedError("a size is a quotient of numbers that pass int32: narrow the ranges given to --dim")
    small, large = sorted(top.operands, key=lambda term: term.peak)
    quotient, rest = _divide(large, divisor)
    if top.what == "add":
        more, other = _divide(small, divisor)
        carry, rest = _divide_at_once(_add(rest, other), divisor)
        return reduce(_add, (quotient, more, carry)), rest
    # Horner's rule over the digits of the smaller factor, with the remainder taken after each.
    base = _leaf(limit // (2 * divisor.high))
    total = left = _leaf(0)
    for digit in _digits(small, base):
        carry, left = _divide_at_once(_add(_times(left, base), _times(rest, digit)), divisor)
        total = _add(_times(total, base), carry)
    return _add(_times(quotient, small), total), left


def _divide_at_once(top: Term, divisor: Term) -> tuple[Term, Term]:
    quotient = _step("floor_div", top, divisor)
    rest = _minus(top, _times(quotient, divisor))
    # The product lies within one divisor of the dividend, which intervals alone do not show.
    low, high = max(rest.low, 0), min(rest.high, divisor.high - 1)
    return quotient, _leaf(low) if low == high else replace(rest, low=low, high=high, peak=max(top.peak, divisor.peak))


def _digits(term: Term, base: Term) -> list[Term]:
    """The most significant first. That one has the sign."""
    digits = []
    while term.magnitude >= base.low:
        term, digit = _divide(term, base)
        digits.append(digit)
    return [term, *digits[::-1]]
