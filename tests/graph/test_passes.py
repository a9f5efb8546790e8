import math

import numpy as np
import pytest

from mil_lower import graph as g
from mil_lower.graph.passes import simplify
from mil_lower.graph.verifier import verify
from mil_lower.graph.weights import Weight
from tests.support import assert_close, noise

X, SCALE, BIAS, W = noise(3, 8), noise(8), noise(8, seed=1), noise(8, 8)


def simplified(build):
    """The ops that are left. The numbers must not change."""
    net = g.Graph()
    net.output("y", build(net.input("x", "float32", X.shape)))
    after = simplify(net)
    verify(after)
    assert_close(after.evaluate({"x": X})["y"], net.evaluate({"x": X})["y"])
    return [node.op.name for node in after.nodes]


def layer_norm(x, axis=-1):
    centred = x - x.mean(axis, True)
    return centred / g.sqrt((centred**2).mean(axis, True) + 1e-5) * SCALE + BIAS


def tanh_gelu(x, cube):
    return 0.5 * x * (1 + g.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * cube)))


@pytest.mark.parametrize(
    ("build", "ops"),
    [
        (layer_norm, ["layer_norm"]),
        (lambda x: x * (1 / g.sqrt((x**2).mean(-1, True) + 1e-6)), ["rms_norm"]),
        (lambda x: x / g.sqrt(1e-6 + (x * x).mean(None, True)), ["rms_norm"]),
        (lambda x: x * g.rsqrt((x * x).sum(-1, True) + 0.5), ["rms_norm", "multiply"]),
        (lambda x: x * (g.erf(x / math.sqrt(2)) + 1) * 0.5, ["gelu"]),
        (lambda x: (0.5 * x) * (1 + g.erf(x * math.sqrt(0.5))), ["gelu"]),
        (lambda x: tanh_gelu(x, x**3), ["gelu"]),
        (lambda x: tanh_gelu(x, x * x * x), ["gelu"]),
        (lambda x: x * g.sigmoid(x), ["silu"]),
        (lambda x: BIAS + x @ W, ["linear"]),
        (
            lambda x: g.conv(g.pad(x[None], [(0, 0), (0, 0), (0, 2)]), noise(2, 3, 3), pads=[(1, 1)]),
            ["reshape", "conv"],
        ),
        (lambda x: g.log(g.softmax(x)), ["log_softmax"]),
        (lambda x: g.exp(x) + g.exp(x), ["exp", "add"]),
        (lambda x: -(x.T.T.reshape(24).reshape(3, 8) * 1 + 0), ["negative"]),
    ],
)
def test_recognised(build, ops):
    assert simplified(build) == ops


@pytest.mark.parametrize(
    ("build", "absent"),
    [
        (lambda x: layer_norm(x, 0), "layer_norm"),
        (lambda x: x / g.sqrt((x * (x + 1)).mean(-1, True) + 9), "rms_norm"),
        (lambda x: x * (g.erf(x / 1.4) + 1) * 0.5, "gelu"),
        (lambda x: x * g.rsqrt((x * x).sum(-1, True) + 0.5), ["rms_norm", "multiply"]),
        (lambda x: x * (g.erf(x / math.sqrt(2)) + 1) * 0.51, "gelu"),
    ],
)
def test_lookalikes_are_left_alone(build, absent):
    assert absent not in simplified(build)


def test_constants_are_matched_exactly():
    assert simplified(lambda x: (x + 1e-9) * 1.000005) == ["add", "multiply"]  # Rule B8.


def test_a_bias_along_rows_is_not_a_linear_bias():
    assert simplified(lambda x: x @ W + noise(3, 1)) == ["linear", "add"]


def test_folding_never_blows_a_constant_up():
    assert "add" in simplified(lambda x: x.sum() * (g.constant(noise(500, 1)) + noise(1, 500)))


def test_weights_are_not_read_while_simplifying():
    loads, net = [], g.Graph()
    weight = Weight(np.dtype("float32"), (8, 500), "w", lambda: loads.append(1) or noise(8, 500))
    net.output("y", net.input("x", "float32", X.shape) @ (g.constant(weight) * 2))
    after = simplify(net)
    assert ([node.op.name for node in after.nodes], loads) == (["linear"], [])
    assert_close(after.evaluate({"x": X})["y"], X @ noise(8, 500) * 2)


def test_a_long_chain_on_a_weight_folds():
    def build(x):
        table = g.constant(noise(2000))
        for _ in range(700):
            table = table + 0.5
        return x.sum() * table

    assert simplified(build) == ["reduce_sum", "multiply"]


def test_what_a_branch_computed_is_not_reused_outside():
    def build(x):
        (picked,) = g.cond(x.sum() > 1e9, lambda: g.exp(x), lambda: x)
        return picked + g.exp(x)

    assert simplified(build).count("exp") == 1
