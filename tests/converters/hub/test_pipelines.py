"""Packages against transformers' own pipelines, which start from text, a picture or a recording."""

import json

import numpy as np
import pytest

import mil_lower
from mil_lower.package.pixels import Pixels
from mil_lower.package.reading import read_package
from tests.converters.hub import tiny

pytestmark = pytest.mark.torch


def pipeline(task, folder, **options):
    return tiny.library().pipeline(task, str(folder), device="cpu", **options)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


def same_classes(outputs, ranked):
    assert outputs["classLabel"] == ranked[0]["label"]
    close([outputs["classLabel_probs"][row["label"]] for row in ranked], [row["score"] for row in ranked])


def listed_labels(summary):
    return json.loads(read_package(summary.package).spec.description.metadata.userDefined["labels"])


def test_several_labels_for_one_text_and_for_a_pair(tmp_path):
    problem = "multi_label_classification"
    tiny.bert(tmp_path, "BertForSequenceClassification", id2label=tiny.LABELS, problem_type=problem)
    summary, predict = tiny.converted(tmp_path)
    classify = pipeline("text-classification", tmp_path, top_k=None)
    same_classes(predict(tiny.tokens(tmp_path, "a b c")), classify("a b c")[0])
    same_classes(predict(tiny.tokens(tmp_path, "a b", "c d e")), classify([{"text": "a b", "text_pair": "c d e"}])[0])
    assert "'sequence', so it is fixed at 16 tokens" in str(summary)


def test_bart_classifies_its_last_end_token(tmp_path):
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    tiny.save(tmp_path, "BartForSequenceClassification", vocab_size=9, init_std=0.4, **decoder)
    _, predict = tiny.converted(tmp_path, dims={"sequence": 8})
    ids = tiny.library("torch").tensor([[0, 5, 2, 2, 7, 2, 1, 1]])
    want = tiny.library().AutoModelForSequenceClassification.from_pretrained(tmp_path)(ids[:, :6]).logits
    close(predict({"input_ids": ids.numpy(), "attention_mask": (ids != 1).numpy()})["logits"], want.detach())


def test_token_classes_in_a_flexible_batch(tmp_path):
    tiny.bert(tmp_path, "BertForTokenClassification", id2label=tiny.LABELS)
    summary, predict = tiny.converted(tmp_path, dims={"sequence": "1..16", "batch": "1..2"})
    logits = predict(tiny.tokens(tmp_path, ["d", "q r s t"], length=9))["logits"][1, 1:5]
    want = pipeline("token-classification", tmp_path)("q r s t")
    assert [listed_labels(summary)[index] for index in logits.argmax(-1)] == [row["entity"] for row in want]
    close(np.exp(logits).max(-1) / np.exp(logits).sum(-1), [row["score"] for row in want])
    assert "No --dim" not in str(summary)


def test_answers_with_token_types_as_an_input(tmp_path):
    tiny.bert(tmp_path, "BertForQuestionAnswering")
    _, predict = tiny.converted(tmp_path, shapes={"token_type_ids": "1x8"})
    feeds = tiny.library().AutoTokenizer.from_pretrained(tmp_path)("a b", "c d e", return_tensors="pt")
    want = tiny.library().AutoModelForQuestionAnswering.from_pretrained(tmp_path)(**feeds)
    got = predict({name: tensor.numpy() for name, tensor in feeds.items()})
    for name in ("start_logits", "end_logits"):
        close(got[name], want[name].detach())


def test_features_of_a_model_with_another_head_and_verify(tmp_path):
    tiny.bert(tmp_path, "BertForMaskedLM")
    summary, predict = tiny.converted(tmp_path, task="feature-extraction", precision="auto")
    got = predict(tiny.tokens(tmp_path, "a b c"))["last_hidden_state"][:, :5]
    np.testing.assert_allclose(got, pipeline("feature-extraction", tmp_path)("a b c"), atol=0.03)  # It is in fp16.
    assert mil_lower.verify(tmp_path, summary.package, runtime="simulator").passed


def test_sentence_embedding_through_every_kind_of_module(tmp_path):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    dense = {"in_features": 48, "out_features": 6, "activation_function": "torch.nn.modules.activation.Tanh"}
    tiny.add_modules(tiny.bert(tmp_path), Pooling={"pooling_mode": modes}, Dense=dense, Normalize=None)
    tiny.write(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 5, "prompts": {"query": "q: "}})
    weight, bias = (np.random.default_rng(0).normal(0, 0.1, shape).astype("f") for shape in ((6, 48), 6))
    weights = {"linear.weight": weight, "linear.bias": bias}
    tiny.library("safetensors.numpy").save_file(weights, tmp_path / "2_Dense/model.safetensors")
    summary, predict = tiny.converted(tmp_path, dims={"sequence": [8, 16]})

    x = np.array(pipeline("feature-extraction", tmp_path)("a b c"))[0]
    pooled = [x[0], x.max(0), x.mean(0), x.sum(0) / np.sqrt(5), np.average(x, 0, np.arange(1, 6)), x[-1]]
    want = np.tanh(weight @ np.concatenate(pooled) + bias)
    close(predict(tiny.tokens(tmp_path, "a b c"))["sentence_embedding"], [want[:5] / np.linalg.norm(want)])
    assert '{"query": "q: "}' in str(summary)


def test_pooling_with_padding_on_the_left():
    from mil_lower.converters.hub.pooling import MODES, pool

    torch = tiny.library("torch")
    got = pool(list(MODES), torch.tensor([[[9.0], [1], [4], [2], [1]]]), torch.tensor([[0, 1, 1, 1, 1]]))
    close(got, [[1, 4, 2, 4, 1.9, 1]])


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViT", {"size": {"height": 16, "width": 16}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}),
        ("EfficientNet", {"size": {"height": 16, "width": 16}, "rescale_offset": True}),  # It normalises twice.
    ],
)
def test_pixels_are_normalised_as_by_the_processor(processor, settings):
    from mil_lower.converters.hub.processor import PictureProcessor

    processor = getattr(tiny.library(), f"{processor}ImageProcessorPil")(**settings)
    pixels, image = Pixels(layout="NCHW", **PictureProcessor(processor, None).image_settings()), tiny.picture(16)
    close(pixels.tensor(pixels.planes(image, "x"), np.float32), processor(image)["pixel_values"])


def test_image_classes_with_red_and_blue_swapped(tmp_path):
    processor = tiny.library().MobileViTImageProcessorPil(do_resize=False, crop_size=16)
    tiny.save(tmp_path, "ViTForImageClassification", processor, image_size=16, patch_size=8, id2label=tiny.LABELS)
    _, predict = tiny.converted(tmp_path)
    image = tiny.picture(16)
    same_classes(predict({"pixel_values": image}), pipeline("image-classification", tmp_path)(image))


def test_image_features_and_how_to_frame_a_picture(tmp_path):
    processor = tiny.library().BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)
    tiny.save(tmp_path, "Dinov2Model", processor, image_size=16, patch_size=8)
    summary, predict = tiny.converted(tmp_path)
    want = pipeline("image-feature-extraction", tmp_path)(tiny.picture(20))
    close(predict({"pixel_values": tiny.picture(20).crop((2, 2, 18, 18))})["last_hidden_state"], want)
    assert "cut it to its centre" in str(summary) and "middle 80%" in str(summary)


def test_speech_to_letters(tmp_path):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C"]
    tiny.write(tmp_path / "vocab.json", {letter: index for index, letter in enumerate(letters)})
    tiny.library().Wav2Vec2CTCTokenizer(tmp_path / "vocab.json").save_pretrained(tmp_path)
    convolutions = {"conv_dim": (4, 4), "conv_kernel": (10, 3), "conv_stride": (5, 2), "conv_bias": True}
    convolutions |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "feat_extract_norm": "layer"}
    tiny.save(tmp_path, "Wav2Vec2ForCTC", tiny.library().Wav2Vec2FeatureExtractor(), vocab_size=8, **convolutions)
    summary, predict = tiny.converted(tmp_path, dims={"samples": "100..1000"})
    audio = np.random.default_rng(0).normal(0.02, 0.01, 400).astype("f")
    recognize = pipeline("automatic-speech-recognition", tmp_path)
    logits = predict({"audio": audio[None]})["logits"]
    close(logits, recognize.model(**recognize.feature_extractor(audio, return_tensors="pt")).logits.detach())
    assert recognize.tokenizer.decode(logits[0].argmax(-1)) == recognize(audio)["text"]
    assert listed_labels(summary) == letters
