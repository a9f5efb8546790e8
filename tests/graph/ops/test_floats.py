"""Each building block over its whole range, through a saved package, to the error that it states."""

import numpy as np
import pytest

from mil_lower.graph import ops
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops import bitwise, floats
from tests.cases import Case
from tests.support import converted, f32

RNG = np.random.default_rng(0)
POWERS = np.ldexp(np.float32(1), np.arange(-149, 128))
# Numbers spread evenly over the bit patterns, each power of two with its neighbours, and many near 1.
POSITIVE = np.concatenate(
    [
        np.arange(1, 0x7F800000, 60013, dtype=np.uint32).view(np.float32),
        *(np.nextafter(POWERS, np.float32(toward)) for toward in (0, np.inf)),
        POWERS,
        np.linspace(0, 4, 20001, dtype=np.float32),
        f32(np.finfo(np.float32).max, np.inf, np.nan),
    ]
)
EVERY = np.concatenate([POSITIVE, -POSITIVE])
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)
TINY = np.finfo(np.float32).tiny


def run(build, *arrays, precision="fp32"):
    case = Case("sweep", build, list(arrays), None)
    results = list(converted(case.graph(), case.feeds, precision=precision)[1].values())
    return results[0] if len(results) == 1 else results


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


SMOOTH = [
    (floats.log1p, np.log1p, 3e-7),
    (floats.expm1, np.expm1, 3e-7),
    (floats.arcsinh, np.arcsinh, 5e-7),
    (floats.arccosh, np.arccosh, 5e-7),
    (ops.softplus, lambda x: np.logaddexp(x, 0), 5e-7),
]


@pytest.mark.parametrize(("op", "reference", "error"), SMOOTH, ids=[row[0].name for row in SMOOTH])
def test_functions_keep_their_error(op, reference, error):
    want = reference(EVERY.astype(float))
    np.testing.assert_allclose(run(op.body, EVERY), np.where(want > 3.4028235e38, np.inf, want), error, TINY * error)


@pytest.mark.parametrize(("op", "reference", "error"), SMOOTH, ids=[row[0].name for row in SMOOTH])
def test_functions_on_every_fp16_number(op, reference, error):
    want = reference(HALVES.astype(float))
    got = run(op, HALVES, precision="fp16")
    np.testing.assert_allclose(got.astype(float), np.where(want >= 65520, np.inf, want), 3e-3, 2e-7)


def test_arctan2():
    edges = f32(0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, -3e38)
    near = RNG.standard_normal((2, 20000)).astype(np.float32)
    y = np.concatenate([np.repeat(edges, len(edges)), near[0], EVERY])
    x = np.concatenate([np.tile(edges, len(edges)), near[1], RNG.permutation(EVERY)])
    np.testing.assert_allclose(run(floats.arctan2, y, x), np.arctan2(y.astype(float), x), 3e-7, TINY)


def test_frexp_and_ilogb_are_exact():
    x = EVERY[np.isfinite(EVERY) & (EVERY != 0)]
    mantissa, exponent, floor = run(lambda x: [*floats.frexp(x), floats.ilogb(x)], x)
    np.testing.assert_array_equal([mantissa, exponent, floor + 1], [*np.frexp(x), np.frexp(x)[1]])


def test_ldexp_is_exact_on_normal_results():
    exponents = RNG.integers(-300, 300, EVERY.size, dtype=np.int32)
    exponents[:4] = 2**31 - 1, -(2**31), 2**31 - 1, 0
    np.testing.assert_allclose(run(floats.ldexp, EVERY, exponents), np.ldexp(EVERY, exponents), 0, 2e-45)


def test_rounding_is_exact():
    x = np.concatenate([EVERY, np.arange(-999, 999, dtype=np.float32) + 0.5])
    away, even = run(lambda x: [floats.round_away(x), ops.rint(x)], x)
    np.testing.assert_array_equal(away, np.sign(x) * np.floor(np.abs(x).astype(float) + 0.5))
    np.testing.assert_array_equal(even, np.rint(x))


def test_polyval_keeps_horners_bound():
    coefficients, x = RNG.standard_normal(9).astype(np.float32), np.linspace(-3, 3, 5001, dtype=np.float32)
    error = run(lambda x: floats.polyval(x, coefficients), x) - np.polyval(coefficients, x.astype(float))
    assert (np.abs(error) <= 16 * 2.0**-24 * np.polyval(np.abs(coefficients), np.abs(x))).all()


def test_fmod_is_exact_or_nan():
    x = np.tile(EVERY, 2)
    y = np.concatenate([RNG.permutation(EVERY), EVERY * (2.0 ** RNG.uniform(-64, 1, EVERY.size)).astype(np.float32)])
    got, want = run(ops.fmod, x, y), np.fmod(x, y)
    checked = (np.abs(x.astype(float) / y) < 2.0**64) | ~np.isnan(got)
    np.testing.assert_array_equal(got[checked], want[checked])


@pytest.mark.parametrize("divisor", [1, -4, 0.25, 360])
def test_fmod_by_a_constant(divisor):
    x = EVERY[~(np.abs(EVERY) > 1e18) | np.isinf(EVERY)]
    np.testing.assert_array_equal(run(lambda x: ops.fmod(x, divisor), x), np.fmod(x, np.float32(divisor)))


def test_two_to_the_x():
    x = np.concatenate([np.linspace(-126, 127.9, 9999, dtype=np.float32), f32(np.inf, -np.inf, np.nan, 1e9, -1e9)])
    np.testing.assert_allclose(run(lambda x: 2**x, x), np.exp2(x.astype(float)), 3e-7)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_bitwise_ops_are_exact(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, limits.max - 1], dtype)
    a, b = RNG.integers(limits.min, limits.max, (2, 4000), dtype, endpoint=True)
    a, b = np.concatenate([a, edges.repeat(5)]), np.concatenate([b, np.tile(edges, 5)])
    counts = RNG.integers(max(limits.min, -2), limits.bits + 2, a.size, dtype)
    logic = (bitwise.bitwise_and, bitwise.bitwise_or, bitwise.bitwise_xor)

    def build(a, b, n):
        return [
            *(op(a, b) for op in logic),
            bitwise.bitwise_not(a),
            bitwise.left_shift(a, n),
            bitwise.right_shift(a, n),
        ]

    plain = counts.astype(np.int64) % 64  # Which makes a negative count a large one.
    left, right = (a.astype(np.int64) << plain).astype(dtype), a.astype(np.int64) >> plain
    np.testing.assert_array_equal(run(build, a, b, counts), [a & b, a | b, a ^ b, ~a, left, right])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: floats.polyval(x, []),
        lambda x: floats.ldexp(x, x),
        lambda x: bitwise.bitwise_and(x, x),
        lambda x: bitwise.bit_field(x.astype("int8"), 4, 4),
    ],
)
def test_bad_operands_are_refused(build):
    with pytest.raises(InvalidError):
        Case("bad", build, [f32(1)], None).graph()
