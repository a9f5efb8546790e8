"""Depth, segments, enlarged pictures and poses, against transformers."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import mil_lower
from mil_lower.cli.group import cli
from mil_lower.workflow.maps import Canvas
from mil_lower.workflow.segments import Thresholds
from scripts.small_pictures import BOXES, LABELS, THRESHOLDS, both_answers, photo, save_small
from tests.converters.hub import tiny

pytestmark = pytest.mark.torch

_SCRATCH = tempfile.TemporaryDirectory()
_MODELS = {
    "depth_anything": ("DepthEstimation", {}),
    "dpt": ("DepthEstimation", {"images": {"predicted_depth": "GRAY_FLOAT16"}}),
    "segformer": ("SemanticSegmentation", {}),
    "mask2former": ("UniversalSegmentation", {}),
    "eomt": ("UniversalSegmentation", {}),
    "swin2sr": ("ImageToImage", {"dims": {"height": 64, "width": 72}}),
    "vitpose": ("PoseEstimation", {}),
}


@functools.cache
def made(model_type):
    """A checkpoint's folder, and its package."""
    loader, options = _MODELS[model_type]
    folder = save_small(Path(_SCRATCH.name, model_type), model_type, [f"AutoModelFor{loader}"])
    return folder, mil_lower.convert(folder, folder / "m.mlpackage", precision="fp32", **options).package


def run(*arguments):
    done = CliRunner().invoke(cli, ["run", *map(str, arguments), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)["answer"]


def drawn(folder, package, *arguments):
    """The answer of `run`, and the picture that it saves."""
    photo().save(folder / "photo.png")
    answer = run(package, "--inputs", folder / "photo.png", "-o", folder / "out.png", *arguments)
    with Image.open(folder / "out.png") as picture:
        return answer, np.asarray(picture)


@pytest.mark.parametrize("size", [(320, 240), (180, 320), (200, 200)])
def test_depth_in_landscape_and_portrait(size):
    ours, theirs = both_answers("depth-estimation", *made("depth_anything"), photo(*size))
    np.testing.assert_allclose(ours["predicted_depth"], theirs["predicted_depth"], atol=1e-3)
    np.testing.assert_allclose(np.asarray(ours["depth"], int), theirs["depth"], atol=1)


def test_depth_as_a_float16_image(tmp_path):
    folder, package = made("dpt")
    ours, theirs = both_answers("depth-estimation", folder, package, photo())
    np.testing.assert_allclose(ours["predicted_depth"], theirs["predicted_depth"], rtol=2e-3)
    image = mil_lower.load(package, runtime="simulator").package.spec.description.output[0].type.imageType
    assert image.colorSpace == image.GRAYSCALE_FLOAT16
    answer, picture = drawn(tmp_path, package)
    assert answer["max"] == ours["predicted_depth"].max() and (picture == ours["depth"]).all()


def assert_same_segments(ours, theirs):
    theirs = [one for one in theirs if np.any(one["mask"])]
    assert not np.all(theirs[0]["mask"]) and [one["label"] for one in ours] == [one["label"] for one in theirs]
    assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-4)
    assert max(np.mean(np.asarray(a["mask"]) != b["mask"]) for a, b in zip(ours, theirs, strict=True)) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "subtask"),
    [("segformer", None), ("mask2former", None), ("mask2former", "semantic"), ("eomt", None)],
)
def test_segments(model_type, subtask):
    for size in ((160, 120), (90, 150)):
        options = THRESHOLDS | {"subtask": subtask}
        assert_same_segments(*both_answers("image-segmentation", *made(model_type), photo(*size), **options))


@pytest.mark.parametrize("subtask", ["panoptic", "instance"])
@pytest.mark.parametrize("kind", ["Mask2Former", "MaskFormer", "Detr", "Eomt"])
def test_a_processors_way_with_queries_is_found(kind, subtask):
    """With as many classes as real models have, PyTorch's top-k puts the best first."""
    from mil_lower.converters.hub.families.segmenters import _of_queries
    from mil_lower.converters.hub.processor import PictureProcessor

    size = {"size": {"shortest_edge": 64, "longest_edge": 64}}
    processor, rng = getattr(tiny.library(), f"{kind}ImageProcessorPil")(**size), np.random.default_rng(1)
    names = ("logits", "pred_masks") if kind == "Detr" else ("class_queries_logits", "masks_queries_logits")
    logits, masks = rng.normal(0, 6, (1, 9, 81)).astype(np.float32), rng.normal(-3, 5, (1, 9, 6, 7)).astype(np.float32)
    meaning, is_exact = _of_queries(PictureProcessor(processor, None), list(map(str, range(80))), *names, 81)
    found = meaning.find(logits, {names[1]: masks}, Canvas((41, 41)), subtask, Thresholds(0.4, 0.3, 0.4))
    outputs = SimpleNamespace(**dict(zip(names, map(tiny.library("torch").from_numpy, (logits, masks)), strict=True)))
    settings = (
        {} if (kind, subtask) == ("Eomt", "instance") else {"mask_threshold": 0.3, "overlap_mask_area_threshold": 0.4}
    )
    method = getattr(processor, f"post_process_{subtask}_segmentation")
    (want,) = method(outputs, threshold=0.4, target_sizes=[(41, 41)], **settings)
    theirs = [
        {"label": one["label_id"], "score": one["score"], "mask": (want["segmentation"] == one["id"]).numpy()}
        for one in want["segments_info"]
    ]
    assert is_exact
    assert_same_segments([one._asdict() for one in found], theirs)


def test_a_segmenter_has_xcodes_preview_and_is_drawn(tmp_path):
    _, package = made("segformer")
    metadata = mil_lower.load(package, runtime="simulator").package.spec.description.metadata.userDefined
    assert metadata["com.apple.coreml.model.preview.type"] == "imageSegmenter"
    assert json.loads(metadata["com.apple.coreml.model.preview.params"]) == {"labels": list(LABELS.values())}
    answer, picture = drawn(tmp_path, package)
    assert sum(one["mask"]["area"] for one in answer) == 160 * 120
    assert np.mean((picture != photo()).any(2)) > 0.99
    with pytest.raises(mil_lower.Error, match="subtask is 'instance', not one of semantic"):
        mil_lower.pipeline(package, runtime="simulator")(photo(), subtask="instance")


def test_masks_of_a_crop_come_with_a_warning(tmp_path):
    processor = {"size": {"height": 40, "width": 40}, "do_center_crop": True, "crop_size": 32}
    save_small(tmp_path, "beit", ["AutoModelForSemanticSegmentation"], processor, image_size=32, patch_size=8)
    assert "only the middle of a photo" in str(tiny.converted(tmp_path)[0])


@pytest.mark.parametrize("size", [(101, 88), (64, 130)])
def test_tiles_give_what_the_whole_picture_does(size):
    ours, theirs = both_answers("image-to-image", *made("swin2sr"), photo(*size))
    assert ours.size == (2 * size[0], 2 * size[1])
    np.testing.assert_allclose(np.asarray(ours, int), theirs, atol=1)


def test_run_saves_all_the_tiles(tmp_path):
    package = made("swin2sr")[1]
    answer, picture = drawn(tmp_path, package)
    run(package, "--inputs", tmp_path / "photo.png", "-o", tmp_path / "out.npz")
    assert (answer["height"], answer["width"], 3) == picture.shape == (240, 320, 3)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["reconstruction"], picture)


def test_a_picture_smaller_than_a_tile():
    assert mil_lower.pipeline(made("swin2sr")[1], runtime="simulator")(photo(5, 3)).size == (10, 6)


def test_poses(tmp_path):
    folder, package = made("vitpose")
    ours, theirs = both_answers("keypoint-detection", folder, package, photo(), boxes=BOXES, threshold=3.5)
    assert 0 < sum(len(pose["labels"]) for pose in theirs) < 10
    for got, want in zip(ours, theirs, strict=True):
        assert got["labels"].tolist() == want["labels"].tolist()
        np.testing.assert_allclose(got["scores"], want["scores"], atol=2e-3)
        np.testing.assert_allclose(got["keypoints"], want["keypoints"], atol=0.05)
    (answer,), picture = drawn(tmp_path, package, "--box", "20,10,90,110", "--confidence", 3.5)
    assert answer["keypoints"] == ours[0]["keypoints"].tolist() and (picture != photo()).any()
    estimate = mil_lower.pipeline(package, runtime="simulator")
    detected = [{"box": {"xmin": 20, "ymin": 10, "xmax": 90, "ymax": 110}}]
    assert estimate(photo(), boxes=detected, threshold=3.5)[0]["keypoints"].tolist() == answer["keypoints"]
    assert estimate(photo(), boxes=[]) == estimate(photo(), boxes=[[]]) == []
    for boxes in ([[1, 2, 3]], [[0, 0, 0, 5]], "all", np.array(5), [{"xmin": 1}], [[0, 0, np.nan, 5]]):
        with pytest.raises(mil_lower.Error, match="box"):
            estimate(photo(), boxes=boxes)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm(tmp_path, crop_mode):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 1 if crop_mode == "border" else 0.9}
    model.pretrained_cfg |= {"crop_mode": crop_mode, "interpolation": "bilinear"}
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": ["ant", "bee", "cat"]}, safe_serialization=True)
    package = tmp_path / "m.mlpackage"
    if crop_mode == "center":  # The command hides torchvision while it starts.
        subprocess.run(
            [sys.executable, "-m", "mil_lower", "convert", tmp_path, "-o", package, "--precision", "fp32"], check=True
        )
    else:
        tiny.converted(tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    for size in ((150, 100), (100, 143), (109, 100)):
        want = model(transform(photo(*size))[None])[0].tolist()
        found = mil_lower.pipeline(package, runtime="simulator")(photo(*size), function_to_apply="none")
        assert {one["label"]: one["score"] for one in found} == pytest.approx(
            dict(zip(tiny.LABELS.values(), want, strict=True)), abs=1e-4
        )


def test_timm_for_grey_and_oblong_pictures(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3, in_chans=1, zero_init_last=False).eval()
    model.pretrained_cfg |= {"input_size": (1, 32, 48), "crop_pct": 0.9, "mean": (0.4,), "std": (0.3,)}
    timm.models._hub.save_for_hf(model, tmp_path, model_args={"in_chans": 1}, safe_serialization=True)
    tiny.converted(tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    for picture in (photo(140, 70), photo(106, 144)):
        found = mil_lower.pipeline(tmp_path / "m.mlpackage", runtime="simulator")(picture, function_to_apply="none")
        want = model(transform(picture.convert("L"))[None])[0].tolist()
        assert [one["score"] for one in found] == pytest.approx(sorted(want, reverse=True), abs=1e-4)
