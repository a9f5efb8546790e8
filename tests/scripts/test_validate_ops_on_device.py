import importlib.util
import json
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cases import all_cases
from tests.mil_lower.device import stand_in

pytestmark = pytest.mark.slow

SCRIPT = stand_in.ROOT / "scripts" / "validate_ops_on_device.py"
_spec = importlib.util.spec_from_file_location("validate_ops_on_device", SCRIPT)
script = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(script)

SMALL_TABLE = "import tests.mil_lower.device.table as table; sys.modules['tests.cases'] = table"


def run(folder, *arguments, fault="", extra=SMALL_TABLE):
    command = [sys.executable, SCRIPT, *arguments, "-o", "ops.json"]
    variables = stand_in.environment(folder / "site", fault, extra)
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    results = json.loads(Path(folder, "ops.json").read_text())["results"]
    return done, [(result["case"], result["precision"], result["status"]) for result in results]


@pytest.mark.parametrize(
    ("got", "want", "text"),
    [
        ([1.005, 0.005, np.nan, np.inf], [1.0, 0.0, np.nan, np.inf], None),
        ([1e30, 1.0, 2.5], [1e30, 1.0, 2.0], "1 of 3 values, first at [2]: 2.5 on Core ML, 2.0 in the simulator"),
        ([-np.inf], [np.inf], "1 of 1 values, first at [0]: -inf on Core ML, inf in the simulator"),
        (1001, 1000, "1 of 1 values, first at []: 1001 on Core ML, 1000 in the simulator"),
        ([1 - 1j], [1 + 1j], "1 of 1 values, first at [0]: (1-1j) on Core ML, (1+1j) in the simulator"),
        ([[1.0]], [1.0], "shape [1, 1] on Core ML, [1] in the simulator"),
        ([], [], None),
    ],
)
def test_difference(got, want, text):
    assert script.difference(np.array(got), np.array(want), 1e-2) == text


@pytest.mark.parametrize(
    ("what", "status", "line"),
    [
        ("crash", "crashed", "unlucky [fp32] crashed while predicting: Killed"),
        ("skew", "differs", "unlucky [fp32] differs: 'y': 2 of 2 values, first at [0]: 28.6"),
        ("raise", "error", "unlucky [fp32] error while predicting: UnsupportedError"),
    ],
)
def test_a_bad_case_is_listed_and_the_run_goes_on(what, status, line, tmp_path):
    done, results = run(tmp_path, fault=f"unlucky:{what}")
    assert results == [
        ("first", "fp32", "agrees"),
        ("first", "fp16", "agrees"),
        ("unlucky", "fp32", status),
        ("last", "fp16", "agrees"),
    ]
    assert done.returncode == 1
    assert line in done.stdout


def test_selects_by_word_and_precision(tmp_path):
    done, results = run(tmp_path, "fir", "luck", "--precision", "fp32")
    assert (done.returncode, results) == (0, [("first", "fp32", "agrees"), ("unlucky", "fp32", "agrees")])
    assert "leaked" not in done.stderr


def test_reads_the_projects_own_table(tmp_path):
    first = all_cases()[0]
    _, results = run(tmp_path, first.name, extra="")
    assert {(first.name, precision, "agrees") for precision in first.precisions} <= set(results)


def test_needs_macos(monkeypatch, capsys):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(sys, "argv", [str(SCRIPT)])
    with pytest.raises(SystemExit, match="2"):
        script.main()
    assert "needs macOS" in capsys.readouterr().err
