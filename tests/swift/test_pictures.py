"""Swift frames a picture as Pillow does, and gives Python's answers for it."""

import itertools
import json
from dataclasses import asdict

import numpy as np
import PIL
import pytest
from PIL import Image

import mil_lower
from mil_lower import graph as g
from mil_lower.graph.types import FLOAT32, Type
from mil_lower.workflow.picture import FILTERS, FITS, ROUNDINGS, Picture
from tests.mil_lower.answering.test_pictures import colours, converted
from tests.swift.building import assert_agrees, predict, program, run

pytestmark = pytest.mark.swift

FRAME = """
struct Case: Decodable {
    let framing: Framing, input: ModelDescription.Input, width: Int, height: Int, pixels: [UInt8]
}
for each: Case in try ModelDescription.decoded(FileHandle.standardInput.readDataToEndOfFile()) as [Case] {
    let picture = try Picture(width: each.width, height: each.height, pixels: each.pixels)
    let ready = try picture.with(channels: each.input.shape.count == 2 ? 1 : 3)
    let framed = try each.framing.frame(ready, in: each.framing.size(for: picture, in: each.input))
    print([framed.width, framed.height] + framed.pixels.map(Int.init))
}
"""


@pytest.mark.skipif(int(PIL.__version__.split(".")[0]) < 13, reason="earlier ones order their passes otherwise")
def test_every_fit_and_filter_gives_pillows_pixels():
    rng, cases, want = np.random.default_rng(0), [], []
    for fit, filter, is_flexible, _ in itertools.product(FITS, FILTERS, (False, True), range(5)):
        (width, height), (across, down) = rng.integers(1, 60, 2).tolist(), rng.integers(2, 30, 2).tolist()
        options = {"share": [0.875, 0.7], "shortest": 14, "longest": 25, "multiple": 4, "anchor": "top-left"}
        options |= {"target": [21, 16], "rounding": str(rng.choice(list(ROUNDINGS)))}
        framing = Picture(fit, filter, fill=[9, 99, 199], **{k: v for k, v in options.items() if rng.random() < 0.5})
        limits, channels = [(2 if is_flexible else most, most) for most in (down, across)], rng.choice([1, 3])
        sides = [g.dim(f"d{n}", low, most) if low < most else most for n, (low, most) in enumerate(limits)]
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        size = framing.input_size(image.size, Type(FLOAT32, (1, 3, *sides)))
        want.append([*size, *framing.frame(image.convert("RGB" if channels == 3 else "L"), size).tobytes()])
        shape = [{"least": a, "most": b, "listed": []} for a, b in [*limits, (3, 3)]]
        input = {"name": "x", "feature": "x", "shape": shape[: 2 + (channels == 3)]}
        given = {"framing": asdict(framing) | {"is_square": False}, "input": input}
        cases.append(given | {"width": width, "height": height, "pixels": list(image.tobytes())})
    got = map(json.loads, run(program(FRAME), input=json.dumps(cases)).splitlines())
    for case, one, other in zip(cases, got, want, strict=True):
        # The filter that is not Pillow's rounds once in Python, and after each pass in Swift.
        assert one[:2] == other[:2] and np.abs(np.subtract(one, other)).max() <= (case["framing"]["filter"] == "linear")


@pytest.fixture
def photo(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((45, 27)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize(
    ("outputs", "settings", "options"),
    [
        (colours, {"share": 0.875}, {"labels": ["red", "green", "green"]}),
        (lambda x: {"y": g.reshape(x, (1, -1))}, {"fit": "pad", "order": "BGR"}, {}),
        (lambda x: {"y": 1 - x}, {}, {"images": {"photo": {}, "y": {}}}),
    ],
)
def test_classes_vectors_and_pictures(tmp_path, photo, outputs, settings, options):
    package = converted(tmp_path, outputs, settings, **options)
    assert_agrees(package, "--inputs", photo)
    assert "not a PNG" in predict(package, "--inputs", __file__, status=2)


def test_objects_in_the_photos_pixels(tmp_path, photo):
    def candidates(x):
        rows = g.reshape(x, (1, 32, 6))
        return {"boxes": rows[..., :4] * np.float32([1, 1, 0.5, 0.5]), "scores": rows[..., 4:]}

    detector = {"boxes": "boxes", "scores": "scores", "format": "xywh"}
    package = converted(tmp_path, candidates, {"fit": "pad"}, labels=["cat", "dog"], detector=detector)
    assert len(assert_agrees(package, "--inputs", photo, "--confidence", 0.3, "--iou", 0.6)) > 3


def test_a_square_input_of_several_sizes(tmp_path, photo):
    net, side = g.Graph("net"), g.dim("side", choices=(8, 24, 48))
    net.output("y", colours(net.input("photo", "float32", (1, 3, side, side)))["y"])
    package = mil_lower.convert(net, tmp_path / "m.mlpackage", images={"photo": {}}, precision="fp32").package
    assert_agrees(package, "--inputs", photo)
