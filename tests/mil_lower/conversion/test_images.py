import numpy as np
import pytest
from PIL import Image

import mil_lower
from mil_lower import graph as g
from mil_lower.apple import ct, mb
from mil_lower.package.reading import read_package
from tests.support import Terms, assert_close, converted, f32, parse

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.25])
PICTURE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PICTURE[..., 0]
NORMAL = {"mean": MEAN, "std": STD}


def passing(shape, dtype="float32"):
    net = g.Graph()
    net.output("y", g.cast(net.input("x", dtype, shape), "float32"))
    return net


CASES = {
    "NCHW": (NORMAL, PICTURE, ((PICTURE / 255 - MEAN) / STD).transpose(2, 0, 1)[None]),
    "BGR": (NORMAL | {"order": "bgr"}, PICTURE, ((PICTURE[..., ::-1] / 255 - MEAN) / STD).transpose(2, 0, 1)[None]),
    "NHWC": (NORMAL, PICTURE, ((PICTURE / 255 - MEAN) / STD)[None]),
    "CHW": ("RGB", PICTURE, PICTURE.transpose(2, 0, 1) / 255),
    "HWC-unscaled": ({"scale": 1, "mean": [123, 117, 104]}, PICTURE, PICTURE - np.array([123.0, 117, 104])),
    "grey-NCHW": ({"mean": 0.5, "std": 0.5}, GREY, GREY[None, None] / 127.5 - 1),
    "grey-NHWC": ("GRAY", GREY, GREY[None, ..., None] / 255),
    "grey-HW": ({}, GREY, GREY / 255),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_the_model_reads_the_normalised_picture(name, precision):
    settings, picture, want = CASES[name]
    feeds = [{"x": picture}, {"x": Image.fromarray(picture)}, {"x": want}]
    _, *results = converted(passing(want.shape), *feeds, images={"x": settings}, precision=precision)
    shifted = Terms("a mean is subtracted from the pixels") if want.min() < 0 else None
    for result in results:
        assert_close(result["y"], want, 1e-6 if precision == "fp32" else 2e-3, terms=shifted)


def test_an_integer_input_gets_the_pixels_as_they_are():
    _, result = converted(passing((1, 4, 6, 3), "uint8"), {"x": PICTURE}, images={"x": "BGR"})
    np.testing.assert_array_equal(result["y"], PICTURE[None, ..., ::-1])


@pytest.mark.parametrize("dims", [{"h": "2..8", "w": "3..9"}, {"h": [2, 4], "w": [3, 6]}])
def test_flexible_sizes(dims):
    pictures = [PICTURE, PICTURE[:2, :3]]
    _, *results = converted(passing((1, "h", "w", 3)), *({"x": p} for p in pictures), images={"x": {}}, dims=dims)
    for picture, result in zip(pictures, results, strict=True):
        assert_close(result["y"], picture[None] / 255)


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        ({"h": 4, "w": 6}, lambda: (1, 3, 4, 6)),
        ({"h": "2..8", "w": 6}, lambda: (1, 3, ct.RangeDim(2, 8), 6)),
        ({"h": [2, 4], "w": 6}, lambda: ct.EnumeratedShapes([(1, 3, 2, 6), (1, 3, 4, 6)])),
    ],
)
def test_the_input_is_declared_as_coremltools_declares_it(dims, shape, tmp_path):
    height = 4 if dims["h"] == 4 else ct.converters.mil.mil.get_new_symbol()
    program = mb.program([mb.TensorSpec((1, 3, height, 6))], opset_version=ct.target.iOS16)(lambda x: mb.relu(x=x))
    image = ct.ImageType("x", shape(), color_layout=ct.colorlayout.BGR)
    theirs = ct.convert(program, inputs=[image], minimum_deployment_target=ct.target.iOS16, skip_model_load=True)
    mil_lower.convert(passing((1, 3, "h", "w")), tmp_path / "m.mlpackage", images={"x": "BGR"}, dims=dims)
    ours, theirs = read_package(tmp_path / "m.mlpackage").spec, theirs.get_spec()
    assert ours.description.input[0].type == theirs.description.input[0].type
    assert ours.mlProgram.functions["main"].inputs == theirs.mlProgram.functions["main"].inputs


@pytest.mark.parametrize(
    ("shape", "images", "message"),
    [
        ((1, 3, 4, 6), {"z": {}}, "no input or output 'z': it has 'x', 'y'"),
        ((1, 3, 4, 6), {"x": "CMYK"}, "not one of RGB, BGR, GRAY"),
        ((1, 3, 4, 6), {"x": "GRAY"}, "C = 1"),
        ((2, 3, 4, 6), {"x": {}}, r"an image is \[1, C"),
        ((g.dim("n", 1, 4), 3, 4, 6), {"x": {}}, "--dim n=1"),
        ((1, 3, 4, 6), {"x": {"means": 1}}, "no setting 'means'"),
        ((1, 3, 4, 6), {"x": {"mean": [1, 2]}}, "one number or 3"),
        ((1, 3, 4, 6), {"x": {"std": 0}}, "above 0"),
        ((1, 3, 4, 6), {"x": {"mean": [123, 117, 104]}}, "--scale 1"),
    ],
)
def test_wrong_settings_are_refused(shape, images, message):
    with pytest.raises(mil_lower.Error, match=message):
        converted(passing(shape), images=images)


def test_a_tensor_that_no_picture_gives_is_refused_rather_than_rounded():
    model = parse("(float[1, 3, 2, 2] x) => (float[1, 3, 2, 2] y) {y = Relu(x)}")
    with pytest.raises(mil_lower.InvalidError, match="no picture gives this tensor"):
        converted(model, {"x": np.full((1, 3, 2, 2), 0.5)}, images={"x": {}})


@pytest.mark.parametrize("name", CASES)
def test_an_output_becomes_the_picture_that_would_give_it(name):
    settings, picture, tensor = CASES[name]
    _, result = converted(passing(tensor.shape), {"x": tensor}, images={"y": settings}, precision="fp16")
    assert isinstance(result["y"], Image.Image)
    np.testing.assert_array_equal(result["y"], picture)


def test_an_output_is_clipped_and_verified_with_its_rounding(tmp_path):
    model = parse("(float[1, 3, 4, 6] x) => (float[1, 3, 4, 6] y) {y = Mul(x, k)}", k=f32(0.01, 1, 1.1)[:, None, None])
    images = {"x": {}, "y": {}}
    summary = mil_lower.convert(model, tmp_path / "m.mlpackage", images=images, inputs={"x": PICTURE})
    assert summary.verification.passed
    got = mil_lower.load(summary.package, runtime="simulator").predict({"x": PICTURE})["y"]
    assert np.abs(got - (PICTURE * [0.01, 1, 1.1]).clip(0, 255)).max() < 0.7

    model.graph.initializer[0].raw_data = f32(0.01, 0.9, 1.1).tobytes()
    assert not mil_lower.verify(model, summary.package, inputs={"x": PICTURE}).passed


@pytest.mark.parametrize(
    ("scales", "fault"), [((1, 1 / 255), "clipped"), ((13 / 255, 1 / 255), "clipped"), ((1 / 255, 1), "nearly black")]
)
@pytest.mark.parametrize("order", ["RGB", "GRAY"])
def test_an_image_that_does_not_hold_the_models_values_fails(scales, fault, order, tmp_path):
    model = passing((1, 3 if order == "RGB" else 1, 4, 6))
    images = {name: {"order": order, "scale": scale} for name, scale in zip("xy", scales, strict=True)}
    with pytest.raises(mil_lower.GoalError, match=fault):
        mil_lower.convert(model, tmp_path / "m.mlpackage", images=images)


@pytest.mark.parametrize(("height", "declared", "ranges"), [(4, (4, 6), (0, 0)), ("2..8", (1, 1), (1, -1))])
def test_the_output_declares_its_size(height, declared, ranges, tmp_path):
    """A flexible one as rule V1 says."""
    mil_lower.convert(passing((1, "h", 6, 3)), tmp_path / "m.mlpackage", images={"y": "BGR"}, dims={"h": height})
    image = read_package(tmp_path / "m.mlpackage").spec.description.output[0].type.imageType
    assert (image.colorSpace, image.height, image.width) == (image.BGR, *declared)
    for sizes in (image.imageSizeRange.heightRange, image.imageSizeRange.widthRange):
        assert (sizes.lowerBound, sizes.upperBound) == ranges
