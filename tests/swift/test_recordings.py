"""Swift gives Python's answers for recordings, shorter and longer than a window."""

import numpy as np
import pytest
import soundfile

import mil_lower
from mil_lower.samples.recordings import speech
from tests.converters.hub import speech_checkpoints as small
from tests.converters.hub import tiny
from tests.converters.hub.test_waveforms import checkpoint
from tests.support import parse
from tests.swift.building import assert_agrees, predict, program, run, written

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


LISTENING = """
let model = try await SpeechRecognizer.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
let samples = try readAudio(URL(fileURLWithPath: CommandLine.arguments[2]), rate: model.sampleRate)
let listener = model.listen()
for start in stride(from: 0, to: samples.count, by: 777) {
    print(try await listener.add(Array(samples[start...].prefix(777))), terminator: "|")
}
print(try await listener.finish(), terminator: "")
"""


@pytest.mark.torch
@pytest.mark.parametrize("class_name", ["ParakeetForCTC", "ParakeetForTDT", "NemotronAsrStreamingForRNNT"])
def test_subwords_with_their_times_and_as_they_come(tmp_path, class_name):
    dims = {"chunk": 4} if "Streaming" in class_name else {"samples": 16000}
    package, (clip,) = (
        tiny.converted(small.conformer(tmp_path, class_name), dims=dims)[0].package,
        clips(tmp_path, 40001),
    )
    want = assert_agrees(package, "--inputs", clip, "--timestamps")
    pieces = run(program(LISTENING), package, clip, **written(package)).split("|")
    assert "".join(pieces) == want["text"] and any(pieces[:30])


@pytest.mark.torch
def test_a_spectrogram_and_windows_that_end_in_pauses(tmp_path):
    (clip,) = clips(tmp_path, 40001)
    package = tiny.converted(small.classifier(tmp_path / "a", "ASTForAudioClassification"))[0].package
    assert_agrees(package, "--inputs", clip)
    package = tiny.converted(small.moonshine(tmp_path / "m"), dims={"samples": 16000}, context=8)[0].package
    assert len(assert_agrees(package, "--inputs", clip, "--timestamps")["chunks"]) > 2


@pytest.mark.torch
def test_speech_with_noise_from_a_text_in_parts(tmp_path):
    folder = small.vits(tmp_path, num_speakers=2, speaker_embedding_size=4)
    package = tiny.converted(folder, dims={"sequence": 32, "frames": 48})[0].package
    assert assert_agrees(package, "--text", "Kick it. Keep 2 balls,  and a lot more, in the air")["audio"]
