"""Compiling Swift against the library, and comparing its answers with Python's."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from mil_lower.cli.group import cli
from mil_lower.swift_package.faces import CLASSES
from mil_lower.swift_package.writing import LIBRARY

DECLARATIONS = Path(__file__).with_name("declarations")  # Of the few calls that we make to Apple's frameworks.
SWIFTC = ["swiftc", "-swift-version", "6", "-warnings-as-errors"]
_SCRATCH = tempfile.TemporaryDirectory()
# The command `predict` for every class at once, so that a test need not build a package of its own.
_PREDICT = """
let settings = ProcessInfo.processInfo.environment
await Command.predict(with: [tasks[settings["CLASS"]!]!])
"""
_BUNDLED = """
extension %s: @retroactive BundledTask {
    public static let models = [(function: "", folder: URL(fileURLWithPath: String(cString: getenv("FOLDER"))))]
}
"""


def run(*command, input=None, status=0, **variables):
    variables["MIL_LOWER"] = variables.get("MIL_LOWER", Path(sys.executable).with_name("mil-lower"))
    variables["SWIFT_BACKTRACE"] = "enable=no"
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(list(map(str, command)), input=input, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def command(*arguments):
    """What `mil-lower` prints with --json."""
    done = CliRunner().invoke(cli, [*map(str, arguments), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@functools.cache
def _library():
    folder = Path(_SCRATCH.name)
    outputs = ["-emit-library", "-static", "-o", folder / "libMilLower.a", "-emit-module", "-enable-testing", "-wmo"]
    run(*SWIFTC, *outputs, "-module-name", "MilLower", *LIBRARY.rglob("*.swift"))
    return folder


@functools.cache
def program(source):
    """The executable for a main.swift that sees all of the library. Each class loads the description in $FOLDER."""
    folder = Path(tempfile.mkdtemp(dir=_library()))
    bundled = "".join(_BUNDLED % name for name in CLASSES)
    (folder / "main.swift").write_text(f"import Foundation\n@testable import MilLower\n{bundled}{source}", "utf-8")
    run(*SWIFTC, "-I", _library(), "-L", _library(), "-lMilLower", folder / "main.swift", "-o", folder / "main")
    return folder / "main"


def written(package):
    """The variables with which a `program` finds the package's class and description."""
    made = command("inspect", package, "--swift", folder := tempfile.mkdtemp(dir=_SCRATCH.name))
    return {"CLASS": made["class"], "FOLDER": Path(folder, "Sources", made["module"], "Models", "1")}


def predict(package, *arguments, status=0, **variables):
    tasks = ", ".join(f'"{name}": {name}.self' for name in CLASSES)
    executable = program(f"let tasks: [String: any BundledTask.Type] = [{tasks}]{_PREDICT}")
    printed = run(executable, package, *arguments, status=status, **written(package) | variables)
    return printed if status else json.loads(printed)


def assert_agrees(package, *arguments):
    """Swift's `predict` prints the answer of `mil-lower run`, which is returned."""
    want = command("run", package, *arguments)["answer"]
    assert predict(package, *arguments) == roughly(want)
    return want


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


def check_types_as_on_apple(*sources):
    """Of files and of texts, as one module."""
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    for number, text in enumerate(source for source in sources if isinstance(source, str)):
        (folder / f"text{number}.swift").write_text(text, "utf-8")
    files = [*(source for source in sources if isinstance(source, Path)), *folder.iterdir()]
    apple = ["-I", DECLARATIONS, "-D", "TOKENIZERS"]
    run(*SWIFTC, "-typecheck", "-wmo", "-parse-as-library", "-module-name", "Checked", *apple, *files)
