"""The simulator's entry point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mil_lower.compute_units import check_compute_units
from mil_lower.graph.errors import InvalidError
from mil_lower.package.program import Function
from mil_lower.package.reading import SavedPackage, damaged
from mil_lower.package.stages import split_thresholds, suppression_of
from mil_lower.simulator.execution import Observer
from mil_lower.simulator.features import accept_inputs, present_output
from mil_lower.simulator.preparation import prepare
from mil_lower.simulator.registry import UndefinedError
from mil_lower.simulator.stages import run_later_stages
from mil_lower.simulator.state import Buffer, State
from mil_lower.simulator.tensors import TensorType, tensor_types
from mil_lower.simulator.units import arithmetic_of


@dataclass(frozen=True)
class Call:
    """The arguments of one `Simulator.run_program`."""

    inputs: Mapping[str, Any]
    state: State | None = None
    observe: Observer | None = None


class Simulator:
    """One function of a saved package, ready to run. `function=None` takes the package's default.

    With `compute_units` of "CPU_AND_NE" or "ALL", every eligible product is summed in fixed point (rule N5) and every
    eligible activation is a table (rule N7), even where Core ML would find it too small to move off the CPU. With
    "CPU_ONLY", fp16 products are summed in fp16 (rule B39). Otherwise all sums are in fp32.

    With `keep_weights=False`, a weight is decoded when an op needs it and dropped afterwards, and only 64 MB of the
    package's weights stay in memory. `run_programs` then decodes each weight once for many calls.
    """

    def __init__(
        self,
        package: SavedPackage,
        function: str | None = None,
        compute_units: str | None = None,
        keep_weights: bool = True,
    ) -> None:
        check_compute_units(compute_units)
        code = package.function(function)
        self._package, self._description = package, code.description
        self._input_types, self._states = tensor_types(code.body.inputs), _state_types(code)
        self._sibling_states: dict[str, TensorType] = {}
        for sibling in package.program.functions.values():
            self._sibling_states |= _state_types(sibling)
        own = package.parts_with(function) if package.parts else []
        self._parts = [Simulator(part, code.name, compute_units, keep_weights) for part in own]
        if self._parts:
            return
        self._block = prepare(package, code, arithmetic_of(code, compute_units), keep_weights)
        self._output_types = tensor_types(code.body.outputs)
        inputs = {feature.name for feature in self._description.input}
        outputs = {feature.name for feature in self._description.output}
        if inputs != self._input_types.keys() - self._states.keys() or not outputs <= set(self._block.outputs):
            raise damaged(package.path, "its description and its program name different inputs or outputs")

    def make_state(self) -> State:
        """Zeroed state, which also serves the package's other functions."""
        return State(self._sibling_states | self._states)

    def predict(
        self, inputs: Mapping[str, Any], state: State | None = None, *, observe: Observer | None = None
    ) -> dict[str, Any]:
        """Runs the function. Outputs have their declared dtype, and a scalar has shape (1,).

        `observe(name, array)` sees each tensor that the top-level block computes, read-only and in its declared dtype.
        If it returns an array, that is rounded to the declared dtype and takes the tensor's place from then on.
        """
        if suppression_of(self._package.spec) is None:
            return self.run_program(inputs, state, observe=observe)
        inputs, thresholds = split_thresholds(self._package.spec, inputs)
        return run_later_stages(self._package, self.run_program(inputs, state, observe=observe) | thresholds)

    def run_program(
        self, inputs: Mapping[str, Any], state: State | None = None, *, observe: Observer | None = None
    ) -> dict[str, Any]:
        """As `predict`, but without the later stages of a pipeline."""
        (result,) = self.run_programs([Call(inputs, state, observe)])
        if isinstance(result, UndefinedError):
            raise result
        return result

    def run_programs(self, calls: Sequence[Call]) -> list[dict[str, Any] | UndefinedError]:
        """Runs calls side by side, op by op. Gives each call's outputs, or the error that stopped it.

        The live tensors of all calls are in memory at once. No two calls may share a state.
        """
        if self._parts:
            return self._run_parts(calls)
        states = [call.state for call in calls if self._states and call.state is not None]
        if len(set(map(id, states))) < len(states):
            raise InvalidError("Calls that run side by side each need a state of their own.")
        with np.errstate(all="ignore"):
            results = self._block.run_side_by_side([(self._first_values(call), call.observe) for call in calls])
            return [result if isinstance(result, UndefinedError) else self._presented(result) for result in results]

    def _run_parts(self, calls: Sequence[Call]) -> list[dict[str, Any] | UndefinedError]:
        """Each part takes its inputs by name, from the caller's and from the outputs of the parts before it."""
        for call in calls:
            accept_inputs(self._description.input, self._input_types, call.inputs)
        values, errors = {n: dict(call.inputs) for n, call in enumerate(calls)}, dict[int, UndefinedError]()
        for part in self._parts:
            names = [feature.name for feature in part._description.input]
            due = {
                n: replace(calls[n], inputs={k: own[k] for k in names}) for n, own in values.items() if n not in errors
            }
            for n, found in zip(due, part.run_programs(list(due.values())) if due else [], strict=True):
                if isinstance(found, UndefinedError):
                    errors[n] = found
                else:
                    values[n] |= found
        return [errors.get(n) or {f.name: own[f.name] for f in self._description.output} for n, own in values.items()]

    def _first_values(self, call: Call) -> dict[str, Any]:
        return {**accept_inputs(self._description.input, self._input_types, call.inputs), **self._buffers(call.state)}

    def _presented(self, results: list[Any]) -> dict[str, Any]:
        named = dict(zip(self._block.outputs, results, strict=True))
        results.clear()  # The outputs are copies, so each call's arrays can go before the next call's are copied.
        return {
            feature.name: present_output(feature, self._output_types.get(feature.name), named[feature.name])
            for feature in self._description.output
        }

    def _buffers(self, state: State | None) -> dict[str, Buffer]:
        if not self._states:
            return {}
        if not isinstance(state, State):
            raise InvalidError(f"The package keeps state ({', '.join(self._states)}). Pass one from make_state().")
        buffers = {name: state._buffer(name) for name in self._states}
        for name, declared in self._states.items():
            if buffers[name].declared != declared:
                raise InvalidError(f"State {name!r} was made for another package. Pass one from this make_state().")
        return buffers


def _state_types(function: Function) -> dict[str, TensorType]:
    return tensor_types(value for value in function.body.inputs if value.is_state)
