import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import mil_lower
from mil_lower import graph as g
from mil_lower.cli.group import cli
from mil_lower.package.reading import read_package
from tests.support import PRODUCT, assert_close, f32, noise, parse

W = noise(128, 128) / 11
ENCODE = parse("(float[t, 128] x) => (float[t, 128] y) {p = MatMul(x, w) y = Tanh(p)}", w=W)
DECODE = parse("(float[n, 128] z) => (float[n, 128] y) {p = MatMul(z, w) y = Relu(p)}", w=W)
CODEC = {"encode": ENCODE, "decode": DECODE}
X = noise(2, 128)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("weights", "size"), [(None, 2 * W.size), ("int8", W.size)])
def test_each_model_is_a_function_and_a_shared_weight_is_stored_once(weights, size):
    summary = mil_lower.convert(CODEC, "m.mlpackage", dims={"t": "1..4", "n": 2}, weights=weights)
    assert summary.target == "iOS18" and set(summary.measurement.outputs) == {"encode: y", "decode: y"}
    assert size < (read_package("m.mlpackage").weights_dir / "weight.bin").stat().st_size < 1.2 * size
    model = mil_lower.load("m.mlpackage", runtime="simulator")
    assert model.functions == ["encode", "decode"]
    assert_close(model.predict({"x": X})["y"], np.tanh(X @ W), 4e-2, PRODUCT)
    assert_close(model.predict({"z": X}, function="decode")["y"], np.maximum(X @ W, 0), 4e-2, PRODUCT)


def test_verify_names_the_model_that_differs_and_the_kit_calls_each(tmp_path):
    mil_lower.convert(CODEC, "m.mlpackage", dims={"t": 2, "n": 2}, precision="fp16")
    assert mil_lower.verify(CODEC, "m.mlpackage", kit="kit", report="r.html").passed
    assert {case["function"] for case in json.loads((tmp_path / "kit/kit.json").read_text())["cases"]} == set(CODEC)
    other = parse("(float[n, 128] z) => (float[n, 128] y) {p = MatMul(z, w) y = Relu(p)}", w=W.T)
    result = mil_lower.verify(CODEC | {"decode": other}, "m.mlpackage", inputs={"decode": {"z": X}})
    assert not result.passed and result.first_bad_node.op_type == "MatMul"
    assert {name: found.passed for name, found in result.outputs.items()} == {"encode: y": True, "decode: y": False}
    with pytest.raises(mil_lower.InvalidError, match="converted from encode=MODEL decode=MODEL"):
        mil_lower.verify(ENCODE, "m.mlpackage")


def test_a_later_model_is_measured_and_mended_too():
    text = "(float[2, 128] x) => (float[2, 128] y) {p = Add(x, k) y = Sub(p, k)}"
    models = {"mild": parse(text, k=f32(0.5)), "cancelling": parse(text, k=f32(3000))}
    summary = mil_lower.convert(models, "m.mlpackage", inputs={"x": X})
    assert summary.verification.passed and set(summary.verification.outputs) == {"mild: y", "cancelling: y"}
    functions = read_package("m.mlpackage").program.functions
    assert [op.outputs[0].dtype for name in models for op in functions[name].ops if op.type == "sub"] == [
        "fp16",
        "fp32",
    ]


def test_flags_for_one_model(tmp_path):
    onnx.save(ENCODE, "e.onnx")
    np.save("x.npy", X)
    (tmp_path / "labels.txt").write_text("\n".join(f"c{n}" for n in range(128)))
    models = ["one=e.onnx", "two=e.onnx"]
    flags = ["--dim", "t=2", "--dim", "one:t=1", "--labels", "one:labels.txt", "--inputs", "two:x.npy", "--json"]
    summary = json.loads(CliRunner().invoke(cli, ["convert", *models, *flags]).stdout)
    assert [feature["type"][-8:] for feature in summary["inputs"]] == ["[1, 128]", "[2, 128]"]
    assert list(summary["verification"]["outputs"]) == ["one: y", "two: y"]
    assert next(case for case in summary["verification"]["cases"] if "sample" in case) == "two: sample 1"
    got = mil_lower.load("one-two.mlpackage", runtime="simulator").predict({"x": X[:1]})
    assert got["classLabel"] == f"c{(X[0] @ W).argmax()}"
    assert CliRunner().invoke(cli, ["verify", *models, "one-two.mlpackage"]).exit_code == 0
    assert "as in NAME=e.onnx" in CliRunner().invoke(cli, ["convert", "one=e.onnx", "e.onnx"]).stderr


def counter(step, shape=(1,)):
    net = g.Graph()
    total = net.state("total", "float32", shape) + net.input("x", "float32", (1,)) * step
    net.update("total", total)
    net.output("y", total * 2)
    return net


def test_models_share_their_state_and_one_alone_keeps_its_name(
    shorter_runs,
):
    mil_lower.convert({"up": counter(1), "down": counter(-1)}, "m.mlpackage")
    model = mil_lower.load("m.mlpackage", runtime="simulator")
    assert [model.predict({"x": [n]}, function=name)["y"] for name, n in (("up", 5), ("down", 2))] == [10, 6]
    mil_lower.convert({"up": counter(1)}, "one.mlpackage", precision="fp16")
    assert mil_lower.load("one.mlpackage", runtime="simulator").functions == ["up"]


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({}, {}, "empty"),
        ({"en code": ENCODE}, {}, "use 'en_code'"),
        (CODEC, {"dims": {"t": 1}}, "^decode: dim 'n'"),
        (CODEC, {"dims": {"t": 1, "n": 1, "k": 1}}, "none of the models has the dim 'k'"),
        (CODEC, {"dims": {"t": 1, "encode:n": 1}}, "^encode: the model has no dim 'n'"),
        (CODEC, {"dims": {"t": 1, "n": 1}, "images": {"q": {}}}, "none of the models has the input or output 'q'"),
        (CODEC, {"dims": {"t": 1, "n": 1}, "detector": "yolo"}, "a package of its own"),
        ({"a": counter(1), "b": counter(1, (2,))}, {}, "declare different ones"),
    ],
)
def test_what_cannot_be_one_package_is_refused(models, options, message):
    with pytest.raises(mil_lower.Error, match=message):
        mil_lower.convert(models, "m.mlpackage", **options)


def test_a_shared_weight_is_stored_once_although_one_model_must_scale_its_product():
    def model(gain):
        return parse(
            "(float[2, 128] x) => (float[2, 128] y) {p = MatMul(x, w) q = Mul(p, k) y = Tanh(q)}",
            w=W * 9e3,
            k=f32(gain),
        )

    summary = mil_lower.convert({"a": model(1e-4), "b": model(2e-4)}, "m.mlpackage", inputs={"a": {"x": X * 30}})
    assert summary.verification.passed and any("Powers of two" in note for note in summary.measurement.notes)
    assert (read_package("m.mlpackage").weights_dir / "weight.bin").stat().st_size < 1.2 * 2 * W.size
