"""Turning one weight into codes."""

import numpy as np
import pytest

from mil_lower.compression.schemes import SCHEMES, palettize, quantize, scale_shape
from tests.support import f32, noise, snr_db


@pytest.mark.parametrize("size", [1e-12, 0.05, 1e9])
@pytest.mark.parametrize(("bits", "counts"), [(8, (1, 64)), (4, (96, 2))])
def test_no_number_is_off_by_more_than_half_a_step(bits, counts, size):
    weight = noise(96, 64) * np.float32(size)
    weight[:, 0] = weight[0] = 0
    codes, scale = quantize(weight, counts, bits)
    step = scale.repeat(96 // counts[0], 0).repeat(64 // counts[1], 1)
    assert (np.abs(codes * step - weight) <= 0.5001 * step).all()
    assert (codes.min(), codes.max()) == ((-127, 127) if bits == 8 else (-8, 7))


# For a normal distribution no scalar quantizer does better than 20.22 dB at 4 bits (Max, 1960).
@pytest.mark.parametrize("size", [1e-12, 0.05, 1e9])
@pytest.mark.parametrize(("bits", "db"), [(4, 20.1), (6, 31.7), (8, 43.5)])
def test_a_palette_is_near_the_best(bits, db, size):
    weight = noise(300, 1000) * np.float32(size)
    codes, palette = palettize(weight, bits)
    assert snr_db(palette[codes], weight) > db


@pytest.mark.parametrize("levels", [f32(0), f32(-1, 0, 0.5)])
def test_few_distinct_numbers_are_kept_exactly(levels):
    weight = np.tile(levels, 1000)
    codes, palette = palettize(weight, 4)
    np.testing.assert_array_equal(palette[codes], weight)


def test_an_outlier_gets_an_entry_and_spoils_no_other():
    weight = noise(10000)
    weight[0] = 500
    codes, palette = palettize(weight, 6)
    assert palette[codes[0]] == 500
    assert snr_db(palette[codes[1:]], weight[1:]) > 28


@pytest.mark.parametrize(
    ("shape", "counts"), [((10, 384), (10, 12)), ((10, 80), (10, 4)), ((10, 67), (10, 1)), ((8, 3, 7, 7), (8, 1, 1, 1))]
)
def test_blocks_divide_the_inputs(shape, counts):
    assert scale_shape(SCHEMES["int4"], shape, 0, 1) == counts
