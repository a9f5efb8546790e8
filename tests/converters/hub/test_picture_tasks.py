"""Framings and answers for pictures, against transformers."""

import numpy as np
import pytest

import mil_lower
from scripts.small_pictures import photo
from tests.converters.hub import tiny

pytestmark = pytest.mark.torch

SQUARE = {"height": 48, "width": 48}
PROCESSORS = [
    ("ViT", {}),
    ("ViT", {"size": {"height": 40, "width": 72}, "resample": 1}),
    ("ViT", {"do_resize": False}),
    ("DeiT", {}),
    ("Beit", {}),
    ("Bit", {"size": {"shortest_edge": 256}}),
    ("CLIP", {}),
    ("CLIP", {"size": {"shortest_edge": 75}, "crop_size": {"height": 40, "width": 61}}),
    ("Siglip", {}),
    ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.95}),
    ("ConvNext", {}),
    ("Levit", {}),
    ("PoolFormer", {}),
    ("EfficientNet", {"resample": 0}),
    ("MobileNetV2", {}),
    ("MobileViT", {"size": {"shortest_edge": 288}}),
    ("MobileViT", {"do_resize": False, "crop_size": 200}),
    ("Segformer", {}),
    ("GLPN", {}),
    ("Detr", {}),
    ("Yolos", {"size": {"shortest_edge": 512, "longest_edge": 864}}),
    ("RTDetr", {}),
    ("RTDetr", {"size": {"max_height": 96, "max_width": 96}, "do_pad": True, "pad_size": {"height": 96, "width": 96}}),
    ("Sam", {"size": {"longest_edge": 128}, "pad_size": {"height": 128, "width": 128}}),
    ("Eomt", {"size": {"shortest_edge": 80, "longest_edge": 80}, "do_pad": True}),
    ("DPT", {"size": {"height": 154, "width": 182}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("MaskFormer", {"size": {"shortest_edge": 160, "longest_edge": 400}}),
]


@pytest.mark.parametrize(("kind", "settings"), PROCESSORS)
def test_our_pixels_are_the_processors(kind, settings):
    from mil_lower.converters.hub.processor import PictureProcessor
    from mil_lower.package.pixels import Pixels

    processor = getattr(tiny.library(), f"{kind}ImageProcessorPil")(**settings)
    measured = PictureProcessor(processor, None)
    pixels, (picture, is_exact) = Pixels(layout="NCHW", **measured.image_settings()), measured.framing()
    assert is_exact
    # Padding that is 0 after normalising is no whole level.
    tolerance = 0.5 / 255 / min(pixels.std) if any(picture.fill) else 1e-4
    for size in ((451, 300), (301, 640), (224, 224), (97, 61), (1334, 300), (256, 129)):
        want, image = np.asarray(processor(photo(*size))["pixel_values"]), photo(*size)
        framed = picture.frame(image, picture.own_size(size) if picture.fit == "keep" else want.shape[:1:-1])
        np.testing.assert_allclose(pixels.tensor(pixels.planes(framed, ""), np.float32), want, atol=tolerance)


def test_padding_that_a_mask_hides_is_left_out():
    from mil_lower.converters.hub.processor import PictureProcessor

    sizes = {"size": {"shortest_edge": 40, "longest_edge": 96}, "pad_size": {"height": 96, "width": 96}}
    picture, is_exact = PictureProcessor(tiny.library().DetrImageProcessorPil(**sizes), None, unpads=True).framing()
    assert is_exact and (picture.fit, picture.own_size((300, 200))) == ("keep", (60, 40))


def both(task, folder):
    summary, _ = tiny.converted(folder)
    return mil_lower.pipeline(summary.package, runtime="simulator"), tiny.library().pipeline(task, str(folder))


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_classes(tmp_path, problem):
    processor = tiny.library().DeiTImageProcessorPil(size=SQUARE, crop_size=16)
    settings = {"image_size": 16, "patch_size": 8, "id2label": tiny.LABELS | {2: "ant"}, "problem_type": problem}
    ours, theirs = both("image-classification", tiny.save(tmp_path, "ViTForImageClassification", processor, **settings))
    for options in ({}, {"top_k": 2, "function_to_apply": "none"}):
        want = [one | {"score": pytest.approx(one["score"], abs=1e-4)} for one in theirs(photo(90, 50), **options)]
        assert ours(photo(90, 50), **options) == want


def test_features(tmp_path):
    processor = tiny.library().BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)
    tiny.save(tmp_path, "Dinov2Model", processor, image_size=16, patch_size=8)
    ours, theirs = both("image-feature-extraction", tmp_path)
    for pool in (False, True):
        np.testing.assert_allclose(ours(photo(50, 77), pool=pool), theirs(photo(50, 77), pool=pool), atol=1e-4)


def test_a_detector_sees_a_photo_in_its_own_proportions(tmp_path):
    processor = tiny.library().YolosImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 112})
    settings = {"image_size": [64, 112], "num_detection_tokens": 4, "id2label": tiny.LABELS}
    ours, theirs = both("object-detection", tiny.save(tmp_path, "YolosForObjectDetection", processor, **settings))
    for size in ((451, 300), (200, 640)):
        want = sorted(theirs(photo(*size), threshold=0.01), key=lambda one: -one["score"])
        want = [one | {"score": pytest.approx(one["score"], abs=1e-4)} for one in want]
        assert want and ours(photo(*size), threshold=0.01) == want
    default = ours.model.package.spec.description.input[0].type.imageType
    assert (default.width, default.height) == (64, 64)
