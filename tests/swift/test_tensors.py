"""Any package, called from Swift on tensors."""

import numpy as np
import pytest
from PIL import Image

import mil_lower
from tests.mil_lower.device import packages
from tests.support import parse
from tests.swift.building import predict, program, run, written

pytestmark = pytest.mark.swift


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    model = parse('(float[n, 2] "a.b", int64[2] k) => (float[n, 2] "1") {f = Cast<to = 1>(k) "1" = Add("a.b", f)}')
    path = tmp_path_factory.mktemp("adder") / "m.mlpackage"
    return mil_lower.convert(model, path, dims={"n": "1..3"}, io="fp16").package


def saved(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return [word for name in arrays for word in ("--inputs", f"{name}={folder / name}.npy")]


def test_names_are_the_sources(adder, tmp_path):
    given = saved(tmp_path, **{"a.b": np.float64([[0.5, 1], [2, -3]]), "k": np.int64([10, 20])})
    assert predict(adder, *given) == {"1": [[10.5, 21], [12, 17]]}
    np.savez(tmp_path / "both.npz", **{"a.b": np.float16([[1, 2]]), "k": np.int8([-1, 1])})
    assert predict(adder, "--inputs", tmp_path / "both.npz") == {"1": [[0, 3]]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a.b": np.zeros((4, 2)), "k": [1, 2]}, "has the shape [4, 2], but takes [1...3, 2]"),
        ({"a.b": np.zeros((1, 2))}, "'k' is missing"),
        ({"a.b": np.zeros((1, 2)), "k": [1, 2**40]}, "no Int32"),
        ({"a.b": np.array([["x", "y"]]), "k": [1, 2]}, "not plain numbers"),
    ],
)
def test_bad_inputs(adder, tmp_path, arrays, message):
    assert message in predict(adder, *saved(tmp_path, **arrays), status=2)


def test_the_wrong_package_or_no_simulator(adder, package):
    assert "another conversion" in predict(package, status=2, **written(adder))
    assert "must be on the PATH" in predict(adder, status=2, MIL_LOWER="no-such-command")


def test_pictures_in_and_out_of_another_tools_package(tmp_path):
    Image.fromarray(np.asarray(packages.filled(0, 255, 51))).save(tmp_path / "x.png")
    found = predict(packages.negative(tmp_path), "--inputs", tmp_path / "x.png")
    np.testing.assert_array_equal(found["y"], packages.filled(255, 0, 204))


def test_functions_share_their_state_until_it_is_reset(tmp_path):
    source = """
    let model = try await TensorModel.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
    for function in ["add", "add", "scale", "reset", "add"] {
        if function == "reset" { try await model.reset(); continue }
        print(try await model.predict(["x": .tensor(Tensor([3], shape: [1]))], function: function).tensor("y").floats)
    }
    """
    package = packages.tally(tmp_path)
    assert run(program(source), package, **written(package)).split() == ["[3.0]", "[6.0]", "[18.0]", "[3.0]"]


def test_inputs_are_checked_under_either_name_and_before_they_are_read(adder, package):
    source = """
    let model = try await TensorModel.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
    let inputs = model.model.description.functions[model.model.description.firstFunction]!.inputs
    let given = inputs.map { ($0.feature, Value.tensor(Tensor([.nan], shape: [1]))) }
    do { _ = try await model.predict(Dictionary(uniqueKeysWithValues: given)) } catch { print(error) }
    """
    assert "'a.b' has the shape [1]" in run(program(source), adder, **written(adder))
    assert "takes integers" in run(program(source), package, **written(package))


def test_labels_keep_their_spelling():
    source = """
    let encoder = JSONEncoder()
    encoder.keyEncodingStrategy = .convertToSnakeCase
    print(String(decoding: try encoder.encode(["classProbs": Value.scores(["Egyptian cat": 1])]), as: UTF8.self))
    """
    assert run(program(source)) == '{"classProbs":{"Egyptian cat":1}}\n'


def test_an_unknown_function(package):
    assert "'nope'" in predict(package, "--text", "w4", "--function", "nope", status=2)
