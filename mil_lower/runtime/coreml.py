"""Runs a saved package on Core ML, with the calls, input checks and output types of the simulator."""

from __future__ import annotations

import platform
import shutil
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mil_lower.apple import Model_pb2, ct
from mil_lower.compute_units import FALLBACK, check_compute_units
from mil_lower.device.validate_on_device import Compiled, from_feature, to_feature
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.package.reading import SavedPackage
from mil_lower.package.stages import split_thresholds
from mil_lower.placement.loading import default_compute_units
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
_DEFAULTS: weakref.WeakKeyDictionary[SavedPackage, str] = weakref.WeakKeyDictionary()


def default_units(package: SavedPackage) -> str:
    """Those that the package is loaded with. They change if it fails to load."""
    if package not in _DEFAULTS:
        _DEFAULTS[package] = default_compute_units(package)
    return _DEFAULTS[package]


class CoreMLState:
    """Core ML's state, read and written as the fp16 that it holds (rule A10). coremltools carries it as fp32."""

    def __init__(self, natives: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.natives, self.shapes = natives, shapes  # By the tensor's name. Each part has an MLState of its own.

    def read_state(self, name: str) -> NDArray[np.float16]:
        self._shape(name)
        return np.array(self.natives[name].read_state(name), np.float16)

    def write_state(self, name: str, value: ArrayLike) -> None:
        shape, array = self._shape(name), fit_dtype(f"State {name!r}", value, np.dtype(np.float16))
        if array.shape != shape:
            raise InvalidError(f"State {name!r} has shape {shape}, but was given {array.shape}.")
        self.natives[name].write_state(name, array.astype(np.float32, order="C"))

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise InvalidError(f"There is no state {name!r}. This one holds: {', '.join(self.shapes) or 'nothing'}.")
        return self.shapes[name]


class CoreMLRuntime:
    """One function of a saved package, loaded by Core ML. `None` takes the default function or compute units."""

    def __init__(self, package: SavedPackage, function: str | None = None, compute_units: str | None = None) -> None:
        check_compute_units(compute_units)
        if platform.system() != "Darwin":
            raise UnsupportedError('Core ML runs only on macOS. On this system, choose the runtime "simulator".')
        self._package, self._asked, self._code = package, compute_units, package.function(function)
        self._types, self._states = tensor_types(self._code.body.inputs), _shapes(self._code.description.state)
        for part in package.parts_with(function):
            self._loaded(part, self._code.name)

    def _loaded(self, part: SavedPackage, function: str) -> tuple[Compiled, str | None, str]:
        """Loaded again if other functions have taken its place. Also gives its name for Core ML, and its units."""
        units, name = self._asked or default_units(self._package), function if part.program.is_multifunction else None
        try:
            if part not in _COMPILED:
                _COMPILED[part] = Compiled(path := ct.utils.compile_model(str(part.path.absolute())))
                weakref.finalize(part, shutil.rmtree, path, ignore_errors=True)
            _COMPILED[part].model(name, units)
        except Exception as error:  # coremltools raises plain Exception too.
            fault = f"Core ML on this Mac cannot load {part.path} for {units}: {error}"
            if self._asked or units == FALLBACK or part not in _COMPILED:
                advice = "Check that its target is not newer than this macOS, and run `mil-lower inspect` on it."
                raise UnsupportedError(f"{fault}\n{advice}") from error
            warnings.warn(f"{fault}\nIt is loaded for {FALLBACK}, without the Neural Engine.", stacklevel=2)
            _DEFAULTS[self._package] = FALLBACK
            return self._loaded(part, function)
        return _COMPILED[part], name, units

    def make_state(self) -> CoreMLState:
        """Zeroed state, which also serves the package's other functions that declare the same states."""
        natives, shapes = dict[str, Any](), dict[str, tuple[int, ...]]()
        for part in self._package.each:
            stateful = {name: own.state for name, own in part.program.descriptions.items() if own.state}
            if stateful:  # Core ML makes only the state of the function that it loaded.
                function = self._code.name if self._code.name in stateful else next(iter(stateful))
                compiled, name, units = self._loaded(part, function)
                natives |= dict.fromkeys(own := _shapes(stateful[function]), compiled.model(name, units).make_state())
                shapes |= own
        return CoreMLState(natives, shapes)

    def predict(self, inputs: Mapping[str, Any], state: CoreMLState | None = None) -> dict[str, Any]:
        """Runs the function. Outputs have their declared dtype, and a scalar has shape (1,)."""
        inputs, thresholds = split_thresholds(self._package.spec, inputs)
        described, types, states = self._code.description, self._types, self._states
        # Core ML may end the process over a bad input (rule D11), so inputs are checked here first.
        accepted = accept_inputs(described.input, types, inputs)
        values = thresholds | {
            feature.name: to_feature(from_feature(inputs[feature.name]), is_image=True)
            if feature.type.HasField("imageType")
            else to_feature(accepted[feature.name].astype(types[feature.name].dtype, copy=False), is_image=False)
            for feature in described.input
            if feature.name in inputs
        }
        if states and not (isinstance(state, CoreMLState) and states.items() <= state.shapes.items()):
            raise InvalidError(f"The package keeps state ({', '.join(states)}). Pass one from make_state().")
        for part in self._package.parts_with(self._code.name):
            own = part.program.descriptions[self._code.name]
            compiled, name, units = self._loaded(part, self._code.name)
            features = {feature.name: values[feature.name] for feature in own.input if feature.name in values}
            try:
                native = state.natives[own.state[0].name] if state and own.state else None
                outputs, _ = compiled.predict(name, units, features, native)
            except RuntimeError as error:
                raise UnsupportedError(f"Core ML on this Mac failed to run the package: {error}") from error
            values |= {feature.name: _present(feature.type, outputs[feature.name]) for feature in own.output}
        _, whole = self._package.program.describe(self._code.name)
        return {feature.name: values[feature.name] for feature in whole.output}


def _shapes(states: Iterable[Any]) -> dict[str, tuple[int, ...]]:
    return {state.name: tuple(state.type.stateType.arrayType.shape) for state in states}


def _present(declared: Model_pb2.FeatureType, value: Any) -> Any:
    if declared.HasField("multiArrayType"):
        # coremltools returns fp16 as fp32.
        return np.array(value, _DTYPES[declared.multiArrayType.dataType], order="C", ndmin=1)
    if declared.HasField("imageType") and value.mode == "RGBA":
        return value.convert("RGB")
    return value
