import json
import shutil

import pytest

from mil_lower.apple import Model_pb2, mb
from mil_lower.graph.errors import InvalidError
from mil_lower.package.reading import read_package
from tests.mil_lower.simulator.programs import f32, save, spec

MODEL = "Data/com.apple.CoreML/model.mlmodel"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    x = f32(*range(16))
    return save(
        tmp_path_factory.mktemp("saved") / "m.mlpackage", lambda x: mb.add(x=x, y=f32(*range(16))), [spec(x)]
    ).path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "m.mlpackage")


def point_manifest_at(path, target):
    manifest = json.loads((path / "Manifest.json").read_text())
    manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"] = target
    (path / "Manifest.json").write_text(json.dumps(manifest))


def test_it_reads_without_writing(path):
    def snapshot():
        return {file: file.stat().st_mtime_ns for file in [path, *path.rglob("*")]}

    before = snapshot()
    package = read_package(str(path))
    assert package.path == path
    assert [feature.name for feature in package.spec.description.input] == ["x"]
    assert (package.weights_dir / "weight.bin").is_file()
    assert snapshot() == before


def test_it_follows_the_manifest(path):
    (path / MODEL).rename(path / "Data/com.apple.CoreML/other.mlmodel")
    point_manifest_at(path, "com.apple.CoreML/other.mlmodel")
    assert "main" in read_package(path).spec.mlProgram.functions


def test_it_stays_inside_the_package(path):
    (path / MODEL).rename(path.parent / "model.mlmodel")
    point_manifest_at(path, "../../model.mlmodel")
    with pytest.raises(InvalidError, match="outside its folder"):
        read_package(path)


NETWORK = Model_pb2.Model(neuralNetwork={"layers": [{"name": "one"}]}).SerializeToString()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda path: (path / "Manifest.json").unlink(), "no Manifest.json"),
        (lambda path: (path / "Manifest.json").write_text("{"), "Manifest.json cannot be read"),
        (lambda path: (path / "Manifest.json").write_text("[]"), "names no root model"),
        (lambda path: (path / MODEL).unlink(), "model.mlmodel cannot be read"),
        (lambda path: (path / MODEL).write_bytes((path / MODEL).read_bytes()[:-9]), "cut short"),
        (lambda path: (path / MODEL).write_bytes(b""), "holds no model"),
        (lambda path: (path / MODEL).write_bytes(NETWORK), "neuralNetwork, not an ML program"),
    ],
)
def test_damage_is_named(path, damage, message):
    damage(path)
    with pytest.raises(InvalidError, match=message):
        read_package(path)
