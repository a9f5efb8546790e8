"""Runs a saved package on Core ML, with the calls, input checks and output types of the simulator."""

from __future__ import annotations

import platform
import shutil
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mil_lower.apple import Model_pb2, ct
from mil_lower.compute_units import check_compute_units, default_compute_units
from mil_lower.device.validate_on_device import Compiled, from_feature, to_feature
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.package.reading import SavedPackage
from mil_lower.package.stages import split_thresholds
from mil_lower.simulator.features import accept_inputs, fit_dtype
from mil_lower.simulator.tensors import tensor_types

_ARRAY = Model_pb2.ArrayFeatureType
_DTYPES = {
    _ARRAY.FLOAT16: np.float16,
    _ARRAY.FLOAT32: np.float32,
    _ARRAY.DOUBLE: np.float64,
    _ARRAY.INT8: np.int8,
    _ARRAY.INT32: np.int32,
}

# A package is compiled once, whichever of its functions and compute units are used.
_COMPILED: weakref.WeakKeyDictionary[SavedPackage, Compiled] = weakref.WeakKeyDictionary()


class CoreMLState:
    """Core ML's state, read and written as the fp16 that it holds (rule A10). coremltools carries it as fp32."""

    def __init__(self, native: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.native, self.shapes = native, shapes

    def read_state(self, name: str) -> NDArray[np.float16]:
        self._shape(name)
        return np.array(self.native.read_state(name), np.float16)

    def write_state(self, name: str, value: ArrayLike) -> None:
        shape, array = self._shape(name), fit_dtype(f"State {name!r}", value, np.dtype(np.float16))
        if array.shape != shape:
            raise InvalidError(f"State {name!r} has shape {shape}, but was given {array.shape}.")
        self.native.write_state(name, array.astype(np.float32, order="C"))

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise InvalidError(f"There is no state {name!r}. This one holds: {', '.join(self.shapes) or 'nothing'}.")
        return self.shapes[name]


class CoreMLRuntime:
    """One function of a saved package, loaded by Core ML. `None` takes the default function or compute units."""

    def __init__(self, package: SavedPackage, function: str | None = None, compute_units: str | None = None) -> None:
        check_compute_units(compute_units)
        self._compute_units = compute_units or default_compute_units(package.spec)
        if platform.system() != "Darwin":
            raise UnsupportedError('Core ML runs only on macOS. On this system, choose the runtime "simulator".')
        code = package.function(function)
        self._package, self._description = package, code.description
        self._outputs = package.program.describe(function)[1].output
        self._types = tensor_types(code.body.inputs)
        self._states = {state.name: tuple(state.type.stateType.arrayType.shape) for state in self._description.state}

        self._function = code.name if package.program.is_multifunction else None
        self._model()

    def _model(self) -> Any:
        """Loaded again if other functions have taken its place."""
        package = self._package
        try:
            if package not in _COMPILED:
                _COMPILED[package] = Compiled(path := ct.utils.compile_model(str(package.path.absolute())))
                weakref.finalize(package, shutil.rmtree, path, ignore_errors=True)
            return _COMPILED[package].model(self._function, self._compute_units)
        except Exception as error:  # coremltools raises plain Exception too.
            raise UnsupportedError(
                f"Core ML on this Mac cannot load {package.path} for {self._compute_units}: {error}\n"
                "Check that its target is not newer than this macOS, and run `mil-lower inspect` on it."
            ) from error

    def make_state(self) -> CoreMLState:
        """Zeroed state, which also serves the package's other functions that declare the same states."""
        stateful = [name for name, described in self._package.program.descriptions.items() if described.state]
        if stateful and not self._states:
            # Core ML makes only the state of the function that it loaded.
            return CoreMLRuntime(self._package, stateful[0], self._compute_units).make_state()
        return CoreMLState(self._model().make_state() if self._states else None, self._states)

    def predict(self, inputs: Mapping[str, Any], state: CoreMLState | None = None) -> dict[str, Any]:
        """Runs the function. Outputs have their declared dtype, and a scalar has shape (1,)."""
        inputs, thresholds = split_thresholds(self._package.spec, inputs)
        # Core ML may end the process over a bad input (rule D11), so inputs are checked here first.
        accepted = accept_inputs(self._description.input, self._types, inputs)
        features = {
            feature.name: to_feature(from_feature(inputs[feature.name]), is_image=True)
            if feature.type.HasField("imageType")
            else to_feature(accepted[feature.name].astype(self._types[feature.name].dtype, copy=False), is_image=False)
            for feature in self._description.input
            if feature.name in inputs
        }
        native = self._native(state)
        self._model()
        try:
            call = (self._function, self._compute_units, features | thresholds, native)
            outputs, _ = _COMPILED[self._package].predict(*call)
        except RuntimeError as error:
            raise UnsupportedError(f"Core ML on this Mac failed to run the package: {error}") from error
        return {feature.name: _present(feature.type, outputs[feature.name]) for feature in self._outputs}

    def _native(self, state: CoreMLState | None) -> Any:
        if not self._states:
            return None
        if not isinstance(state, CoreMLState) or not self._states.items() <= state.shapes.items():
            raise InvalidError(f"The package keeps state ({', '.join(self._states)}). Pass one from make_state().")
        return state.native


def _present(declared: Model_pb2.FeatureType, value: Any) -> Any:
    if declared.HasField("multiArrayType"):
        # coremltools returns fp16 as fp32.
        return np.array(value, _DTYPES[declared.multiArrayType.dataType], order="C", ndmin=1)
    if declared.HasField("imageType") and value.mode == "RGBA":
        return value.convert("RGB")
    return value
