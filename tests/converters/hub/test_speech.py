"""Each family that hears or speaks gives the answers of transformers' pipeline."""

import tracemalloc

import numpy as np
import pytest
import soundfile

import mil_lower
from mil_lower.samples.recordings import speech
from tests.converters.hub import speech_checkpoints as small
from tests.converters.hub.tiny import edit, library
from tests.swift.building import command

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:At least one mel filter")]

ASR, CLIP, WINDOW = "automatic-speech-recognition", 0.5 * speech(21003), {"samples": 32000}
STREAMING = {"sliding_window": 7, "default_num_lookahead_tokens": 2}
TEXT = "Kick the ball, and keep it up in the air all day long. " * 2


def converted(folder, **options):
    summary = mil_lower.convert(folder, folder / "m.mlpackage", **options)
    return mil_lower.pipeline(summary.package, runtime="simulator")


def theirs(task, folder):
    return library().pipeline(task, str(folder))


@pytest.fixture(scope="module")
def tdt(tmp_path_factory):
    folder = small.conformer(tmp_path_factory.mktemp("tdt"), "ParakeetForTDT")
    return folder, converted(folder, dims=WINDOW)


@pytest.mark.parametrize(
    "class_name",
    ["ASTForAudioClassification", "WhisperForAudioClassification", "Wav2Vec2BertForSequenceClassification"],
)
def test_classifiers_of_spectrograms(tmp_path, class_name):
    options = {"dims": {"samples": 16000}} if "Bert" in class_name else {}
    got = converted(small.classifier(tmp_path, class_name), **options)(CLIP[:9000])
    want = theirs("audio-classification", tmp_path)(CLIP[:9000])
    assert got == [{"label": one["label"], "score": pytest.approx(one["score"], abs=0.003)} for one in want]


def test_an_unknown_spectrogram_is_refused(tmp_path):
    small.conformer(tmp_path, "ParakeetForCTC")
    edit(tmp_path / "preprocessor_config.json", feature_extractor_type="LasrFeatureExtractor")
    with pytest.raises(mil_lower.UnsupportedError, match="LasrFeatureExtractor computes a spectrogram of a form"):
        converted(tmp_path)


@pytest.mark.parametrize(("class_name", "samples"), [("ParakeetForCTC", "16000,32000"), ("ParakeetForRNNT", 32000)])
def test_parakeet(tmp_path, class_name, samples):
    ours = converted(small.conformer(tmp_path, class_name), dims={"samples": samples}, precision="fp32")
    own = theirs(ASR, tmp_path)
    assert ours(CLIP) == own(CLIP) != {"text": ""}
    if class_name.endswith("CTC"):  # At this length the pipeline also reads a frame that the mask hides.
        (ids,) = own.model.generate(**own.feature_extractor(CLIP[:9000], sampling_rate=16000, return_tensors="pt"))
        assert ours(CLIP[:9000]) == {"text": own.tokenizer.decode(ids)}


def test_the_words_of_a_tdt_have_the_times_of_transformers(tdt):
    folder, ours = tdt
    own = theirs(ASR, folder)
    processor = library().ParakeetProcessor(own.feature_extractor, own.tokenizer, decoder_type="tdt")
    found = own.model.generate(**processor(CLIP, sampling_rate=16000))
    (text,), (tokens,) = processor.decode(found.sequences, durations=found.durations, skip_special_tokens=True)
    got = ours(CLIP, return_timestamps="word")
    assert got["text"] == text and [word["text"] for word in got["chunks"]] == text.split()
    firsts = [at for at, token in enumerate(tokens) if not at or token["token"].startswith(" ")]
    lasts = [at - 1 for at in [*firsts[1:], 0]]
    want = [(tokens[a]["start"], min(tokens[b]["end"], len(CLIP) / 16000)) for a, b in zip(firsts, lasts, strict=True)]
    assert len(want) > 1
    np.testing.assert_allclose([word["timestamp"] for word in got["chunks"]], want)


def test_a_long_file_is_never_held_whole(tdt, tmp_path):
    peaks = []
    for seconds in (3, 6, 40):  # The first loads the model.
        soundfile.write(file := tmp_path / "a.wav", 0.5 * speech(seconds * 16000), 16000, "FLOAT")
        tracemalloc.start()
        text = "".join(tdt[1].stream(file))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 34 * 16000 and len(text) > 40
    command("run", tdt[1].model.package.path, "--inputs", file, "-o", tmp_path / "a.vtt")
    assert "00:00:3" in (tmp_path / "a.vtt").read_text()


def test_verify_on_a_recording_and_against_other_weights(tdt, tmp_path):
    soundfile.write(file := tmp_path / "a.wav", CLIP, 16000)
    assert mil_lower.verify(tdt[0], package := tdt[1].model.package.path, inputs=file, runtime="simulator").passed
    model = library().ParakeetForTDT.from_pretrained(small.conformer(tmp_path, "ParakeetForTDT"))
    model.decoder.lstm.weight_hh_l1.data *= -1  # Only a later token shows it.
    assert not mil_lower.verify(small.saved(tmp_path, model), package, runtime="simulator").passed


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (CLIP[:100], {}, "at least 320"),
        (CLIP, {"return_timestamps": "char"}, "it is 'word'"),
        (CLIP, {"language": "fr"}, "no option 'language'"),
        ("absent.wav", {}, "no such file"),
    ],
)
def test_a_bad_call(tdt, audio, options, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        tdt[1](audio, **options)


@pytest.mark.parametrize("chunk", [None, 1])
def test_nemotron_writes_while_the_audio_comes(tmp_path, chunk):
    small.conformer(tmp_path, "NemotronAsrStreamingForRNNT", **STREAMING)
    ours, own = converted(tmp_path, precision="fp32", dims={"chunk": chunk} if chunk else {}), theirs(ASR, tmp_path)
    for clip in (CLIP, CLIP[:400], CLIP[:3840], CLIP[:6721]):
        assert ours(clip) == own(clip, **{"num_lookahead_tokens": 0} if chunk else {})
    left = list(np.array_split(CLIP, 50))
    pieces = [(text, len(left)) for text in ours.stream(left.pop(0) for _ in range(50))]
    assert "".join(text for text, _ in pieces) == ours(CLIP)["text"] and pieces[0][1] > 25


@pytest.mark.parametrize("kind", ["", "Streaming"])
def test_moonshine(tmp_path, kind):
    ours = converted(small.moonshine(tmp_path, f"Moonshine{kind}ForConditionalGeneration"), dims=WINDOW, context=12)
    clip, options = CLIP[:20000], {"generate_kwargs": {"num_beams": 1, "max_new_tokens": 8}}
    assert ours(clip, **options) == theirs(ASR, tmp_path)(clip, **options) != {"text": ""}
    times = [chunk["timestamp"] for chunk in ours(0.5 * speech(80000), return_timestamps=True)["chunks"]]
    assert [start for start, _ in times] == [0, *(end for _, end in times[:-1])] and times[-1][1] == 5


def test_mms_speaks_as_transformers_does_and_needs_no_tokenizer(tmp_path, caplog):
    ours = converted(
        small.vits(tmp_path, noise_scale=0.0, noise_scale_duration=0.0), dims={"sequence": 256, "frames": 64}
    )
    got, want = ours(TEXT), theirs("text-to-audio", tmp_path)(TEXT)
    assert got["sampling_rate"] == want["sampling_rate"] and len(list(ours.stream(TEXT))) > 3
    np.testing.assert_allclose(got["audio"], want["audio"], atol=0.02 * want["audio"].std())
    assert not ours.model.package.tokenizer_files(None)
    np.testing.assert_array_equal(ours(TEXT * 2)["audio"], np.tile(got["audio"], 2))
    command("run", ours.model.package.path, "--text", TEXT, "-o", tmp_path / "a.wav")
    np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0], got["audio"], atol=1e-4)
    ours("a 42, a")
    assert "does not know 2, 4, which it leaves out" in caplog.text
    for text, options, message in [("☃", {}, "no letter"), ("a", {"speaker_id": 1}, "speakers are 0 to 0")]:
        with pytest.raises(mil_lower.InvalidError, match=message):
            ours(text, **options)


def test_vits_with_speakers_and_noise(tmp_path, monkeypatch):
    """transformers is given the same draws."""
    from mil_lower.workflow.voice import Noise

    ours = converted(small.vits(tmp_path, num_speakers=3, speaker_embedding_size=4), dims={"sequence": 32})
    own, noise, torch = theirs("text-to-audio", tmp_path), Noise(7), library("torch")
    options = {"forward_params": {"speaker_id": 2, "speaking_rate": 0.7}}
    got = ours("good day", seed=7, **options)["audio"]
    monkeypatch.setattr(torch, "randn", lambda *shape: torch.tensor(noise.draw(*shape)))
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.tensor(noise.draw(*x.mT.shape)).mT)
    np.testing.assert_allclose(got, want := own("good day", **options)["audio"], atol=0.02 * want.std())
    draws = Noise(0).draw(100_000)
    assert abs(draws.mean()) < 0.01 and abs(draws.std() - 1) < 0.01
