"""Following a module's calls while it is exported, to keep what the trials of its shortcuts will need."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from mil_lower.converters.torch_import import private
from mil_lower.converters.torch_import.makers import Maker, Makers, call_of
from mil_lower.converters.torch_import.questions import Interview, Question, Site
from mil_lower.converters.torch_import.tape import Tape
from mil_lower.graph.types import Array

Made = dict[Maker, list[str]]  # The names of witnesses for all that each maker made.

_SELECTIONS = (torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere, torch.where)
_MOST_ROUNDS = 512  # Of a loop over what is selected. Layers have up to so many experts.


class Shortcut(NamedTuple):
    """A question about a count, whose other side the trace leaves out."""

    site: Site
    question: Question
    conditions: list[str]
    masks: Made
    earlier: Made  # The masks that chose what those choose from.
    sources: Made  # The nearest tensors behind the masks that the results are computed from too.
    has_twins: bool  # Whether the module makes one of the masks more than once.
    is_by_mask: bool  # The masks alone make the general path agree, whatever numbers they were made from.
    assigned: Collection[str]  # The attributes that the general path assigns.


class Watch(Makers):
    """It also stands in for the calls that need numbers which the tape can tell."""

    def __init__(self, tape: Tape, interview: Interview, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tape, self._interview, self._node = tape, interview, tape.recorder.node_of
        self._makers: dict[Any, Maker] = {}
        self._made: dict[Maker, list[tuple[Tensor, Any]]] = defaultdict(list)
        for name, tensor in inputs.items():
            self.visit(name, tensor)

    def visit(self, maker: Maker, tensor: Tensor) -> Tensor:
        self._makers.setdefault(node := self._node(tensor), maker)
        self._made[maker].append((tensor, node))
        return tensor

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tape, changing = self._tape, self._interview.lessons.changing
        if not (args and isinstance(x := args[0], Tensor) and tape.recorder.is_current()):
            return func(*args, **kwargs)
        if func is Tensor.item and (real := tape.settled(x, changing)) is not None:
            with private.really_computing():
                return real.item()
        if func in (Tensor.numpy, Tensor.__array__) and (array := self._array(x)) is not None:
            array.flags.writeable = False  # A write would not reach the tensor.
            return array
        if func is Tensor.__bool__ and (answer := tape.compared_size(x, changing)) is not None:
            return bool(answer)
        if func in (torch.bincount, Tensor.bincount) and (counts := self._bincount(*args, **kwargs)) is not None:
            return counts
        if func in _SELECTIONS and len(args) == 1 and kwargs.keys() <= {"as_tuple"}:
            return self._selection(func, x, kwargs, x.shape)
        if func in (torch.unique, Tensor.unique) and len(args) == 1 and (bound := tape.index_bound(x)):
            return self._selection(func, x, kwargs, (bound,))
        return func(*args, **kwargs)

    def _array(self, x: Tensor) -> Array | None:
        """The numbers if they are settled. A row of counts, as of each expert's tokens, becomes symbols."""
        if (real := self._tape.settled(x, self._interview.lessons.changing)) is not None:
            with private.really_computing():
                return real.numpy(force=True).copy()
        if x.dtype == torch.int64 and x.ndim == 1 and _is_small(x.shape):
            return np.fromiter(x.tolist(), object)
        return None

    def _bincount(self, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor | None:
        """With a count for every index that there could be, where PyTorch stops at the largest that there is."""
        if weights is not None or not (bound := self._tape.index_bound(x)):
            return None
        if bound > minlength:
            self._interview.select_all(call_of(torch.bincount), self._node(last := x == bound - 1), last.any())
        return _hits(x, max(bound, minlength)).sum(0)

    def _selection(self, func: Any, x: Tensor, kwargs: dict[str, Any], shape: Sequence[Any]) -> Any:
        """If Python loops over it, as over the experts that have tokens, it gets all that could be selected."""
        if not _is_small(shape):
            return func(x, **kwargs)
        if (call := call_of(func)) not in self._interview.lessons.loops:
            first = private.pytree.tree_leaves(result := func(x, **kwargs))[0]
            if isinstance(length := first.shape[0], torch.SymInt):
                self._interview.lengths[private.formula_of(length)] = call
            return result
        mask = x != 0 if func in _SELECTIONS else _hits(x, shape[0]).any(0)
        self._interview.select_all(call, self._node(mask), mask.all())
        everything = torch.ones(shape, device=x.device) if func in _SELECTIONS else torch.arange(shape[0])
        return func(everything.to(x.device, x.dtype), **kwargs)

    def shortcuts(
        self, results: Iterable[Tensor], assigned: Collection[str], witness: Callable[[Any], str]
    ) -> list[Shortcut]:
        """`witness` makes an output of what it is given, and returns the name."""
        questions = {site: question for site, question in self._interview.questions.items() if question.is_shortcut}
        tape, found = self._tape, []
        needed = set(tape.behind(results)) if questions else set()

        @cache
        def names(maker: Maker) -> list[str]:
            return [witness(tensor) for tensor, _ in self._made[maker]]

        def made(nodes: Iterable[fx.Node]) -> Made:
            return {self._makers[node]: names(self._makers[node]) for node in nodes if node in self._makers}

        def is_intact(node: fx.Node) -> bool:
            """A witness shows a tensor as it is in the end."""
            alike = self._made.get(self._makers.get(node), ())
            return node.op == "placeholder" or all(other and not tape.is_overwritten(other) for _, other in alike)

        for site, question in questions.items():
            masks = [node for count in question.counts for node in count.masks]
            twins = tape.twins(masks, self._makers)
            sources, finds_nans = tape.sources(masks, needed)
            found.append(
                Shortcut(
                    site,
                    question,
                    conditions=list(map(witness, question.conditions)),
                    masks=made(masks + twins),
                    earlier=made(node for count in question.counts for node in count.earlier),
                    sources=made(filter(is_intact, sources)),
                    has_twins=bool(twins),
                    is_by_mask=not question.is_loop and (finds_nans or not masks or bool(needed & {*masks, *twins})),
                    assigned=assigned,
                )
            )
        return found


def _is_small(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= _MOST_ROUNDS


def _hits(indices: Tensor, count: int) -> Tensor:
    return indices.reshape(-1, 1) == torch.arange(count, device=indices.device)
