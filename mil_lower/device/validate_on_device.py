#!/usr/bin/env python3
"""Check a Core ML package on this Mac, or on a connected iPhone or iPad.

Runs the cases of a kit, written by `mil-lower verify --kit DIR`, under each compute unit. Prints a table and writes
results.json. Also writes results-differences.md, which says where the device's plan and arithmetic differ from
mil-lower's predictions. Needs NumPy and coremltools, and Pillow if the model takes images.

Exit status: 0 every case agrees, 1 something disagrees, fails or could not be checked, 2 nothing could be run.
"""

# This file is copied into each kit, with the few modules of mil_lower that judge a result. "Rule D4" and the like
# refer to docs/coreml-rules.md in that project.

from __future__ import annotations

import argparse
import asyncio
import importlib.util
import json
import math
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

JUDGE = "judge.zip"
if __name__ == "__main__":
    _here = Path(__file__).absolute().parent
    sys.path.insert(0, str(_here / JUDGE if (_here / JUDGE).exists() else _here.parents[1]))

from mil_lower.comparison.arrays import Figures, compare  # noqa: E402
from mil_lower.comparison.judging import TOGETHER, Case, Goal, Judge  # noqa: E402
from mil_lower.comparison.objects import compare_objects  # noqa: E402

MANIFEST = "kit.json"
PACKAGE, PARTS = "model.mlpackage", "parts"  # A kit has one or the other.
PLAN = "plan.json"
FORMAT, VERSION = "mil-lower-kit", 1
UNITS = ("CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE", "ALL")

_DEVICES = {"MLCPUComputeDevice": "CPU", "MLGPUComputeDevice": "GPU", "MLNeuralEngineComputeDevice": "NE"}
_MOST_ROWS = 25  # Of a table of differences.

Json = dict[str, Any]


def to_feature(value: Any, is_image: bool) -> Any:
    """An input as coremltools takes it. An image is `[height, width, 3]` in RGB order, or `[height, width]`."""
    array = np.asarray(value)
    if not is_image:
        return array if array.ndim else array.item()  # A detector's thresholds are plain numbers.
    from PIL import Image

    return Image.fromarray(array.astype(np.float32 if array.dtype.kind == "f" else array.dtype, order="C"))


def from_feature(value: Any) -> Any:
    """An output with an image turned into an array. Core ML adds an alpha channel to colour images."""
    if hasattr(value, "getbands"):
        return np.array(value.convert("RGB") if value.mode == "RGBA" else value)
    return value


def as_array(value: Any) -> Any:
    """Any output as an array. A classifier's probabilities are put in the order of their labels."""
    if isinstance(value, dict):
        return np.array([value[label] for label in sorted(value)], np.float64)
    return np.asarray(from_feature(value))


def judged(judge: Judge, got: Any, want: Any, noise: float = 0) -> Json:
    """One output of one case, which also counts towards what the judge says of all cases together."""
    got = as_array(got)
    got = got.reshape(()) if want.ndim == 0 and got.shape == (1,) else got
    if want.dtype == np.uint8 and got.shape == want.shape:  # A pixel may be rounded either way.
        want = want.astype(np.float32)
        got = np.where(np.abs(got - want) <= 1, want, got)
    judge.count(case := Case("", got, want, noise=noise))
    return _verdict(judge(case))


def _verdict(figures: Figures) -> Json:
    numbers = {"snr_db": figures.snr_db, "max_error": figures.max_error, "kl": figures.kl, "nans": figures.nans}
    numbers = {key: number for key, number in numbers.items() if number is not None and math.isfinite(number)}
    problem = f"{figures.snr_db:.1f} dB, {figures.problem}" if "snr_db" in numbers else figures.problem
    return {"ok": figures.passed, **numbers, **({} if figures.passed else {"problem": problem})}


def closeness(got: Any, simulated: Any) -> Json | None:
    """How near a device's floats are to the simulator's. None for other outputs."""
    got = as_array(got)
    if simulated.dtype.kind != "f" or got.size != simulated.size or not got.size:
        return None
    got, simulated = got.ravel(), simulated.ravel()
    equal = (got == simulated) | (np.isnan(got) & np.isnan(simulated))
    strays = ~equal & ~(np.isfinite(got) & np.isfinite(simulated))
    snr = _verdict(compare("", "", got[~strays], simulated[~strays], 0)).get("snr_db")
    return {"equal": int(equal.sum()), "size": got.size, "snr_db": snr, "not_finite": int(strays.sum())}


class Compiled:
    """The functions of a compiled package. Each holds a copy of the weights, so two at most stay loaded (rule N29)."""

    # Inputs that Core ML may still hold. It must not be their last owner (rule D15). The first is never given to it.
    _lent: ClassVar[list[Any]] = [np.empty(0)]

    def __init__(self, path: str) -> None:
        self.path = path
        self._loaded: dict[tuple[str | None, str], Any] = {}

    def model(self, function: str | None, unit: str) -> Any:
        import coremltools as ct

        if (model := self._loaded.pop((function, unit), None)) is None:
            self._loaded = dict(list(self._loaded.items())[-1:])
            # Unlike MLModel, which only warns (rule D1), this raises if the model does not load.
            model = ct.models.CompiledMLModel(self.path, compute_units=ct.ComputeUnit[unit], function_name=function)
        self._loaded[function, unit] = model
        return model

    def predict(self, function: str | None, unit: str, inputs: Json, state: Any) -> tuple[Json, float]:
        """The outputs, and the seconds that they took."""
        model, given = self.model(function, unit), dict(inputs)
        owners = list(map(sys.getrefcount, self._lent))
        self._lent[1:] = [array for array, count in zip(self._lent, owners, strict=True) if count > owners[0]]
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):  # coremltools would make its own fp32 copy of fp16 (rule D1).
                given[name] = value.astype(np.float32 if value.dtype == np.float16 else value.dtype, order="C")
                self._lent.append(given[name])
        start = time.perf_counter()
        outputs = model.predict(given, state=state)
        return outputs, time.perf_counter() - start


class Mac:
    """Core ML on this machine."""

    def __init__(self, package: Path, unit: str, scratch: Path) -> None:
        import coremltools as ct

        path = scratch / f"{package.stem}.mlmodelc"
        if not path.exists():  # The process of an earlier unit may have made it.
            ct.utils.compile_model(str(package), destination_path=str(path))
        self.ct, self.unit, self.compiled = ct, unit, Compiled(str(path))

    def obstacle(self, case: Json) -> str | None:
        return None

    def load(self, function: str | None) -> float:
        start = time.perf_counter()
        self.compiled.model(function, self.unit)
        return time.perf_counter() - start

    def make_state(self, function: str | None) -> Any:
        return self.compiled.model(function, self.unit).make_state()

    def predict(self, function: str | None, inputs: Json, state: Any) -> tuple[Json, float]:
        return self.compiled.predict(function, self.unit, inputs, state)

    def compute_plan(self) -> Any:
        unit = self.ct.ComputeUnit[self.unit]
        return self.ct.models.compute_plan.MLComputePlan.load_from_path(self.compiled.path, compute_units=unit)

    def hardware(self) -> str:
        devices = self.ct.models.MLModel.get_available_compute_devices()
        return f"macOS {platform.mac_ver()[0]} on {_chip()}, with {', '.join(map(_device_name, devices))}"

    def close(self) -> None:
        del self.compiled


class Phone:
    """Core ML on a connected device, through an app that coremltools builds and installs there (rule D7)."""

    def __init__(
        self, package: Path, unit: str, scratch: Path, name: str, team: str, earlier: Sequence[Any] = ()
    ) -> None:
        import coremltools as ct
        from coremltools.models.ml_program.experimental import async_wrapper, remote_device

        self.package, self.unit, self.wrapper = package, ct.ComputeUnit[unit], async_wrapper.MLModelAsyncWrapper
        self.models: dict[str | None, Any] = {}
        self.loop: asyncio.AbstractEventLoop = earlier[0].loop if earlier else asyncio.new_event_loop()
        if earlier:  # Another part of the model has prepared the device.
            self.device: Any = earlier[0].device
            return
        kinds = (remote_device.DeviceType.IPHONE, remote_device.DeviceType.IPAD)
        connected = [device for kind in kinds for device in remote_device.Device.get_connected_devices(kind)]
        chosen = [device for device in connected if name in ("", device.name, device.udid)]
        if len(chosen) != 1:
            names = ", ".join(repr(device.name) for device in connected) or "none"
            raise RuntimeError(f"--device must single out one unlocked device in developer mode; connected: {names}")
        credentials = remote_device.AppSigningCredentials(development_team=team)
        preparing = chosen[0].prepare_for_model_debugging(credentials=credentials, working_directory=scratch)
        self.device = self.loop.run_until_complete(preparing)

    def obstacle(self, case: Json) -> str | None:
        if case["stateful"]:
            return "coremltools cannot pass a state to a connected device"
        if not case["arrays_only"]:
            return "coremltools exchanges only float and int32 arrays with a connected device"
        return None

    def load(self, function: str | None) -> float | None:
        self.models[function] = model = self.wrapper.from_spec_or_path(
            str(self.package), weights_dir="", compute_units=self.unit, function_name=function, device=self.device
        )
        self.loop.run_until_complete(model.load())
        return _seconds(model.load_duration_in_nano_seconds)

    def make_state(self, function: str | None) -> Any:
        return None

    def predict(self, function: str | None, inputs: Json, state: Any) -> tuple[Json, float | None]:
        model = self.models[function]
        outputs = self.loop.run_until_complete(model.predict(inputs))
        return outputs, _seconds(model.last_predict_duration_in_nano_seconds)

    def compute_plan(self) -> Any:
        return self.loop.run_until_complete(next(iter(self.models.values())).retrieve_compute_plan())

    def hardware(self) -> str:
        return f"{self.device.name} ({self.device.type.value}, OS {self.device.os_version})"

    def close(self) -> None:
        self.device.session.stop()
        self.loop.close()


class Parts:
    """A model in several packages, which are called in turn. Each takes the outputs of those before it by name."""

    def __init__(self, targets: Sequence[Mac | Phone], calls: Sequence[Json]) -> None:
        self.targets, self._calls = targets, calls
        self.obstacle, self.hardware = targets[0].obstacle, targets[0].hardware

    def _with(self, function: str | None) -> list[tuple[Mac | Phone, Json]]:
        pairs = zip(self.targets, self._calls, strict=True)
        return [(target, calls[function or "main"]) for target, calls in pairs if (function or "main") in calls]

    def load(self, function: str | None) -> float | None:
        return sum(target.load(function) or 0 for target, _ in self._with(function)) or None

    def make_state(self, function: str | None) -> Any:
        return {}  # By part, each made when it is first needed.

    def predict(self, function: str | None, inputs: Json, state: Any) -> tuple[Json, float | None]:
        values, seconds = dict(inputs), 0.0
        for target, call in self._with(function):
            if call["stateful"] and target not in state:
                state[target] = target.make_state(function)
            own = state[target] if call["stateful"] else None
            outputs, taken = target.predict(function, {name: values[name] for name in call["inputs"]}, own)
            values, seconds = values | outputs, seconds + (taken or 0)
        return values, seconds or None


def check_unit(options: argparse.Namespace, unit: str, scratch: Path) -> Json:
    """Everything that touches Core ML. The result is saved before each step, so that a crash leaves what was done."""
    manifest = read_manifest(options.kit)
    result = _new_result(unit)

    def begin(step: str | None) -> None:
        result["step"] = step
        (scratch / f"{unit}.json").write_text(json.dumps(result), encoding="utf-8")

    targets: list[Mac | Phone] = []
    try:
        begin("compiling" if options.device is None else "preparing the device")
        for package in _packages(options.kit, manifest):
            if options.device is None:
                targets.append(Mac(package, unit, scratch))
            else:
                targets.append(Phone(package, unit, scratch, options.device, options.team, targets[:1]))
        target = Parts(targets, list(manifest["parts"].values())) if manifest.get("parts") else targets[0]
        for step in _steps(target, options, manifest, result):
            begin(step)
        passed = [case["ok"] for case in result["cases"]]
        result["status"] = "failed" if False in passed else "incomplete" if None in passed else "passed"
        begin(None)
    except Exception as error:  # coremltools raises plain Exception too.
        result.update(status="error", problem=str(error) or repr(error))
        begin(result["step"])
    finally:
        for each in targets[:1]:  # The others share its connection to a device.
            each.close()
    return result


def _packages(kit: Path, manifest: Json) -> list[Path]:
    return [kit / PARTS / name for name in manifest.get("parts", ())] or [kit / PACKAGE]


def _steps(target: Mac | Phone | Parts, options: argparse.Namespace, manifest: Json, result: Json) -> Iterator[str]:
    """Fills in `result`, and yields the name of each step before taking it."""
    for function in dict.fromkeys(case["function"] for case in manifest["cases"]):
        yield f"loading '{function}'" if function else "loading"
        result["load_ms"][function or "main"] = _milliseconds(target.load(function))

    state, state_is_lost = None, False
    judges = [Judge(**{**one, "goal": Goal(**one["goal"])}) for one in manifest.get("judges", [])]
    to_time: dict[str | None, tuple[Json, Json]] = {}
    for case in manifest["cases"]:
        yield f"running '{case['name']}'"
        verdict: Json = {"name": case["name"], "ok": None, "outputs": {}, "problem": target.obstacle(case)}
        if not case["continues"]:
            state = None
        elif state_is_lost and verdict["problem"] is None:
            verdict["problem"] = "it continues a case that did not run"
        if verdict["problem"] is None:
            inputs, expected = _read_case(options.kit, case)
            try:
                if case["stateful"] and state is None:
                    state = target.make_state(case["function"])
                outputs, _ = target.predict(case["function"], inputs, state if case["stateful"] else None)
            except Exception as error:
                verdict.update(ok=False, problem=str(error) or repr(error))
            else:
                verdict["outputs"] = _compare_outputs(outputs, expected, case, judges, manifest["min_snr"])
                verdict["ok"] = all(output["ok"] for output in verdict["outputs"].values())
                verdict["simulated"] = {
                    arithmetic: _compare_with_simulator(outputs, _read_outputs(options.kit / file, case))
                    for arithmetic, file in case.get("simulated", {}).items()
                }
                to_time.setdefault(case["function"], (case, inputs))
        state_is_lost = verdict["problem"] is not None
        result["cases"].append(verdict)
    for figures in (judge.together() for judge in judges):
        if figures and not figures.passed:
            result["cases"].append(
                {"name": TOGETHER, "ok": False, "outputs": {figures.name: _verdict(figures)}, "problem": None}
            )

    for function, (case, inputs) in to_time.items():
        yield f"timing '{case['name']}'"
        # The cases above were the warm-up. A fresh state each time keeps a decoder inside its context.
        states = (target.make_state(function) if case["stateful"] else None for _ in range(options.runs))
        seconds = [taken for state in states if (taken := target.predict(function, inputs, state)[1]) is not None]
        result["latency_ms"][function or "main"] = _milliseconds(statistics.median(seconds) if seconds else None)

    yield "reading the compute plan"
    try:
        result["hardware"] = target.hardware()
        for plan in (each.compute_plan() for each in (target.targets if isinstance(target, Parts) else [target])):
            structure = plan.model_structure
            program = structure.pipeline.sub_models[0][1].program if structure.pipeline else structure.program
            for name, function in program.functions.items():
                result["ops"] += _placements(plan, name, function.block)
    except Exception as error:  # Before macOS 14.4 there is none (rule D4), and the numbers still count.
        result["note"] = f"no compute plan: {error}"


def _compare_outputs(outputs: Json, expected: Json, case: Json, judges: list[Judge], min_snr: float) -> Json:
    if "thresholds" in case and expected.keys() <= outputs.keys():
        return {"objects": _verdict(compare_objects("", outputs, expected, case["thresholds"], min_snr))}
    found = {name: {"ok": False, "problem": "is missing"} for name in expected}
    for name in expected.keys() & outputs.keys():
        judge = judges[case["judges"][name]] if name in case.get("judges", {}) else Judge(name, Goal(min_snr))
        found[name] = judged(judge, outputs[name], expected[name], case.get("noises", {}).get(name, 0))
    return found


def _placements(plan: Any, function: str, block: Any) -> Iterator[Json]:
    for op in block.operations:
        usage = plan.get_compute_device_usage_for_mlprogram_operation(op)
        if usage is not None:  # Constants have none.
            cost = plan.get_estimated_cost_for_mlprogram_operation(op)
            yield {
                "function": function,
                "op": op.operator_name,
                "outputs": [output.name for output in op.outputs],
                "device": _device_name(usage.preferred_compute_device),
                "supported": [_device_name(device) for device in usage.supported_compute_devices],
                "cost": None if cost is None else cost.weight,
            }
        for inner in op.blocks:
            yield from _placements(plan, function, inner)


def _read_case(kit: Path, case: Json) -> tuple[Json, Json]:
    with np.load(kit / case["inputs"], allow_pickle=False) as stored:
        inputs = {
            name: to_feature(stored[f"arr_{k}"], name in case["images"]) for k, name in enumerate(case["input_names"])
        }
    return inputs, _read_outputs(kit / case["expected"], case)


def _read_outputs(file: Path, case: Json) -> Json:
    with np.load(file, allow_pickle=False) as stored:
        return {name: stored[f"arr_{k}"] for k, name in enumerate(case["output_names"])}


def _compare_with_simulator(outputs: Json, simulated: Json) -> Json:
    return {
        name: found for name in simulated if name in outputs and (found := closeness(outputs[name], simulated[name]))
    }


def _new_result(unit: str) -> Json:
    return {"unit": unit, "status": None, "step": "starting", "load_ms": {}, "latency_ms": {}, "cases": [], "ops": []}


def _chip() -> str:
    """The chip's name, such as "Apple M4". Placement and arithmetic depend on it."""
    try:
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return platform.machine()


def _device_name(device: Any) -> str:
    return _DEVICES.get(type(device).__name__, type(device).__name__)


def _seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / 1e9


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 3)


def check_unit_in_child(arguments: list[str], unit: str, scratch: Path, timeout: float) -> Json:
    """Checks a unit in a process of its own, since Core ML can abort its caller (rule D11)."""
    command = [sys.executable, __file__, "--child", unit, str(scratch), *arguments]
    log, saved = scratch / f"{unit}.log", scratch / f"{unit}.json"
    with log.open("wb") as output:
        try:
            code = subprocess.run(command, stdout=output, stderr=output, timeout=timeout, check=False).returncode
            ending = "crashed", (signal.strsignal(-code) if code < 0 else None) or f"exit status {code}"
        except subprocess.TimeoutExpired:
            ending = "timed out", f"not done after {timeout:g} s; allow more with --timeout"
    result: Json = json.loads(saved.read_text(encoding="utf-8")) if saved.exists() else _new_result(unit)
    if result["status"] is None:
        result["status"], result["problem"] = ending
    # The compiler's complaints reach only standard error.
    result["log"] = log.read_text(encoding="utf-8", errors="replace").splitlines()[-40:]
    return result


def format_results(results: list[Json]) -> str:
    def times(by_function: Json) -> str:
        shown = {name: f"{taken:.1f}" for name, taken in by_function.items() if taken is not None}
        return ", ".join(text if len(by_function) == 1 else f"{name} {text}" for name, text in shown.items()) or "-"

    rows = [("unit", "result", "cases", "worst SNR dB", "load ms", "latency ms", "ops by device")]
    remarks = []
    for result in results:
        unit, cases = result["unit"], result["cases"]
        snrs = [found["snr_db"] for case in cases for found in case["outputs"].values() if "snr_db" in found]
        devices = Counter(op["device"] for op in result["ops"]).most_common()
        rows.append(
            (
                unit,
                result["status"],
                f"{sum(bool(case['ok']) for case in cases)}/{len(cases)}",
                f"{min(snrs):.1f}" if snrs else "exact" if result["status"] == "passed" else "-",
                times(result["load_ms"]),
                times(result["latency_ms"]),
                ", ".join(f"{device} {count}" for device, count in devices) or "-",
            )
        )
        if "problem" in result:
            remarks.append(f"{unit}: {result['status']} while {result['step']}: {result['problem']}")
        if "note" in result:
            remarks.append(f"{unit}: {result['note']}")
        for case in cases:
            if case["problem"]:
                remarks.append(f"{unit}: '{case['name']}' did not run: {case['problem']}")
            for name, found in case["outputs"].items():
                if not found["ok"]:
                    remarks.append(f"{unit}: '{case['name']}', output '{name}': {found['problem']}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    hardware = list(dict.fromkeys(result["hardware"] for result in results if "hardware" in result))
    return "\n\n".join("\n".join(part) for part in (hardware, table, remarks) if part)


def format_differences(results: list[Json], plan: Json) -> str:
    """Markdown for a bug report. It holds names and shapes from the model, but no weights, inputs or outputs."""
    lines = ["## A device against mil-lower's predictions", "", "```", format_results(results), "```"]
    lines += ["", "### Plan, for CPU_AND_NE", "", *_plan_differences(results, plan)]
    lines += ["", "### Arithmetic", "", *_arithmetic_differences(results)]
    return "\n".join(lines) + "\n"


def _plan_differences(results: list[Json], plan: Json) -> list[str]:
    ops = [op for result in results if result["unit"] == "CPU_AND_NE" for op in result["ops"] if op["outputs"]]
    pairs = [(op, found) for op in ops if (found := plan.get(op["function"], {}).get(op["outputs"][0]))]
    if not pairs:
        return ["Not compared: the device gave no plan for CPU_AND_NE, or none of its ops has a predicted one's name."]

    groups: dict[tuple[str, str, str], list[Json]] = {}
    for op, predicted in pairs:
        ours = _standing(predicted["rule"] is None, predicted["device"])
        theirs = _standing("NE" in op["supported"], op["device"])
        if ours != theirs:
            rule = f" (rule {predicted['rule']})" if predicted["rule"] else ""
            groups.setdefault((op["op"], ours + rule, theirs), []).append(predicted)
    eligible = sum((predicted["rule"] is None) == ("NE" in op["supported"]) for op, predicted in pairs)
    placed = sum(predicted["device"] == op["device"] for op, predicted in pairs)
    total = sum(map(len, plan.values()))
    summary = (
        f"The device's plan covers {len(pairs)} of {total} ops. "
        f"Eligibility is as predicted for {eligible}, and the unit for {placed}."
    )
    # A wrong rule of eligibility often explains the other rows, so those come first.
    order = sorted(groups, key=lambda key: ("not eligible" not in key[1] + key[2], -len(groups[key])))
    rows = [(*key, str(len(groups[key])), f"{groups[key][0]['source']}: {groups[key][0]['result']}") for key in order]
    return [summary, *_table(("op", "predicted", "device", "count", "first node"), rows)]


def _standing(is_eligible: bool, device: str) -> str:
    return "not eligible" if not is_eligible else "on the NE" if device == "NE" else f"eligible, on the {device}"


def _arithmetic_differences(results: list[Json]) -> list[str]:
    rows = []
    for result in results:
        cases = [case["simulated"] for case in result["cases"] if case.get("simulated")]
        for arithmetic in ("fp32", "fixed-point"):
            if found := [figures for case in cases for figures in case.get(arithmetic, {}).values()]:
                equal, size, strays = (sum(each[key] for each in found) for key in ("equal", "size", "not_finite"))
                snrs = [each["snr_db"] for each in found if each["snr_db"] is not None]
                worst = f"{min(snrs):.1f}" if snrs else "exact" if equal == size else "-"
                rows.append((result["unit"], arithmetic, f"{equal} of {size}", worst, str(strays)))
    if not rows:
        return ["Not compared: no case has float outputs from both the device and the simulator."]
    summary = "The device's floats against the simulator's. Fixed-point sums should fit where the NE ran the products."
    return [summary, *_table(("unit", "simulated sums", "equal", "worst SNR dB", "differing NaN or infinite"), rows)]


def _table(heading: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    if not rows:
        return []
    shown = [heading, ("---",) * len(heading), *rows[:_MOST_ROWS]]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in shown]
    return ["", *lines, *(["", f"And {len(rows) - _MOST_ROWS} more rows."] if len(rows) > _MOST_ROWS else [])]


def read_manifest(kit: Path) -> Json:
    """Raises ValueError unless `kit` holds a kit, of any version."""
    try:
        manifest = json.loads((kit / MANIFEST).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{kit} is not a kit: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{kit} is not a kit: its {MANIFEST} is another program's")
    return manifest


def _check_setup(options: argparse.Namespace) -> None:
    if platform.system() != "Darwin":
        raise ValueError("this script needs macOS, since Core ML runs nowhere else. Copy the kit to a Mac")
    manifest = read_manifest(options.kit)
    if manifest.get("version") != VERSION:
        raise ValueError("the kit is of another version. Run the copy of this script that is inside it")
    files = [case[side] for case in manifest["cases"] for side in ("inputs", "expected")]
    files += [file for case in manifest["cases"] for file in case.get("simulated", {}).values()]
    for name in [*(path.relative_to(options.kit) for path in _packages(options.kit, manifest)), *files]:
        if not (options.kit / name).exists():
            raise ValueError(f"the kit lacks {name}. Copy the whole folder")
    if importlib.util.find_spec("coremltools") is None:
        raise ValueError("coremltools is missing. Run: pip install coremltools")
    if any(case["images"] for case in manifest["cases"]) and importlib.util.find_spec("PIL") is None:
        raise ValueError("the model takes images, which needs Pillow. Run: pip install pillow")


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    beside = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("kit", nargs="?", type=Path, help="default: this script's folder if it is a kit, else the current one")
    add("--unit", action="append", choices=UNITS, dest="units", help="may be repeated; default: all four")
    add("--runs", type=int, default=10, help="predictions to time (default: 10)")
    add("--timeout", type=float, default=1800, help="seconds to allow for each unit (default: 1800)")
    add("--device", nargs="?", const="", metavar="NAME", help="run on the connected iPhone or iPad; needs Xcode")
    add("--team", default="", metavar="ID", help="the Apple development team that signs the app for --device")
    add("-o", "--output", type=Path, metavar="JSON", help="default: results.json in the kit")
    add("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.runs < 1 or not 0 < options.timeout < float("inf"):
        parser.error("--runs and --timeout must be positive")
    # coremltools pastes the team into a shell command.
    if options.device is not None and not options.team.isalnum():
        parser.error("--device needs --team, the letters and digits of your Apple development team's ID")
    options.kit = (options.kit or (beside if (beside / MANIFEST).exists() else Path())).absolute()
    options.output = options.output or options.kit / "results.json"
    return options


def main(arguments: list[str]) -> int:
    options = parse_arguments(arguments)
    if options.child:
        check_unit(options, options.child[0], Path(options.child[1]))
        return 0
    try:
        _check_setup(options)
        results = []
        with tempfile.TemporaryDirectory() as scratch:
            for unit in dict.fromkeys(options.units or UNITS):
                print(f"Checking {unit} ...", file=sys.stderr)
                results.append(check_unit_in_child(arguments, unit, Path(scratch), options.timeout))
        print(format_results(results))
        passed = all(result["status"] == "passed" for result in results)
        report = {"passed": passed, "min_snr": read_manifest(options.kit)["min_snr"], "units": results}
        options.output.write_text(json.dumps(report, indent=1), encoding="utf-8")
        print(f"\nWrote {options.output}")
        if (options.kit / PLAN).exists():
            plan = json.loads((options.kit / PLAN).read_text(encoding="utf-8"))
            differences = options.output.with_name(f"{options.output.stem}-differences.md")
            differences.write_text(format_differences(results, plan), encoding="utf-8")
            print(f"Wrote {differences}, to paste into a bug report")
    except (OSError, ValueError) as error:
        print(f"Error: {error}.", file=sys.stderr)
        return 2
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
