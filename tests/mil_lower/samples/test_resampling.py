import numpy as np
import pytest

from mil_lower.samples.audio import resample


def tone(pitch, rate):
    return np.sin(2 * np.pi * pitch * np.arange(rate) / rate)


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 48000])
def test_each_channel_keeps_its_pitch_and_phase(rate):
    got = resample(np.stack([tone(440, rate), tone(3000, rate)], 1), rate, 16000)
    want = np.stack([tone(440, 16000), tone(3000, 16000)], 1)
    assert got.shape == want.shape and got.dtype == np.float32
    assert np.abs(got - want)[500:-500].max() < 1e-3


def test_what_the_new_rate_cannot_hold_is_not_folded_back():
    assert np.abs(resample(tone(10000, 44100), 44100, 16000))[500:-500].max() < 1e-4
