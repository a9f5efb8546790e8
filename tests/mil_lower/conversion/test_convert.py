import subprocess
import sys

import numpy as np
import pytest

import mil_lower
from mil_lower import graph as g
from mil_lower.apple import ct
from mil_lower.package.reading import read_package
from tests.support import PRODUCT, assert_close, complex_noise, converted, f32, noise


def doubling():
    net = g.Graph()
    net.output("y", net.input("x", "float32", (2,)) * 2)
    return net


def test_building_a_graph_and_help_load_neither_coremltools_nor_onnx():
    code = """
import sys, mil_lower
from mil_lower import graph as g
from mil_lower.cli.group import cli
net = g.Graph()
net.output("y", g.norm_sq(net.input("z", "complex64", (2,))))
for command in cli.commands:
    cli([command, "--help"], standalone_mode=False)
assert not {"coremltools", "onnx", "onnxruntime"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_the_package_makes_sense_without_the_metadata(tmp_path):
    net = g.Graph()
    z, flag = net.input("a.z", "complex64", (2, 3)), net.input("state", "bool", ())
    net.output("1", g.where(flag, z.conj(), z))
    net.output("count", flag.astype("int64") + 1)
    summary = mil_lower.convert(net, tmp_path / "m.mlpackage", precision="fp32")
    assert {feature.name: feature.type for feature in summary.inputs + summary.outputs} == {
        "a_z": "MLMultiArray Float32 [2, 6]",
        "state_": "MLMultiArray Int32 [1]",
        "var_1": "MLMultiArray Float32 [2, 6]",
        "count": "MLMultiArray Int32 [1]",
    }
    values = complex_noise(2, 3)
    got = mil_lower.load(summary.package).predict({"a.z": values, "state": True})
    np.testing.assert_array_equal(got["1"], values.conj(), strict=True)
    np.testing.assert_array_equal(got["count"], np.int64(2), strict=True)


def test_names_that_collide():
    net = g.Graph()
    first, second = net.input("a.b", "float32", (2,)), net.input("a_b", "float32", (2,))
    net.output("a/b", first - second)
    net.output("a.b", first)
    _, got = converted(net, {"a.b": f32(5, 7), "a_b": f32(1, 2)})
    assert {name: array.tolist() for name, array in got.items()} == {"a/b": [4, 5], "a.b": [5, 7]}


def test_a_model_without_inputs_and_one_with_an_unused_input():
    net = g.Graph()
    net.output("y", f32(1, 2))
    assert converted(net, {})[1]["y"].tolist() == [1, 2]
    net.input("x", "float32", (1,))
    assert converted(net, {"x": [0]})[1]["y"].tolist() == [1, 2]


def test_an_input_of_rank_six():
    net, x = g.Graph(), noise(2, 1, 3, 2, 2, 2)
    net.output("y", -net.input("x", "float32", (g.dim("n", 1, 4), *x.shape[1:])))
    assert_close(converted(net, {"x": x})[1]["y"], -x)


def test_a_shared_weight_is_stored_once():
    net, table = g.Graph(), g.constant(noise(3000, 64))
    net.output("logits", g.take(table, net.input("ids", "int32", (4,))) @ table.T + g.constant(noise(3000, 64))[0, 0])
    summary, got = converted(net, {"ids": [0, 1, 2, -1]}, precision="fp16")
    assert summary.size < 1.05 * 3000 * 64 * 2
    assert_close(
        got["logits"], noise(3000, 64)[[0, 1, 2, -1]] @ noise(3000, 64).T + noise(3000, 64)[0, 0], 1e-2, terms=PRODUCT
    )


def test_weights_that_differ_in_one_element_are_both_stored():
    net, first = g.Graph(), noise(300, 64)
    second, ids = first.copy(), net.input("ids", "int32", (1,))
    second[0, 1] = 7
    tables = [g.constant(first), g.constant(second), g.constant(first.T).T, g.constant(second.T).T]
    net.output("y", g.concatenate([g.take(table, ids) for table in tables], 0))
    summary, got = converted(net, {"ids": [0]}, precision="fp32")
    assert summary.size < 2.2 * first.nbytes
    assert got["y"][:, 1].tolist() == [first[0, 1], 7] * 2


@pytest.mark.parametrize(("target", "version"), [(None, 7), ("iOS17", 8), ("macOS15", 9), ("ios26", 10)])
def test_targets(target, version, tmp_path):
    mil_lower.convert(doubling(), tmp_path / "m.mlpackage", target=target)
    assert read_package(tmp_path / "m.mlpackage").spec.specificationVersion == version


def test_coremltools_opens_the_package_and_type_checks_it(tmp_path):
    from coremltools.converters.mil.frontend.milproto.load import load

    net = g.Graph()
    net.output("y", g.relu(net.input("x", "float32", (g.dim("n", 1, 4), 50)) @ noise(50, 60)))
    mil_lower.convert(net, tmp_path / "m.mlpackage", precision="fp32")
    model = ct.models.MLModel(str(tmp_path / "m.mlpackage"), skip_model_load=True)
    program = load(model.get_spec(), model.get_spec().specificationVersion, model.weights_dir)
    (linear,) = program.find_ops(op_type="linear")
    np.testing.assert_array_equal(linear.weight.val, noise(50, 60).T)


def test_the_graph_is_not_changed_by_converting_it():
    net = doubling()
    before = str(net)
    converted(net)
    assert str(net) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "half"}, "auto, fp16, fp32"), ({"target": "iOS12"}, "iOS16"), ({"shapes": {"X": (2,)}}, "'x'")],
)
def test_a_wrong_option_lists_the_right_ones(options, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        converted(doubling(), **options)
