"""Swift gives Python's depth, segments, enlarged pictures and poses."""

import json

import numpy as np
import pytest

import mil_lower
from scripts.small_pictures import photo
from tests.converters.hub.test_picture_maps import made
from tests.swift.building import assert_agrees, command, predict, program, run, written

pytestmark = [pytest.mark.swift, pytest.mark.torch]

PIXELS = """
let (package, photo) = (URL(fileURLWithPath: CommandLine.arguments[1]), URL(fileURLWithPath: CommandLine.arguments[2]))
let picture = try Picture(contentsOf: photo)
switch ProcessInfo.processInfo.environment["CLASS"] {
case "ImageUpscaler": print(try await ImageUpscaler.load(from: package).upscale(picture).pixels)
default: print(try await DepthEstimator.load(from: package).depth(of: picture).depth.pixels)
}
"""


@pytest.fixture
def file(tmp_path):
    photo(70, 93).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize("model_type", ["depth_anything", "dpt", "swin2sr"])
def test_pictures(file, model_type):
    _, package = made(model_type)
    assert_agrees(package, "--inputs", file)
    answer = mil_lower.pipeline(package, runtime="simulator")(file)
    want = np.ravel(answer["depth"] if isinstance(answer, dict) else answer)
    np.testing.assert_allclose(json.loads(run(program(PIXELS), package, file, **written(package))), want, atol=1)


@pytest.mark.parametrize(
    ("model_type", "subtask"),
    [
        ("segformer", "semantic"),
        ("eomt", "panoptic"),
        *(("mask2former", s) for s in ("panoptic", "instance", "semantic")),
    ],
)
def test_segments(file, model_type, subtask):
    assert assert_agrees(made(model_type)[1], "--inputs", file, "--subtask", subtask, "--confidence", 0.3)


def test_poses(file):
    arguments = made("vitpose")[1], "--inputs", file, "--box", "5,8,50.5,80", "--box", "-9,30,90,70"
    for got, want in zip(predict(*arguments), command("run", *arguments)["answer"], strict=True):
        np.testing.assert_allclose(got.pop("keypoints"), want.pop("keypoints"), atol=0.01)
        assert got == want | {"scores": pytest.approx(want["scores"], abs=1e-3)}
