"""Swift gives Python's answer for a stream, from a file and from pieces."""

import json

import numpy as np
import pytest
import soundfile

import mil_lower
from mil_lower.samples.recordings import speech
from tests.mil_lower.conversion.test_streams import ECHO, FILTER
from tests.support import parse
from tests.swift.building import assert_agrees, predict, program, roughly, run, written

pytestmark = pytest.mark.swift

PIECES = """
let model = try await TensorModel.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
let samples = try readAudio(URL(fileURLWithPath: CommandLine.arguments[2]), rate: 16000)
var clips: [[Float]] = []
for size in [7, 400] {
    var heard: [Float] = []
    for at in stride(from: 0, to: samples.count, by: size) {
        heard += try await model.push(Array(samples[at...].prefix(size)))["y"]?.floats ?? []
    }
    clips.append(try await heard + (model.flush()["y"]?.floats ?? []))
}
print(clips)
"""


@pytest.fixture
def clip(tmp_path):
    soundfile.write(tmp_path / "clip.wav", speech(777), 16000, "FLOAT")
    return tmp_path / "clip.wav"


@pytest.mark.parametrize("cache", ["state", "io"])
def test_a_model_of_whole_clips(tmp_path, clip, cache):
    options = {"stream": {"t": 160}, "sample_rate": 16000, "precision": "fp16", "cache": cache}
    package = mil_lower.convert(FILTER, tmp_path / "m.mlpackage", **options).package
    want = assert_agrees(package, "--inputs", clip)["y"][0][0]
    assert len(want) == 778
    assert json.loads(run(program(PIECES), package, clip, **written(package))) == roughly([want, want])
    np.save(tmp_path / "wide.npy", np.zeros((1, 2, 9)))
    assert "takes [1, 1, any]" in predict(package, "--inputs", tmp_path / "wide.npy", status=2)


@pytest.mark.parametrize("shape", ["1, 2, t", "1, t, 2", "1, 1, t"])
def test_channels(tmp_path, clip, shape):
    model = parse(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")
    options = {"stream": {"t": 160}, "sample_rate": 16000, "precision": "fp32"}
    package, both = mil_lower.convert(model, tmp_path / "m.mlpackage", **options).package, speech(400).reshape(2, -1)
    soundfile.write(tmp_path / "stereo.wav", both.T, 16000, "FLOAT")
    want = {"1, 2, t": both, "1, t, 2": both.T, "1, 1, t": both.mean(0, keepdims=True)}[shape]
    np.testing.assert_allclose(assert_agrees(package, "--inputs", tmp_path / "stereo.wav")["y"][0], -want, atol=1e-6)
    assert_agrees(package, "--inputs", clip)


def test_a_model_that_keeps_its_own_state(tmp_path, clip):
    package = mil_lower.convert(ECHO, tmp_path / "m.mlpackage", state={"past": "present"}, precision="fp16").package
    assert np.shape(assert_agrees(package, "--inputs", clip)["peak"]) == (8, 1, 1)
