"""The simulator's entry point."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.package.reading import SavedPackage, damaged
from mil_lower.simulator.execution import Observer
from mil_lower.simulator.features import accept_inputs, present_output
from mil_lower.simulator.preparation import prepare
from mil_lower.simulator.state import Buffer, State
from mil_lower.simulator.tensors import TensorType, tensor_type


class Simulator:
    """One function of a saved package, ready to run. `function=None` takes the package's default."""

    def __init__(self, package: SavedPackage, function: str | None = None) -> None:
        description, functions = package.spec.description, package.spec.mlProgram.functions
        described = {each.name: each for each in description.functions} or {"main": description}
        name = (description.defaultFunctionName or "main") if function is None else function
        if name not in described:
            raise InvalidError(f"{package.path} has no function {name!r}. It has: {', '.join(described)}.")
        if name not in functions:
            raise damaged(package.path, f"its program lacks the function {name!r}")

        self._description = described[name]
        self._block = prepare(package, functions[name])
        self._input_types = _types(functions[name].inputs)
        self._states = _state_types(functions[name])
        self._sibling_states = {k: v for each in functions.values() for k, v in _state_types(each).items()}
        body = functions[name].block_specializations[functions[name].opset]
        results = (result for op in body.operations for result in op.outputs if result.name in body.outputs)
        self._output_types = self._input_types | _types(results)

        inputs = {feature.name for feature in self._description.input}
        outputs = {feature.name for feature in self._description.output}
        if inputs != self._input_types.keys() - self._states.keys() or not outputs <= set(body.outputs):
            raise damaged(package.path, "its description and its program name different inputs or outputs")

    def make_state(self) -> State:
        """Zeroed state, which also serves the package's other functions."""
        return State(self._sibling_states | self._states)

    def predict(
        self, inputs: Mapping[str, Any], state: State | None = None, *, observe: Observer | None = None
    ) -> dict[str, Any]:
        """Runs the function. Outputs have their declared dtype, and a scalar has shape (1,).

        `observe(name, array)` sees each tensor that the top-level block computes, read-only and in its declared dtype.
        """
        with np.errstate(all="ignore"):
            values: dict[str, Any] = accept_inputs(self._description.input, self._input_types, inputs)
            values.update(self._buffers(state))
            results = dict(zip(self._block.outputs, self._block.run(values, observe), strict=True))
            return {
                feature.name: present_output(feature, self._output_types.get(feature.name), results[feature.name])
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


def _types(variables: Any) -> dict[str, TensorType]:
    return {variable.name: declared for variable in variables if (declared := tensor_type(variable.type))}


def _state_types(function: Any) -> dict[str, TensorType]:
    return _types(given for given in function.inputs if given.type.HasField("stateType"))
