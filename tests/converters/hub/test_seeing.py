"""Models that write about pictures, against transformers on its own processor's results."""

import itertools
import shutil
from functools import cache
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mil_lower
from mil_lower.converters.source import Request
from mil_lower.device import validate_on_device as script
from mil_lower.package.reading import read_package
from mil_lower.workflow.sight import Sight
from mil_lower.workflow.tiling import Tiling
from scripts.small_vision_language import agreement, photo, save_small, widest_agreement
from tests.converters.hub.tiny import library
from tests.mil_lower.device import stand_in
from tests.swift.building import command

pytestmark = pytest.mark.torch

PHOTOS = [photo(), photo(90, 200, mirrored=True)]
KINDS = {
    "one framing": "llava",
    "tiles": "idefics3",
    "a sheet, positions in a grid, and features added to later layers": "qwen3_vl",
    "tokens that see each other": "gemma3",
    "tiles by the nearest proportions": "internvl",
    "tiles on a canvas": "llava_next",
    "a sheet with windows": "qwen2_5_vl",
    "a sheet with a text between its rows": "mistral3",
    "a prompt whose tokens all see each other": "paligemma",
    "a model that cannot run without a picture": "blip-2",
    "an encoder-decoder": "vision-encoder-decoder",
    "a tower and a decoder that attends to it": "blip",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(model_type):
        if model_type == "mistral3":
            pytest.importorskip("torchvision")  # For its processor.
        folder = tmp_path_factory.mktemp(model_type)
        model, processor = save_small(folder / "model", model_type)
        mil_lower.convert(folder / "model", folder / "m.mlpackage", context=256)
        return model, processor, folder / "m.mlpackage"

    return make


def asking(picture, text="What is this?"):
    return {"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": text}]}


def calls_of(pipe):
    return mock.patch.object(pipe.model, "predict", wraps=pipe.model.predict)


@pytest.mark.parametrize("model_type", KINDS.values(), ids=KINDS)
def test_the_logits_are_those_of_transformers(model_type, made):
    assert agreement(*made(model_type), PHOTOS) > 45


def test_another_question_is_read_with_its_picture_if_that_sees_it(made):
    package, scores = made("paligemma")[2], []
    used = mil_lower.pipeline(package)
    used(PHOTOS[0], "What is this?", max_new_tokens=2)
    for pipe in (used, mil_lower.pipeline(package)):
        pipe(PHOTOS[0], "What is that?", max_new_tokens=1)
        scores.append(pipe.interpreter.scores(list(pipe.interpreter.held)))
    np.testing.assert_array_equal(*scores)
    with pytest.raises(mil_lower.InvalidError, match="in one call of 144"):
        used(PHOTOS[0], "long " * 30)


def test_a_type_that_borrows_the_class_of_another_keeps_its_pictures(tmp_path):
    save_small(tmp_path, "glmga")
    config = library("transformers").AutoConfig.from_pretrained(tmp_path)
    assert library("mil_lower.converters.hub.senses").sees(config, Request())


def test_a_text_stands_between_the_rows_of_a_sheet():
    sight = Sight("encode", "[IMG]", "[IMG]", 10, {"": "[IMG][IMG_END]"}, row_end="[IMG_BREAK]")
    assert sight.text((3, 2), 6) == "[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]"


def test_a_processor_of_no_known_kind_gets_one_size_and_a_warning(tmp_path):
    saved = save_small(tmp_path, "idefics2")
    summary = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=256, precision="fp16")
    assert "pads each to 112x112" in " ".join(str(summary).split())
    figure, limit = widest_agreement(saved, tmp_path / "m.mlpackage")
    assert figure > 45 and limit == "at the package's size"


@pytest.mark.parametrize("model_type", ["instructblip", "deepseek_vl_hybrid"], ids=["the text", "a second picture"])
def test_an_encoder_that_reads_something_more_is_refused(model_type, tmp_path):
    save_small(tmp_path, model_type)
    with pytest.raises(mil_lower.UnsupportedError, match="features are off"):
        mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=256)


def test_a_picture_is_encoded_once_and_another_is_not_taken_for_it(made):
    package = made("idefics3")[2]
    pipe, chat = mil_lower.pipeline(package), [asking(PHOTOS[0])]
    first = pipe(chat, max_new_tokens=4)[0]["generated_text"]
    assert [message["role"] for message in first] == ["user", "assistant"]
    with calls_of(pipe) as predict:
        pipe([*first, {"role": "user", "content": "And now?"}], max_new_tokens=2)
        pipe([{"role": "system", "content": "Be brief."}, *chat], max_new_tokens=2)
    functions = [name for name, _ in itertools.groupby(call.kwargs["function"] for call in predict.call_args_list)]
    assert "encode" not in functions and functions.index("look") > functions.index("decode")

    other = [asking(photo(mirrored=True))]  # It has the same tokens.
    pipe(chat, max_new_tokens=1)
    scores = []
    for one in (pipe, mil_lower.pipeline(package)):
        one(other, max_new_tokens=1)
        scores.append(one.interpreter.scores(list(one.interpreter.held)))
    np.testing.assert_array_equal(*scores)


def test_every_form_of_the_call_gives_the_same_text(made, tmp_path):
    _, processor, package = made("llava")
    PHOTOS[0].save(file := tmp_path / "photo.png")
    pipe, options = mil_lower.pipeline(package), {"max_new_tokens": 6, "return_full_text": False}
    want = pipe(text=[asking(PHOTOS[0])], **options)[0]["generated_text"]
    rendered = processor.apply_chat_template([asking(PHOTOS[0])], add_generation_prompt=True)
    linked = {"role": "user", "content": [{"type": "image", "path": file}, {"type": "text", "text": "What is this?"}]}
    answers = [
        pipe(file, "What is this?", **options),
        pipe(images=[PHOTOS[0]], text=rendered, **options),
        pipe({"images": file, "text": rendered}, **options),
        pipe([[linked], [linked]], **options)[1],
        command("run", package, "--inputs", file, "--text", "What is this?", "--max-tokens", 6)["answer"],
    ]
    assert want and [answer[0]["generated_text"] for answer in answers] == [want] * 5
    assert "".join(pipe.stream([linked], max_new_tokens=6)) == want
    assert command("generate", package, "--chat", "--prompt", "Hello", "--max-tokens", 2)["ids"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([asking(PHOTOS[0], "Is <image_token> a tag?")],), "<image_token> 2 times for 1 picture"),
        ((PHOTOS[0], "Describe <image_token>"), "ends with a picture"),
        (([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}],), "type 'video'"),
        (([{"role": "user", "content": [{"type": "image"}]}],), "none of the keys"),
        ((PHOTOS[0], [asking(PHOTOS[0])]), "in its messages"),
        (([asking(PHOTOS[0])] * 20,), "context is 256"),
        (([asking("no such.png")],), "no such.png"),
        ((), "a chat, or pictures"),
    ],
)
def test_a_wrong_call_is_named(arguments, message, made):
    with pytest.raises(mil_lower.InvalidError, match=message):
        mil_lower.pipeline(made("llava")[2])(*arguments)


def test_an_encoder_may_lack_its_pooler(tmp_path):
    model, processor = save_small(tmp_path, "vision-encoder-decoder")
    model.save_pretrained(tmp_path, state_dict={k: x for k, x in model.state_dict().items() if "pooler" not in k})
    mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=32)
    assert agreement(model, processor, tmp_path / "m.mlpackage", PHOTOS) > 45


def test_a_caption_goes_on_from_a_text(made):
    model, processor, package = made("blip")
    ids = model.generate(**processor(PHOTOS[0], "a photo of</s>", return_tensors="pt"), max_new_tokens=5)[0]
    want = processor.decode(ids, skip_special_tokens=True)
    assert mil_lower.pipeline(package)(PHOTOS[0], text="a photo of", max_new_tokens=5) == [{"generated_text": want}]


@pytest.mark.parametrize("model_type", ["llava", "blip"])
def test_verify_takes_pictures_gives_a_kit_and_fails_another_tower(model_type, made, tmp_path, monkeypatch):
    model, _, package = made(model_type)
    folder, file = package.with_name("model"), tmp_path / "photo.jpg"
    PHOTOS[1].save(file)
    assert mil_lower.verify(folder, package, inputs=file, kit=tmp_path / "kit").passed
    stand_in.install(monkeypatch)
    arguments = script.parse_arguments([str(tmp_path / "kit"), "--runs", "1"])
    assert script.check_unit(arguments, "CPU_AND_GPU", tmp_path)["status"] == "passed"

    other = shutil.copytree(folder, tmp_path / "other")
    weights = {name: x * 1.3 if "vision" in name and "fc2" in name else x for name, x in model.state_dict().items()}
    model.save_pretrained(other, state_dict=weights)
    assert not mil_lower.verify(other, package).passed


def test_compressed_and_in_parts(made, tmp_path):
    model, processor, package = made("llava")
    options = {"context": 256, "weights": "int8", "part_size": "150kB", "cache": "io"}
    summary = mil_lower.convert(package.with_name("model"), tmp_path / "m.mlpackage", **options)
    assert len(read_package(summary.package).parts) > 1 and "a photo" in str(summary)
    assert agreement(model, processor, summary.package, PHOTOS) > 25


def test_the_text_model_alone_can_be_asked_for(made, tmp_path):
    folder = made("llava")[2].with_name("model")
    mil_lower.convert(folder, tmp_path / "m.mlpackage", context=64, task="text-generation", precision="fp16")
    assert "encode" not in mil_lower.load(tmp_path / "m.mlpackage").functions
    assert mil_lower.verify(folder, tmp_path / "m.mlpackage").passed


SIDES = st.integers(1, 40) | st.integers(30, 6000) | st.sampled_from([448, 896, 1344, 2048])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SIDES, SIDES)
def test_each_rule_gives_the_grid_of_transformers(width, height):
    def models(name):
        return library(f"transformers.models.{name}.image_processing_pil_{name}")

    tiles = models("idefics3").Idefics3ImageProcessorPil(
        size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
    )
    _, rows, columns = tiles.get_number_of_image_patches(height, width)
    assert Tiling("cover", 512, 2048).grid((width, height)) == (columns, rows) or 0 in (rows, columns)
    nearest = models("got_ocr2").get_optimal_tiled_canvas((height, width), (448, 448), 1, 12)
    assert Tiling("ratio", 448, 12).grid((width, height)) == nearest
    canvases = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
    canvas = Tiling("canvas", 336, choices=[[across // 336, down // 336] for down, across in canvases])
    down, across = models("llava_next").select_best_resolution((height, width), canvases)
    grid = across // 336, down // 336
    assert canvas.grid((width, height)) == grid
    unpad = library("transformers.models.llava_next.modeling_llava_next").unpad_image
    _, rows, columns = unpad(np.empty((0, 24 * grid[1], 24 * grid[0])), (height, width)).shape
    assert len(canvas.kept((width, height), grid, 24)) == 576 + rows * (columns + 1)
    down, across = models("gemma4").get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)
    assert Tiling("full", 48, 280 * 48**2).grid((width, height), 280) == (across // 48, down // 48)
    if max(width, height) <= 200 * min(width, height):
        down, across = models("pixtral").get_resize_output_image_size(
            np.empty((0, height, width)), 1540, 28, "channels_first"
        )
        assert Tiling("longest", 28, 1540).grid((width, height)) == (across // 28, down // 28)
        down, across = models("qwen2_vl").smart_resize(height, width, 32, 256**2, 768**2)
        assert Tiling("area", 32, 768**2, 256**2).grid((width, height)) == (across // 32, down // 32)
