"""`mil_lower.load`: a saved package, called with the source model's names and types."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from mil_lower.graph.errors import InvalidError
from mil_lower.package.manifest import Manifest
from mil_lower.package.packing import pack_inputs, unpack_outputs
from mil_lower.package.reading import SavedPackage, read_package
from mil_lower.runtime.coreml import CoreMLRuntime
from mil_lower.simulator import Simulator

RUNTIMES = {"simulator": Simulator, "coreml": CoreMLRuntime}


def load(package: str | os.PathLike[str], *, runtime: str = "auto") -> Model:
    """Open a package. `runtime` is "simulator", "coreml", or "auto": Core ML on macOS and the simulator elsewhere."""
    if runtime == "auto":
        runtime = "coreml" if sys.platform == "darwin" else "simulator"
    if runtime not in RUNTIMES:
        raise InvalidError(f"runtime '{runtime}' is not one of auto, {', '.join(RUNTIMES)}")
    return Model(read_package(package), runtime)


class Model:
    """A package that another tool made is called under its own names and types."""

    def __init__(self, package: SavedPackage, runtime: str) -> None:
        description = package.spec.description
        self.runtime = runtime
        self.functions: list[str] = [function.name for function in description.functions] or ["main"]
        self._package, self._manifest = package, Manifest.of(package.spec)
        self._default: str = description.defaultFunctionName or self.functions[0]
        self._engines: dict[str, Any] = {}
        self._stateful = any(entry.state for entry in (description, *description.functions))
        self._state: Any = None
        self._engine(self._default)

    def make_state(self) -> Any:
        """Fresh, zeroed state, which all of the package's functions can use."""
        if not self._stateful:
            raise InvalidError(f"{self._package.path} has no state")
        return self._engine(self._default).make_state()

    def predict(self, inputs: Mapping[str, Any], state: Any = None, *, function: str | None = None) -> dict[str, Any]:
        """Run one function. Without `state`, a model that has some keeps its own from call to call."""
        name = function or self._default
        engine = self._engine(name)
        if state is None and self._stateful:
            state = self._state = self.make_state() if self._state is None else self._state
        if self._manifest is None or name not in self._manifest.functions:
            return dict(engine.predict(inputs, state))
        signature = self._manifest.functions[name]
        return unpack_outputs(signature, engine.predict(pack_inputs(signature, inputs), state))

    def _engine(self, name: str) -> Any:
        if name not in self.functions:
            raise InvalidError(f"the package has no function '{name}': its functions are {', '.join(self.functions)}")
        if name not in self._engines:
            named = name if self._package.spec.description.functions else None
            self._engines[name] = RUNTIMES[self.runtime](self._package, named)
        return self._engines[name]
