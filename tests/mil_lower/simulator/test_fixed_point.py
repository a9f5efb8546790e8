"""The sums of the Neural Engine and the CPU (rules N5, B39), against recorded results and the rules written out."""

import csv
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import mil_lower
from mil_lower.apple import mb
from mil_lower.simulator import Simulator
from mil_lower.simulator.fixed_point import fixed_point_product
from mil_lower.simulator.half_sums import half_product
from mil_lower.simulator.ops import convolution, linear
from tests.mil_lower.simulator.programs import f16, save, spec

RNG = np.random.default_rng


def halves(array):
    return np.asarray(array, np.float16).astype(np.float32)


def nearest(number):
    return (-1 if number < 0 else 1) * math.floor(abs(number) + Fraction(1, 2))


def by_the_rule(row, column, bias=0.0):
    def exponent(number):
        return max(math.frexp(number)[1] - 1, -14)

    total = nearest(Fraction(float(bias)) * 2**16)
    for x, w in zip(map(float, row), map(float, column), strict=True):
        if abs(total) < 2**31 and exponent(x) + exponent(w) > -17:
            total += nearest(Fraction(x * w) * 2**16)
    if abs(total) >= 2**31:
        return math.copysign(math.inf, total)
    last_bit = 2 ** max(abs(total).bit_length() - 11, 0)
    return nearest(Fraction(total, last_bit)) * last_bit / 2**16


def dot(row, column, bias=None):
    return fixed_point_product(halves([row]), halves([column]).T, None if bias is None else halves([bias])).item()


@pytest.mark.parametrize(("units", "recorded"), [("CPU_AND_NE", "ne"), ("CPU_ONLY", "cpu")])
def test_the_dot_products_recorded_on_an_m4(units, recorded, tmp_path):
    lines = Path(__file__).with_name("m4_dot_products.tsv").read_text().splitlines()
    rows = list(csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t"))
    weights = sorted({float(row["weight"]) for row in rows})
    inputs = [f16(*map(float, row["inputs"].split())) for row in rows]
    x = np.stack([np.pad(column, (0, 64 - column.size)) for column in inputs], axis=1)[None, :, None]
    filters = np.repeat(f16(*weights), 64).reshape(-1, 64, 1, 1)
    package = save(tmp_path / "m.mlpackage", lambda x: mb.conv(x=x, weight=filters, name="y"), [spec(x)])
    y = mil_lower.load(package.path, runtime="simulator", compute_units=units).predict({"x": x})["y"]
    got = [y[0, weights.index(float(row["weight"])), 0, number] for number, row in enumerate(rows)]
    assert len(rows) == 108
    assert got == [float(row[recorded]) for row in rows]


@pytest.mark.parametrize(
    ("row", "column", "bias", "want"),
    [  # As an M6 computed them, from notes/numerics.md of the study that m4_dot_products.tsv credits.
        ([16384, 16384], [1, 1], -16384, 16384),
        ([16384, 16384, 16384], [1, 1, 1], -16384, math.inf),
        ([32736], [1], 32, math.inf),
        ([0], [1], 2**-20, 0),
        ([2**-17], [1], 2**-17, 2**-15),
        ([0.25], [1], 1000.5, 1001),
        ([1.99 * 2**-14], [1.99 * 2**-3], None, 0),
        ([1.5 * 2**-13], [0.125], None, 2**-15),
        ([2**-15], [0.25], None, 2**-16),
        ([65504], [2**-4], None, 4094),
        ([math.nan], [1], None, math.inf),
    ],
)
def test_biases_and_small_products(row, column, bias, want):
    assert dot(row, column, bias) == want


@pytest.mark.parametrize(("value", "percent"), [(0.0005, 0.67), (0.00025, 2.37)])
def test_it_predicts_the_errors_measured_in_attention_over_4096_equal_values(value, percent):
    """Rule N6. These figures come from another author and another chip than the rule does."""
    values = np.full(4096, value)
    assert dot(np.full(4096, 1 / 4096), values) == 0
    error = dot(np.ones(4096), values) / 4096 / float(np.float16(value)) - 1
    assert 100 * abs(error) == pytest.approx(percent, abs=0.015)


@pytest.mark.parametrize("shape", [(1, 5, 70, 9), (3, 11, 3, 2), (1, 3, 2, 2100)])
@pytest.mark.parametrize("scale", [1e-4, 0.01, 1, 12, 100, 700, 4000, 20000])
@pytest.mark.parametrize("few_bits", [False, True])  # Few bits make many ties.
def test_every_path_gives_the_bits_of_the_rule(shape, scale, few_bits):
    batch, m, k, n = shape
    rng = RNG(0)

    def draw(*dims):
        mantissas = rng.integers(-7, 8, dims) / 4 if few_bits else rng.uniform(-2, 2, dims)
        return mantissas * 2.0 ** -rng.integers(0, 12, dims)

    a, b, bias = halves(draw(batch, m, k) * scale), halves(draw(k, n)), halves(draw(n) * scale)
    want = [[[by_the_rule(row, b[:, j], bias[j]) for j in range(n)] for row in matrix] for matrix in a]
    np.testing.assert_array_equal(fixed_point_product(a, b, bias), want)


@pytest.mark.parametrize("scale", [30, 400, 2500])
def test_large_sums_of_one_sign_which_bounds_mostly_settle(scale):
    rng = RNG(1)
    a, b = halves(rng.uniform(0, scale, (40, 48))), halves(rng.uniform(0, 1, (48, 30)))
    np.testing.assert_array_equal(fixed_point_product(a, b), [[by_the_rule(r, c) for c in b.T] for r in a])


def test_an_overflow_outlasts_a_long_sum_and_keeps_its_first_sign():
    a = np.zeros((64, 200), np.float32)
    a[:, [0, 1]], a[:, [150, 151, 152, 153]] = -20000, 30000
    np.testing.assert_array_equal(fixed_point_product(a, np.ones((200, 64), np.float32)), -np.inf)


@pytest.mark.parametrize(("rows", "columns"), [(3, 5), (300, 250)])
def test_the_cpu_starts_from_the_bias_and_rounds_each_partial_sum(rows, columns):
    a, b, bias = (halves(RNG(2).normal(size=shape)) for shape in ((rows, 40), (40, columns), (columns,)))
    want = bias[-5:]
    for k in range(40):
        want = halves(want + a[-3:, k, None].astype(float) * b[k, -5:])
    np.testing.assert_array_equal(half_product(a, b, bias)[-3:, -5:], want)


def test_the_cpu_sums_a_conv_by_channel_and_then_by_tap():
    x = halves([[[2048, 1], [-2048, 0]]])  # By tap first, the 1 would outlast the cancelling.
    assert convolution.conv(x, np.ones_like(x), accumulate=half_product).item() == 0


def whole(*shape):
    """Small whole numbers, whose sums are exact in both arithmetics."""
    return RNG(sum(shape)).integers(-3, 4, shape).astype(np.float32)


KERNELS = {
    "matmul": (linear.matmul, whole(2, 1, 4, 3), whole(5, 6, 4), {"transpose_x": True, "transpose_y": True}),
    "vector-by-stack": (linear.matmul, whole(4), whole(2, 4, 3), {}),
    "stack-by-vector": (linear.matmul, whole(2, 3, 4), whole(4), {}),
    "two-vectors": (linear.matmul, whole(4), whole(4), {}),
    "linear": (linear.linear, whole(2, 3, 4), whole(5, 4), {"bias": whole(5)}),
    "einsum": (linear.einsum, [whole(2, 3, 4, 5), whole(2, 5, 1, 6)], "nchw,nwhu->nchu", {}),
    "conv": (convolution.conv, whole(2, 4, 7, 6), whole(6, 2, 3, 2), {"bias": whole(6), "groups": 2}),
    "transposed": (
        convolution.conv_transpose,
        whole(2, 4, 3, 4),
        whole(4, 3, 3, 5),
        {"bias": whole(6), "groups": 2, "strides": [2, 4], "dilations": [3, 2], "pad_type": "same"},
    ),
    "transposed-with-gaps": (
        convolution.conv_transpose,
        whole(1, 2, 5),
        whole(2, 3, 2),
        {"bias": whole(3), "strides": [3], "output_shape": [1, 3, 16]},
    ),
}


@pytest.mark.parametrize(("accumulate", "tiny"), [(fixed_point_product, 2**-10), (half_product, 2**-15)])
@pytest.mark.parametrize("name", KERNELS)
def test_each_op_pairs_the_same_operands_as_in_fp32_and_loses_small_products(name, accumulate, tiny):
    kernel, x, y, options = KERNELS[name]
    np.testing.assert_array_equal(kernel(x, y, **options, accumulate=accumulate), kernel(x, y, **options), strict=True)
    small = [x[0] * tiny, x[1] * tiny] if name == "einsum" else x * tiny
    arguments = small, y if name == "einsum" else y * tiny
    options = options | {"bias": None} if "bias" in options else options
    assert not kernel(*arguments, **options, accumulate=accumulate).any() and kernel(*arguments, **options).any()


def test_fused_attention_loses_values_spread_over_many_keys():
    query, keys = np.zeros((1, 1, 4), np.float32), np.zeros((1, 4096, 4), np.float32)
    values = halves(np.broadcast_to([0.0005, 1], (1, 4096, 2)))
    assert linear.scaled_dot_product_attention(query, keys, values, accumulate=fixed_point_product).tolist() == [
        [[0, 1]]
    ]


@pytest.mark.parametrize(
    ("units", "dtype", "depth", "want"),
    [
        (None, np.float16, 2, 40000),
        ("CPU_AND_GPU", np.float16, 2, 40000),
        ("CPU_ONLY", np.float16, 40000, 2048),
        ("CPU_ONLY", np.float32, 40000, 40000),
        ("ALL", np.float16, 2, math.inf),
        ("ALL", np.float32, 2, 40000),
        ("ALL", np.float16, 40000, 40000),
    ],
)
def test_a_unit_s_sums_apply_only_to_the_products_that_it_runs_in_fp16(units, dtype, depth, want, tmp_path):
    x = np.full((1, depth), 40000 / depth, dtype)
    weight = np.ones((1, depth), dtype)
    package = save(tmp_path / "m.mlpackage", lambda x: mb.linear(x=x, weight=weight, name="y"), [spec(x)])
    assert Simulator(package, compute_units=units).predict({"x": x})["y"].item() == want


def test_products_of_two_int8_operands_have_no_limit_of_32768(tmp_path):
    def build(x):
        one = np.float16(1)
        codes = mb.dequantize(input=mb.quantize(input=x, scale=one, output_dtype="int8"), scale=one)
        weight = mb.constexpr_blockwise_shift_scale(data=np.full((1, 4), 100, np.int8), scale=f16([1]))
        return mb.linear(x=codes, weight=weight, name="y")

    x = np.full((1, 4), 100, np.float16)
    package = save(tmp_path / "m.mlpackage", build, [spec(x)])
    assert Simulator(package, compute_units="ALL").predict({"x": x})["y"].item() == 40000
