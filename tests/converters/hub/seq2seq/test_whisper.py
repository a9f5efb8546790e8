import numpy as np
import pytest
import soundfile

import mil_lower
from mil_lower.package.reading import read_package
from mil_lower.samples import recordings
from tests.converters.hub.seq2seq.checkpoints import END, TIME_ZERO, whisper
from tests.converters.hub.tiny import library
from tests.mil_lower.generation.vocabularies import generate, generated

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The checkpoint and its package."""
    folder = whisper(tmp_path_factory.mktemp("whisper"), max_initial_timestamp_index=5)
    return folder, mil_lower.convert(folder, folder / "m.mlpackage", precision="fp32").package


def recorded(path, samples, rate=16000):
    soundfile.write(path, samples, rate, "FLOAT")
    return path


def heard(checkpoint, audio, **options):
    """transformers' tokens for one window, with its prompt."""
    features = library().AutoFeatureExtractor.from_pretrained(checkpoint)(audio, return_tensors="pt").input_features
    model = library().WhisperForConditionalGeneration.from_pretrained(checkpoint)
    return model.generate(features, task="transcribe", force_unique_generate_call=True, **options)[0].tolist()


@pytest.mark.parametrize("language", [None, "fr"])
def test_a_clip_gives_the_words_of_transformers(tiny, tmp_path, language):
    (folder, package), audio = tiny, 0.5 * recordings.speech(12000)
    flags = ["--language", language] if language else []
    found = generated(package, "--audio", recorded(tmp_path / "a.wav", audio), "--max-tokens", 20, *flags)
    want = heard(folder, audio, language=language)
    assert found["ids"] == [token for token in want if token < END] != []
    assert found["language"] == ["en", "de", "fr"][want[1] - END - 2]
    assert [(segment["start"], segment["end"]) for segment in found["segments"]] == [(0, 0.75)]


def test_a_long_recording_goes_on_from_the_last_whole_segment(tiny, tmp_path):
    (folder, package), audio = tiny, 0.5 * recordings.speech(40000)
    found = generated(package, "--audio", recorded(tmp_path / "a.wav", audio), "--language", "de")["segments"]
    tokens = heard(folder, audio[:16000], language="de", return_timestamps=True)[3:]
    times = [(token - TIME_ZERO) / 50 for token in tokens if token >= TIME_ZERO]
    assert [found[0]["start"], found[0]["end"]] == times[:2]
    edges = [segment[edge] for segment in found for edge in ("start", "end")]
    assert edges == sorted(edges) and 2 < edges[-1] <= 2.5


def test_translation_and_a_language_by_name(tiny):
    (folder, package), audio = tiny, 0.5 * recordings.speech(12000)
    options = {"task": "translate", "language": "french", "max_new_tokens": 12}
    features = library().AutoFeatureExtractor.from_pretrained(folder)(audio, return_tensors="pt").input_features
    want = library().WhisperForConditionalGeneration.from_pretrained(folder).generate(features, **options)[0]
    got = mil_lower.pipeline(package, runtime="simulator")(audio, generate_kwargs=options | {"temperature": (0, 1)})
    assert got["text"].split() == [f"w{token}" for token in want if token < END] != []


def test_verify_on_a_file_at_another_rate(tiny, tmp_path):
    stereo = 0.5 * np.stack([recordings.speech(30000, 44100), np.zeros(30000)], 1)
    result = mil_lower.verify(
        *tiny, inputs=recorded(tmp_path / "a.wav", stereo, 44100), min_snr=55, runtime="simulator"
    )
    assert result.passed and result.reference == "transformers"
    assert read_package(tiny[1]).spec.description.metadata.userDefined["sample_rate"] == "16000"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give it --audio FILE"),
        (["--audio", "a.wav", "--prompt", "w1"], "takes no prompt"),
        (["--audio", "a.wav", "--chat"], "cannot chat"),
        (["--audio", "a.wav", "--language", "xx"], "no language 'xx'. Its codes are de, en, fr"),
        (["--audio", "absent.wav"], "absent.wav: there is no such file"),
    ],
)
def test_bad_input_to_generate(tiny, arguments, message):
    result = generate(tiny[1], *arguments)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.download
def test_whisper_tiny_hears_each_sentence_once(tmp_path):
    """The recording is three seconds long, and its fourth copy lies across the end of the first window."""
    name, sentence = "openai/whisper-tiny", 0.5 * recordings.speech(48000)
    summary = mil_lower.convert(name, tmp_path / "m.mlpackage")
    assert summary.measurement.passed and summary.neural_engine.endswith(("1 segment", "to 1 segments"))
    ids = heard(name, sentence, language="en")
    want = library().AutoTokenizer.from_pretrained(name).decode(ids, skip_special_tokens=True).strip()
    assert generated(summary.package, "--audio", recorded(tmp_path / "a.wav", sentence))["text"] == want
    audio = np.tile(np.pad(sentence, (0, 104000)), 4)[:-90000]
    found = generated(summary.package, "--audio", recorded(tmp_path / "b.wav", audio))
    assert found["text"].count(want.split()[-1].strip(".")) == 4
    hiss = np.random.default_rng(0).normal(0, 0.02, 32 * 16000)
    found = generated(summary.package, "--audio", recorded(tmp_path / "c.wav", np.r_[hiss, sentence, 0 * hiss]))
    assert (found["language"], len(found["segments"])) == ("en", 1)
