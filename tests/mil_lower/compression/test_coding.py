"""Turning one matrix into codes."""

import numpy as np
import pytest

from mil_lower import graph as g
from mil_lower.compression.coding import encode, snr_of
from mil_lower.compression.moments import Moments
from mil_lower.compression.palettes import Nearest
from mil_lower.compression.schemes import Form, form_of
from mil_lower.compression.selection import find_layers
from tests.support import f32, noise, snr_db


def decoded(weight, scheme, moments=None, **form):
    form = Form(scheme, *weight.shape, **form)
    return encode(weight, form, moments).decoded(form)


def correlated(count, width, seed=0):
    """Vectors whose power lies mostly in a few directions, as a layer's inputs do."""
    return noise(count, width, seed=seed) * 0.9 ** np.arange(width, dtype=np.float32) @ noise(width, width)


@pytest.mark.parametrize("size", [1e-12, 0.05, 1e9])
def test_no_8_bit_number_is_off_by_more_than_half_a_step(size):
    weight = noise(96, 64) * np.float32(size)
    weight[:, 0] = weight[0] = 0
    step = np.abs(weight).max(1, keepdims=True) / 127
    assert (np.abs(decoded(weight, "int8") - weight) <= 0.501 * step).all()


# Of a normal distribution, 16 even steps keep at best 19.38 dB, and any 16 levels 20.22 dB (Max, 1960).
@pytest.mark.parametrize("size", [1e-12, 0.05, 1e9])
@pytest.mark.parametrize(
    ("scheme", "palettes", "db"),
    [("int4-channel", 0, 19.2), ("palette4", 1, 20.1), ("palette6", 1, 31.7), ("palette8", 1, 43.5)],
)
def test_codes_are_near_the_best(scheme, palettes, db, size):
    weight = noise(100, 1000) * np.float32(size)
    assert snr_db(decoded(weight, scheme, palettes=palettes), weight) > db


@pytest.mark.parametrize("levels", [f32(0), f32(-1, 0, 0.5)])
def test_few_distinct_numbers_are_kept_exactly(levels):
    weight = np.tile(levels, (10, 100))
    np.testing.assert_array_equal(decoded(weight, "palette4", palettes=2), weight)


def test_an_outlier_gets_an_entry_and_spoils_no_other():
    weight = noise(10, 1000)
    weight[0, 0] = 500
    got = decoded(weight, "palette6", palettes=1)
    assert got[0, 0] == 500
    assert snr_db(got[1:], weight[1:]) > 28


def test_factors_keep_quiet_channels_from_drowning():
    weight = noise(64, 512) * np.exp(noise(64, 1)) * np.exp(noise(512) / 2)
    got = decoded(weight, "palette4", palettes=4, row_factors=True, column_factors=(1, 512, 1))
    assert min(map(snr_db, got, weight)) > 15
    assert min(map(snr_db, decoded(weight, "palette4", palettes=4), weight)) < 8


@pytest.mark.parametrize(("scheme", "form"), [("int4", {"blocks": 3}), ("palette4", {"palettes": 2})])
def test_calibrated_codes_lose_less_on_new_inputs(scheme, form):
    weight, x, moments = noise(32, 96), correlated(200, 96, seed=1), Moments.of(correlated(500, 96)[None])
    plain, got = (snr_db(x @ decoded(weight, scheme, given, **form).T, x @ weight.T) for given in (None, moments))
    assert got > plain + 5
    form = Form(scheme, 32, 96, **form)
    assert snr_of(encode(weight, form, moments), weight, form, moments) == pytest.approx(got, abs=1)


@pytest.mark.parametrize("count", [100, 2000])
def test_a_wide_layer_gains_as_much_from_its_strongest_directions(count, monkeypatch):
    """Its columns make several panels."""
    mixing = noise(40, 600, seed=2)
    x, seen = (noise(n, 40, seed=n) @ mixing + noise(n, 600, seed=n + 1) / 2 for n in (200, count))
    weight = noise(32, 600)

    def snr(moments):
        return snr_db(x @ decoded(weight, "palette4", moments, palettes=2).T, x @ weight.T)

    whole = snr(Moments.of(seen[None]))
    monkeypatch.setattr("mil_lower.compression.moments.WIDE", 599)
    monkeypatch.setattr("mil_lower.compression.moments._DIRECTIONS", 64)
    halves = Moments.of(seen[None, ::2]) + Moments.of(seen[None, 1::2])
    assert halves.sums.shape == (1, count, 600)
    assert snr(halves) > whole - 0.5 > snr(None) + 5


@pytest.mark.parametrize("wide", [599, 600])
def test_a_stressed_vector_is_nearly_exact(wide, monkeypatch):
    monkeypatch.setattr("mil_lower.compression.moments.WIDE", wide)
    weight, x, stress = noise(256, 600), noise(1, 1000, 600, seed=1), np.eye(1, 1000, dtype=np.float32) * 20
    plain, stressed = (decoded(weight, "palette4", Moments.of(x, given), palettes=2) for given in (None, stress))
    assert snr_db(stressed @ x[0, 0], weight @ x[0, 0]) > snr_db(plain @ x[0, 0], weight @ x[0, 0]) + 10
    assert snr_db(stressed, weight) > snr_db(plain, weight) - 0.5


@pytest.mark.parametrize("wide", [299, 300])
@pytest.mark.parametrize("size", [1e-15, 1, 1e10])
@pytest.mark.parametrize(("count", "rank"), [(1, 1), (3, 3), (2000, 1)])
def test_degenerate_inputs_are_factored(count, rank, size, wide, monkeypatch):
    monkeypatch.setattr("mil_lower.compression.moments.WIDE", wide)
    x = noise(count, rank) @ noise(rank, 300, seed=1) * np.exp(2 * noise(300, seed=2)) * np.float32(size)
    x[:, ::7], weight = 0, noise(16, 300, seed=3)
    got = decoded(weight, "palette4", Moments.of(x[None], np.eye(1, count, dtype=np.float32) * 100), palettes=1)
    assert snr_db(got, weight) > 10
    assert snr_db(x / size @ got.T, x / size @ weight.T) > 22


@pytest.mark.parametrize("size", [0, 1e17, np.inf, np.nan])
def test_inputs_that_cannot_be_factored_are_known(size):
    with np.errstate(all="ignore"):
        assert not Moments.of(noise(1, 9, 9) * np.float32(size)).is_sound


@pytest.mark.parametrize("entries", [16, 64, 256])
def test_the_search_finds_the_nearest_entry(entries):
    tables, numbers = np.sort(noise(3, entries)), noise(3, 500, seed=1) * 2
    search = Nearest(tables, np.arange(3)[:, None])
    want = np.abs(numbers[..., None] - tables[:, None]).argmin(-1)
    np.testing.assert_array_equal(search.entries[search(numbers)], np.take_along_axis(tables, want, 1))


def form(shape, scheme, ios=18):
    net = g.Graph()
    x = net.input("x", "float32", (1, *shape[1:]))
    net.output("y", (g.linear if len(shape) == 2 else g.conv)(x, noise(*shape)))
    return form_of(*find_layers([net]), scheme, ios)


@pytest.mark.parametrize(("shape", "blocks"), [((40, 384), 12), ((40, 80), 4), ((40, 67), 1), ((16, 3, 7, 7), 1)])
def test_blocks_divide_the_inputs(shape, blocks):
    assert form(shape, "int4").blocks == blocks


@pytest.mark.parametrize(("channels", "ios", "count"), [(64, 18, 4), (64, 17, 1), (24, 18, 3), (14, 18, 1), (7, 18, 1)])
def test_at_least_eight_channels_share_a_palette(channels, ios, count):
    assert form((channels, 512), "palette4", ios).palettes == count
