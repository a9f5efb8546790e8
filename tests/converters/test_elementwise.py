"""Elementwise ops, casts and random ops, where ONNX's own node tests leave gaps."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from mil_lower.graph.errors import InvalidError, UnsupportedError
from tests.support import TOLERANCE, assert_close, assert_matches_onnx_runtime, converted, f32, i32, noise, parse

X = noise(2, 3, 4) * 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "call",
    [
        "Elu<alpha=0.3>(x)",
        "Selu(x)",
        "Celu<alpha=2.0>(x)",
        "Mish(x)",
        "Softsign(x)",
        "HardSwish(x)",
        "Shrink<bias=0.2, lambd=1.0>(x)",
        "ThresholdedRelu<alpha=0.7>(x)",
        "PRelu(x, slopes)",
        "Asinh(x)",
    ],
)
def test_activations(call, precision):
    model = parse(f"(float[2,3,4] x) => (float[2,3,4] y) {{y = {call}}}", slopes=noise(3, 1))
    assert_matches_onnx_runtime(model, {"x": X}, precision=precision)


def test_integer_to_a_float_power():
    model = parse("(int32[5] x, float[5] p) => (int32[5] y) {y = Pow(x, p)}")
    _, got = converted(model, {"x": i32(3, -3, 10, 2, 7), "p": f32(19, 3, 0.5, -1, 0)})
    assert got["y"].tolist() == [3**19, -27, 3, 0, 1]


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"])
def test_cast_through_a_narrow_float(name, saturate):
    to = getattr(onnx.TensorProto, name)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    x = np.arange(0, 2**32, 2**14, dtype=np.uint32).view(np.float32)  # Every tie, and numbers on both sides of it.
    x = x[~np.isnan(x)]
    model = parse(
        f"(float[{x.size}] x) => (float[{x.size}] y) {{n=Cast<to={to},saturate={saturate}>(x) y=Cast<to=1>(n)}}"
    )
    most = float(ml_dtypes.finfo(dtype).max) if saturate and name != "BFLOAT16" else np.inf
    with np.errstate(all="ignore"):
        want = np.clip(x, -most, most).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(converted(model, {"x": x})[1]["y"], want)


def test_cast_like_a_bfloat16_constant():
    model = parse(
        "(float[2] x) => (float[2] y) {n = CastLike(x, like) y = Cast<to=1>(n)}", like=np.ones(1, ml_dtypes.bfloat16)
    )
    assert converted(model, {"x": f32(257, 1.0079)})[1]["y"].tolist() == [256, 1 + 2**-7]


@pytest.mark.parametrize(
    ("kind", "op", "constant"),
    [
        ("int64", "Add", np.int64(2**40)),
        ("int64", "Max", np.int64(2**40)),
        ("int64", "Min", np.int64(-(2**40))),
        ("uint64", "Mul", np.uint64(2**63)),
        ("uint32", "BitwiseXor", np.uint32(2**31)),
        ("double", "Mul", np.float64(1e300)),
        ("double", "Add", np.float64(1e-300)),
    ],
)
def test_a_constant_that_does_not_fit_is_refused(kind, op, constant):
    with pytest.raises(UnsupportedError, match="does not fit"):
        converted(parse(f"({kind}[2] x) => ({kind}[2] y) {{y = {op}(x, c)}}", c=constant))


@pytest.mark.parametrize(
    ("call", "error"),
    [("Mod<fmod=2>(x, x)", InvalidError), ("Cast<to=22>(x)", UnsupportedError), ("Cast<to=999>(x)", InvalidError)],
)
def test_unknown_modes_are_refused(call, error):
    with pytest.raises(error):
        converted(parse(f"(float[2] x) => (float[2] y) {{y = {call}}}"))


def test_a_large_table_of_bytes_stays_bytes():
    table = np.random.default_rng(0).integers(0, 256, (1000, 100), np.uint8)
    model = parse("(int64[3] i) => (uint8[3,100] y) {y = Gather(table, i)}", table=table)
    assert assert_matches_onnx_runtime(model, {"i": np.int64([0, 999, -2])}).size < 1.1 * table.size


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("RandomUniformLike<low=2.0, high=8.0, seed=1.0>(x)", 5, 3**0.5),
        ("RandomUniform<shape=[40000], seed=0.5>()", 0.5, 12**-0.5),
        ("RandomNormalLike<mean=-1.0, scale=2.0, seed=2.0>(x)", -1, 2),
        ("RandomNormal<shape=[40000], seed=3.0>()", 0, 1),
        ("Bernoulli<seed=4.0>(x)", 0.2, 0.4),
    ],
)
def test_distributions(call, mean, deviation, precision):
    model = parse(f"(float[40000] x) => (float[40000] y) {{y = {call}}}")
    y = converted(model, {"x": np.full(40000, 0.2, np.float32)}, precision=precision)[1]["y"]
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


def test_multinomial():
    model = parse("(float[1,3] x) => (int64[1,20000] y) {y = Multinomial<dtype=7, sample_size=20000, seed=1.0>(x)}")
    y = converted(model, {"x": np.log(f32([1, 3, 6]))})[1]["y"]
    assert np.bincount(y[0]) / y.size == pytest.approx([0.1, 0.3, 0.6], abs=0.015)


def test_two_draws_are_not_merged():
    model = parse("(float[50] x) => (float[50] y) {a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)}")
    assert converted(model, {"x": noise(50)})[1]["y"].any()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bfloat16_model_takes_and_gives_float32(precision):
    w, x = noise(64, 40).astype(ml_dtypes.bfloat16), noise(1, 64)
    model = parse("(bfloat16[1,64] x) => (bfloat16[1,40] y) {y = MatMul(x, w)}", w=w)
    got = converted(model, {"x": x}, precision=precision)[1]["y"]
    assert_close(got, x @ w.astype(np.float32), TOLERANCE[precision])
