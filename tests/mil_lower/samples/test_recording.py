import numpy as np
import pytest
import soundfile

from mil_lower import InvalidError
from mil_lower.samples.audio import read_recording


def test_channels_are_averaged_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(25 * rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.outer(tone(44100), [0.2, 0.6]), 44100)
    assert np.abs(read_recording(tmp_path / "a.wav", 16000) - 0.4 * tone(16000))[500:-500].max() < 1e-3


@pytest.mark.parametrize(("samples", "message"), [([], "no samples"), ([0, np.nan], "NaN"), (None, "not WAV")])
def test_what_is_not_a_recording(tmp_path, samples, message):
    (path := tmp_path / "a.wav").write_text("text")
    if samples is not None:
        soundfile.write(path, np.array(samples), 16000, "FLOAT")
    with pytest.raises(InvalidError, match=message):
        read_recording(path, 16000)
