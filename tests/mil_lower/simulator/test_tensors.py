import numpy as np
import pytest

from mil_lower.package.program import Type
from mil_lower.simulator.tensors import round_to_fp16, tensor_type, unpack_bits, widen_fp16


def test_rounding_equals_numpys_cast_at_every_fp16_number_and_tie():
    numbers = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (numbers + np.append(numbers[1:], np.float32(65536))) / 2
    extremes = np.array([1e-45, 1e-30, 65536, 1e5, 1e30, 3.4e38, np.inf], np.float32)
    x = np.concatenate([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes])
    x = np.stack([x, -x]).T
    with np.errstate(all="ignore"):
        want = x.astype(np.float16).astype(np.float32)
        np.testing.assert_array_equal(round_to_fp16(x).view(np.uint32), want.view(np.uint32))


def test_rounding_in_place_equals_numpys_cast_where_nothing_overflows():
    x = np.random.default_rng(0).standard_normal(70_000, np.float32) ** 7
    x = x.clip(-3e4, 3e4)
    want = x.astype(np.float16).astype(np.float32)
    assert round_to_fp16(x, overwrite=True) is x
    np.testing.assert_array_equal(x.view(np.uint32), want.view(np.uint32))


@pytest.mark.parametrize("finite", [True, False])
def test_every_fp16_number_is_widened_and_narrowed_as_numpy_does(finite):
    half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    half = half[np.isfinite(half)] if finite else half.reshape(256, 256).T
    with np.errstate(all="ignore"):
        wide = widen_fp16(half)
        narrow = tensor_type(Type("fp16")).copy_out(wide)
    for got, want in [(wide, half.astype(np.float32)), (narrow, half)]:
        np.testing.assert_array_equal(got, want, strict=True)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(want))


def test_rounding_keeps_nan():
    with np.errstate(all="ignore"):
        assert np.isnan(round_to_fp16(np.full(5000, np.nan, np.float32))).all()


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6, 8])
def test_bits_unpack_lowest_first(bits):
    values = np.random.default_rng(bits).integers(0, 2**bits, 37)
    number = sum(int(value) << (bits * index) for index, value in enumerate(values))
    packed = np.frombuffer(number.to_bytes((37 * bits + 7) // 8, "little"), np.uint8)
    np.testing.assert_array_equal(unpack_bits(packed, bits, 37), values)


def test_int4_keeps_its_sign():
    assert unpack_bits(np.array([0x78, 0x0F], np.uint8), 4, 3, signed=True).tolist() == [-8, 7, -1]
