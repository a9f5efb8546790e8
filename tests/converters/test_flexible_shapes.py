"""Flexible dims and lengths that depend on data, at several sizes, against ONNX Runtime."""

import re

import numpy as np
import pytest

from mil_lower.graph.errors import UnsupportedError
from tests.support import assert_matches_onnx_runtime, converted, f32, noise, parse

INTS = {"zero": [0], "one": [1], "two": [2], "three": [3], "last": [-1], "end": [2**63 - 1], "i0": 0, "i1": 1, "i2": 2}
FLOATS = {"f0": 0, "f1": 1, "half": 0.5, "third": 0.3, "f3": 3, "off_on": [-1, 2]}


def model(inputs, body, output="float[] y", **more):
    used = set(re.findall(r"\w+", body))
    constants = {name: np.array(n, np.int64) for name, n in INTS.items() if name in used}
    constants |= {name: np.float32(n) for name, n in FLOATS.items() if name in used}
    return parse(f"({inputs}) => ({output}) {{{body}}}", **constants, **more)


THROUGH_FLOATS = "s = Shape(x) f = Cast<to=1>(s) h = {} c = Ceil(h) n = Cast<to=7>(c) y = Slice(x, o, n)"
FLEXIBLE = {
    "reshape-by-shape": "s = Shape(x) a = Gather(s, zero) n = Concat<axis=0>(two, a, last) y = Reshape(x, n)",
    "range": "s = Shape(x) a = Gather(s, i0) r = Range(i1, a, i2) g = Gather(x, r) y = Concat<axis=0>(x, g)",
    "range-down": "s = Shape(x) a = Gather(s, i0) n = Neg(i2) r = Range(a, i0, n) y = Cast<to=1>(r)",
    "range-of-floats": "s = Size(x) f = Cast<to=1>(s) y = Range(f0, f, half)",
    "range-of-inexact-floats": "s = Size(x) f = Cast<to=1>(s) y = Range(f0, f, third)",
    "size-through-floats": THROUGH_FLOATS.format("Div(f, f3)"),
    "size-through-inexact-floats": THROUGH_FLOATS.format("Mul(f, third)"),
    "shift-through-an-empty-slice": "a = Slice(x, one, end) b = Slice(x, zero, one) y = Concat<axis=0>(a, b)",
    "sum-of-an-empty-slice": "a = Slice(x, three, end) y = ReduceSum(a, zero)",
    "split-unevenly": "a, b = Split<num_outputs=2>(d) y = Concat<axis=0>(b, a)",
    "trilu": "t = Transpose(x) p = MatMul(x, t) y = Trilu<upper=0>(p, i1)",
    "eye": "y = EyeLike<k=1>(x)",
    "cumsum": "y = CumSum<exclusive=1, reverse=1>(x, i0)",
    "last-argmax": "r = Round(x) a = ArgMax<select_last_index=1>(r) y = Cast<to=1>(a)",
    "hardmax": "y = Hardmax<axis=0>(x)",
    "top-half": "s = Shape<end=1>(d) k = Div(s, two) y, i = TopK<axis=0>(d, k)",
    "tile-by-shape": "s = Shape(x) y = Tile(x, s)",
    "center-crop-pad": "y = CenterCropPad<axes=[0]>(x, three)",
    "one-hot": "s = Shape<end=1>(x) a = ArgMin<keepdims=0>(x) y = OneHot(a, s, off_on)",
}


@pytest.mark.parametrize("name", FLEXIBLE)
@pytest.mark.parametrize("sizes", ["1..7", "1,4,7"])
def test_flexible_dims(name, sizes):
    source = model("float[t,4] x", f"d = Concat<axis=0>(x, x, w) {FLEXIBLE[name]}", o=np.array([0, 0]), w=noise(2, 4))
    assert_matches_onnx_runtime(source, *[{"x": noise(t, 4)} for t in (1, 4, 7)], dims={"t": sizes})


def test_shape_arithmetic_cancels():
    body = """s = Shape(x) f = Cast<to=1>(s) h = Mul(f, f3) q = Div(h, f3) d = Floor(q) n = Cast<to=7>(d)
        y = Expand(x, n)"""
    summary = assert_matches_onnx_runtime(model("float[t,4] x", body), {"x": noise(3, 4)}, dims={"t": "1..99"})
    assert set(summary.op_types) <= {"identity", "const"}


PICKED = "m = ReduceMax<keepdims=0>(x, one) c = Greater(m, f0) p = Compress<axis=0>(x, c)"
PLACES = "r = Relu(x) n = NonZero(r) t = Transpose(n)"
ON_DATA = {
    "compress": "y = Neg(p)",
    "non-zero": "r = Relu(x) n = NonZero(r) y = Cast<to=1>(n)",
    "gather-non-zero": f"{PLACES} y = GatherND(x, t)",
    "scatter-non-zero": f"{PLACES} g = GatherND(x, t) e = Exp(g) y = ScatterND(x, t, e)",
    "sum": "e = Exp(p) y = ReduceSum(e, zero)",
    "max": "y = ReduceMax(p, zero)",
    "product": "t = Transpose(p) e = Exp(p) y = MatMul(t, e)",
    "softmax": "y = Softmax(p)",
    "flattened": "y = Reshape(p, last)",
    "joined": "y = Concat<axis=0>(p, x, p)",
    "joined-to-itself": "y = Concat<axis=0>(p, p)",
    "first-two": "y = Slice(p, zero, two)",
    "all-but-one": "y = Slice(p, one, end)",
    "padded": "w = Concat<axis=0>(one, zero, two, one) y = Pad(p, w)",
    "cumsum": "y = CumSum(p, i0)",
    "unique": "r = Round(x) y = Unique(r)",
    "unique-rows": "r = Sign(x) y = Unique<axis=0, sorted=0>(r)",
    "counted": "s = Shape<end=1>(p) y = ConstantOfShape<value = float[1] {3}>(s)",
}


@pytest.mark.parametrize("name", ON_DATA)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lengths_that_depend_on_data(name, precision):
    arrays = [f32([-1, -2]), f32([1, -2]), -np.ones((4, 2), np.float32), f32([1, 2], [-1, -3], [-2, 3], [2, 1])]
    source = model("float[t,2] x", f"{PICKED} {ON_DATA[name]}")
    assert_matches_onnx_runtime(source, *[{"x": x} for x in arrays], dims={"t": "1..4"}, precision=precision)


def test_an_empty_tensor_broadcasts_with_a_flexible_dim_of_one():
    source = model("float[3] x, float[t] z", "c = Greater(x, f0) p = Compress(x, c) s = Add(p, z) y = Mul(s, p)")
    pairs = [(f32(-1, -1, -1), 1), (f32(1, 2, -1), 1), (f32(1, 2, -1), 2), (f32(1, -2, -1), 4)]
    assert_matches_onnx_runtime(source, *[{"x": x, "z": noise(t)} for x, t in pairs], dims={"t": "1..4"})


def test_frames_from_durations_as_in_speech():
    body = """e = Exp(x) d = Ceil(e) ends = CumSum(d, i0) total = ReduceSum<keepdims=0>(d) some = Max(total, f1)
        n = Cast<to=7>(some) r = Range(i0, n, i1) f = Cast<to=1>(r) column = Unsqueeze(f, one)
        before = Less(column, ends) mask = Cast<to=1>(before) y = MatMul(mask, x)"""
    summary = assert_matches_onnx_runtime(
        model("float[t] x", body), *[{"x": noise(t)} for t in (1, 9)], dims={"t": "1..9"}
    )
    assert len(summary.outputs) == 1


@pytest.mark.parametrize("shape", [(6, 2, 2), (-1, 2, 4), (0, -1, 2), (0, 0, 0), (1, 0, -1)])
def test_a_reshape_given_at_run_time(shape):
    source = model("float[2,3,4] x, int64[3] s", "r = Reshape(x, s) y = ReduceMax(r, one)")
    assert_matches_onnx_runtime(source, {"x": noise(2, 3, 4), "s": np.array(shape)})


def test_slice_bounds_given_at_run_time():
    source = model("float[6] x, int64[1] a, int64[1] b", "y = Slice(x, a, b)")
    bounds = [(1, 4), (-2, 99), (4, 2), (-99, -1), (6, 6)]
    assert_matches_onnx_runtime(source, *[{"x": noise(6), "a": np.array([a]), "b": np.array([b])} for a, b in bounds])


@pytest.mark.parametrize(
    ("body", "given", "advice"),
    [
        ("a = Conv<strides=[2]>(x, w) y = Conv(a, w)", "1..64", "t=7..64"),
        ("y = Conv(x, w)", "2,3,8", "t=3,8"),
        ("y = MaxPool<kernel_shape=[4]>(x)", "1..64", "t=4..64"),
        ("y = Slice(x, three, end, two)", "2..64", "t=4..64"),
    ],
)
def test_a_range_that_starts_too_low_is_refused_with_one_that_works(body, given, advice):
    source = model("float[1,1,t] x", body, w=noise(1, 1, 3))
    with pytest.raises(UnsupportedError, match=re.escape(f"--dim {advice}")):
        converted(source, dims={"t": given})
    lowest = int(re.search(r"\d+", advice)[0])
    assert_matches_onnx_runtime(source, {"x": noise(1, 1, lowest)}, dims={"t": advice[2:]})


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(e, one)",
        "y = ReduceMax(e, one)",
        "t = Transpose(e) y = MatMul(e, t)",
        "r = Relu(e) y = Concat<axis=1>(r, x)",
        "w = Concat<axis=0>(zero, one, zero, two) y = Pad(e, w)",
        "i = Cast<to=7>(e) y = ScatterElements<axis=1>(x, i, e)",
    ],
)
def test_tensors_that_are_always_empty_go(body):
    assert_matches_onnx_runtime(model("float[2,3] x", f"e = Slice(x, one, one, one) {body}"), {"x": noise(2, 3)})


def test_a_squeeze_with_no_axes_is_refused_if_its_rank_would_change():
    model = parse("(float[t,1,3] x) => (float[] y) {s = Squeeze(x)  y = Softmax<axis=0>(s)}")
    with pytest.raises(UnsupportedError, match=r"Squeeze 's'.* when t is 1: .*pass --dim t=2..8"):
        converted(model, dims={"t": "1..8"})
    assert converted(model, {"x": np.zeros((2, 1, 3))}, dims={"t": "2..8"})[1]["y"].tolist() == [[0.5] * 3] * 2
