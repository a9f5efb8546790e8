"""`mil_lower.load`: a saved package, called with the source model's names and types."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from mil_lower.compute_units import check_compute_units
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.feeds import convert_exactly
from mil_lower.graph.types import FLOAT16, Array
from mil_lower.package.manifest import Port
from mil_lower.package.packing import input_types, pack, pack_inputs, unpack, unpack_outputs
from mil_lower.package.reading import SavedPackage, read_package
from mil_lower.package.signatures import function_of, record_of, signature_of
from mil_lower.package.stages import split_thresholds
from mil_lower.runtime.coreml import CoreMLRuntime, default_units
from mil_lower.simulator import Simulator
from mil_lower.workflow.data import Memory
from mil_lower.workflow.interpreter import Interpreter
from mil_lower.workflow.memories import HostMemories
from mil_lower.workflow.stages import POSITION, Generate

RUNTIMES = {"simulator": Simulator, "coreml": CoreMLRuntime}


def load(
    package: str | os.PathLike[str],
    *,
    runtime: str = "auto",
    compute_units: str | None = None,
    function: str | None = None,
) -> Model:
    """Open a package. `runtime` is "simulator", "coreml", or "auto": Core ML on macOS and the simulator elsewhere.

    `compute_units` is "CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE" or "ALL". The summary names the default for Core ML.
    The simulator has the arithmetic that is reported of those units, and by default sums in fp32.
    In a package of several models, `function` names the one that `predict` calls.
    """
    return Model(read_package(package, takes_part=True), runtime, compute_units, function)


def choose_compute_units(package: SavedPackage, runtime: str, compute_units: str | None) -> str | None:
    """What a runtime will use. The simulator needs none."""
    check_compute_units(compute_units)
    return compute_units or (default_units(package) if runtime == "coreml" else None)


def choose_runtime(runtime: str) -> str:
    if runtime not in ("auto", *RUNTIMES):
        raise InvalidError(f"runtime '{runtime}' is not one of auto, {', '.join(RUNTIMES)}")
    return runtime if runtime != "auto" else "coreml" if sys.platform == "darwin" else "simulator"


class State:
    """The tensors that a model keeps from call to call, under the source's names, dtypes and shapes."""

    def __init__(self, held: Any, ports: Mapping[str, Port], memories: Mapping[str, Memory]) -> None:
        self._held, self._ports, self._passed = held, ports, HostMemories(memories)
        self._written = 0  # The slots that calls have reached since position 0, with padding.
        self._owner: str | None = None  # Of several language models, the one whose cache this is.

    def read_state(self, name: str) -> Array:
        """A copy of one tensor."""
        if name in self._passed.arrays:
            return self._passed.arrays[name].copy()
        port = self._port(name)
        array: Array = self._held.read_state(port.feature if port else name)
        return unpack(port, array) if port else array

    def write_state(self, name: str, value: Any) -> None:
        """Set one tensor. It is rounded to fp16 (rule A10), unless the package keeps it exactly."""
        if port := self._port(name):
            array = convert_exactly(value, np.dtype(port.dtype), f"state '{name}'")
            if list(array.shape) != port.shape:
                raise InvalidError(f"state '{name}' has shape {port.shape}, but was given {list(array.shape)}")
            if name in self._passed.arrays:
                self._passed.arrays[name] = array.copy()
                return
            name, value = port.feature, convert_exactly(pack(port, array), FLOAT16, f"state '{name}'")
        self._held.write_state(name, value)
        self._written = 0  # Only the caller knows which positions it holds now.

    def _port(self, name: str) -> Port | None:
        if self._ports and name not in self._ports:
            raise InvalidError(f"there is no state '{name}': the states are {', '.join(self._ports)}")
        return self._ports.get(name)

    def _reach(self, stage: Generate, function: str, position: int) -> None:
        if stage.ring and not stage.ring.holds(position, self._written):
            raise InvalidError(
                f"its layers with a sliding window no longer hold what position {position} needs: "
                f"go back to position {self._written - stage.ring.back} at most, or start again from 0"
            )
        self._written = max(self._written if position else 0, position + stage.function(function).tokens)


class Model:
    """A package that another tool made is called under its own names and types."""

    def __init__(
        self, package: SavedPackage, runtime: str, compute_units: str | None = None, function: str | None = None
    ) -> None:
        self.runtime = choose_runtime(runtime)
        check_compute_units(compute_units)
        self._asked = compute_units
        self.functions: list[str] = list(package.program.descriptions)
        self.package, self._manifest = package, package.manifest
        self._signatures = self._manifest.functions if self._manifest else {}
        self._default = function_of(package, function)
        self._engines: dict[str, Any] = {}
        records = self._manifest.models if self._manifest else []
        self._memories = {name: memory for record in records for name, memory in record.workflow.memories.items()}
        self._stateful = bool(self._memories) or any(entry.state for entry in package.program.descriptions.values())
        self._own_states: dict[str | None, State] = {}  # By owner.
        self._engine(self._default)

    def __repr__(self) -> str:
        return f"<mil_lower model {str(self.package.path)!r}, runtime {self.runtime!r}>"

    @property
    def compute_units(self) -> str | None:
        return choose_compute_units(self.package, self.runtime, self._asked)

    def make_state(self) -> State:
        """Fresh, zeroed state, which all of the package's functions can use."""
        if not self._stateful:
            raise InvalidError(f"{self.package.path} has no state")
        ports = {port.name: port for signature in self._signatures.values() for port in signature.states}
        for port in (port for signature in self._signatures.values() for port in signature.inputs):
            if (memory := self._memories.get(port.name)) and port.shape == memory.shape:
                ports[port.name] = port
        return State(self._engine(self._default).make_state(), ports, self._memories)

    def predict(
        self, inputs: Mapping[str, Any], state: State | None = None, *, function: str | None = None
    ) -> dict[str, Any]:
        """Run one function. Without `state`, a model that has some keeps its own from call to call.

        The state also holds the memories that the package takes as inputs, unless they are among `inputs`.
        """
        if not isinstance(inputs, Mapping):
            raise InvalidError(f"inputs must be a mapping from names to arrays, not {type(inputs).__name__}")
        name = self._function(function)
        engine = self._engine(name)
        record = self._manifest.record_of(name) if self._manifest else None
        owner = record.name if record and record.workflow.memories else None
        if state is None and self._stateful:
            state = self._own_states[owner] = self._own_states.get(owner) or self.make_state()
        if state is not None and not isinstance(state, State):
            raise InvalidError(f"state must come from make_state(), not be a {type(state).__name__}")
        if state and owner:
            if state._owner not in (None, owner):
                raise InvalidError(f"this state holds the cache of '{state._owner}': make another for '{owner}'")
            state._owner = owner
        held = state._held if state else None
        if self._manifest is None:
            return dict(engine.predict(inputs, held))
        inputs, thresholds = split_thresholds(self.package.spec, inputs)
        signature, workflow = self._signatures[name], self._manifest.record_of(name).workflow
        passed = state._passed.inputs(input_types(signature)) if state and workflow.memories else {}
        lasting = {workflow.stream.padding: [0]} if workflow.stream and workflow.stream.padding else {}
        packed = pack_inputs(signature, {**lasting, **passed, **inputs})
        if signature.detector:
            return dict(engine.predict(packed | thresholds))
        workflow.check(name, packed)
        if state and workflow.generate and POSITION in packed:
            state._reach(workflow.generate, name, packed[POSITION].item())
        found = engine.predict(packed, held)
        if state and workflow.memories and passed.keys().isdisjoint(inputs):
            state._passed.store(packed, found)
        return unpack_outputs(signature, found) | {p.name: found[p.feature] for p in signature.outputs if p.image}

    def _function(self, name: str | None) -> str:
        """A function of the model that was loaded needs no prefix."""
        model = self._manifest.record_of(self._default).name if self._manifest else None
        own = f"{model}_{name}"
        if name not in self.functions and self._manifest and own in record_of(self.package, model).workflow.functions:
            return own
        return function_of(self.package, name or self._default)

    def _engine(self, name: str) -> Any:
        if name not in self._engines:
            self._engines[name] = RUNTIMES[self.runtime](self.package, name, self._asked)
        return self._engines[name]


def interpreter_for(model: Model, function: str | None = None) -> Interpreter:
    """For the workflow that has this function, or the default one. It has a state of its own."""
    package, state = model.package, model.make_state() if model._stateful else None
    workflow = record_of(package, function).workflow
    types = {name: input_types(signature_of(package, name)) for name in workflow.functions}
    return Interpreter(workflow, types, lambda name, inputs: model.predict(inputs, state, function=name))
