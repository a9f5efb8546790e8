"""wav2vec 2.0 and its relatives, against transformers on each clip alone."""

import numpy as np
import pytest

import mil_lower
from tests.converters.hub import tiny

pytestmark = pytest.mark.torch

LETTERS = ["<s>", "<pad>", "</s>", "<unk>", "|", "A", "B", "."]
SIZES = {"conv_dim": (4, 4), "conv_kernel": (10, 3), "conv_stride": (5, 4), "vocab_size": 8, "pad_token_id": 1}
SIZES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "id2label": tiny.LABELS}
LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
RELATIVES = [
    ("Wav2Vec2ForCTC", {}),
    ("Wav2Vec2ForCTC", LAYER_NORM | {"adapter_attn_dim": 4}),
    ("Wav2Vec2ForCTC", {"add_adapter": True, "num_adapter_layers": 2}),
    ("Wav2Vec2ForSequenceClassification", {"use_weighted_layer_sum": True}),
    ("HubertModel", {"conv_pos_batch_norm": True}),
    ("WavLMForCTC", {}),
    ("WavLMForSequenceClassification", LAYER_NORM),
    ("Data2VecAudioForCTC", {"conv_pos_kernel_size": 5}),
    ("UniSpeechForCTC", {}),
    ("UniSpeechSatForSequenceClassification", {}),
    ("SEWForCTC", {}),
    ("SEWDForSequenceClassification", {}),
    ("Wav2Vec2ConformerForCTC", {"conv_depthwise_kernel_size": 5}),
    ("Wav2Vec2ConformerModel", {"conv_depthwise_kernel_size": 5, "position_embeddings_type": "rotary"}),
]


def checkpoint(folder, class_name="Wav2Vec2ForCTC", tokenizer=None, **settings):
    """At 100 Hz, the default lengths are 200 to 2,000 samples."""
    tiny.write(folder / "vocab.json", {letter: index for index, letter in enumerate(LETTERS)})
    tiny.library().Wav2Vec2CTCTokenizer(folder / "vocab.json", **tokenizer or {}).save_pretrained(folder)
    return tiny.save(folder, class_name, tiny.library().Wav2Vec2FeatureExtractor(sampling_rate=100), **SIZES | settings)


def clip(length, silence=0):
    return np.pad(np.random.default_rng(length).normal(0.05, 0.1, length - silence).astype("f"), (0, silence))


def alone(folder, class_name, audio):
    given = tiny.library().AutoFeatureExtractor.from_pretrained(folder)(audio, sampling_rate=100, return_tensors="pt")
    return getattr(tiny.library(), class_name).from_pretrained(folder)(**given)[0].detach().numpy()


def close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-3)


def pipelines(folder, task, **options):
    summary, _ = tiny.converted(folder, **options)
    return mil_lower.pipeline(summary.package, "simulator"), tiny.library().pipeline(task, str(folder))


def recipe_of(folder):
    from mil_lower.converters.checkpoint.files import Files
    from mil_lower.converters.hub import loading, tasks
    from mil_lower.converters.hub.families import waveforms
    from mil_lower.converters.source import Request

    task = tasks.read_task(files := Files(folder), Request())
    return waveforms.recipe(loading.load_model(files, task), task, files, Request())


@pytest.mark.parametrize(("class_name", "settings"), RELATIVES)
def test_padding_is_hidden_from_each_relative(tmp_path, class_name, settings):
    recipe = recipe_of(checkpoint(tmp_path, class_name, **settings))
    assert recipe.workflow.inputs["audio"].zeros_are_padding
    clips = [clip(length) for length in (recipe.sizes["samples"].least, 145, 500)]
    rows = np.stack([np.pad(one, (0, 500 - len(one))) for one in clips])
    got = next(iter(recipe.module(tiny.library("torch").tensor(rows)).values())).numpy()
    frames = recipe.workflow.windows.frames
    for row, one in list(zip(got, clips, strict=True))[1:]:  # PyTorch refuses to normalise a single value.
        close(row[: frames.count(len(one))] if frames else row, alone(tmp_path, class_name, one)[0])
    assert np.isfinite(got).all()


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    tokenizer = {"do_lower_case": True, "clean_up_tokenization_spaces": True}
    folder = checkpoint(tmp_path_factory.mktemp("letters"), tokenizer=tokenizer)
    return folder, *pipelines(folder, "automatic-speech-recognition")


def test_frames_of_padding_are_the_blank(speller):
    folder, ours, _ = speller
    logits = ours.model.predict({"audio": np.pad(clip(310), (0, 690))[None]})["logits"]
    close(logits[:, :15], alone(folder, "Wav2Vec2ForCTC", clip(310)))
    assert set(logits[0, 15:].argmax(-1)) == {LETTERS.index("<pad>")}


@pytest.mark.parametrize("timestamps", [None, "word", "char"])
@pytest.mark.parametrize("audio", [clip(45), clip(333), clip(900, silence=400), clip(2000)], ids=len)
def test_letters(speller, audio, timestamps):
    _, ours, theirs = speller
    assert ours(audio, return_timestamps=timestamps) == theirs(audio, return_timestamps=timestamps)


@pytest.mark.parametrize(
    "options", [{}, {"chunk_length_s": 7}, {"chunk_length_s": 9, "stride_length_s": (2, 1)}, {"chunk_length_s": 30}]
)
def test_a_long_recording(speller, options):
    _, ours, theirs = speller
    longest = {"chunk_length_s": min(options.get("chunk_length_s", 20), 20)}
    want = theirs(clip(5321), return_timestamps="char", **options | longest)
    assert ours(clip(5321), return_timestamps="char", **options) == want


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (19, {}, "19 samples, but the model needs at least 20"),
        (100, {"return_timestamps": True}, "'word' or 'char'"),
        (100, {"chunk_length_s": -1}, "not a number of seconds"),
        (100, {"stride_length_s": [1, 2, 3]}, "not a number or a pair"),
        (900, {"chunk_length_s": 4, "stride_length_s": 2}, "none left between strides"),
        (900, {"chunk_length_s": 0.01}, "none left between strides"),
    ],
)
def test_bad_calls(speller, length, options, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        speller[1](clip(length), **options)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_classes(tmp_path, problem):
    checkpoint(tmp_path, "HubertForSequenceClassification", problem_type=problem)
    ours, theirs = pipelines(tmp_path, "audio-classification", dims={"samples": 600}, sample_rate=100)
    audio = clip(250, silence=90)
    for options in ({}, {"top_k": 2}, {"function_to_apply": "none"}):
        got, want = ours(audio, **options), theirs(audio, **options)
        assert got == [one | {"score": pytest.approx(one["score"], abs=1e-4)} for one in want]


def test_features_of_a_model_that_leaks_come_from_exact_lengths(tmp_path, monkeypatch):
    norm = tiny.library("transformers.models.wav2vec2.modeling_wav2vec2").Wav2Vec2FeatureProjection
    forward = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, x: forward(self, x - x.mean(1, keepdim=True)))
    summary, _ = tiny.converted(checkpoint(tmp_path, "Wav2Vec2Model"))
    assert "Padding could not be hidden" in str(summary) and "from 20 to 2000" in str(summary)
    close(mil_lower.pipeline(summary.package, "simulator")(clip(333)), alone(tmp_path, "Wav2Vec2Model", clip(333)))
