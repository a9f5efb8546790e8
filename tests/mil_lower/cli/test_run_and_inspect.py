import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import mil_lower
from mil_lower import graph as g
from mil_lower.apple import Model_pb2
from mil_lower.cli.group import cli
from mil_lower.package.reading import read_package
from mil_lower.package.swift import swift_example
from tests.support import f32, parse


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments, status=0):
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == status, result.output
    return result


def test_outputs_are_saved_under_any_name():
    net, names = g.Graph(), ["file", "allow_pickle", "/head/é 1:0"]
    x = net.input("x", "float32", (2,))
    for index, name in enumerate(names):
        net.output(name, x + index)
    mil_lower.convert(net, "m.mlpackage")
    np.savez("in.npz", x=f32(1, 2))
    assert "file: float32[2] = [1., 2.]" in command("run", "m.mlpackage", "--inputs", "in.npz", "-o", "a/o.npz").stdout
    with np.load("a/o.npz") as saved:
        assert [saved[name].tolist() for name in names] == [[1, 2], [2, 3], [3, 4]]

    assert "holds the inputs" in command("run", "m.mlpackage", "--inputs", "in.npz", "-o", "in.npz", status=2).stderr
    assert "takes x: float32[2]" in command("run", "m.mlpackage", status=2).stderr
    assert "its functions are main" in command("run", "m.mlpackage", "--function", "f", status=2).stderr


def test_an_image_classifier_from_flags_to_swift(tmp_path):
    onnx.save(parse("(float[1, 3, 2, 2] x) => (float[1, 3, 1, 1] y) {y = GlobalAveragePool(x)}"), "m.onnx")
    (tmp_path / "labels.txt").write_text("blue\ngreen\nred\n")
    Image.new("RGB", (2, 2), (255, 0, 0)).save("red.png")
    image = ["--image", "x=BGR", "--mean", "[1, 0, 0]", "--std", "x=1/2", "--labels", "labels.txt"]
    metadata = ["--author", "Zoë", "--licence", "MIT", "--model-version", "1.2", "--description", "Tells colours."]
    summary = command("convert", "m.onnx", *image, *metadata, "--precision", "fp32").stdout
    assert "CVPixelBuffer BGR 2x2" in summary and "(pixel / 255 - [1, 0, 0]) / [0.5, 0.5, 0.5]" in summary
    saved = read_package("m.mlpackage").spec.description.metadata
    assert [saved.author, saved.license, saved.versionString, saved.shortDescription] == metadata[1::2]

    # The scores are -2, 0 and 2.
    shown = command("run", "m.mlpackage", "--inputs", "red.png", "-o", "out.npz").stdout
    assert "classLabel: red\n  classLabel_probs:\n    0.8668  red\n    0.1173  green\n    0.0159  blue" in shown
    with np.load("out.npz") as out:
        assert (out["classLabel"], out["classLabel_probs"]["label"].tolist()) == ("red", ["blue", "green", "red"])

    swift = json.loads(command("inspect", "m.mlpackage", "--swift", "--json").stdout)["swift"]
    assert "import Vision" in swift and ".centerCrop" in swift and "as? VNClassificationObservation" in swift
    spec = read_package("m.mlpackage").spec
    spec.description.input.add(name="extra").type.multiArrayType.shape.append(1)  # Vision would not fill it.
    swift = swift_example(tmp_path / "m.mlpackage", spec)
    assert "VNCoreMLRequest" not in swift and "Option.centerCrop" in swift
    assert 'inputDescriptionsByName["x"]!.imageConstraint!' in swift
    assert 'featureValue(for: "classLabel")!.stringValue' in swift
    assert "--image NAME too" in command("convert", "m.onnx", "--mean", "1", status=2).stderr
    assert "needs an .mlpackage" in command("inspect", "m.onnx", "--swift", status=2).stderr


def test_swift_shares_state_between_functions_and_keeps_names_as_text(tmp_path):
    spec = Model_pb2.Model(specificationVersion=9)
    for name in ("prefill", 'de"code\n\\(exit(1))'):
        function = spec.description.functions.add(name=name)
        array = function.input.add(name="ids").type.multiArrayType
        array.shape[:], array.dataType = [1, 8], array.INT32
        function.state.add(name="cache").type.stateType.arrayType.shape.append(4)
    swift = swift_example(tmp_path / 'a "b".mlpackage', spec, units="CPU_AND_GPU")
    assert r'forResource: "a \"b\""' in swift
    assert r'configuration2.functionName = "de\"code\u{a}\\(exit(1))"' in swift
    assert "MLMultiArray(shape: [1, 8], dataType: .int32)" in swift
    assert (swift.count("makeState()"), swift.count("using: state1)")) == (1, 2)
    assert swift.count(".computeUnits = .cpuAndGPU") == 2


def test_inspect_notices_a_cut_weight_file():
    net = g.Graph()
    net.output("y", net.input("x", "float32", (100,)) * np.arange(100))
    mil_lower.convert(net, "m.mlpackage")
    weights = read_package("m.mlpackage").weights_dir / "weight.bin"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "weight.bin is cut short" in command("inspect", "m.mlpackage", status=2).stderr


def test_inspect_prints_like_findings_on_one_line():
    net = g.Graph()
    x = net.input("x", "float32", (4, 64))
    for step in range(6):
        x = g.take(x, net.input(f"rows{step}", "int32", (4,)), 0) * 2
    net.output("y", x)
    mil_lower.convert(net, "m.mlpackage")
    found = json.loads(command("inspect", "m.mlpackage", "--json").stdout)
    (line,) = [line for line in command("inspect", "m.mlpackage").stdout.splitlines() if "gather takes" in line]
    assert line.endswith("and 2 more")
    assert sum("gather" in finding["message"] for finding in found["placement_estimates"]) == 6
    assert [entry["op"] for entry in found["plans"]["main"]["breaks"]].count("gather") == 6


def test_compute_units_choose_the_arithmetic_and_messages_name_it():
    onnx.save(parse("(float[1, 2] x, float[2, 1] w) => (float[1, 1] y) {y = MatMul(x, w)}"), "m.onnx")
    np.savez("in.npz", x=f32([200, 200]), w=f32([100], [100]))
    assert "100% of the arithmetic is eligible, but" in command("convert", "m.onnx", "--precision", "fp16").stdout
    given, engine = ("m.mlpackage", "--inputs", "in.npz", "--runtime", "simulator"), ("--compute-units", "CPU_AND_NE")
    plain, fixed = (command("verify", "m.onnx", *given, *flags, status=1).stdout for flags in ((), engine))
    assert "in the simulator with fp32 sums" in plain and "[sample 1, louder]" in plain
    assert "reported fixed-point sums and activation tables, does not agree" in fixed and "[sample 1]" in fixed
    found = json.loads(command("run", *given, *engine, "--json").stdout)
    assert (found["compute_units"], found["outputs"]["y"]["value"]) == ("CPU_AND_NE", [["inf"]])
    with pytest.raises(mil_lower.InvalidError, match="'NE' is not one of CPU_ONLY"):
        mil_lower.load("m.mlpackage", compute_units="NE")


def test_help_gives_each_command_its_whole_sentence():
    assert "..." not in command("--help").stdout.partition("Commands:")[2]


def test_the_summary_explains_a_filler_input_and_weights_that_stay_whole():
    onnx.save(parse("(float[2] x) => (float[2] y) {y = Relu(x)}"), "m.onnx")
    printed = command("convert", "m.onnx", "--fix", "x=1,2", "--weights", "int8").stdout
    assert "pass any number as 'unused'" in printed and "--weights saved nothing" in printed
    assert json.loads(command("convert", "m.onnx", "--force", "--json").stdout)["notes"] == []


def test_predict_refuses_a_bare_array():
    mil_lower.convert(parse("(float[2] x) => (float[2] y) {y = Relu(x)}"), "m.mlpackage")
    with pytest.raises(mil_lower.InvalidError, match="mapping from names to arrays, not ndarray"):
        mil_lower.load("m.mlpackage", runtime="simulator").predict(f32(1, 2))


def test_image_outputs_are_saved_as_pictures():
    text = "(float[1, 3, 2, 2] x) => (float[1, 3, 2, 2] y, float[1, 3, 2, 2] z) {y = Neg(x) z = Identity(x)}"
    onnx.save(parse(text), "m.onnx")
    Image.new("RGB", (2, 2), (255, 0, 55)).save("in.png")
    command("convert", "m.onnx", "--image", "x", "--image", "y", "--mean", "0.5")
    assert "y: RGB image, 2x2" in command("run", "m.mlpackage", "--inputs", "in.png", "-o", "out.png").stdout
    assert Image.open("out.png").getpixel((0, 0)) == (0, 255, 200)
    assert "holds the inputs" in command("run", "m.mlpackage", "--inputs", "in.png", "-o", "in.png", status=2).stderr

    command("convert", "m.onnx", "--force", "--image", "x", "--image", "y", "--image", "z", "--keep-failed")
    command("run", "m.mlpackage", "--inputs", "in.png", "-o", "out.png")
    assert [Image.open(f"out-{name}.png").getpixel((0, 0)) for name in "yz"] == [(0, 0, 0), (255, 0, 55)]

    command("convert", "m.onnx", "--force", "--image", "x")
    assert "gives no picture" in command("run", "m.mlpackage", "--inputs", "in.png", "-o", "o.png", status=2).stderr
