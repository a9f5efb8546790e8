"""One seeded case for each of Apple's op test functions and each dtype. docs/simulator.md has the larger sample."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(("torch", "at_least"), [("without", 200), pytest.param("only", 20, marks=pytest.mark.torch)])
@pytest.mark.slow
def test_apples_op_tests_pass_on_the_simulator(torch, at_least):
    # In a process of its own, because the plugin patches coremltools.
    command = [sys.executable, "-m", "tests.mil_lower.simulator.apple_plugin", "--per-function=1", f"--torch={torch}"]
    done = subprocess.run([*command, "--tb=short"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for dtype in ("fp32", "fp16"):
        assert int(re.search(rf"simulator, {dtype}: (\d+) of", done.stdout)[1]) >= at_least
