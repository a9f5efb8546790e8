import json
from pathlib import Path

import numpy as np
import pytest

from mil_lower.device import validate_on_device as script
from mil_lower.device.kit import Case, write_kit
from mil_lower.graph.errors import InvalidError
from tests.mil_lower.device import packages
from tests.mil_lower.device.packages import f16

CASE = Case({"x": f16(1, 2, 3)}, {"y": f16(2, 4, 6)})
SCRIPT = Path(script.__file__)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return packages.doubler(tmp_path_factory.mktemp("package"))


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_kit_holds_the_script_the_package_and_the_arrays(package, tmp_path):
    kit = write_kit(tmp_path / "new" / "kit", package, [CASE], min_snr=40)
    assert (kit / SCRIPT.name).read_bytes() == SCRIPT.read_bytes()
    assert contents(kit / "model.mlpackage") == contents(package)
    manifest = json.loads((kit / "kit.json").read_text())
    assert manifest["min_snr"] == 40
    with np.load(kit / manifest["cases"][0]["expected"]) as stored:
        np.testing.assert_array_equal(stored["arr_0"], f16(2, 4, 6), strict=True)


@pytest.mark.parametrize("name", ["notes.txt", "kit.json"])
def test_another_folder_or_file_is_left_alone(name, package, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    for folder in (tmp_path, tmp_path / name):
        with pytest.raises(InvalidError, match="is not a kit"):
            write_kit(folder, package, [CASE], min_snr=35)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


def test_a_kit_is_rewritten_from_its_own_package_and_keeps_other_files(package, tmp_path):
    write_kit(tmp_path, package, [CASE, CASE], min_snr=35)
    (tmp_path / "notes.txt").write_text("mine")
    write_kit(tmp_path, tmp_path / "model.mlpackage", [CASE], min_snr=35)
    assert sorted(contents(tmp_path / "cases")) == [
        f"001-{kind}.npz" for kind in ("expected", "fixed-point", "fp32", "inputs")
    ]
    assert contents(tmp_path / "model.mlpackage") == contents(package)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ([], "at least one case"),
        ([Case({"z": f16(1)}, {})], r"inputs \['z'\], but the package takes \['x'\]"),
        ([CASE, Case(CASE.inputs, {"z": f16(1)})], r"'case 2' expects \['z'\]"),
        ([Case(CASE.inputs, CASE.expected, function="decode")], "its functions are main"),
        ([Case(CASE.inputs, CASE.expected, continues=True)], "no state to continue"),
    ],
)
def test_bad_cases_leave_the_earlier_kit_whole(cases, message, package, tmp_path):
    before = contents(write_kit(tmp_path, package, [CASE], min_snr=35))
    with pytest.raises(InvalidError, match=message):
        write_kit(tmp_path, package, cases, min_snr=35)
    assert contents(tmp_path) == before


def test_a_kit_cannot_go_inside_its_package(package):
    with pytest.raises(InvalidError, match="inside the package"):
        write_kit(package / "kit", package, [CASE], min_snr=35)
