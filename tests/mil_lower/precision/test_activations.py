"""A `gelu` of small values on the Neural Engine's tables."""

import math

import numpy as np
import pytest

import mil_lower
from mil_lower import graph as g
from tests.support import noise


@pytest.mark.parametrize("gain", [0.02, 8])
def test_only_a_faint_gelu_is_spelled_out(tmp_path, gain):
    net, x = g.Graph("net"), noise(256, 256)
    net.output("y", g.gelu(net.input("x", "float32", x.shape) * gain))
    summary = mil_lower.convert(net, tmp_path / "m.mlpackage")
    assert ("gelu" in summary.op_types) == (gain > 1)
    got = mil_lower.load(summary.package, runtime="simulator", compute_units="CPU_AND_NE").predict({"x": x})["y"]
    want = x * gain * (1 + np.vectorize(math.erf)(x * gain / math.sqrt(2))) / 2
    assert np.linalg.norm(got - want) < 0.005 * np.linalg.norm(want)
