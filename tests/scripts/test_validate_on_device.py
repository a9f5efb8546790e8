import ast
import json
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from mil_lower.apple import ct, mb
from mil_lower.comparison.judging import Judge
from mil_lower.device import validate_on_device as script
from mil_lower.device.kit import Case, write_kit
from tests.mil_lower.device import packages, stand_in
from tests.mil_lower.device.packages import f16, filled
from tests.mil_lower.simulator.programs import save, spec

DOUBLED = Case({"x": f16(1, 2, 3)}, {"y": f16(2, 4, 6)})


@pytest.fixture(scope="module")
def doubler(tmp_path_factory):
    return packages.doubler(tmp_path_factory.mktemp("doubler"))


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    return packages.tally(tmp_path_factory.mktemp("tally"))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks one unit in this process."""

    def run(package, cases, *arguments, fault=""):
        kit = write_kit(tmp_path / "kit", package, cases, min_snr=35)
        stand_in.install(monkeypatch, fault)
        return script.check_unit(script.parse_arguments([str(kit), *arguments]), "ALL", tmp_path)

    return run


def step(function, x, y, continues=True):
    return Case({"x": f16(x)}, {"y": f16(y)}, function, continues)


@pytest.mark.parametrize(
    ("got", "want", "ok", "snr"),
    [
        ([3.0, 4.05], [3.0, 4.0], True, 40),
        ([3.0, 4.5], [3.0, 4.0], False, 20),
        ([1.0, np.nan], [1.0, 2.0], False, None),
        ([np.inf, np.nan], [np.inf, np.nan], True, None),
        ([np.inf], [-np.inf], False, None),
        ([1.0], [np.nan], False, None),
        ([0.0], [0.0], True, None),
        ([0.5], [0.0], False, None),
        ([100001], [100000], False, None),
        ([[1.0, 2.0]], [1.0, 2.0], False, None),
        ([2.0], 2.0, True, None),
        (np.uint8([199]), np.uint8([200]), True, None),
        (np.uint8([190]), np.uint8([200]), False, 26.02),
        ("cat", "dog", False, None),
        ({"b": 0.75, "a": 0.25}, [0.25, 0.75], True, None),
    ],
)
def test_compare(got, want, ok, snr):
    found = script.judged(Judge("y"), got, np.asarray(want))
    assert (found["ok"], found.get("snr_db")) == (ok, pytest.approx(snr, abs=0.01))
    json.dumps(found, allow_nan=False)


def test_reports_times_and_placement(check, doubler):
    result = check(doubler, [DOUBLED])
    assert result["status"] == "passed"
    assert result["load_ms"].keys() == result["latency_ms"].keys() == {"main"}
    assert result["ops"] == [
        {"function": "main", "op": "mul", "outputs": ["y"], "device": "NE", "supported": ["NE"], "cost": 0.5}
    ]


def test_state_carries_across_cases_and_functions_until_a_case_starts_afresh(check, tally):
    cases = [step(None, 2, 2, False), step("add", 1, 3), step("scale", 5, 15), step("add", 4, 4, False)]
    result = check(tally, cases)
    assert [case["ok"] for case in result["cases"]] == [True] * 4
    assert result["latency_ms"].keys() == {"add", "scale"}


def test_state_starts_late_and_outlives_a_function_without_any(check, tally):
    first, again = (Case(DOUBLED.inputs, DOUBLED.expected, "double", continues) for continues in (False, True))
    assert check(tally, [first, step("add", 2, 2), again, step("add", 1, 3)])["status"] == "passed"


def test_a_failed_prediction_spoils_only_the_cases_that_continue_it(check, tally):
    cases = [step("add", 13, 13, False), step("add", 1, 14), step("add", 1, 15), step("add", 4, 4, False)]
    result = check(tally, cases, fault="unlucky:raise")
    assert (result["status"], [case["ok"] for case in result["cases"]]) == ("failed", [False, None, None, True])
    assert "'case 1' did not run: planted fault" in script.format_results([result])


def test_classifier_of_images(check, tmp_path):
    right = {"classLabel": "green", "classLabel_probs": {"red": 0.0, "green": 1.0, "blue": 0.2}}
    cases = [Case({"x": filled(0, 255, 51)}, right), Case({"x": filled(255, 0, 51)}, right)]
    first, second = check(packages.colour_classifier(tmp_path), cases)["cases"]
    assert first["ok"]
    assert [found["ok"] for found in second["outputs"].values()] == [False, False]


def test_image_output(check, tmp_path):
    case = Case({"x": filled(0, 255, 51)}, {"y": filled(255, 0, 204)})
    assert check(packages.negative(tmp_path), [case])["status"] == "passed"


@pytest.mark.parametrize(
    ("fault", "status", "remark"),
    [
        ("compile:raise", "error", "ALL: error while compiling: planted fault in compile"),
        ("load:raise", "error", "ALL: error while loading: planted fault in load"),
        ("predict:skew", "failed", "ALL: 'case 1', output 'y': 20.0 dB, needs 35 dB"),
        ("plan:raise", "passed", "ALL: no compute plan: planted fault in plan"),
    ],
)
def test_faults_are_named(fault, status, remark, check, doubler):
    result = check(doubler, [DOUBLED], fault=fault)
    assert result["status"] == status
    assert remark in script.format_results([result])


@pytest.fixture
def phone(monkeypatch):
    """Replaces only what needs Xcode or a cable: the list of devices, the app, and the service inside it."""
    from coremltools.models.ml_program.experimental import async_wrapper, remote_device

    session = mock.create_autospec(remote_device._AppSession, instance=True)
    kind, state = remote_device.DeviceType.IPHONE, remote_device.DeviceState.CONNECTED
    device = remote_device.Device("My phone", kind, "id", "udid", "26.0", "23A", "enabled", state, None)

    def launch(self, build_directory, working_directory, credentials, clean):
        assert credentials.development_team == "TEAM1"
        return session

    async def load_on_device(device, compiled_model_path, compute_units, function_name, optimization_hints):
        assert device.session is session
        model = ct.models.CompiledMLModel(str(compiled_model_path), compute_units, function_name)
        service = mock.create_autospec(remote_device._RemoteMLModelService, instance=True)
        service.predict.side_effect = lambda inputs: model.predict(inputs)
        service.load_duration_in_nano_seconds, service.last_predict_duration_in_nano_seconds = 7_000_000, 2_000_000
        return service

    async def retrieve_compute_plan(self):
        return ct.models.compute_plan.MLComputePlan.load_from_path(str(self._compiled_model_path), self.compute_units)

    monkeypatch.setattr(remote_device._DeviceCtl, "get_devices", lambda: [device])
    monkeypatch.setattr(remote_device.Device, "_build_and_launch_model_runner_app", launch)
    monkeypatch.setattr(remote_device._RemoteMLModelService, "load_on_device", load_on_device)
    assert callable(async_wrapper.MLModelAsyncWrapper.retrieve_compute_plan)
    monkeypatch.setattr(async_wrapper.RemoteMLModelAsyncWrapper, "retrieve_compute_plan", retrieve_compute_plan)
    return session


def test_phone_reports_its_own_times(check, doubler, phone):
    result = check(doubler, [DOUBLED], "--device", "--team", "TEAM1")
    assert (result["status"], result["load_ms"], result["latency_ms"]) == ("passed", {"main": 7}, {"main": 2})
    assert result["hardware"] == "My phone (iphone, OS 26.0)"
    assert [op["device"] for op in result["ops"]] == ["NE"]
    phone.stop.assert_called_once_with()


def test_state_on_a_phone_is_not_passed_off_as_checked(check, tally, phone):
    result = check(tally, [step("add", 2, 2, False)], "--device", "My phone", "--team", "TEAM1")
    assert result["status"] == "incomplete"
    assert "cannot pass a state" in result["cases"][0]["problem"]


def test_unknown_phone(check, doubler, phone):
    assert "connected: 'My phone'" in check(doubler, [DOUBLED], "--device", "Yours", "--team", "TEAM1")["problem"]


@pytest.mark.slow
def test_with_no_arguments_a_crash_is_one_result_among_four(doubler, tmp_path):
    kit = write_kit(tmp_path / "a $kit", doubler, [DOUBLED], min_snr=35)
    variables = stand_in.environment(tmp_path / "site", "predict:crash:CPU_AND_GPU")
    done = subprocess.run(
        [sys.executable, kit / "validate_on_device.py"], env=variables, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1, done.stderr
    assert "CPU_AND_GPU: crashed while running 'case 1': Killed" in done.stdout
    report = json.loads((kit / "results.json").read_text())
    assert [(unit["unit"], unit["status"], [op["device"] for op in unit["ops"]]) for unit in report["units"]] == [
        ("CPU_ONLY", "passed", ["CPU"]),
        ("CPU_AND_GPU", "crashed", []),
        ("CPU_AND_NE", "passed", ["NE"]),
        ("ALL", "passed", ["NE"]),
    ]
    assert "CPU_AND_GPU: crashed" in (kit / "results-differences.md").read_text()
    assert "the stand-in's last words" in report["units"][1]["log"]


@pytest.mark.parametrize(
    ("fault", "timeout", "code", "word"), [("", "600", 0, "passed"), ("load:hang", "0.5", 1, "timed out")]
)
def test_exit_status(fault, timeout, code, word, doubler, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_kit(tmp_path / "kit", doubler, [DOUBLED], min_snr=35))
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with mock.patch.dict("os.environ", stand_in.environment(tmp_path / "site", fault)):
        assert script.main(["--unit", "ALL", "--timeout", timeout, "-o", "out.json"]) == code
    assert word in capsys.readouterr().out
    assert json.loads(Path("out.json").read_text())["passed"] == (code == 0)


@pytest.mark.parametrize(
    ("system", "lost", "message"),
    [
        ("Linux", "README.txt", "needs macOS"),
        ("Darwin", "kit.json", "is not a kit"),
        ("Darwin", "cases/001-inputs.npz", "lacks cases/001-inputs.npz"),
    ],
)
def test_exits_2_when_nothing_can_run(system, lost, message, doubler, tmp_path, monkeypatch, capsys):
    (write_kit(tmp_path, doubler, [DOUBLED], min_snr=35) / lost).unlink()
    monkeypatch.setattr(platform, "system", lambda: system)
    assert script.main([str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def differences(kit, units, monkeypatch):
    stand_in.install(monkeypatch)
    results = [script.check_unit(script.parse_arguments([str(kit)]), unit, kit.parent) for unit in units]
    return script.format_differences(results, json.loads((kit / script.PLAN).read_text())).splitlines()


def test_differences_name_misplaced_ops_and_the_arithmetic_that_fits(tmp_path, monkeypatch):
    def build(x):
        return mb.cumsum(x=mb.linear(x=x, weight=f16([1, 1]), name="sum"), axis=0, name="y")

    x = f16([1, 2], [20000, 20000])
    package = save(tmp_path / "m.mlpackage", build, [spec(x)])
    kit = write_kit(tmp_path / "kit", package, [Case({"x": x}, {"y": f16([3], [40000])})], min_snr=35)
    lines = differences(kit, ["CPU_ONLY", "CPU_AND_NE"], monkeypatch)
    assert "The device's plan covers 2 of 2 ops. Eligibility is as predicted for 1, and the unit for 0." in lines
    assert [line for line in lines if line.startswith(("| cumsum", "| linear", "| CPU"))] == [
        "| cumsum | not eligible (rule N2) | on the NE | 1 | y: fp16[2, 1] |",
        "| linear | eligible, on the CPU | on the NE | 1 | sum: fp16[2, 1] |",
        "| CPU_ONLY | fp32 | 2 of 2 | exact | 0 |",
        "| CPU_ONLY | fixed-point | 1 of 2 | - | 1 |",
        "| CPU_AND_NE | fp32 | 1 of 2 | - | 1 |",
        "| CPU_AND_NE | fixed-point | 2 of 2 | exact | 0 |",
    ]


def test_predictions_follow_the_state_and_a_missing_plan_is_not_agreement(tally, tmp_path, monkeypatch):
    cases = [step(None, 2, 2, False), step("scale", 5, 10), step("add", 4, 4, False)]
    lines = differences(write_kit(tmp_path / "kit", tally, cases, min_snr=35), ["ALL"], monkeypatch)
    assert "| ALL | fixed-point | 3 of 3 | exact | 0 |" in lines
    assert sum(line.startswith("Not compared: the device gave no plan") for line in lines) == 1


def test_a_kit_of_the_first_release_still_runs(doubler, tmp_path, monkeypatch):
    kit = tmp_path / "kit"
    shutil.copytree(doubler, kit / "model.mlpackage")
    np.savez(kit / "in.npz", f16(1, 2, 3))
    np.savez(kit / "out.npz", f16(2, 4, 6))
    case = {"name": "one", "function": None, "stateful": False, "continues": False, "images": [], "arrays_only": True}
    case |= {"inputs": "in.npz", "expected": "out.npz", "input_names": ["x"], "output_names": ["y"]}
    (kit / "kit.json").write_text(json.dumps({"format": "mil-lower-kit", "version": 1, "min_snr": 35, "cases": [case]}))
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with mock.patch.dict("os.environ", stand_in.environment(tmp_path / "site")):
        assert script.main([str(kit), "--unit", "CPU_AND_NE"]) == 0
    assert [file.name for file in kit.glob("results*")] == ["results.json"]


def test_needs_only_numpy_coremltools_and_pillow(doubler, tmp_path):
    kit = write_kit(tmp_path, doubler, [DOUBLED], min_snr=35)
    with zipfile.ZipFile(kit / script.JUDGE) as archive:
        sources = {name.removesuffix(".py").replace("/", "."): archive.read(name) for name in archive.namelist()}
    nodes = [
        node for text in (*sources.values(), Path(script.__file__).read_text()) for node in ast.walk(ast.parse(text))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    outside = {module.split(".")[0] for module in modules - sources.keys()} - sys.stdlib_module_names
    assert outside == {"numpy", "coremltools", "PIL"}
