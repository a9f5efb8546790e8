"""A Mac for tests: the simulator in place of coremltools' native library.

All of coremltools' Python stays, so a call that does not fit its real signature fails here too. `fault` plants a
misbehaviour, as "<where>:<what>" or "<where>:<what>:<compute unit>".
"""

import os
import platform
import shutil
import signal
import sys
import tempfile
import time
import types
import weakref
from pathlib import Path

import numpy as np

from mil_lower.apple import ct
from mil_lower.package.reading import read_package
from mil_lower.simulator import Simulator

ROOT = Path(__file__).parents[3]
plans, devices = ct.models.compute_plan, ct.models.compute_device


def device(kind):
    return object.__new__(kind)


class PlanProxy:
    """Puts every op on the CPU, or, if the unit allows it, all but casts on the Neural Engine."""

    def __init__(self, path, unit):
        self.unit, package = unit, read_package(path, takes_part=True)
        functions = {
            name: plans.MLModelStructureProgramFunction([], self.block(code.block_specializations[code.opset]))
            for name, code in package.program.code.mlProgram.functions.items()
        }
        self.model_structure = plans.MLModelStructure(None, plans.MLModelStructureProgram(functions), None)
        if package.spec.HasField("pipeline"):
            stages = plans.MLModelStructurePipeline((("model0", self.model_structure),))
            self.model_structure = plans.MLModelStructure(None, None, stages)

    def block(self, block):
        ops = [
            plans.MLModelStructureProgramOperation(
                {},
                op.type,
                [plans.MLModelStructureProgramNamedValueType(output.name, None) for output in op.outputs],
                [self.block(inner) for inner in op.blocks],
                None,
            )
            for op in block.operations
        ]
        return plans.MLModelStructureProgramBlock([], ops, list(block.outputs))

    def get_compute_device_usage_for_mlprogram_operation(self, op):
        if op.operator_name == "const":
            return None
        on_engine = self.unit in ("ALL", "CPU_AND_NE") and op.operator_name != "cast"
        chosen = device(devices.MLNeuralEngineComputeDevice if on_engine else devices.MLCPUComputeDevice)
        return plans.MLComputePlanDeviceUsage(chosen, [chosen])

    def get_estimated_cost_for_mlprogram_operation(self, op):
        return None if op.operator_name == "cast" else plans.MLComputePlanCost(0.5)


def install(patch, fault=""):
    """`patch` is a `pytest.MonkeyPatch`. Returns what Core ML has compiled, has loaded, and still holds of inputs."""
    seen = types.SimpleNamespace(compiled=[], loaded=weakref.WeakSet(), most_loaded=0, held=[])
    where, what, only = [*fault.split(":"), "", ""][:3]

    def misbehave(place, unit=""):
        if place != where or only not in ("", unit):
            return False
        if what == "crash":
            print("the stand-in's last words", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if what == "hang":
            time.sleep(600)
        if what == "raise":
            raise RuntimeError(f"planted fault in {place}")
        return True

    class StateProxy:
        def __init__(self, state):
            self.state = state

        def read_state(self, name):
            return self.state.read_state(name).astype(np.float32)

        def write_state(self, name, value):
            self.state.write_state(name, as_native(value))

    class ModelProxy:
        def __init__(self, path, unit, function, hints, asset):
            assert path.endswith(".mlmodelc")
            misbehave("load", unit)
            self.unit, self.simulator = unit, Simulator(read_package(path, takes_part=True), function or None, unit)
            seen.loaded.add(self)
            seen.most_loaded = max(seen.most_loaded, len(seen.loaded))

        def newState(self):
            return StateProxy(self.simulator.make_state())

        def predict(self, inputs, state):
            seen.held = list(inputs.values())  # Core ML lets go of them a while after the call (rule D15).
            # An input of 13 is the one on which "unlucky" faults strike.
            unlucky = any(np.all(np.asarray(value) == 13) for value in inputs.values())
            skewed = misbehave("predict", self.unit) or (unlucky and misbehave("unlucky", self.unit))
            outputs = self.simulator.predict({k: as_native(v) for k, v in inputs.items()}, state and state.state)
            return {name: from_native(value * 1.1 if skewed else value) for name, value in outputs.items()}

        @staticmethod
        def compileModel(path):
            misbehave("compile")
            seen.compiled.append(path)
            return shutil.copytree(path, tempfile.mkdtemp(".mlmodelc"), dirs_exist_ok=True)

        @staticmethod
        def get_compute_plan(path, unit):
            misbehave("plan", unit)
            return plans.MLComputePlan(PlanProxy(path, unit))

        @staticmethod
        def get_available_compute_devices():
            return [device(devices.MLCPUComputeDevice), device(devices.MLNeuralEngineComputeDevice)]

    patch.setattr(platform, "system", lambda: "Darwin")
    patch.setitem(sys.modules, "coremltools.libcoremlpython", types.SimpleNamespace(_MLModelProxy=ModelProxy))
    patch.setattr(plans, "_MLComputePlanProxy", PlanProxy)
    for module in (ct.models.model, ct.models._compiled_model, plans):
        patch.setattr(module, "_MLModelProxy", ModelProxy)
    for module in (ct.models.model, ct.models._compiled_model, ct.models.utils):
        patch.setattr(module, "_macos_version", lambda: (26, 0))
    return seen


def as_native(value):
    """What coremlpython/CoreMLPythonArray.mm can wrap. Images must come from Pillow."""
    if isinstance(value, np.ndarray):
        assert value.dtype in (np.int8, np.int32, np.float32, np.float64)
        assert value.flags.writeable and min(value.strides) >= 0
    return value


def from_native(value):
    if isinstance(value, np.ndarray) and value.dtype == np.float16:
        return value.astype(np.float32)
    return value.convert("RGBA") if getattr(value, "mode", None) == "RGB" else value


def environment(folder, fault="", extra=""):
    """Variables with which every Python process, children included, starts as the stand-in and then runs `extra`."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'resource_tracker' not in ' '.join(sys.orig_argv):\n"
        "    sys.modules['torch'] = sys.modules['transformers'] = None  # Or coremltools spends seconds on them.\n"
        f"    sys.path.append({str(ROOT)!r})\n"
        "    import pytest\n"
        "    from tests.mil_lower.device import stand_in\n"
        "    del sys.modules['torch'], sys.modules['transformers']\n"
        f"    stand_in.install(pytest.MonkeyPatch(), {fault!r})\n"
        f"    {extra}\n"
    )
    return {**os.environ, "PYTHONPATH": str(folder), "TMPDIR": str(folder)}
