"""What a kernel is, and the table that finds one by op and opset. A kernel is the NumPy function for one MIL op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, TypeVar

from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.simulator.tensors import Array

OPSETS = {"CoreML5": 15, "CoreML6": 16, "CoreML7": 17, "CoreML8": 18, "CoreML9": 26}
"""The iOS version of each opset."""

Accumulator = Callable[[Array, Array, Array | None], Array]
"""Computes `a @ b + bias` for stacks of matrices that hold fp16 numbers, with a chip's roundings."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Option = TypeVar("_Option")


class EmptyError(ValueError):
    """The cause of an `UndefinedError`, if the op's result has no elements."""


class UndefinedError(InvalidError):
    """An op met values on which Core ML fails or gives an undefined result. `variable` is the op's result."""

    def __init__(self, message: str, op: str = "", variable: str = "") -> None:
        super().__init__(message)
        self.op = op
        self.variable = variable


@dataclass(frozen=True)
class Parameter:
    """How a kernel takes one of MIL's parameters. `convert` turns an array into Python values, if it wants those."""

    required: bool
    variadic: bool
    convert: Callable[[Any], Any] | None


@dataclass(frozen=True)
class Kernel:
    """The NumPy function for one MIL op. `KernelTable.simulates` explains the fields."""

    function: Callable[..., Any]
    parameters: Mapping[str, Parameter]
    exact: bool
    may_be_empty: bool
    overwrites: str | None
    takes_result_type: bool


class KernelTable:
    """Kernels by op. An op has one kernel for each iOS version in which its meaning changes."""

    def __init__(self, *parts: KernelTable) -> None:
        """An empty table, or the union of `parts`."""
        self.ops: dict[str, dict[int, Kernel]] = {}
        for part in parts:
            for op, versions in part.ops.items():
                for since, kernel in versions.items():
                    self._add(op, since, kernel)

    def simulates(
        self,
        op: str,
        *,
        since: int = 15,
        exact: bool = False,
        may_be_empty: bool = False,
        overwrites: str | None = None,
    ) -> Callable[[_Function], _Function]:
        """A decorator that adds a function as the kernel of `op`, from iOS version `since` on.

        The function's parameters have MIL's names and defaults. One that is annotated `int`, `float`, `bool`, `str` or
        a list of those gets Python values, and a `Sequence` gets all the values of a variadic argument. A parameter
        `result_type` is not MIL's: it gets the declared type of the op's result. A kernel raises ValueError on values
        that have no defined result. An op that sums products also has the parameter `accumulate`, which is given if it
        is to sum them as a chip does.

        `exact` says that the result needs no rounding, as when each float in it is copied from an operand.
        `may_be_empty` allows a result with no elements, which rule A6 otherwise forbids.
        `overwrites` names the one argument that the kernel may write to. That is a copy if anything else can see it.
        """

        def add(function: _Function) -> _Function:
            parameters = {name: _parameter(found) for name, found in inspect.signature(function).parameters.items()}
            takes_result_type = parameters.pop("result_type", None) is not None
            parameters.pop("accumulate", None)
            self._add(op, since, Kernel(function, parameters, exact, may_be_empty, overwrites, takes_result_type))
            return function

        return add

    def find(self, op: str, ios: int) -> Kernel | None:
        """The kernel for the meaning that `op` has in this iOS version."""
        versions = self.ops.get(op, {})
        return versions.get(max((since for since in versions if since <= ios), default=0))

    def _add(self, op: str, since: int, kernel: Kernel) -> None:
        versions = self.ops.setdefault(op, {})
        assert since not in versions, f"{op} is simulated twice"
        versions[since] = kernel


def choose(parameter: str, value: str, options: Mapping[str, _Option]) -> _Option:
    """The option that a string parameter names. Case is ignored, as in coremltools."""
    for name, option in options.items():
        if name.lower() == value.lower():
            return option
    raise UnsupportedError(f"{parameter} is {value!r}, and the simulator knows only {', '.join(options)}")


def _parameter(found: inspect.Parameter) -> Parameter:
    annotation = str(found.annotation).removesuffix(" | None")
    variadic = annotation.startswith("Sequence[")
    if variadic:
        annotation = annotation.removeprefix("Sequence[")[:-1]
    convert: Callable[[Any], Any] | None = None
    if annotation in ("int", "float", "bool", "str"):
        convert = methodcaller("item")
    elif annotation.startswith("list["):
        convert = _to_list
    return Parameter(found.default is found.empty, variadic, convert)


def _to_list(array: Any) -> Any:
    return array.ravel().tolist()
