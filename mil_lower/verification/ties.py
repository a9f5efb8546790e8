"""Differences that are not a package's fault: decisions near a tie, and a source that magnifies its own rounding.

An argmax, a top-k or a threshold can fall either way near a tie, and all that follows differs. So a package that
differs is run again, and where it decides a near tie otherwise, it is given the source's decision. What is left of the
difference is its own.

That needs the decision to have a name in the package, and the simulator. Otherwise the source is run with a slight
noise, and the package may differ about as much as the source then does from itself.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mil_lower.comparison.arrays import MASK, mean_square
from mil_lower.comparison.judging import near_tie
from mil_lower.comparison.parts import unmasked
from mil_lower.converters.reference import GraphReference, Reference, Step
from mil_lower.converters.source import Source
from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value, nested
from mil_lower.graph.evaluation import compute_seeded, compute_without_fp16
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.floats import isinf, isnan
from mil_lower.graph.readers import Readers
from mil_lower.graph.traits import Role
from mil_lower.graph.types import Array
from mil_lower.graph.weights import Weight
from mil_lower.package.names import identifier
from mil_lower.verification.subject import Subject

_FP32_ROUNDING = 2.0**-22
_BELOW_THE_GOAL = 8  # In dB: the noise that is put on the operand of a decision.
_FEW = 16
_LOST = 1e-5  # A radius below this share of the usual one is only rounding error.
_ALWAYS_NEAR = 2  # This many results may always differ, however few there are in all.
_GRID = 4  # Rounding has a boundary at every step, so this many times more of its results may differ.


class Decision(NamedTuple):
    node: Node
    result: Value
    copies: Sequence[Value]  # The result, and the same numbers reshaped or cast.


def decisions_of(graph: Graph) -> list[Decision]:
    """The nodes whose result jumps with floats that rounding can change. Sizes and masks are exact."""
    readers, found = Readers(graph.results), []
    inexact = {value for value in (*graph.inputs.values(), *graph.states.values()) if value.dtype.kind in "fc"}
    for node in nested(readers.nodes):
        inexact.update(value for value in node.operands if isinstance(value.data, Weight) and value.dtype.kind == "f")
        parameters = {v for v in node.operands if v.node is None and v.data is None and v.dtype.kind == "f"}
        if node.is_known or (inexact.isdisjoint(node.needs) and not parameters):
            continue
        inexact.update(value for value in node.outputs if value.dtype.kind in "fc")
        whole = [value for value in node.outputs if value.dtype.kind in "iub"]
        rounds = node.has(Role.ROUNDS | Role.SIGNS | Role.ANGLE) and node.op is not ops.cast
        has_ties = not node.regions and not node.op.moves and node.op not in (isnan, isinf)
        if has_ties and (results := whole or (node.outputs if rounds else ())):
            found.append(Decision(node, results[0], list(_copies(results[0], readers))))
    return found


def _copies(value: Value, readers: Readers) -> Iterator[Value]:
    yield value
    for node in readers.of(value):
        keeps = node.op is ops.cast and node.output.dtype.kind != "b" and value.dtype.kind != "f"
        if node.op is ops.reshape or keeps:
            yield from _copies(node.output, readers)


class Replay:
    """Runs a package in the simulator, with the source's decisions in place of those that differ by a near tie."""

    def __init__(self, subject: Subject, min_snr: float) -> None:
        self._subject, self._tie = subject, near_tie(min_snr)
        self._named: dict[str, dict[str, Decision]] = {}  # For each function, by the package's variable.
        self.all: set[Node] = set()
        self.flips: dict[Node, float] = {}  # For each decision, the largest share of its results that were replaced.
        for name, graph in subject.source.functions.items():
            decisions, top = decisions_of(graph), set(graph.nodes)
            variables = subject.variables(name) if decisions and not subject.foreign else set()
            ports = [port for port in subject.signatures[name].outputs if not port.image and not port.counts]
            named = self._named[name] = dict[str, Decision]()
            for decision in (decision for decision in decisions if decision.node in top):
                names = [identifier(value.name) for value in decision.copies if value.name]
                names += [port.feature for port in ports if graph.outputs[port.name] in set(decision.copies)]
                named |= dict.fromkeys(variables.intersection(names), decision)
            self.all |= {one.node for one in decisions}
        self._decisions = {one.node: one for named in self._named.values() for one in named.values()}
        self.loose = self.all - self._decisions.keys()  # The decisions that cannot be replaced.

    def __bool__(self) -> bool:
        return bool(self._decisions)

    def run(self, reference: Reference, steps: Sequence[Step]) -> Iterator[dict[str, Array]]:
        shown: dict[str, Array] = {}
        made: dict[Node, tuple[list[Array], Array]] = {}  # The source's operands and result.

        def decide(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
            results = compute_without_fp16(node, arrays, attrs)
            if decision := self._decisions.get(node):
                # The graph gives the operands, but the source's runtime may break an exact tie its own way.
                own = results[index := [value is decision.result for value in node.outputs].index(True)]
                theirs = next((shown[v.name] for v in decision.copies if v.name and v.name in shown), own)
                results[index] = theirs.reshape(own.shape).astype(own.dtype) if theirs.size == own.size else own
                made[node] = arrays, results[index]
            return results

        def observe(variable: str, array: Array) -> Array | None:
            if (decision := self._named[step.function].get(variable)) is None or decision.node not in made:
                return None
            operands, want = made[decision.node]
            if array.size != want.size:
                return None
            got = array.reshape(want.shape)
            if decision.node.has(Role.ANGLE):
                differs = _is_arbitrary(operands, got, want, self._tie)
            elif (differs := got != want.astype(got.dtype)).any():
                differs &= self._is_near(decision.node, operands, got, want, differs)
            if not differs.any():
                return None
            self.flips[decision.node] = max(float(differs.mean()), self.flips.get(decision.node, 0))
            return np.where(differs, want, got).reshape(array.shape)

        names = {value.name for one in self._decisions.values() for value in one.copies if value.name}
        package = self._subject.run(steps, "simulator", observe)
        sides = (
            reference.run(steps, names, shown.__setitem__),
            GraphReference(self._subject.source.functions, apply=decide).run(steps),
        )
        with np.errstate(all="ignore"):
            for step, *_ in zip(steps, *sides, strict=True):  # noqa: B007
                yield next(package)
                shown.clear()
                made.clear()

    def _is_near(self, node: Node, operands: list[Array], got: Array, want: Array, differs: Array) -> bool:
        """Whether operands within the goal's error of the source's could give the package's results."""
        most = min(self._tie * (_GRID if node.has(Role.ROUNDS) else 1), 0.5)
        is_rare = differs.sum() <= max(most * differs.size, _ALWAYS_NEAR)
        x = operands[0]
        if node.op.elementwise:
            index, slack = _varying_operand(node), self._tie * _scale(node, operands)
            ends = [_moved(node, operands, index, shift).astype(np.float64) for shift in (-slack, slack)]
            low, high = np.minimum(np.minimum(*ends), want), np.maximum(np.maximum(*ends), want)
            rounding = 2.0**-9 * np.abs(got) if node.has(Role.ROUNDS) and want.dtype.kind == "f" else 0
            return bool(is_rare and ((low - rounding <= got) & (got <= high + rounding)).all())
        axes = node.attrs.get("axes") or [node.attrs.get("axis")]
        if not node.has(Role.STEPS) or len(axes) != 1 or axes[0] is None or want.dtype.kind != "i":
            return False
        chosen = [(a if a.ndim == x.ndim else np.expand_dims(a, axes[0])).astype(np.int64) for a in (got, want)]
        if not (
            0 <= chosen[0].min() <= chosen[0].max() < x.shape[axes[0]]
            and np.diff(np.sort(chosen[0], axes[0]), axis=axes[0]).all()
        ):
            return False
        ours, theirs = (np.take_along_axis(x, places, axes[0]) for places in chosen)
        is_close = (ours == theirs) | (np.abs(ours - theirs) <= self._tie * _scale(node, operands))
        return bool(is_close.all() and (is_rare or chosen[0].shape[axes[0]] > 1))


def _is_arbitrary(point: Sequence[Array], got: Array, want: Array, tie: float) -> Array:
    """Where two angles differ because the point is on the negative axis, or is no more than rounding leaves of zero."""
    radius, apart = np.hypot(*point), np.abs(got - want)
    is_lost = (radius > 0) & (radius < _LOST * math.sqrt(mean_square(radius)))
    return np.asarray((apart > 2 * math.pi - tie) | (is_lost & (apart > tie)))


def _varying_operand(node: Node) -> int:
    return next((n for n, value in enumerate(node.operands) if value.dtype.kind in "fc" and not value.is_known), 0)


def _moved(node: Node, operands: list[Array], index: int, shift: float) -> Array:
    arrays = [array + shift if n == index else array for n, array in enumerate(operands)]
    return compute_without_fp16(node, arrays, node.attrs)[0]


def _scale(node: Node, operands: Sequence[Array]) -> float:
    """What an error in a decision's operand is measured against. Scores count by their spread, not their offset."""
    x = operands[_varying_operand(node)]
    shown = x[np.abs(x) < MASK]
    shown = shown[unmasked(shown)]
    size = math.sqrt(mean_square(shown))
    if node.op.elementwise or not shown.size:
        return size
    return max(math.sqrt(mean_square(shown - shown.mean())), size / _FEW if shown.size < _FEW else 0)


def disturbed_runs(
    source: Source, steps: Sequence[Step], loose: Collection[Node], min_snr: float
) -> list[Iterator[Mapping[str, Array]]]:
    """The source's graphs run as they are, and then with a slight noise on the operands of the `loose` decisions.

    Every float also moves by about what another order of summing does in fp32. Whole numbers stay.
    """

    def run(sign: int) -> Iterator[Mapping[str, Array]]:
        rng = np.random.default_rng(0)

        def jittered(x: Array, size: Array | float) -> Array:
            if x.dtype.kind not in "fc":
                return x
            noise = sign * size * math.sqrt(12) * (rng.random(x.shape, np.float32) - 0.5)
            return np.where((x == np.round(x)) | ~np.isfinite(x), x, x + noise).astype(x.dtype)

        def apply(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
            if sign and node in loose:
                index, size = _varying_operand(node), 10 ** (-(min_snr + _BELOW_THE_GOAL) / 20) * _scale(node, arrays)
                arrays = [jittered(array, size) if n == index else array for n, array in enumerate(arrays)]
            results = compute_seeded(node, arrays, attrs)
            is_exact = node.op.moves or node.is_known or node.regions or node.has(Role.COUNTS | Role.PICKS)
            return [jittered(x, np.abs(x) * _FP32_ROUNDING) for x in results] if sign and not is_exact else results

        with np.errstate(all="ignore"):
            yield from GraphReference(source.functions, apply=apply).run(steps)

    return [run(sign) for sign in ((0, 1, -1) if loose else (0, 1))]
