"""How to compute a Fourier transform on hardware that is fast at matrix products and slow at many small ops.

A plan's cost is counted in multiply-accumulates. The three prices below are the whole model. They are assumptions
about the ratio of arithmetic to memory traffic and dispatch on an accelerator, not measurements of a device.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import sympy

OP = 1_000_000  # Starting an op.
ELEMENT = 64  # A number written by an op that is not a matrix product.
STORED = 64  # A number in a table, which is shipped and then read on each call.

_SMOOTH = 2 * 3 * 5 * 7  # Bluestein's lengths have only these prime factors.
_LENGTHS_TRIED = 8


class Problem(NamedTuple):
    """`rows` transforms of length `n`. Inputs past `inputs` are zero, and outputs past `outputs` are not wanted."""

    n: int
    rows: int
    inputs: int
    outputs: int
    input_parts: int = 2  # 1 if the input is real.
    output_parts: int = 2  # 1 if only the real part is wanted.


class Stages(NamedTuple):
    """Cooley-Tukey, with one matrix product for each radix. A single radix is the dense transform."""

    cost: float
    radices: tuple[int, ...]


class Bluestein(NamedTuple):
    """A convolution with a chirp, by two transforms of a longer length that has small factors."""

    cost: float
    forward: tuple[int, ...]
    backward: tuple[int, ...]


def plan(problem: Problem) -> Stages | Bluestein:
    """The cheapest way."""
    plans: list[Stages | Bluestein] = [_stages(problem)]
    if not _is_smooth(problem.n):
        lengths = filter(_is_smooth, itertools.count(problem.inputs + problem.outputs - 1))
        plans += [_bluestein(problem, length) for length in itertools.islice(lengths, _LENGTHS_TRIED)]
    return min(plans, key=lambda found: found.cost)


def prefers_convolution(problem: Problem) -> bool:
    """Whether a strided convolution, which is dense, beats cutting out frames, windowing them and following `plan`."""
    framing = 7 * OP + 3 * ELEMENT * problem.rows * problem.n
    return _dense(problem).cost <= plan(problem).cost + framing


def _is_smooth(n: int) -> bool:
    return pow(_SMOOTH, n.bit_length(), n) == 0


def _product(columns: int, height: int, depth: int) -> float:
    """A [height, depth] table times that many columns."""
    return OP + height * depth * (columns + STORED)


def _turn(rows: int, n: int) -> float:
    """Multiplying by a table of n complex numbers: a flip, two products and a sum."""
    return 4 * (OP + ELEMENT * rows * 2 * n) + STORED * 3 * n


def _dense(problem: Problem) -> Stages:
    height, depth = problem.output_parts * problem.outputs, problem.input_parts * problem.inputs
    return Stages(_product(problem.rows, height, depth), (problem.n,))


@lru_cache(maxsize=4096)
def _stages(problem: Problem) -> Stages:
    n, rows = problem.n, problem.rows
    plans = [_dense(problem)]
    for radix in sympy.divisors(n)[1:-1]:
        rest = n // radix
        later = _stages(Problem(rest, rows * radix, rest, math.ceil(problem.outputs / radix), 2, problem.output_parts))
        first = _product(rows * rest, 2 * radix, problem.input_parts * math.ceil(problem.inputs / rest))
        # Three reshapes. The last product transposes its result for free; an earlier one needs an op for that.
        moves = 3 * OP + (OP + ELEMENT * rows * problem.output_parts * problem.outputs if len(later.radices) > 1 else 0)
        plans.append(Stages(first + _turn(rows, n) + moves + later.cost, (radix, *later.radices)))
    return min(plans)


def _bluestein(problem: Problem, length: int) -> Bluestein:
    forward = _stages(Problem(length, problem.rows, problem.inputs, length))
    backward = _stages(Problem(length, problem.rows, length, problem.outputs))
    turns = sum(_turn(problem.rows, size) for size in (problem.inputs, length, problem.outputs))
    return Bluestein(forward.cost + backward.cost + turns, forward.radices, backward.radices)
