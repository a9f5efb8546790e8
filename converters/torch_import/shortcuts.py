"""Showing that a trace which leaves out a shortcut, such as `if rows.numel() == 0: continue`, gives the same results.

Few inputs lead to a shortcut. So the masks that it asks about are replaced, in the module and in the graph alike, by
ones that select nothing, everything, or a count near those that the question names. The module then takes the shortcut
and the graph does not, and their results must agree.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from mil_lower.converters.reference import GraphReference, Step
from mil_lower.converters.torch_import.exporting import Shortcut
from mil_lower.converters.torch_import.masks import Maker, Masks
from mil_lower.converters.torch_import.private import TorchDispatchMode
from mil_lower.converters.torch_import.program import sort_results
from mil_lower.converters.torch_import.questions import is_rejection
from mil_lower.converters.torch_import.reference import TorchReference
from mil_lower.converters.torch_import.tape import ALL
from mil_lower.converters.torch_import.trials import STYLES, Style, Trials, attempt, is_close, nudged
from mil_lower.graph import dims
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import Error
from mil_lower.graph.evaluation import compute_without_fp16
from mil_lower.graph.tracing import trace_truth
from mil_lower.graph.types import Array
from mil_lower.workflow.data import SOLE_FUNCTION

_STYLES = (Style(), Style(30, 2))
_NATURAL = (*STYLES[:4], STYLES[6], Style(1, 2, is_uniform=True), Style(0, 100, is_uniform=True))
_GAINS, _HALVINGS = (-14.0, 20.0), 9  # As powers of two. The edge between them is found to within 5%.
_DIFFERS = ", and the other side of this branch gives another result"


@dataclass(frozen=True)
class _Selection:
    """How many elements the masks of each maker select."""

    counts: Mapping[Maker, int] = field(default_factory=dict)
    only_first: bool = False  # Of the masks that a maker makes, the others stay as they are.


class _StableSorts(TorchDispatchMode):
    """PyTorch may sort equal elements in any order, which must not count as a difference."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.sort.default, torch.ops.aten.sort.stable):
            settings = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
            return torch.ops.aten.sort.stable(args[0], **settings | {"stable": True})
        return op(*args, **(kwargs or {}))


def _mask(shape: Sequence[int], count: int) -> Array:
    return np.arange(int(np.prod(shape))).reshape(shape) < count


def _tensor_mask(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.from_numpy(_mask(like.shape, count)).to(like)


def fault_of(shortcut: Shortcut, witnesses: Mapping[str, Value], trials: Trials) -> str | None:
    """What speaks against leaving the shortcut out, as the end of a sentence."""
    if all(_is_certain(witnesses[name], shortcut.question.answer) for name in shortcut.conditions):
        return None
    experiments = _Experiments(shortcut, witnesses, trials)
    trial_sets = [[(selection, style) for selection in _selections(shortcut) for style in _STYLES]]
    if shortcut.masks or not any(count.masks for count in shortcut.question.counts):
        trial_sets.append([(_Selection(), style) for style in _NATURAL])  # If the module cannot run on those masks.
    with _StableSorts():
        if (edge := experiments.edge()) and experiments.agrees(_Selection(), edge) is False:
            return _DIFFERS
    is_shown = False
    for cases in trial_sets:
        for selection, style in cases:
            with _StableSorts():
                agrees = experiments.agrees(selection, style)
            if agrees is False:
                return _DIFFERS
            is_shown |= bool(agrees)
        if is_shown and not shortcut.has_twins:
            break
    return None if is_shown else ", and no trial could show that both sides of this branch give the same result"


def _is_certain(condition: Value, answer: bool) -> bool:
    truth = trace_truth(condition)
    return truth is not None and dims.bounds(truth) == (answer, answer)


def _selections(shortcut: Shortcut) -> Iterator[_Selection]:
    """Those at which the answer changes, if the masks are large enough."""
    question = shortcut.question
    limits = {limit + step for count in question.counts for limit in count.limits for step in (-1, 0, 1)}
    tried = [n for n in sorted({0, 1, ALL, *limits}) if n >= 0 and question.counts[0].at(n) != question.answer]
    for count in dict.fromkeys([*tried[:2], *tried[-2:]]) if shortcut.masks else ():
        counts = dict.fromkeys(shortcut.earlier if count else (), ALL) | dict.fromkeys(shortcut.masks, count)
        yield _Selection(counts)
        if question.times > 1 and not shortcut.has_twins:  # The module would skip a twin, and so lose count.
            yield _Selection(counts, only_first=True)


class _Experiments:
    def __init__(self, shortcut: Shortcut, witnesses: Mapping[str, Value], trials: Trials) -> None:
        self._shortcut, self._witnesses, self._trials = shortcut, witnesses, trials
        graph = trials.source.graph
        self._graph = graph.without_results()
        self._graph.outputs = graph.outputs | {name: witnesses[name] for name in shortcut.conditions}
        self._graph.updates = graph.updates
        self._changes_constant = False  # The module has changed a buffer that the trace does not.

    def agrees(self, selection: _Selection, style: Style) -> bool | None:
        """None if the module does not take the shortcut, or cannot run."""
        steps = [self._with_masks(step, selection) for step in self._trials.steps(self._trials.traced, style, False)]
        # The program rounds and breaks ties as the module does. Only the graph has a `max` of nothing, and its like.
        got = attempt(self._program(selection), steps)
        shows_state = True  # The graph holds its state in a layout of its own.
        if got is None or (selection.counts and not self._takes_shortcut(got)):
            got, shows_state = attempt(self._ours(selection), steps), False
        if got and not self._takes_shortcut(got):
            return None
        try:
            want = self._theirs(steps, selection)
        except Error as error:  # Where the module rejects its input, no result can be wrong.
            return True if got and error.__cause__ and is_rejection(error.__cause__) else None
        if got is None or self._changes_constant:
            return False
        names = want[0].keys() & got[0].keys() if shows_state else self._trials.source.graph.outputs
        places = [(index, name) for index in range(len(steps)) for name in names]
        if self._trials.is_random:
            return None
        if all(is_close(got[index][name], want[index][name]) for index, name in places):
            return True
        near = self._theirs([self._with_masks(nudged(step), selection) for step in steps], selection)
        if any(near[index][name].shape != want[index][name].shape for index, name in places):
            return None  # Rounding alone changes what is selected.
        return all(is_close(got[index][name], want[index][name], near[index][name]) for index, name in places)

    def edge(self) -> Style | None:
        """If louder or quieter inputs leave the shortcut, the last that still take it.

        `if (x > 1000).any(): x = x.clamp(max=255)` differs from its general case only just below 1000.
        """

        def takes(exponent: float) -> bool:
            steps = self._trials.steps(self._trials.traced, Style(2**exponent), False)
            return bool((got := attempt(self._program(_Selection()), steps)) and self._takes_shortcut(got))

        if (is_quiet := takes(_GAINS[0])) == takes(_GAINS[1]):
            return None
        inside, outside = _GAINS if is_quiet else _GAINS[::-1]
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if takes(middle) else (inside, middle)
        return Style(2**inside)

    def _with_masks(self, step: Step, selection: _Selection) -> Step:
        chosen = {name: x for name, x in step.inputs.items() if name in selection.counts}
        masks = {name: _mask(x.shape, selection.counts[name]).astype(x.dtype) for name, x in chosen.items()}
        return replace(step, inputs={**step.inputs, **masks})

    def _takes_shortcut(self, got: Sequence[Mapping[str, Array]]) -> bool:
        answer = self._shortcut.question.answer
        return any(results[name] != answer for results in got for name in self._shortcut.conditions)

    def _counts(self, selection: _Selection) -> dict[str, int]:
        """By the names of the masks' witnesses."""
        made, most = self._shortcut.earlier | self._shortcut.masks, 1 if selection.only_first else None
        return {name: count for maker, count in selection.counts.items() for name in made[maker][:most]}

    def _program(self, selection: _Selection) -> TorchReference:
        source = self._trials.source
        nodes, _ = sort_results(source.program, source.program.graph.output_node().args[0])
        edits = {nodes[name]: partial(_tensor_mask, count=count) for name, count in self._counts(selection).items()}
        return replace(source, module=None, graph=self._graph, edits=edits)

    def _ours(self, selection: _Selection) -> GraphReference:
        counts = {self._witnesses[name]: count for name, count in self._counts(selection).items()}

        def apply(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
            pairs = zip(node.outputs, compute_without_fp16(node, arrays, attrs), strict=True)
            return [_mask(x.shape, counts[value]).astype(x.dtype) if value in counts else x for value, x in pairs]

        return GraphReference({SOLE_FUNCTION: self._graph}, apply=apply)

    def _theirs(self, steps: Sequence[Step], selection: _Selection) -> list[dict[str, Array]]:
        seen: Counter[Maker] = Counter()

        def visit(maker: Maker, mask: torch.Tensor) -> torch.Tensor:
            seen[maker] += 1
            if maker not in selection.counts or (selection.only_first and seen[maker] > 1):
                return mask
            return _tensor_mask(mask, selection.counts[maker])

        @contextmanager
        def watching() -> Iterator[None]:
            seen.clear()
            with Masks(visit):
                yield
            if (flat := self._trials.source.module) is not None:
                assigned = filter(flat.mode.held.is_buffer_write, flat.mode.held.changes())
                self._changes_constant |= any(id(change.old) not in states for change in assigned)

        states = self._state_ids()
        found, has_written = self._trials.results_and_writes(replace(self._trials.source, around=watching), steps)
        self._changes_constant |= has_written
        return found

    def _state_ids(self) -> set[int]:
        """Of the module's own tensors for the buffers that the trace changes."""
        if (flat := self._trials.source.module) is None or not self._trials.buffers:
            return set()
        with flat.mode.entered():
            return {id(flat.get_buffer(path)) for path in self._trials.source.buffers}
