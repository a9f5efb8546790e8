import numpy as np
import pytest

import mil_lower
from mil_lower import graph as g
from tests.support import assert_close, complex_noise, converted, f32, noise, parse

TANH = parse("(float[2, 8] x) => (float[2, 8] y) {y = Tanh(x)}")


def test_floats_cross_without_a_cast_and_keep_the_source_dtype():
    summary, got = converted(TANH, {"x": noise(2, 8)}, io="fp16", precision="auto")
    assert summary.op_types == {"tanh": 1}
    assert {feature.type for feature in summary.inputs + summary.outputs} == {"MLMultiArray Float16 [2, 8]"}
    assert got["y"].dtype == np.float32
    assert_close(got["y"], np.tanh(noise(2, 8)), 2e-3)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_integers_and_classifier_outputs_keep_their_types_and_complex_numbers_do_not(precision):
    net = g.Graph()
    z, n = net.input("z", "complex64", (3,)), net.input("n", "int64", (1,))
    net.output("twice", z + z)
    net.output("next", n + 1)
    net.output("size", abs(z))
    feeds = {"z": complex_noise(3), "n": [5000]}
    summary, got = converted(net, feeds, io="fp16", labels=list("abc"), precision=precision)
    types = {feature.name: feature.type for feature in summary.inputs + summary.outputs}
    assert (types["z"], types["next"]) == ("MLMultiArray Float16 [6]", "MLMultiArray Int32 [1]")
    assert_close(got["twice"], 2 * feeds["z"], 2e-3)
    assert got["next"] == 5001 and got["classLabel"] == "abc"[np.abs(feeds["z"]).argmax()]


def test_an_input_beyond_fp16_is_refused():
    with pytest.raises(mil_lower.InvalidError, match="does not fit in float16"):
        converted(TANH, {"x": np.full((2, 8), 1e5)}, io="fp16")


def test_an_output_beyond_fp16_fails_the_measurement(tmp_path):
    model = parse("(float[2, 8] x) => (float[2, 8] y) {y = Mul(x, k)}", k=f32(1e6))
    summary = mil_lower.convert(model, tmp_path / "m.mlpackage", io="fp16", keep_failed=True)
    assert summary.measurement.passed is False and "--io fp16" in str(summary)
    assert not mil_lower.verify(model, summary.package).passed
