import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import mil_lower
from mil_lower.package import destination
from tests.fuzzing import valid_models
from tests.support import noise, parse

MODEL = parse("(float[1, 300] x) => (float[1, 300] y) {y = MatMul(x, w)}", w=noise(300, 300))
PACKAGE = Path("m.mlpackage")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder=Path()):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write(text):
    with destination.staged(PACKAGE, force=True) as folder:
        (folder / "Manifest.json").write_text('{"rootModelIdentifier": ""}')
        (folder / "Data").write_text(text)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"m.mlpackage": "a file"}, "not a package"),
        ({"m.mlpackage/thesis.tex": ""}, "not a package"),
        ({"m.mlpackage/Manifest.json": '{"name": "an extension"}'}, "not a package"),
        ({"m.mlpackage/Manifest.json": '{"rootModelIdentifier": ""}', "m.mlpackage/notes.txt": ""}, "holds notes.txt"),
    ],
)
def test_force_deletes_only_packages(files, cause):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = contents()
    with pytest.raises(mil_lower.InvalidError, match=cause):
        mil_lower.convert(MODEL, PACKAGE, force=True)
    assert contents() == before


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("m.mlpackage", "pass --force"),
        ("", "end in .mlpackage"),
        ("m.mlpackage/Data/m.mlpackage", "is not a folder"),
        ("m" * 300 + ".mlpackage", "cannot be written"),
    ],
)
def test_odd_destinations_are_refused(path, cause):
    write("old")
    before = contents()
    with pytest.raises(mil_lower.InvalidError, match=cause):
        mil_lower.convert(MODEL, path)
    assert contents() == before


def test_missing_folders_are_made_only_for_a_package_that_is_written():
    with pytest.raises(KeyError), destination.staged(Path("a/b/m.mlpackage"), force=False):
        raise KeyError
    assert not contents()
    mil_lower.convert(MODEL, "a/b/m.mlpackage/")
    assert Path("a/b/m.mlpackage/Manifest.json").is_file()


def test_a_link_to_a_package_stays_a_link():
    write("old")
    PACKAGE.symlink_to(PACKAGE.rename("real.mlpackage"))
    write("new")
    assert PACKAGE.is_symlink() and Path("real.mlpackage/Data").read_text() == "new"


@pytest.mark.parametrize("room", [0, 100, 50_000, 180_100])
def test_weights_that_do_not_fit_leave_the_old_package(room):
    # A limit on the size of a file makes the writes of coremltools' C++ fail as a full disk does.
    write("old")
    before, limit = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(mil_lower.InvalidError, match=r"m.mlpackage cannot be written.*too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limit[1]))
        try:
            mil_lower.convert(MODEL, PACKAGE, force=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert contents() == before


def test_a_disk_that_says_late_that_it_is_full(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(mil_lower.InvalidError, match="the disk is full"):
        mil_lower.convert(MODEL, PACKAGE)
    assert not contents()


def killed_at(step):
    """Replace the package in a child that is killed before its `step`-th call on files. False if it got to the end."""
    if not (child := os.fork()):
        steps = itertools.count()
        files = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "ctypes.dlopen")
        try:
            sys.addaudithook(
                lambda event, _: event in files and next(steps) == step and os.kill(os.getpid(), signal.SIGKILL)
            )
            write("new")
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("can_swap", [True, False])
def test_a_kill_at_any_step_leaves_a_whole_package(can_swap, monkeypatch):
    if not can_swap:
        monkeypatch.setattr(destination, "_exchange", lambda *paths: False)
    seen = set()
    for step in itertools.count():
        write("old")
        if not killed_at(step):
            break
        if not can_swap:  # Then it is the next write in the folder that puts the old package back.
            with destination.scratch_beside(Path("other")):
                pass
        assert (PACKAGE / "Manifest.json").is_file()
        seen.add((PACKAGE / "Data").read_text())
    assert seen == {"old", "new"}
    assert list(Path().iterdir()) == [PACKAGE]


def test_the_folder_of_a_conversion_in_progress_is_not_taken_for_stale():
    with destination.staged(Path("slow.mlpackage"), force=False) as folder:
        (folder / "part").touch()
        write("quick")
    assert Path("slow.mlpackage/part").exists()


CONVERT_ALL = """
import sys
sys.modules.update(torch=None, transformers=None)
import mil_lower
from tests.mil_lower.package.test_destination import convert_all
convert_all(sys.argv[1])
"""


def convert_all(folder):
    flexible = {"dims": {"a": "1..4", "b": "2..9"}}
    app = {"images": {"x": {"std": 0.5}}, "labels": list("abcd"), "metadata": {"version": "1", "author": "A"}}
    for index, options in enumerate([app, {"weights": "palette4"}, {"precision": "fp32"}, flexible]):
        mil_lower.convert(f"{index}.onnx", f"{folder}/{index}.mlpackage", **options)


@pytest.mark.slow
def test_the_same_model_and_options_give_the_same_bytes():
    flexible = parse("(float[a, b] x, float[b, a] z) => (float y) {p = MatMul(x, z)\ny = Flatten<axis = 0>(p)}")
    for index, model in enumerate([*valid_models(), flexible]):
        onnx.save(model, f"{index}.onnx")
    convert_all("first")
    convert_all("second")
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(Path(__file__).parents[3])}
        subprocess.run([sys.executable, "-c", CONVERT_ALL, seed], env=environment, check=True)
    assert contents(Path("first")) == contents(Path("second")) == contents(Path("1")) == contents(Path("2"))
