"""Swift gives Python's answers for recordings, shorter and longer than a window."""

import numpy as np
import pytest
import soundfile

import mil_lower
from mil_lower.samples.recordings import speech
from tests.converters.hub import tiny
from tests.converters.hub.test_waveforms import checkpoint
from tests.support import parse
from tests.swift.building import assert_agrees, predict

pytestmark = pytest.mark.swift


def clips(folder, *lengths):
    for length in lengths:
        soundfile.write(folder / f"{length}.wav", np.append(speech(length - 9, 16000), np.zeros(9)), 16000, "FLOAT")
        yield folder / f"{length}.wav"


def test_a_classifier_with_its_channel_last(tmp_path):
    model = parse("""(float[1, 4000, 1] x) => (float[1, 2] y) <int64[1] one = {1}> {
        high = ReduceMax<keepdims = 0>(x, one)  low = ReduceMin<keepdims = 0>(x, one)  y = Concat<axis = 1>(high, low)
    }""")
    options = {"labels": ["high", "low"], "sample_rate": 16000, "precision": "fp32"}
    package = mil_lower.convert(model, tmp_path / "m.mlpackage", **options).package
    for clip in clips(tmp_path, 3000, 30001):
        assert_agrees(package, "--inputs", clip)
    assert "not WAV" in predict(package, "--inputs", __file__, status=2)


@pytest.mark.torch
@pytest.mark.parametrize("class_name", ["Wav2Vec2ForCTC", "Wav2Vec2Model"])
def test_letters_and_features(tmp_path, class_name):
    package = tiny.converted(checkpoint(tmp_path, class_name), dims={"samples": "100,300"})[0].package
    for clip in clips(tmp_path, 30000, 150001):
        assert_agrees(package, "--inputs", clip)
