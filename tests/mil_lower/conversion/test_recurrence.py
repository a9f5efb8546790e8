import numpy as np
import pytest

import mil_lower
from mil_lower import graph as g
from tests.support import assert_close, assert_matches_onnx_runtime, converted, f32, noise, onnx_runtime, parse

CELL = parse(
    """(float[n,3] x, float[n,3] state) => (float[n,3] y, float[n,3] next)
    {m = MatMul(state, w)  s = Add(m, x)  next = Tanh(s)  y = Mul(next, x)}""",
    w=noise(3, 3) / 2,
)
GROWING = """(float[1,s,4] x, float[1,p,4] past, float[1,total] mask) => (float[1,s,4] y, float[1,total,4] present)
    {present = Concat<axis=1>(past, x)  keys = Transpose<perm=[0,2,1]>(present)  scores = MatMul(x, keys)
     masked = Add(scores, mask)  weights = Softmax(masked)  y = MatMul(weights, present)}"""


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 1e-2)])
def test_state_follows_the_loop_that_feeds_it_back(precision, tolerance):
    steps = [{"x": noise(2, 3, seed=seed)} for seed in range(5)]
    summary, *results = converted(CELL, *steps, precision=precision, dims={"n": 2}, state={"state": "next"})
    assert (summary.target, len(summary.inputs), len(summary.states)) == ("iOS18", 1, 1)
    state = np.zeros((2, 3), np.float32)
    for step, got in zip(steps, results, strict=True):
        want, state = onnx_runtime(CELL, step | {"state": state}).values()
        assert list(got) == ["y"]
        assert_close(got["y"], want, tolerance)


def test_states_are_separate_and_have_the_sources_names(tmp_path):
    mil_lower.convert(CELL, tmp_path / "m.mlpackage", precision="fp16", dims={"n": 1}, state={"state": "next"})
    model = mil_lower.load(tmp_path / "m.mlpackage", runtime="simulator")
    used, spare, start = model.make_state(), model.make_state(), f32([0.5, -1, 2])
    used.write_state("state", start)
    model.predict({"x": noise(1, 3)}, used)
    want = onnx_runtime(CELL, {"x": noise(1, 3), "state": start})["next"]
    np.testing.assert_allclose(used.read_state("state"), want, atol=2e-3, strict=True)
    assert not spare.read_state("state").any()
    for value, message in ((start.T, "has shape"), (start * 1e5, "does not fit")):
        with pytest.raises(mil_lower.InvalidError, match=message):
            used.write_state("state", value)
    with pytest.raises(mil_lower.InvalidError, match="no state 'next'"):
        used.read_state("next")
    with pytest.raises(mil_lower.InvalidError, match="make_state"):
        model.predict({"x": noise(1, 3)}, {"state": start})


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_states_that_feed_each_other_all_read_the_old_values(dtype):
    model = parse(
        """(T[1] x, T[1] a, T[1] b) => (T[1] y, T[1] a2, T[1] b2)
        {a2 = Identity(x)  b2 = Identity(a)  y = Identity(b)}""".replace("T[", f"{dtype}[")
    )
    _, *results = converted(model, *({"x": [n]} for n in (1, 2, 3, 4)), state={"a": "a2", "b": "b2"})
    assert [result["y"].item() for result in results] == [0, 0, 1, 2]


def test_a_model_whose_only_output_is_its_scalar_state():
    model = parse("(float x, float total) => (float sum) {sum = Add(total, x)}")
    _, *results = converted(model, {"x": 2}, {"x": 3}, state={"total": "sum"})
    assert [result["sum"] for result in results] == [2, 5]


def test_a_graph_may_read_what_it_has_overwritten():
    net = g.Graph()
    x, ring = net.input("x", "float16", (1,)), net.state("ring", "float16", (2,))
    net.state("idle", "float16", (2,))
    net.update("ring", g.update_slice(g.update_slice(ring, ring[1:], (0,)), x, (1,)))
    net.output("oldest", ring[:1] + x * 10)
    _, *results = converted(net, *({"x": [n]} for n in (1, 2, 3, 4)), precision="fp16")
    assert [result["oldest"].item() for result in results] == [10, 20, 31, 42]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (CELL, {"state": {"h": "next"}, "dims": {"n": 1}}, "no input 'h'. Its inputs are 'x', 'state'"),
        (CELL, {"state": {"state": "h"}, "dims": {"n": 1}}, "no output 'h'"),
        (CELL, {"state": {"state": "next"}, "dims": {"n": "1..4"}}, "--dim n=N"),
        (CELL, {"state": {"state": "next"}, "dims": {"n": 1}, "target": "iOS17"}, "needs iOS18"),
        (CELL, {"state": "state=next", "dims": {"n": 1}}, "must map"),
        (CELL, {"context": 8, "dims": {"n": 1}}, "--context is for"),
        (parse(GROWING), {"state": {"past": "present"}, "dims": {"s": 1, "p": 2, "total": 3}}, "If it grows"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(mil_lower.Error, match=message):
        converted(model, **options)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_growing_past_under_a_bounded_dim(precision):
    feeds = [
        {"x": noise(1, new, 4), "past": noise(1, old, 4, seed=1), "mask": noise(1, old + new)}
        for old, new in ((1, 3), (4, 1), (15, 1))
    ]
    dims = {"s": "1..4", "p": "1..15", "total": "2..19"}
    assert_matches_onnx_runtime(parse(GROWING), *feeds, precision=precision, dims=dims)
