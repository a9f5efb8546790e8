"""A block of prepared ops, and the loop that runs it.

A value is dropped as soon as its last reader has it, and lists of arguments are emptied as they are handed on. That
saves memory, and lets a scatter find that it alone holds its operand (see ownership.py).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.simulator.ownership import copy_views, is_unshared, make_writable
from mil_lower.simulator.registry import EmptyError, Kernel, UndefinedError
from mil_lower.simulator.tensors import FEW, Array, TensorType
from mil_lower.workflow.paging import release

FEW_ROWS = 128  # Below this, a matrix product spends much of its time reading the weight.

Observer = Callable[[str, Array], Array | None]
"""Is shown a tensor and its name. If it returns an array, the run goes on with that in the tensor's place."""
Values = dict[str, Any]
"""The live values of a running block, by name."""


@dataclass(eq=False)
class Step:
    """One op, with all that can be worked out before it runs."""

    op: str
    kernel: Kernel
    outputs: list[tuple[str, TensorType | None]]
    constants: dict[str, Any] = field(default_factory=dict)
    """The arguments that are the same in every run, by parameter."""
    operands: dict[str, str] = field(default_factory=dict)
    """For each parameter that takes one computed value unchanged, that value's name."""
    fetchers: dict[str, Callable[[Values], Any]] = field(default_factory=dict)
    """For each other parameter, a function that gathers or converts its values."""
    weights: list[Callable[[], Any]] = field(default_factory=list)
    """Functions that load the weights among `fetchers`. While the results are held, no fetch decodes them again."""
    blocks: list[Block] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    """The computed values that the op or its blocks read."""
    rounds: bool = True
    by_rows: bool = False
    """Whether it does the same to each row of `x`, its one computed operand, so that calls can share a product."""
    last_reads: list[str] = field(default_factory=list)
    """Those of `reads` that no later step needs."""
    unused_outputs: list[str] = field(default_factory=list)
    stale_states: list[str] = field(default_factory=list)
    """The states that will be written before they are next read, so that this step may overwrite their arrays."""

    def run(self, values: Values, known: Array | None = None) -> list[Any]:
        """Returns the op's results, and removes `last_reads` from `values`. `known` is from `run_stacked`."""
        try:
            arguments = self._take_arguments(values)
            if target := self.kernel.overwrites:
                spare = sum(values[state].array is arguments[target] for state in self.stale_states)
                if spare and not is_unshared(arguments, target, spare):
                    copy_views(values, arguments[target])
                make_writable(arguments, target, spare)
            results = self.kernel.function(**arguments) if known is None else known
            del arguments
            results = list(results) if isinstance(results, list | tuple) else [results]
            if len(results) != len(self.outputs):
                raise ValueError(f"it gives {len(results)} results, but declares {len(self.outputs)}")
            for index, (_, declared) in enumerate(self.outputs):
                if declared is not None:
                    results[index] = self._finish(results, index, declared)
            return results
        except UnsupportedError as error:
            if self.blocks:  # The inner step has already named itself.
                raise
            raise UnsupportedError(f"{self}: {error}.") from error
        except Error:
            raise
        except MemoryError as error:
            raise UnsupportedError(f"{self} needs more memory than this machine has. Try smaller inputs.") from error
        except TypeError as error:
            raise InvalidError(f"the package is damaged: {self} cannot take the types of its operands") from error
        except (ValueError, IndexError, ZeroDivisionError) as error:
            message = f"{self} has no defined result in Core ML: {str(error).strip()}. Check the inputs."
            raise UndefinedError(message, self.op, self._variable) from error

    def run_stacked(self, calls: Sequence[Values]) -> Sequence[Array | None]:
        """The kernel's result for each call, from one product. None for each, if that gains nothing or fails."""
        given = [values[self.operands["x"]] for values in calls]
        counts = [math.prod(x.shape[:-1]) for x in given]
        with suppress(ValueError, TypeError, MemoryError):  # `run` then meets the fault, and reports it.
            if max(counts) < FEW_ROWS:
                stacked = np.concatenate([x.reshape(count, -1) for x, count in zip(given, counts, strict=True)])
                others = self.constants | {parameter: fetch({}) for parameter, fetch in self.fetchers.items()}
                parts = np.split(self.kernel.function(x=stacked, **others), np.cumsum(counts[:-1]))
                return [part.reshape(*x.shape[:-1], -1) for part, x in zip(parts, given, strict=True)]
        return [None] * len(calls)

    def __str__(self) -> str:
        return f"{self.op} {self._variable!r}"

    @property
    def _variable(self) -> str:
        """The name that messages use for the op: its first result's, or for `write_state` the state's."""
        return self.outputs[0][0] if self.outputs else self.operands.get("input", "")

    def _take_arguments(self, values: Values) -> dict[str, Any]:
        arguments = self.constants.copy()
        for parameter, name in self.operands.items():
            arguments[parameter] = values[name]
        for parameter, fetch in self.fetchers.items():
            arguments[parameter] = fetch(values)
        if self.blocks:
            arguments["blocks"] = [Closure(block, values) for block in self.blocks]
        for name in self.last_reads:
            del values[name]
        return arguments

    def _finish(self, results: list[Any], index: int, declared: TensorType) -> Array:
        """Checks a result against its declared shape, and rounds it to its declared dtype."""
        overwrite = self.rounds and getattr(results[index], "size", 0) > FEW and is_unshared(results, index)
        array = np.asarray(results[index])
        if array.shape != declared.shape and not declared.allows(array.shape):
            raise ValueError(f"the result has shape {array.shape}, but is declared as {declared.shape}")
        if array.size == 0 and not self.kernel.may_be_empty:
            raise EmptyError(f"the result has shape {array.shape}, and tensors cannot be empty (rule A6)")
        return declared.hold(array, overwrite=overwrite) if self.rounds or array.dtype != declared.held_as else array


@dataclass
class Block:
    inputs: list[str]
    steps: list[Step]
    outputs: list[str]
    constant_outputs: Values
    captures: set[str]
    """The computed values that it reads from enclosing blocks."""
    setup: list[Step] = field(default_factory=list)
    """For a loop's body: steps that run only before the first iteration."""
    repeated: Block | None = None
    """For a loop's body: the block that takes its place after the first iteration."""

    def run(self, values: Values) -> list[Any]:
        """Runs the steps. `values` starts with the block's inputs and captures, and is changed along the way."""
        for step in self.steps:
            _store(step, step.run(values), values, None)
        return self._results(values)

    def run_side_by_side(self, runs: Sequence[tuple[Values, Observer | None]]) -> list[list[Any] | UndefinedError]:
        """Does each step for all runs before the next step. A run that meets an undefined result stops alone."""
        stopped: dict[int, UndefinedError] = {}
        running = list(enumerate(runs))
        for step in self.steps:
            held = [load() for load in step.weights]
            stacks = step.by_rows and len(running) > 1
            known = step.run_stacked([values for _, (values, _) in running]) if stacks else repeat(None)
            for (index, (values, observe)), result in zip(running, known, strict=False):
                try:
                    _store(step, step.run(values, result), values, observe)
                except UndefinedError as error:
                    stopped[index] = error
                    values.clear()
                    running = [run for run in running if run[0] != index]
            del held, known
            if step.kernel.overwrites:
                release()
            if not running:
                break
        return [stopped.get(index) or self._results(values) for index, (values, _) in enumerate(runs)]

    def _results(self, values: Values) -> list[Any]:
        values.update(self.constant_outputs)
        return [values[name] for name in self.outputs]


def _store(step: Step, results: list[Any], values: Values, observe: Observer | None) -> None:
    # A function of its own, so that no local variable still holds a result when the next step runs.
    for (name, declared), result in zip(step.outputs, results, strict=True):
        values[name] = result if observe is None or declared is None else _observed(name, result, declared, observe)
    for name in step.unused_outputs:
        del values[name]


def _observed(name: str, result: Array, declared: TensorType, observe: Observer) -> Array:
    shown = result.view() if result.dtype == declared.dtype else declared.copy_out(result)
    shown.flags.writeable = False
    replacement = observe(name, shown)
    if replacement is None:
        return result
    if not declared.allows(np.shape(replacement)):
        raise InvalidError(f"{name!r} is declared as {declared.shape}, and cannot become {np.shape(replacement)}.")
    return declared.hold(np.asarray(replacement))


class Closure:
    """A branch or a loop's block, with the outer values that it reads. This is what a kernel gets in `blocks`."""

    def __init__(self, block: Block, outer: Values) -> None:
        self._block = block
        self._captured = {name: outer[name] for name in block.captures}

    def call(self, arguments: list[Any]) -> list[Any]:
        """Runs the block. It takes the arguments over, and leaves their list empty."""
        block = self._block
        for step in block.setup:
            _store(step, step.run(self._captured), self._captured, None)
        self._block = block.repeated or block
        values = self._captured | dict(zip(block.inputs, arguments, strict=True))
        arguments.clear()
        return block.run(values)

    def call_once(self) -> list[Any]:
        """Runs a block that has no inputs, and gives it the captured values for good."""
        if self._block.inputs:
            raise ValueError("a branch cannot have inputs")
        return self._block.run(self._captured)


def plan_memory(steps: Sequence[Step], outputs: Sequence[str], states: Sequence[str]) -> None:
    """Walks the steps backwards, and marks where each value can be dropped and where a state's contents are stale."""
    needed = {*outputs, *states}
    stale: set[str] = set()
    for step in reversed(steps):
        step.unused_outputs = list({name for name, _ in step.outputs} - needed)
        step.last_reads = list(step.reads - needed)
        needed |= step.reads
        if step.op == "write_state" and step.operands.get("input") in states:
            stale.add(step.operands["input"])
        else:
            stale -= step.reads
        if step.kernel.overwrites:
            step.stale_states = list(stale)
