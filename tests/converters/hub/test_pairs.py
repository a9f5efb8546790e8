"""Pictures with texts, and pictures with taps, against transformers."""

import functools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import mil_lower
from mil_lower.cli.group import cli
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.tokenizer_files import tokenizer_files
from mil_lower.generation.text import Tokenizer
from mil_lower.package.reading import read_package
from scripts.small_pairs import LABELS, PROMPTS, clip_tokenizer, save_matcher, save_prompted, their_classes, their_masks
from scripts.small_pictures import photo
from tests.converters.hub import tiny

pytestmark = pytest.mark.torch

_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def made(model_type):
    """A checkpoint's folder, which has a photo too, and its package."""
    folder = (save_prompted if "sam" in model_type else save_matcher)(Path(_SCRATCH.name, model_type), model_type)
    if model_type in ("sam", "sam_hq"):  # They pad with their mean, and an image can hold only whole levels.
        tiny.edit(folder / "preprocessor_config.json", image_mean=[124 / 255, 116 / 255, 104 / 255])
    photo().save(folder / "photo.png")
    return folder, mil_lower.convert(folder, folder / "m.mlpackage", precision="fp32").package


def counting(package):
    """The pipeline, and the functions that it has called."""
    pipe, calls = mil_lower.pipeline(package, runtime="simulator"), []
    predict = pipe.model.predict
    pipe.model.predict = lambda *given, function: calls.append(function) or predict(*given, function=function)
    return pipe, calls


def run(*arguments, status=0):
    done = CliRunner().invoke(cli, ["run", *map(str, arguments), "--json"])
    assert done.exit_code == status, done.output
    return done.output if status else json.loads(done.stdout)["answer"]


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_zero_shot_classes(model_type):
    folder, package = made(model_type)
    want = [one | {"score": pytest.approx(one["score"], abs=1e-5)} for one in their_classes(folder)]
    pipe, calls = counting(package)
    assert pipe([photo(), photo()], candidate_labels=LABELS) == [want, want]
    assert (calls.count("embed_image"), calls.count("embed_text")) == (2, len(LABELS))
    assert run(package, "--inputs", folder / "photo.png", *(f"--label={label}" for label in LABELS)) == want
    sentences = (f"--text=This is a photo of {label}." for label in LABELS)
    scores = [one["score"] for one in run(package, "--inputs", folder / "photo.png", *sentences)]
    assert scores == [one["score"] for one in want]


def test_each_embedding_needs_only_its_own_tower():
    (folder, package), library, texts = made("clip"), tiny.library(), ["a cup", "photo.png", "long " * 99]
    given = library.CLIPProcessor.from_pretrained(folder)(
        photo(), texts, padding=True, truncation=True, max_length=64, return_tensors="pt"
    )
    want, (pipe, calls) = library.CLIPModel.from_pretrained(folder).requires_grad_(False)(**given), counting(package)
    np.testing.assert_allclose(pipe(text=texts), want.text_embeds, atol=1e-5)
    np.testing.assert_allclose(pipe("a cup"), want.text_embeds[0], atol=1e-5)
    np.testing.assert_allclose(pipe([photo(), str(folder / "photo.png")]), want.image_embeds[[0, 0]], atol=1e-5)
    assert calls == ["embed_text"] * 4 + ["embed_image"] * 2
    photo().save(folder / "photo.download", "PNG")
    np.testing.assert_allclose(pipe(str(folder / "photo.download")), want.image_embeds[0], atol=1e-5)
    with pytest.raises(mil_lower.InvalidError, match="is a URL"):
        pipe("https://example.invalid/photo.png?width=640")
    np.testing.assert_allclose(run(package, "--text", "a cup"), want.text_embeds[0], atol=1e-5)
    with pytest.raises(mil_lower.Error, match="either pictures or texts"):
        pipe(photo(), text="a cup")


def test_a_model_that_reads_its_padding_keeps_its_length(tmp_path):
    with pytest.raises(mil_lower.Error, match="needs at least 64"):
        mil_lower.convert(made("siglip")[0], tmp_path / "m.mlpackage", dims={"sequence": 32})


def test_samples_go_to_their_towers_and_both_are_compressed(tmp_path):
    (samples := tmp_path / "samples").mkdir()
    photo().save(samples / "a.png")
    (samples / "b.txt").write_text("A cup of coffee.")
    folder, package = made("clip")[0], tmp_path / "m.mlpackage"
    summary = mil_lower.convert(folder, package, weights="int8", inputs=samples)
    assert {"sample 1", "sample 2"} <= set(summary.verification.cases)
    assert sorted(summary.verification.outputs) == ["image_embeds", "text_embeds"]
    for function in read_package(package).program.functions.values():
        assert any(op.type.startswith("constexpr") for op in function.ops)


@pytest.mark.parametrize("model_type", ["sam", "sam_hq"])
def test_empty_slots_change_no_mask_and_the_picture_is_encoded_once(model_type):
    folder, package = made(model_type)
    pipe, calls = counting(package)
    for prompt in PROMPTS:
        got, (masks, scores) = pipe(photo(), **prompt), their_masks(folder, **prompt)
        assert 0.05 < masks.mean() < 0.95 and np.mean(got["masks"] != masks) < 1e-4
        np.testing.assert_allclose(got["scores"], scores, atol=1e-4)
    encoded = pipe.encode(photo())
    pipe(photo(90, 60), points=[(5, 5)])
    assert pipe(encoded, **prompt)["scores"] == got["scores"]
    assert calls == ["encode", "decode", "decode", "decode", "encode", "decode", "decode"]


def test_sam_2_from_a_checkpoint_for_videos():
    """transformers' processor needs torchvision, so its steps are spelled out."""
    (folder, package), torch = made("sam2_video"), tiny.library("torch")
    pixels = np.asarray(photo().resize((128, 128), Image.Resampling.BILINEAR)) / 255
    pixels = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(2, 0, 1)
    model = tiny.library().Sam2Model.from_pretrained(folder).requires_grad_(False)
    want = model(pixels[None], torch.tensor([[[[60.0, 32]]]]), input_boxes=torch.tensor([[[16.0, 0, 128, 96]]]))
    masks = torch.nn.functional.interpolate(want.pred_masks[0], (120, 160), mode="bilinear")[0].numpy() > 0
    got = counting(package)[0](photo(), points=[(75, 30)], box=(20, -5, 170, 90))
    assert 0.05 < masks.mean() < 0.95 and np.mean(got["masks"] != masks) < 0.001
    np.testing.assert_allclose(got["scores"], want.iou_scores.ravel(), atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "say which object"),
        ({"points": [(161, 5)]}, r"\(161, 5\) is outside the picture, which is 160x120"),
        ({"points": [(1, 2, 3)]}, "not a list of"),
        ({"points": [(1, float("nan"))]}, "not a list of"),
        ({"points": [(1, 2)], "labels": [2]}, "a 0 or a 1 for each point"),
        ({"points": [(1, 2)] * 17}, "17 points, but the package takes 16"),
        ({"box": (200, 10, 300, 50)}, "one box in the picture"),
    ],
)
def test_a_prompt_that_makes_no_sense(prompt, message):
    with pytest.raises(mil_lower.Error, match=message):
        mil_lower.pipeline(made("sam")[1], runtime="simulator")(photo(), **prompt)


def test_run_draws_the_best_mask(tmp_path):
    folder, package = made("sam")
    masks, scores = their_masks(folder, **PROMPTS[0])
    answer = run(package, "--inputs", folder / "photo.png", "--point", "75,50", "-o", tmp_path / "out.png")
    assert [mask["area"] for mask in answer["masks"]] == pytest.approx(masks.sum((1, 2)), abs=2)
    is_tinted = (np.asarray(Image.open(tmp_path / "out.png")) != np.asarray(photo())).any(2)
    assert np.mean(is_tinted != masks[scores.argmax()]) < 0.01
    assert "--point X,Y" in run(package, "--inputs", folder / "photo.png", status=2)


def test_verify_sees_a_wrong_decoder_and_makes_a_kit_of_both_functions(tmp_path):
    folder, package = made("sam")
    assert mil_lower.verify(folder, package, kit=tmp_path / "kit").passed
    described = "".join(path.read_text() for path in (tmp_path / "kit").glob("*.json"))
    assert '"encode"' in described and '"decode"' in described and "taps in a box" in described
    model = tiny.library().SamModel.from_pretrained(folder).requires_grad_(False)
    model.prompt_encoder.point_embed[3].weight *= -1  # Only a box reads it.
    model.save_pretrained(save_prompted(tmp_path / "other", "sam"))
    outputs = mil_lower.verify(tmp_path / "other", package).outputs
    assert outputs["image_embeddings"].passed and not outputs["pred_masks"].passed


@pytest.mark.parametrize("lowers", [True, False])
def test_a_tokenizer_json_takes_the_place_of_a_python_tokenizer_only_if_they_agree(tmp_path, lowers):
    """As SigLIP's, this one drops more punctuation than its tokenizer.json."""
    backend = clip_tokenizer().backend_tokenizer
    (tmp_path / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")

    def encode(text):
        return backend.encode(text.replace("/", "")).ids + ([] if lowers or text.islower() else [0])

    loaded = SimpleNamespace(encode=encode, chat_template=None, special_tokens_map={}, vocab_files_names={})
    kept = tokenizer_files(Files(tmp_path), loaded, only_reads=True)
    assert ("tokenizer.json" in kept) == lowers
    assert not lowers or Tokenizer(kept).encode("tea/coffee") == backend.encode("teacoffee").ids
