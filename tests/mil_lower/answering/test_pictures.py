"""The picture tasks, on graphs whose answers can be worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import mil_lower
from mil_lower import graph as g
from mil_lower.cli.group import cli
from mil_lower.runtime.model import Model
from mil_lower.samples.files import read_inputs

RED, BLUE = (255, 0, 0), (0, 0, 255)


def converted(folder, outputs, settings=None, **options):
    net = g.Graph("net")
    for name, value in outputs(net.input("photo", "float32", (1, 3, 8, 8))).items():
        net.output(name, value)
    options = {"images": {"photo": settings or {}}, "precision": "fp32"} | options
    return mil_lower.convert(net, folder / "m.mlpackage", **options).package


def colours(photo):
    return {"y": g.mean(photo, axis=(2, 3))}


def opened(package):
    return mil_lower.pipeline(package, runtime="simulator")


def command(*arguments):
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def flag():
    """16 by 8: blue, with a red quarter at each end."""
    image = Image.new("RGB", (16, 8), RED)
    image.paste(BLUE, (4, 0, 12, 8))
    return image


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("c"), colours, labels=["warm", "cold", "cold"])


def test_classes_keep_their_repeated_labels(classifier):
    classify, rest = opened(classifier), 1 / (np.e + 2)
    assert classify(flag(), top_k=2) == [
        {"label": "cold", "score": pytest.approx(np.e * rest)},
        {"label": "warm", "score": pytest.approx(rest)},
    ]
    assert classify([flag()], top_k=1, function_to_apply="none") == [[{"label": "cold", "score": pytest.approx(1)}]]


def test_every_form_of_a_picture_gives_the_same(tmp_path):
    embed, file = opened(converted(tmp_path, lambda x: {"y": g.reshape(x, (1, -1))})), tmp_path / "p.png"
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    (exif := Image.Exif())[0x0112] = 6  # To be turned a quarter clockwise.
    Image.fromarray(np.rot90(pixels)).save(file, exif=exif)
    forms = [pixels, pixels.transpose(2, 0, 1), file, str(file), file.read_bytes(), Image.open(file)]
    np.testing.assert_allclose(embed(forms), [pixels.transpose(2, 0, 1).ravel() / 255] * len(forms), atol=1e-6)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("missing.png", {}, "no such file"),
        ("https://example.com/cat.png", {}, "fetches nothing"),
        (b"words", {}, "not a PNG"),
        (np.zeros((4, 4, 3)), {}, "must be uint8"),
        (np.zeros((0, 4, 3), np.uint8), {}, "no pixels"),
        (None, {}, "not NoneType"),
        (flag(), {"top_k": 0}, "top_k"),
        (flag(), {"pool": True}, "no option 'pool'"),
    ],
)
def test_bad_calls(classifier, given, options, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        opened(classifier)(given, **options)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [0, 0, 1]),
        ({"fit": "stretch", "filter": "nearest"}, [0.5, 0, 0.5]),
        ({"fit": "stretch", "filter": "nearest", "share": 0.5}, [0, 0, 1]),
        ({"fit": "pad", "filter": "box", "fill": (0, 255, 0)}, [0.25, 0.5, 0.25]),
    ],
)
def test_the_pipeline_and_the_samples_follow_the_framing(tmp_path, settings, want):
    package = converted(tmp_path, colours, settings)
    flag().save(file := tmp_path / "p.png")
    np.testing.assert_allclose(opened(package)(file), want, atol=1e-6)
    np.testing.assert_allclose(read_inputs(file, package)["photo"].mean((0, 2, 3)), want, atol=1e-6)
    assert json.loads(command("run", package, "--inputs", file, "--json"))["answer"] == pytest.approx(want, abs=1e-6)
    swift = command("inspect", package, "--swift")
    assert ("ImageEmbedder.load" if settings else ".centerCrop") in swift


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fit": "squash"}, "not one of crop"),
        ({"filter": 3}, "not one of nearest"),
        ({"share": 256}, "must be in 0.1..1"),
        ({"fill": 114}, "for the fit pad"),
        ({"fit": "pad", "fill": 0.5}, "whole numbers"),
    ],
)
def test_bad_framings(tmp_path, settings, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        converted(tmp_path, colours, settings)


def test_an_image_output_is_a_pil_image(tmp_path):
    package = converted(tmp_path, lambda x: {"y": 1 - x}, images={"photo": {}, "y": {}})
    assert opened(package)(flag()).getcolors() == [(64, (255, 255, 0))]


def test_scores_for_each_pixel_are_no_task_and_still_run(tmp_path):
    package = converted(tmp_path, lambda x: {"logits": x * 2})
    flag().save(tmp_path / "p.png")
    assert "answer" not in json.loads(command("run", package, "--inputs", tmp_path / "p.png", "--json"))


def candidates(photo):
    """Two boxes over nearly the same place, the first of which has two likely classes, and a doubtful one."""
    scores = np.float32([[[0.9, 0.6], [0.8, 0.1], [0.1, 0.3]]])
    boxes = np.float32([[[0.5, 0.5, 0.5, 0.25], [0.5, 0.5, 0.5, 0.3], [0.1, 0.1, 0.1, 0.1]]])
    return {"logits": np.log(scores / (1 - scores)) + g.mean(photo) * 1e-6, "boxes": boxes}


@pytest.mark.parametrize(
    ("settings", "box"),
    [
        ({}, [40, 30, 120, 50]),
        ({"fit": "crop"}, [60, 30, 100, 50]),
        ({"fit": "pad"}, [40, 20, 120, 60]),
        ({"fit": "pad", "anchor": "top-left"}, [40, 60, 120, 100]),
    ],
)
def test_boxes_are_in_the_photos_pixels(tmp_path, settings, box):
    detector = "boxes=boxes,scores=logits,format=cxcywh"
    package = converted(tmp_path, candidates, settings, labels=["ant", "bee"], detector=detector)
    Image.new("RGB", (160, 80)).save(file := tmp_path / "p.png")
    corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    assert opened(package)(file) == [{"score": pytest.approx(0.9, abs=1e-5), "label": "ant", "box": corners}]
    assert json.loads(command("run", package, "--inputs", file, "--json"))["objects"][0]["box"] == pytest.approx(box)


def test_one_call_gives_detrs_answer_and_the_packages_objects(tmp_path, monkeypatch):
    package = converted(tmp_path, candidates, labels=["ant", "bee"], detector="detr")
    flag().save(file := tmp_path / "p.png")
    calls, predict = [], Model.predict
    monkeypatch.setattr(Model, "predict", lambda *given, **named: calls.append(1) or predict(*given, **named))
    found = json.loads(command("run", package, "--inputs", file, "--json"))
    assert len(calls) == 1
    answer = [(one["label"], round(one["score"], 2)) for one in found["answer"]]
    assert answer == [("ant", 0.9), ("ant", 0.8), ("bee", 0.6)]
    assert [round(one["confidence"], 2) for one in found["objects"]] == [0.9, 0.3]
    assert found["outputs"]["confidence"]["shape"] == [2, 2]
    assert len(opened(package)(file, threshold=0.05)) == 3  # As many as it has boxes.


def test_a_package_of_format_1_is_framed_as_its_note_says():
    """Its processor scales the shorter side to 16 and cuts out 14. It has the labels ant, bee and ant."""
    package = Path(__file__).parents[2] / "fixtures" / "format-1" / "vit.mlpackage"
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8))
    model = mil_lower.load(package, runtime="simulator")
    logits = model.predict({"pixel_values": image.crop((5, 1, 19, 15))})["logits"]
    want = sorted(zip(logits[0].tolist(), ("ant", "bee", "ant"), strict=True), reverse=True)
    assert [(one["score"], one["label"]) for one in opened(package)(image, function_to_apply="none")] == want
