"""fp16 with no sample inputs. Expected values are ONNX Runtime's, in fp32, or NumPy's."""

import numpy as np
import pytest

from mil_lower import graph as g
from mil_lower.graph.weights import Weight
from mil_lower.precision.casting import choose_precision
from tests.support import CENTRED, assert_close, converted, f32, noise, onnx_runtime, parse, snr_db

LOWEST = np.finfo(np.float32).min


def in_fp16(model, feeds):
    """The summary, the package's y and ONNX Runtime's."""
    summary, got = converted(model, feeds, precision="fp16")
    return summary, got["y"], onnx_runtime(model, feeds)["y"]


def kept(summary):
    return {node.split()[0] for region in summary.fp32_regions for node in region.nodes}


@pytest.mark.parametrize("low", [LOWEST, -1e9, -65504])
def test_a_mask_is_built_in_fp32_and_added_in_fp16(low):
    model = parse(
        """(float[2,8] x, int64[2,8] m) => (float[2,8] y) <float one={1}> {
        f=Cast<to=1>(m) i=Sub(one,f) b=Mul(i,low) s=MatMul(x,w) t=Add(s,b) y=Softmax(t)}""",
        low=np.float32(low),
        w=noise(8, 8),
    )
    summary, got, want = in_fp16(model, {"x": noise(2, 8), "m": np.array([[1] * 5 + [0] * 3, [0] * 8])})
    assert_close(got[0], want[0], 5e-3)
    assert got[1].sum() == pytest.approx(1, abs=1e-2)
    assert not kept(summary) & {"MatMul", "Add", "Softmax"}


@pytest.mark.parametrize("low", [LOWEST, -np.inf])
@pytest.mark.parametrize("source", ["small", "large", "input"])
def test_a_hidden_row_stays_finite(low, source):
    n = 4 if source == "small" else 40
    mask = np.where(np.tri(n, k=-1, dtype=bool), 0, low).astype(np.float32)
    fed, stored = ({"m": mask}, {}) if source == "input" else ({}, {"m": mask})
    head = f"(float[{n},{n}] x{f', float[{n},{n}] m' * bool(fed)}) => (float[{n},{n}] y)"
    model = parse(head + "{s=MatMul(x,w) t=Add(s,m) y=Softmax(t)}", w=noise(n, n) / 4, **stored)
    summary, got, want = in_fp16(model, {"x": noise(n, n, seed=1)} | fed)
    assert np.isfinite(got).all()
    assert_close(got[1:], want[1:], 5e-3)
    assert kept(summary) == ({"Mask"} if source == "input" else set())


def test_a_model_that_looks_for_nan_still_finds_it():
    model = parse(
        """(float[2,4] x, bool[2,4] m) => (float[2,4] y) <float zero={0}> {
        s=MatMul(x,w) t=Where(m,s,low) p=Softmax(t) n=IsNaN(p) y=Where(n,zero,p)}""",
        low=np.float32(-np.inf),
        w=noise(4, 4),
    )
    _, got, want = in_fp16(model, {"x": noise(2, 4), "m": np.array([[1, 1, 0, 0], [0] * 4], bool)})
    assert not got[1].any()
    assert_close(got, want, 5e-3)


def test_a_mask_that_is_returned_keeps_its_value():
    model = parse("(float[4] x, bool[4] m) => (float[4] y) {s=Relu(x) y=Where(m,s,low)}", low=np.float32(-1e9))
    _, got, _ = in_fp16(model, {"x": f32(1, 2, 3, 4), "m": np.array([1, 0, 1, 0], bool)})
    assert got.tolist() == [1, -1e9, 3, -1e9]


def test_fp16_resumes_after_a_masked_maximum():
    model = parse(
        """(float[2,4,4] x, bool[2,4,4] m) => (float[2,4] y) <int64[1] ax={1}> {
        t=Where(m,x,low) p=ReduceMax<keepdims=0>(t,ax) y=MatMul(p,w)}""",
        low=np.float32(-1e9),
        w=noise(4, 4),
    )
    summary, got, want = in_fp16(model, {"x": noise(2, 4, 4), "m": np.tri(4, dtype=bool)[None].repeat(2, 0)})
    assert_close(got, want, 5e-3)
    assert "MatMul" not in kept(summary)


ROWS = {
    "large-divisor": ("{q=Div(x,a) y=Mul(q,b)}", 1e9, 1e6),
    "large-factor": ("{q=Mul(x,a) r=Relu(q) y=Div(r,b)}", 1e9, 1e8),
    "factors-that-overflow-together": ("{q=Mul(x,a) r=Mul(q,a) y=Div(r,b)}", 1000, 1e4),
    "tiny-factor": ("{q=Mul(x,a) r=Abs(q) y=Mul(r,b)}", 1e-9, 1e4),
    "floor-of-a-logarithm": ("{q=Max(x,a) r=Log(q) y=Mul(r,b)}", 1e-10, 2),
    "epsilon-in-a-divisor": ("{r=Relu(x) q=Add(r,a) s=Div(r,q) y=Mul(s,b)}", 1e-12, 2),
    "bounds-never-reached": ("{y=Clip(x,a,b)}", LOWEST, -LOWEST),
}


@pytest.mark.parametrize(("body", "a", "b"), ROWS.values(), ids=ROWS)
def test_constants_outside_fp16(body, a, b):
    model = parse("(float[4] x) => (float[4] y)" + body, a=np.float32(a), b=np.float32(b))
    _, got, want = in_fp16(model, {"x": f32(3, -0.8, 0, 1.25)})
    assert_close(got, want, 2e-3)


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_a_large_weight_outside_fp16_is_found_when_it_is_written(scale):
    model = parse("(float[2,64] x) => (float[2,64] y) {y=MatMul(x,w)}", w=noise(64, 64) * np.float32(scale))
    summary, got, want = in_fp16(model, {"x": noise(2, 64)})
    assert_close(got, want, 2e-3)
    assert kept(summary) == {"MatMul"}


def test_weights_are_not_read_to_choose_precision():
    net = g.Graph()
    weight = g.constant(Weight(np.dtype("float32"), (64, 64), "key", lambda: pytest.fail("the weight was read")))
    net.output("y", g.linear(net.input("x", "float32", (1, 64)), weight))
    graphs, _ = choose_precision({"main": net}, "fp16")
    assert [value.dtype for value in graphs["main"].nodes[1].operands] == ["float16"] * 2


@pytest.mark.parametrize("epsilon", [1e-5, 1e-12])
@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_norms_of_large_tiny_and_zero_rows(norm, epsilon):
    # Exact in fp16, where the tiny row has subnormal numbers that would lose most of their bits on the way in.
    x = (noise(4, 512) * f32(5000, 1, 3e-4, 0)[:, None]).astype(np.float16).astype(np.float32)
    net = g.Graph()
    net.output("y", getattr(g, norm)(net.input("x", "float32", x.shape), epsilon=epsilon))
    _, got = converted(net, {"x": x}, precision="fp16")
    centred = x.astype(float) - x.mean(1, keepdims=True) * (norm == "layer_norm")
    for row, want in zip(got["y"], centred / np.sqrt(np.mean(centred**2, 1, keepdims=True) + epsilon), strict=True):
        assert_close(row, want, 3e-3, CENTRED if norm == "layer_norm" else None)


@pytest.mark.parametrize(
    "body",
    [
        "{p=Mul(x,x) s=ReduceSum(p,ax) r=Sqrt(s) y=Div(x,r)}",
        "{r=ReduceL2(x,ax) y=Div(x,r)}",
        "{y=LpNormalization(x)}",
        "{n=Neg(x) p=Mul(x,x) q=Mul(n,n) s=Add(p,q) y=Sqrt(s)}",
    ],
)
def test_sums_of_squares(body):
    model = parse("(float[2,64] x) => (float[2,64] y) <int64[1] ax={1}>" + body)
    _, got, want = in_fp16(model, {"x": noise(2, 64) * 400})
    assert_close(got, want, 3e-3)


def test_indices_that_pass_through_floats():
    model = parse(
        """(int64[3] i) => (int64[3] y) <float k={3}> {f=Cast<to=1>(i) q=Div(f,k) r=Floor(q) y=Cast<to=7>(r)}"""
    )
    _, got, _ = in_fp16(model, {"i": np.array([2049, 30001, 900001])})
    assert got.tolist() == [683, 10000, 300000]


def test_rotary_phases_at_a_far_position():
    model = parse(
        """(int64[1,1] i, float[1,8] x) => (float[1,8] y) {
        f=Cast<to=1>(i) a=MatMul(f,w) c=Cos(a) h=MatMul(x,v) y=Mul(h,c)}""",
        w=(1e4 ** -(np.arange(8) / 8))[None].astype(np.float32),
        v=noise(8, 8),
    )
    summary, got, want = in_fp16(model, {"i": np.array([[30001]]), "x": noise(1, 8)})
    assert_close(got, want, 3e-3)
    assert "Mul" not in kept(summary)


def test_a_phase_that_accumulates():
    model = parse(
        "(float[1,1] x) => (float[1,4000] y) <int64 ax={1}> {f=MatMul(x,w) p=CumSum(f,ax) y=Sin(p)}",
        w=np.full((1, 4000), 0.75, np.float32),
    )
    _, got, want = in_fp16(model, {"x": f32([1])})
    assert snr_db(got, want) > 60


def test_data_that_only_moves_is_not_rounded():
    model = parse("(float[2,3] x) => (float[3,4] y) {t=Transpose(x) y=Concat<axis=1>(t,t)}")
    summary, got, want = in_fp16(model, {"x": noise(2, 3) * 1e6})
    assert got.tobytes() == want.tobytes()
    assert "cast" not in summary.op_types


def test_a_loop_counts_past_2048():
    net = g.Graph()
    x = net.input("x", "float32", ())
    net.output("y", g.while_loop(lambda n: n < 2060, lambda n: [n + 1], [x])[0])
    assert converted(net, {"x": np.float32(2040.5)}, precision="fp16")[1]["y"] == 2060.5


@pytest.mark.parametrize("dtype", ["float16", "double"])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_source_in_another_float_type(dtype, precision):
    model = parse(
        f"({dtype}[2,64] x) => ({dtype}[2,64] y)"
        "<int64[1] ax={1}> {p=Mul(x,x) s=ReduceSum(p,ax) r=Sqrt(s) y=Div(x,r)}"
    )
    x = (noise(2, 64) * 400).astype(dtype)
    _, got = converted(model, {"x": x}, precision=precision)
    assert got["y"].dtype == x.dtype
    assert_close(got["y"], x / np.linalg.norm(x.astype(float), axis=1, keepdims=True), 2e-3)


@pytest.mark.parametrize("call", ["ReduceLogSumExp(x)", "LogSoftmax(x)"])
def test_more_terms_than_fp16_can_count(call):
    model = parse(f"(float[1, 70000] x) => (float[1, n] y) {{y = {call}}}")
    _, got, want = in_fp16(model, {"x": np.zeros((1, 70000), np.float32)})
    assert_close(got, want, 1e-3)


QUIET = np.concatenate([noise(2, 6), np.zeros((1, 6), np.float32)])


@pytest.mark.parametrize(
    "body",
    [
        "s=Mul(x,x) n=ReduceSum(s,last) d=Max(n,eps) r=Sqrt(d) i=Reciprocal(r) y=Mul(x,i)",
        "r=Abs(x) s=ReduceSum(r,last) d=Add(s,eps) i=Div(one,d) y=Mul(r,i)",
        "r=Abs(x) d=Add(r,eps) i=Pow(d,minus) y=Mul(r,i)",
        "r=Abs(x) a=Add(r,eps) b=Add(r,one) p=Mul(a,b) y=Log(p)",
        "r=Abs(x) a=Add(r,eps) m=MatMul(a,bank) y=Log(m)",
        "r=Abs(x) p=Clip(r,low,high) q=Sub(one,p) d=Div(p,q) y=Log(d)",
        "p=Clip(x,minus,high) h=Mul(p,p) q=Sub(one,h) y=Log(q)",
    ],
)
def test_an_epsilon_survives_on_its_way(body):
    numbers = {"eps": 1e-12, "one": 1, "minus": -0.5, "low": 1e-6, "high": 1 - 1e-5}
    stored = {name: np.float32(number) for name, number in numbers.items()}
    stored |= {"last": np.int64([-1]), "bank": np.abs(noise(6, 3))}
    model = parse(f"(float[3,6] x) => (float[] y) {{{body}}}", **{k: v for k, v in stored.items() if k in body})
    _, got, want = in_fp16(model, {"x": QUIET * 3})
    np.testing.assert_allclose(got, want, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(
    ("body", "eps"),
    [
        ("s=Add(x,eps) a=Abs(s) y=Log(a)", 1e-10),
        ("s=Add(x,eps) a=Abs(s) y=Pow(a,minus)", 1e-10),
        ("s=Sub(x,eps) t=Transpose(s) a=Abs(t) r=Relu(a) m=ReduceMax(r,last) y=Log(m)", 1e-10),
        ("s=Add(x,eps) t=Tanh(s) a=Abs(t) y=Log(a)", 1e-10),
        ("s=Add(x,eps) a=Abs(s) m=MatMul(a,bank) y=Log(m)", 1e-10),
        ("s=Add(x,eps) a=Abs(s) c=Cosh(x) q=Div(a,c) y=Log(q)", 1e-10),
        ("a=Abs(x) z=Greater(a,eps) w=Where(z,a,eps) y=Log(w)", 1e-10),
        ("a=Abs(x) s=Add(a,eps) y=Log(s)", [1e-10] * 6),
        ("a=Abs(x) m=MatMul(a,bank) s=Add(m,eps) y=Log(s)", [1e-10] * 3),
        ("s=Add(x,eps) p=Mul(s,s) y=Log(p)", 1e-4),
        ("a=Abs(x) s=Add(a,eps) p=Pow(s,three) y=Log(p)", 1e-3),
        ("a=Abs(x) s=Add(a,eps) t=Max(a,eps) p=Mul(s,t) y=Div(x,p)", 1e-4),
        ("a=Abs(x) s=Add(a,eps) r=Reciprocal(s) y=Mul(x,r)", 1e-5),
    ],
)
def test_an_epsilon_is_all_that_is_left_of_zeros(body, eps):
    stored = {"eps": np.float32(eps), "minus": np.float32(-0.3), "three": np.float32(3)}
    stored |= {"last": np.int64([0]), "bank": np.abs(noise(6, 3))}
    model = parse(f"(float[3,6] x) => (float[] y) {{{body}}}", **{k: v for k, v in stored.items() if k in body})
    _, got, want = in_fp16(model, {"x": QUIET * 3})
    np.testing.assert_allclose(got, want, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(("fill", "last"), [(-1e9, "Identity"), (1e-10, "Log")])
def test_padding_outside_fp16_after_an_fp16_op(fill, last):
    text = f"(float[3] x) => (float[4] y) <int64[2] pads={{1,0}}> {{s=Sigmoid(x) p=Pad(s,pads,fill) y={last}(p)}}"
    _, got, want = in_fp16(parse(text, fill=np.float32(fill)), {"x": f32(-1, 0, 1)})
    assert_close(got, want, 3e-3)


def test_an_epsilon_that_fp16_holds_costs_no_fp32():
    body = "{s=Add(x,eps) a=Abs(s) y=Log(a)}"
    assert not kept(in_fp16(parse("(float[3,6] x) => (float[] y)" + body, eps=np.float32(1e-4)), {"x": QUIET})[0])


def test_a_small_learned_bias_is_no_epsilon():
    text = "(float[3,6] x) => (float[] y) {m=MatMul(x,w) h=Add(m,b) p=Mul(h,h) s=ReduceSum(p) y=Sqrt(s)}"
    summary, _, _ = in_fp16(parse(text, w=noise(6, 6), b=noise(6) / 1e4), {"x": QUIET})
    assert not any(region.macs for region in summary.fp32_regions)


def test_a_long_product_of_two_signals():
    model = parse("(float[1,90000] x) => (float[] y) {t=Transpose(x) p=MatMul(x,t) y=Sqrt(p)}")
    _, got, want = in_fp16(model, {"x": noise(1, 90000)})
    assert_close(got, want, 1e-3)


def test_a_grid_over_a_wide_picture():
    grid = np.stack([np.linspace(-1, 1, 3000), np.zeros(3000)], -1)[None, None].astype(np.float32)
    text = "(float[1,1,1,3000] x, float[1,1,3000,2] flow) => (float[] y) {g=Add(grid,flow) y=GridSample(x,g)}"
    _, got, want = in_fp16(parse(text, grid=grid), {"x": noise(1, 1, 1, 3000), "flow": 0 * grid})
    np.testing.assert_allclose(got, want, atol=5e-3)


def test_boxes_that_are_moved_far_apart_keep_their_overlap():
    text = """(float[1,2,4] b, float[1,1,2] s) => (int64[K,3] y) {
        moved=Add(b,far) y=NonMaxSuppression(moved,s,most,iou)}"""
    model = parse(text, far=np.float32(50000), most=np.int64([9]), iou=np.float32([0.5]))
    inputs = {"b": np.float32([[[0, 0, 10, 10], [1, 1, 11, 11]]]), "s": np.float32([[[0.9, 0.8]]])}
    assert in_fp16(model, inputs)[1].tolist() == [[0, 0, 0]]


def test_two_regions_with_little_between_them_become_one():
    text = """(float[4,256] x) => (float[] y) {r=Abs(x) a=Add(r,eps) l=Log(a) t=Tanh(l) u=Abs(t) b=Add(u,eps) m=Log(b)
        h=MatMul(m,w) k=Relu(h) y=MatMul(k,w)}"""
    summary, _, _ = in_fp16(parse(text, eps=np.float32(1e-9), w=noise(256, 256) / 16), {"x": noise(4, 256)})
    assert len(summary.fp32_regions) == 1
    assert "MatMul" not in kept(summary)
