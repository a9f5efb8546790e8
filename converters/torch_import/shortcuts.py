"""Showing that a trace which leaves out a shortcut, such as `if rows.numel() == 0: continue`, gives the same results.

Few inputs lead to a shortcut. So tensors are replaced, in the module and in the trace alike, until the module takes the
shortcut and the trace does not. Their results must then agree.

- If the general path reads the masks that the question is about, those are replaced by ones that select nothing,
  everything, or a count near those that the question names.
- Otherwise it depends on the numbers whether the sides agree, as in `if (x > 9).any(): x = x.clamp(max=5)`. Then the
  tensors that the masks are made from are replaced, and scaled to the edge of what takes the shortcut.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch

from mil_lower.converters.reference import GraphReference, Step
from mil_lower.converters.torch_import.attributes import check_untraced
from mil_lower.converters.torch_import.conditions import Sizes, declared_ranges
from mil_lower.converters.torch_import.exporting import Flat
from mil_lower.converters.torch_import.makers import Maker, Makers
from mil_lower.converters.torch_import.private import TorchDispatchMode, pytree
from mil_lower.converters.torch_import.program import sort_results
from mil_lower.converters.torch_import.questions import is_rejection
from mil_lower.converters.torch_import.snapshot import Change, Snapshot
from mil_lower.converters.torch_import.structure import named_outputs
from mil_lower.converters.torch_import.tape import ALL
from mil_lower.converters.torch_import.tensors import array_of, tensor_of
from mil_lower.converters.torch_import.trials import STYLES, Results, Style, Trials, attempt, is_close, nudged
from mil_lower.converters.torch_import.watching import Shortcut
from mil_lower.graph import dims
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import Error
from mil_lower.graph.evaluation import compute_without_fp16
from mil_lower.graph.tracing import trace_truth
from mil_lower.graph.types import Array
from mil_lower.workflow.data import SOLE_FUNCTION

Edit = Callable[[Array], Array]

aten = torch.ops.aten

_NATURAL = (*STYLES[:4], STYLES[6], Style(1, 2, is_uniform=True), Style(0, 100, is_uniform=True))
_LOUD = 30
_GAINS, _HALVINGS = (-14.0, 20.0), 14  # As powers of two. The edge between them is found to within 0.15%.
_NUDGES = (1e-4, 1e-3)
_MOST_ELEMENTS = 2**23  # Of an input that grows until its masks can reach a limit.
_DECIDING = (aten.argmax, aten.argmin, aten.max, aten.min, aten.topk, aten.sort, aten.gt, aten.ge, aten.lt, aten.le)


class _Verdict(Enum):
    AGREES = None
    DIFFERS = ", and the other side of this branch gives another result"
    FAILS = ", and without this branch the module fails on the inputs that take it"
    UNKNOWN = ", and no trial could show that both sides of this branch give the same result"


_AGAINST = (_Verdict.DIFFERS, _Verdict.FAILS)


def fault_of(shortcut: Shortcut, witnesses: Mapping[str, Value], trials: Trials, flat: Flat) -> str | None:
    """What speaks against leaving the shortcut out, as the end of a sentence."""
    if all(_is_certain(witnesses[name], shortcut.question.answer) for name in shortcut.conditions):
        return None
    experiments = _Experiments(shortcut, witnesses, trials, flat)
    verdict = experiments.run(experiments.with_masks()) if shortcut.is_by_mask else _Verdict.UNKNOWN
    # Masks that were replaced may contradict what else the module computes. But only they can be given any count.
    is_open = verdict in (_Verdict.UNKNOWN, _Verdict.FAILS) and not (shortcut.is_by_mask and shortcut.question.limit)
    if is_open and (by_sources := experiments.run(experiments.with_sources())) is not _Verdict.UNKNOWN:
        verdict = by_sources
    if verdict not in _AGAINST:
        natural = experiments.run(experiments.with_inputs(_NATURAL if is_open or shortcut.has_twins else ()))
        if natural in _AGAINST or (is_open and shortcut.is_by_mask and verdict is _Verdict.UNKNOWN):
            verdict = natural
    if verdict is _Verdict.AGREES:
        check_untraced(flat, list(experiments.assigned.values()), trials.arrays(trials.traced, None))
    return verdict.value


def _is_certain(condition: Value, answer: bool) -> bool:
    truth = trace_truth(condition)
    return truth is not None and dims.bounds(truth) == (answer, answer)


@dataclass(frozen=True)
class _Trial:
    style: Style
    sizes: Sizes
    edits: Mapping[Maker, Edit] = field(default_factory=dict)
    only_first: bool = False  # Of the tensors that a maker makes, the others stay as they are.
    sets_masks: bool = False


def _selecting(count: int, from_end: bool, mask: Array) -> Array:
    places = np.arange(mask.size)
    return ((places[::-1] if from_end else places) < count).reshape(mask.shape)


def _scaled(sign: int, gain: float, x: Array) -> Array:
    """With the given sign, or its own for 0. A mask of 0 and 1 stays one, and a probability does not turn negative."""
    if np.isin(x, (0, 1)).all() or (sign < 0 <= x.min()):
        return x
    scaled = gain * (sign * (np.abs(x) + 1.0) if sign else x)
    return scaled if x.dtype.kind in "fc" else scaled.round().clip(-(2**30), 2**30)


_FILLS: tuple[Edit, ...] = (np.zeros_like, np.ones_like, lambda x: np.full_like(x, x.max(initial=0)))


def _edited(edit: Edit, x: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(edit(x)).astype(x.dtype)


def _edited_tensor(edit: Edit, tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor).copy_(tensor_of(_edited(edit, array_of(tensor)), tensor.dtype))


class _Editor(Makers):
    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self._trial = trial
        self.seen: Counter[Maker] = Counter()

    def visit(self, maker: Maker, tensor: torch.Tensor) -> torch.Tensor:
        self.seen[maker] += 1
        if maker not in self._trial.edits or (self._trial.only_first and self.seen[maker] > 1):
            return tensor
        return _edited_tensor(self._trial.edits[maker], tensor)


def _stable_topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(y.narrow(dim, 0, k).clone() for y in x.sort(dim=dim, descending=largest, stable=True))


class _Decisions(TorchDispatchMode):
    """Keeps the numbers that each argmax or threshold looks at, since its result hides most differences in them.

    It also puts equal elements in the graph's order. PyTorch may take any, which must not count as a difference.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._operands: dict[str, list[Array]] = defaultdict(list)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.sort.default, aten.sort.stable):
            settings = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
            result = aten.sort.stable(args[0], **settings | {"stable": True})
        elif op is aten.topk.default and args[0].ndim:
            result = _stable_topk(*args, **(kwargs or {}))
        else:
            result = op(*args, **(kwargs or {}))
        is_deciding = getattr(op, "overloadpacket", None) in _DECIDING or op is aten._to_copy.default
        if is_deciding and not pytree.tree_leaves(result)[-1].is_floating_point():
            for x in args[:2]:
                if isinstance(x, torch.Tensor) and x.is_floating_point():  # Sorted, as a shortcut may keep any order.
                    self._operands[f"{op} {list(x.shape)}"].append(np.sort(array_of(x), axis=None))
        return result

    def added_to(self, results: Results) -> Results:
        """Each is named by its op and shape, and by how many there are. Those that both sides have correspond."""
        lists = self._operands.items()
        return [*results, {f"{name} {i}/{len(xs)}": x for name, xs in lists for i, x in enumerate(xs)}]


class _Experiments:
    def __init__(self, shortcut: Shortcut, witnesses: Mapping[str, Value], trials: Trials, flat: Flat) -> None:
        self._shortcut, self._witnesses, self._trials, self._flat = shortcut, witnesses, trials, flat
        self._made = shortcut.sources | shortcut.earlier | shortcut.masks
        self._masks = [name for names in shortcut.masks.values() for name in names]
        graph, program = trials.source.graph, trials.source.program
        self._graph = graph.without_results()
        self._graph.outputs = graph.outputs | {name: witnesses[name] for name in (*shortcut.conditions, *self._masks)}
        self._graph.updates = graph.updates
        self._nodes, _ = sort_results(program, program.graph.output_node().args[0])
        self._is_half = any(held.dtype in (torch.bfloat16, torch.float16) for held in program.state_dict.values())
        self.assigned: dict[str, Change] = {}  # The attributes that only the shortcut assigns.

    def with_masks(self) -> Iterator[_Trial]:
        """At the counts at which the answer changes."""
        shortcut, question = self._shortcut, self._shortcut.question
        if not shortcut.masks or (sizes := self._sizes_for(question.limit)) is None:
            return
        tried = sorted({n for count in question.counts for n in count.telling() if count.at(n) != question.answer})
        for count in dict.fromkeys([*tried[:2], *tried[-2:]]):
            for style, from_end in ((Style(), False), (Style(_LOUD, 2), True)):
                yield (trial := self._selecting(count, sizes, style, from_end))
                if question.times > 1 and not shortcut.has_twins:  # The module would skip a twin, and so lose count.
                    yield replace(trial, only_first=True)

    def _selecting(self, count: int, sizes: Sizes, style: Style, from_end: bool = False) -> _Trial:
        counts = dict.fromkeys(self._shortcut.earlier if count else (), ALL) | dict.fromkeys(
            self._shortcut.masks, count
        )
        edits = {maker: partial(_selecting, n, from_end) for maker, n in counts.items()}
        return _Trial(style, sizes, edits, sets_masks=True)

    def _sizes_for(self, count: int) -> Sizes | None:
        """Sizes at which the masks have so many elements, or as many as they ever have. None if none are found."""
        sizes, ranges = self._trials.traced, declared_ranges(self._trials.shapes.values())
        while count > 1 and sizes:
            steps = self._steps(trial := self._selecting(ALL, sizes, Style()))
            if max(x.size for x in steps[0].inputs.values()) > _MOST_ELEMENTS or not (got := self._ours(trial, steps)):
                return None
            larger = {
                symbol: min([n for n in symbol.choices if n > size] or [2 * size, ranges[symbol][-1]])
                for symbol, size in sizes.items()
            }
            if larger == sizes or max(got[0][name].size for name in self._masks) >= count:
                break
            sizes = larger
        return sizes

    def with_sources(self) -> Iterator[_Trial]:
        sizes, styles = self._trials.traced, [Style(1)]
        if any(x.dtype.kind in "iu" for x in self._trials.sample.values()):
            styles.append(Style(1, 100))
        for maker, style in itertools.product(self._shortcut.sources, styles):
            yield from (_Trial(style, sizes, {maker: fill}) for fill in _FILLS)
            for sign in (0, 1, -1):

                def scaled(gain: float, maker: Maker = maker, style: Style = style, sign: int = sign) -> _Trial:
                    return _Trial(style, sizes, {maker: partial(_scaled, sign, gain)})

                yield self._edge(scaled) or scaled(_LOUD)

    def with_inputs(self, styles: Iterable[Style]) -> Iterator[_Trial]:
        yield from (_Trial(style, self._trials.traced) for style in styles)
        if edge := self._edge(lambda gain: _Trial(Style(gain), self._trials.traced)):
            yield edge

    def _edge(self, trial_at: Callable[[float], _Trial]) -> _Trial | None:
        """If a higher or a lower gain leaves the shortcut, the last that still takes it.

        `if (x > 1000).any(): x = x.clamp(max=255)` differs from its general case only just below 1000.
        """

        def takes(exponent: float) -> bool:
            steps = self._steps(trial := trial_at(2**exponent))
            return bool((got := self._program(trial, steps)) and self._takes_shortcut(got))

        if (is_quiet := takes(_GAINS[0])) == takes(_GAINS[1]):
            return None
        inside, outside = _GAINS if is_quiet else _GAINS[::-1]
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if takes(middle) else (inside, middle)
        return trial_at(2**inside)

    def run(self, trials: Iterable[_Trial]) -> _Verdict:
        found = _Verdict.UNKNOWN
        for trial in trials:
            verdict = self._compare(trial, self._steps(trial))
            # Rounding may tip one comparison, as of two boxes' overlap with a limit. That ends when the inputs move.
            again = (self._compare(trial, self._steps(trial, nudge)) for nudge in _NUDGES)
            if verdict in _AGAINST and _Verdict.AGREES not in again:
                return verdict
            found = found if verdict is _Verdict.UNKNOWN else _Verdict.AGREES
        return found

    def _compare(self, trial: _Trial, steps: list[Step]) -> _Verdict:
        if (got := self._ours(trial, steps)) and not self._takes_shortcut(got):
            return _Verdict.UNKNOWN
        try:
            want = self._theirs(trial, steps)
        except Error as error:  # Where the module rejects its input, no result can be wrong.
            return _Verdict.AGREES if got and error.__cause__ and is_rejection(error.__cause__) else _Verdict.UNKNOWN
        if isinstance(want, _Verdict):
            return want
        if got is None:
            return _Verdict.FAILS
        places = [(index, name) for index, results in enumerate(got) for name in results.keys() & want[index].keys()]
        if all(is_close(got[index][name], want[index][name]) for index, name in places):
            return _Verdict.AGREES
        try:
            near = self._theirs(trial, list(map(nudged, steps)))
        except Error:
            near = want
        near = want if isinstance(near, _Verdict) else near
        if any(near[index].get(name, x := want[index][name]).shape != x.shape for index, name in places):
            return _Verdict.UNKNOWN  # Rounding alone changes what is selected.
        agrees = all(is_close(got[index][name], want[index][name], near[index].get(name)) for index, name in places)
        return _Verdict.AGREES if agrees else _Verdict.DIFFERS

    def _steps(self, trial: _Trial, nudge: float = 0) -> list[Step]:
        steps = self._trials.steps(trial.sizes, trial.style, False)
        steps = [nudged(step, nudge) for step in steps] if nudge else steps
        return [
            replace(
                step, inputs={name: _edited(trial.edits.get(name, np.asarray), x) for name, x in step.inputs.items()}
            )
            for step in steps
        ]

    def _takes_shortcut(self, got: Results) -> bool:
        answer = self._shortcut.question.answer
        return any(results.get(name, answer) != answer for results in got for name in self._shortcut.conditions)

    def _edits(self, trial: _Trial) -> dict[str, Edit]:
        """By the names of the witnesses. Inputs are edited in the steps."""
        inner = {maker: edit for maker, edit in trial.edits.items() if maker not in self._trials.shapes}
        most = 1 if trial.only_first else None
        return {name: edit for maker, edit in inner.items() for name in self._made[maker][:most]}

    def _program(self, trial: _Trial, steps: list[Step]) -> Results | None:
        edits = {self._nodes[name]: partial(_edited_tensor, edit) for name, edit in self._edits(trial).items()}
        return attempt(replace(self._trials.source, module=None, graph=self._graph, edits=edits), steps)

    def _ours(self, trial: _Trial, steps: list[Step]) -> Results | None:
        """The program rounds and draws random numbers as the module does, unless the module's floats are widened.

        Only the graph has a `max` of nothing, and its like.
        """
        with _Decisions() as decisions:
            got = None if self._is_half else self._program(trial, steps)
        if got and (self._takes_shortcut(got) or not trial.sets_masks):
            return decisions.added_to(got)
        edits = {self._witnesses[name]: edit for name, edit in self._edits(trial).items()}

        def apply(node: Node, arrays: list[Array], attrs: dict[str, Any]) -> list[Array]:
            pairs = zip(node.outputs, compute_without_fp16(node, arrays, attrs), strict=True)
            return [_edited(edits[value], x) if value in edits else x for value, x in pairs]

        got = attempt(GraphReference({SOLE_FUNCTION: self._graph}, apply=apply), steps)
        return got and [{name: results[name] for name in self._graph.outputs} for results in got]  # Without its state.

    def _theirs(self, trial: _Trial, steps: list[Step]) -> Results | _Verdict:
        """The module's results, unless what else it does decides the trial."""
        flat, verdicts = self._flat, list[_Verdict]()

        def check_outputs(module: Any, args: Any, result: Any) -> None:
            verdicts.extend(_Verdict.DIFFERS for _ in named_outputs(result).keys() - self._nodes.keys())

        @contextmanager
        def watching() -> Iterator[None]:
            states = {id(flat.get_buffer(path)) for path in self._trials.source.buffers}
            with flat.mode.module.register_forward_hook(check_outputs):
                before = Snapshot(flat.mode.module)
                with _Editor(trial) as editor:
                    yield
                changes = before.changes()
            for change in changes:
                if before.is_buffer_write(change):
                    verdicts.extend([] if id(change.old) in states else [_Verdict.DIFFERS])
                elif change.path not in self._shortcut.assigned:
                    self.assigned[change.path] = change
            inner = () if trial.sets_masks else trial.edits.keys() - self._trials.shapes.keys()
            if any(editor.seen[maker] != len(self._made[maker]) for maker in inner):  # It skipped what was edited.
                verdicts.append(_Verdict.UNKNOWN)

        with _Decisions() as decisions:
            found, has_written = self._trials.results_and_writes(replace(self._trials.source, around=watching), steps)
        return _Verdict.DIFFERS if has_written else verdicts[0] if verdicts else decisions.added_to(found)
