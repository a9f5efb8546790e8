"""Running a module beside what was traced of it, at chosen sizes and on inputs that bring out a difference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mil_lower.converters.reference import GraphReference, Reference, Step
from mil_lower.converters.torch_import.conditions import Sizes
from mil_lower.converters.torch_import.failures import quietly
from mil_lower.converters.torch_import.origins import user_path
from mil_lower.converters.torch_import.reference import TorchReference
from mil_lower.converters.torch_import.tensors import array_of
from mil_lower.converters.torch_import.writes import undoing_writes
from mil_lower.graph import dims
from mil_lower.graph.constants import known
from mil_lower.graph.core import nested
from mil_lower.graph.errors import Error
from mil_lower.graph.types import Array
from mil_lower.workflow.data import SOLE_FUNCTION

Results = list[dict[str, Array]]

_CALLS = 3  # In a row, of a module with state.
_TOLERANCE = 1e-3  # Of the largest number in a result.
_NUDGE = 1e-5  # The relative change of an input that stands for rounding.


class Style(NamedTuple):
    """How to fill inputs and state. Zero stands for the sample's own numbers."""

    gain: float = 0  # Of the noise in floats.
    integers: int = 0  # They are drawn from below this.
    is_positive: bool = False
    is_uniform: bool = False  # All rows are the same.


STYLES = (
    Style(),
    Style(1, 2),
    Style(30),
    Style(1, 8, is_positive=True),
    Style(0, 100),
    Style(0, 5000),
    Style(1e-3),
    Style(1e4),
)


class Trials:
    """`sample` has an array for each input, and `traced` the sizes at which the trace is known to hold."""

    def __init__(self, source: TorchReference, sample: Mapping[str, Array], traced: Sizes) -> None:
        self.source, self.sample, self.traced = source, sample, traced
        self.shapes = {name: value.shape for name, value in source.inputs.items()}
        self.buffers = {user_path(path): array_of(held) for path, held in source.buffers.items()}
        self._graph = GraphReference({SOLE_FUNCTION: source.graph})
        self._program = replace(source, module=None)
        self._runs: dict[frozenset[object], bool] = {}
        self.is_random = not all(node.op.pure for node in nested(source.graph.nodes))

    def arrays(self, sizes: Sizes, style: Style | None, seed: int = 0) -> dict[str, Array]:
        """An array for every input of the module. Without a style they are the sample, cut or repeated."""
        rng, found = np.random.default_rng(seed), {}
        for name, value in self.source.inputs.items():
            array = _resized(self.sample[name], dims.substitute(value.shape, sizes))
            found[name] = np.asarray(known(value)) if value.is_known else _filled(name, array, style, rng)
            if style and style.is_uniform and array.ndim and not value.is_known:
                found[name] = _resized(found[name][(slice(1),) * (array.ndim - (array.dtype.kind == "f"))], array.shape)
        return found

    def runs(self, sizes: Sizes) -> bool:
        """Whether the module has a result at these sizes."""
        if (key := frozenset(sizes.items())) not in self._runs:
            self._runs[key] = any(self._wanted(self.steps(sizes, style)[:1]) for style in (None, STYLES[1]))
        return self._runs[key]

    def differs(self, sizes: Sizes, styles: int) -> bool:
        """Whether the module computes something else than the graph. Where it has no result, none can be wrong.

        They are compared on the first `styles` styles of input on which the module runs.
        The traced program draws the same random numbers as the module, and shows its buffers. Only the graph shows how
        ops were decomposed, and it runs where the program insists on a memory layout.
        """
        uses_program = self.source.module is not None and (styles > 1 or self.is_random)
        has_run_graph = False
        for style in (*STYLES, None):
            verdict = self._differs_from(self._program, sizes, style) if uses_program else None
            if verdict is None or not (verdict or has_run_graph):
                verdict = self._differs_from(self._graph, sizes, style)
                has_run_graph = verdict is not None
            styles -= verdict is not None
            if verdict or not styles:
                return bool(verdict)
        return False

    def _differs_from(self, ours: Reference, sizes: Sizes, style: Style | None) -> bool | None:
        """Whether `ours` differs from the module. None if it does at the traced sizes too, which proves nothing."""
        verdict = self._compare(ours, sizes, style)
        return None if verdict and self._compare(ours, self.traced, style) else verdict

    def _compare(self, ours: Reference, sizes: Sizes, style: Style | None) -> bool | None:
        is_graph = ours is self._graph  # It holds its state in a layout of its own, which only later calls show.
        steps = self.steps(sizes, style, set_state=not is_graph)
        if (want := self._wanted(steps)) is None:
            return None
        if (got := attempt(ours, steps)) is None:
            return True if is_graph or self.is_random else None
        places = [(i, name) for i in range(len(steps)) for name in (self.source.graph.outputs if is_graph else want[i])]
        if is_graph and self.is_random:
            return any(got[i][name].shape != want[i][name].shape for i, name in places)
        if all(is_close(got[i][name], want[i][name]) for i, name in places):
            return False
        # Another order of sums rounds otherwise, and some models make much of that.
        near = self._wanted([nudged(step) for step in steps]) or want
        return not all(is_close(got[i][name], want[i][name], near[i][name]) for i, name in places)

    def results(self, reference: TorchReference, steps: Sequence[Step]) -> Results:
        """The module's results. Its writes are undone, since at other sizes it may write into other tensors."""
        return self.results_and_writes(reference, steps)[0]

    def results_and_writes(self, reference: TorchReference, steps: Sequence[Step]) -> tuple[Results, bool]:
        """Also whether the module changed a buffer or a weight that the trace takes for a constant."""
        if reference.module is None:
            return _seeded(reference, steps), False
        mode = reference.module.mode
        with undoing_writes(mode.held) as written:
            found = _seeded(reference, steps)
        return found, any(not written[key].equal(mode.held.arrays[key][1]) for key in mode.registered & written.keys())

    def _wanted(self, steps: Sequence[Step]) -> Results | None:
        try:
            return self.results(self.source, steps)
        except Error:
            return None

    def steps(self, sizes: Sizes, style: Style | None, set_state: bool = True) -> list[Step]:
        graph, state = self.source.graph, {}
        if set_state and style and style != STYLES[0]:
            state = {name: _filled(name, held, style, np.random.default_rng(0)) for name, held in self.buffers.items()}
        calls = [self.arrays(sizes, style, seed) for seed in range(1, 1 + (_CALLS if graph.states else 1))]
        return [
            Step("trial", SOLE_FUNCTION, {name: call[name] for name in graph.inputs}, index > 0, {} if index else state)
            for index, call in enumerate(calls)
        ]


def _seeded(reference: Reference, steps: Sequence[Step]) -> Results:
    with torch.random.fork_rng(devices=[]), quietly():
        torch.default_generator.manual_seed(0)
        return list(reference.run(steps))


def attempt(reference: Reference, steps: Sequence[Step]) -> Results | None:
    try:
        return _seeded(reference, steps)
    except Error:
        return None


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _filled(name: str, sample: Array, style: Style | None, rng: np.random.Generator) -> Array:
    if style is None or not sample.size:
        return sample
    is_mask = sample.dtype.kind == "b" or "mask" in name
    if sample.dtype.kind in "fc" and not (is_mask and sample.max() == 1):
        noise = rng.standard_normal(sample.shape, np.float32)
        if style.gain or not sample.any():
            filled = (style.gain or 1) * (np.abs(noise) if style.is_positive else noise)
        else:
            filled = sample * (1 + 0.1 * np.clip(noise, -3, 3))
        return np.asarray(filled, sample.dtype)
    is_blank = not is_mask and sample.size > 1 and sample.min() == sample.max() >= 0
    if not (style.integers or is_blank):
        return sample
    limit = 2 if is_mask else style.integers or max(int(sample.max()), 1) + 1
    drawn = np.asarray(rng.integers(limit, size=sample.shape)).astype(sample.dtype)
    if limit == 2 and sample.ndim:
        drawn[..., 0] = sample[..., 0]  # A mask must leave something to look at.
    return drawn


def nudged(step: Step, by: float = _NUDGE) -> Step:
    rng = np.random.default_rng(0)
    floats = {name: array for name, array in step.inputs.items() if array.dtype.kind in "fc"}
    moved = {name: np.asarray(x * (1 + by * rng.standard_normal(x.shape)), x.dtype) for name, x in floats.items()}
    return replace(step, inputs={**step.inputs, **moved})


def is_close(got: Array, want: Array, nudged: Array | None = None, tolerance: float = _TOLERANCE) -> bool:
    """Whether the arrays agree within rounding. `nudged` is what `want` becomes by rounding alone."""
    if got.shape != want.shape:
        return False
    nudged = want if nudged is None or nudged.shape != want.shape else nudged
    if want.dtype.kind not in "fc":
        return bool(np.count_nonzero(got != want) <= 2 * np.count_nonzero(nudged != want))
    finite = np.isfinite(want) & np.isfinite(nudged)
    scale, spread = (float(np.abs(array).max(initial=0)) for array in (want[finite], want[finite] - nudged[finite]))
    return np.allclose(got, want, rtol=0, atol=tolerance * scale + 4 * spread + 1e-6, equal_nan=True)
