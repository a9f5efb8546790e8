import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import logit

import mil_lower
from mil_lower import graph as g
from mil_lower.apple import Model_pb2, ct, mb
from mil_lower.checks import broken_rules
from mil_lower.cli.group import cli
from mil_lower.comparison.objects import compare_objects
from mil_lower.device import validate_on_device as script
from mil_lower.package.reading import read_package
from mil_lower.samples import recordings
from tests.mil_lower.device import stand_in
from tests.support import assert_close, f32, onnx_runtime, parse

LABELS = ["cat", "dog", "cat"]
PICTURE = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
SIDES = f32(64, 32, 64, 32)
# A cat, a weaker one on top of it, a dog on top of it too, one more object, and three that are too faint.
BOXES = f32([16, 16, 16, 8], [17, 16, 16, 8], [16, 17, 16, 8], [48, 8, 8, 8], *[[40, 24, 4, 4]] * 3)
CORNERS = np.hstack([BOXES[:, :2] - BOXES[:, 2:] / 2, BOXES[:, :2] + BOXES[:, 2:] / 2])
BEST, CLASSES = f32(0.9, 0.8, 0.3, 0.6, 0.1, 0.05, 0.02), np.array([0, 0, 1, 2, 0, 1, 2])
SCORES = np.where(CLASSES[:, None] == np.arange(3), BEST[:, None], 0.001)
REST = 1 - SCORES.sum(1, keepdims=True)
KEPT = [0, 3, 2]


def giving(**outputs):
    """A model that reads its picture, and gives these outputs whatever that shows."""
    arrays = {name: np.float32(array)[None] for name, array in outputs.items()}
    declared = ", ".join(f"float{list(array.shape)} {name}" for name, array in arrays.items())
    body = " ".join(f"{name} = Add(stored_{name}, nothing)" for name in arrays)
    text = f"(float[1, 3, 32, 64] x) => ({declared}) {{m = ReduceMean<keepdims=0>(x) nothing = Mul(m, tiny) {body}}}"
    return parse(text, tiny=np.float32(1e-9), **{f"stored_{name}": array for name, array in arrays.items()})


YOLO = giving(y=np.hstack([BOXES, SCORES]).T)
NAMED = {"boxes": "b", "scores": "s"}
LAYOUTS = {
    "yolo11": ("yolo", YOLO),
    "yolo-relative": ("yolo", giving(y=np.hstack([BOXES / SIDES, SCORES]).T)),
    "yolov5": ("yolo", giving(y=np.column_stack([BOXES, BEST, SCORES / BEST[:, None]]))),
    "yolo26": ("yolo", giving(y=np.column_stack([CORNERS, BEST, CLASSES]))),
    "detr": ("detr", giving(logits=np.log(np.hstack([SCORES, REST])) + 3, pred_boxes=BOXES / SIDES)),
    "deformable-detr": ("detr", giving(b=BOXES / SIDES, s=logit(SCORES))),
    "corners": (NAMED, giving(b=CORNERS, s=SCORES)),
    "columns": (NAMED, giving(b=BOXES.T, s=logit(SCORES).T)),
    "ssd": (NAMED, giving(b=CORNERS / SIDES, s=np.hstack([REST, SCORES]))),
    "yxyx": ("boxes=b, scores=s, format=yxyx", giving(b=CORNERS[:, [1, 0, 3, 2]], s=SCORES)),
    "xywh": (NAMED | {"format": "xywh"}, giving(b=np.hstack([CORNERS[:, :2], BOXES[:, 2:]]), s=SCORES)),
}


def convert(model, folder, detector="yolo", **options):
    options = {"images": {"x": {}}, "labels": LABELS, "precision": "fp16"} | options
    return mil_lower.convert(model, folder / "m.mlpackage", detector=detector, **options)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return convert(YOLO, tmp_path_factory.mktemp("yolo"), precision="auto").package


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_objects(name, tmp_path):
    detector, model = LAYOUTS[name]
    summary = convert(model, tmp_path, detector, inputs={"x": PICTURE})
    got = mil_lower.load(summary.package, runtime="simulator").predict({"x": PICTURE})
    assert_close(got["coordinates"], (BOXES / SIDES)[KEPT], 2e-3)
    np.testing.assert_allclose(got["confidence"], SCORES[KEPT], atol=2e-3)
    assert summary.verification.passed and "objects" in summary.verification.outputs
    assert "Warning" not in str(summary)


@pytest.mark.parametrize(
    ("thresholds", "kept"),
    [({"confidenceThreshold": 0.7}, [0]), ({"iouThreshold": 0.95}, [0, 1, 3, 2]), ({"confidenceThreshold": 1}, [])],
)
def test_the_thresholds_are_inputs(thresholds, kept, package):
    got = mil_lower.load(package, runtime="simulator").predict({"x": PICTURE, **thresholds})
    assert_close(got["coordinates"], (BOXES / SIDES)[kept], 2e-3)
    assert got["confidence"].shape == (len(kept), 3)


@pytest.mark.parametrize("value", [-0.1, 45, np.nan, "high", [0.1, 0.2]])
def test_a_wrong_threshold_is_refused(value, package):
    with pytest.raises(mil_lower.InvalidError, match=r"'iouThreshold' .* one number in 0\.\.1"):
        mil_lower.load(package, runtime="simulator").predict({"x": PICTURE, "iouThreshold": value})


def test_the_description_is_that_of_apples_own_detectors(package):
    """As Turi Create writes it, but in Float32, as Ultralytics does."""
    spec = read_package(package).spec
    program, trimming, last = spec.pipeline.models
    inputs = [(f.name, f.type.WhichOneof("Type"), f.type.isOptional) for f in spec.description.input]
    assert inputs[1:] == [("iouThreshold", "doubleType", True), ("confidenceThreshold", "doubleType", True)]
    assert not any(feature.type.isOptional for feature in last.description.input)
    for feature, name, columns in zip(spec.description.output, ("confidence", "coordinates"), (3, 4), strict=True):
        array = feature.type.multiArrayType
        assert (feature.name, array.dataType, array.shape) == (name, array.FLOAT32, [])
        assert [(r.lowerBound, r.upperBound) for r in array.shapeRange.sizeRanges] == [(0, -1), (columns, columns)]
    settings = last.nonMaximumSuppression
    assert (settings.stringClassLabels.vector, settings.pickTop.perClass) == (LABELS, True)
    assert spec.description.metadata.userDefined["classes"] == "cat,dog,cat"
    assert program.description.output[0].type.multiArrayType.shape == [7, 80]

    theirs = ct.models.neural_network.NeuralNetworkBuilder(
        [("x", ct.models.datatypes.Array(7, 80))], [("y", None)], disable_rank5_shape_mapping=True
    )
    ends = {"begin_ids": [0, 0], "end_ids": [7, 3], "begin_masks": [True, True], "end_masks": [True, False]}
    theirs.add_slice_static("trim", "raw_confidence", "class_confidence", strides=[1, 1], **ends)
    assert trimming.neuralNetwork.layers == theirs.spec.neuralNetwork.layers
    assert trimming.neuralNetwork.arrayInputShapeMapping == theirs.spec.neuralNetwork.arrayInputShapeMapping


def test_an_ultralytics_export_needs_no_other_flag(tmp_path):
    model = giving(y=np.hstack([BOXES, np.pad(SCORES, [(0, 0), (0, 77)])]).T)
    onnx.helper.set_model_props(model, {"names": str({n: f"it's {n}" for n in range(80)})})
    spec = read_package(convert(model, tmp_path, images=None, labels=None).package).spec
    assert [stage.WhichOneof("Type") for stage in spec.pipeline.models] == ["mlProgram", "nonMaximumSuppression"]
    assert spec.pipeline.models[1].nonMaximumSuppression.stringClassLabels.vector[79] == "it's 79"


def test_boxes_in_pixels_follow_a_flexible_picture(tmp_path):
    net = g.Graph()
    bright = g.reshape(net.input("x", "float32", (1, 1, "h", "w")), (1, 1, -1))
    net.output("y", g.concatenate([bright * 0 + f32(8, 4, 2, 6)[:, None], bright], 1))
    summary = convert(net, tmp_path, labels=["spot"], dims={"h": [8, 16], "w": [10, 20]}, precision="auto")
    for height, width in ((8, 20), (16, 10)):
        picture = np.full((height, width), 255, np.uint8)
        got = mil_lower.load(summary.package, runtime="simulator").predict({"x": picture})
        assert_close(got["coordinates"], f32([8 / width, 4 / height, 2 / width, 6 / height]), 2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detector": "ssd"}, "one of yolo, detr, or name the outputs"),
        ({"detector": True}, "expected 'yolo'"),
        ({"detector": {"boxes": "y"}}, "or both outputs"),
        ({"detector": "yolo,unit=pixels"}, "no setting 'unit'"),
        ({"detector": NAMED}, "no output 'b'"),
        ({"detector": "detr"}, r"the boxes must be \[1, boxes, 4\]"),
        ({"labels": None}, "pass --labels"),
        ({"labels": list("abcde")}, r"with 5 labels, YOLO's output is \[1, 9, boxes\]"),
        ({"detector": "detr", "images": None}, "pass --image INPUT"),
        ({"io": "fp16"}, "leave out --io"),
        ({"classifier": "y"}, "leave out --classifier"),
    ],
)
def test_wrong_options_are_refused(options, message, tmp_path):
    with pytest.raises(mil_lower.InvalidError, match=message):
        convert(YOLO, tmp_path, **options)


def test_a_reading_that_cannot_be_meant_fails(tmp_path):
    with pytest.raises(mil_lower.GoalError, match="outside the picture"):
        convert(YOLO, tmp_path, "yolo,units=relative", precision="auto")
    with pytest.raises(mil_lower.GoalError, match=r"Vision needs 0\.\.1"):
        convert(giving(b=BOXES / SIDES, s=SCORES * 9), tmp_path, "boxes=b,scores=s,activation=none", precision="auto")
    assert "outside the picture" in str(convert(YOLO, tmp_path, "yolo,units=relative", precision="fp16"))


def test_a_class_that_may_mean_no_object_gets_a_note(tmp_path):
    model = giving(b=BOXES / SIDES, s=np.tile(f32(-5, -5, 5), (7, 1)))
    assert "nearly every box was 'none'" in str(convert(model, tmp_path, "detr", labels=["a", "b", "none"], force=True))


def edited(package, folder, change):
    copy = convert(YOLO, folder).package
    spec = read_package(package).spec
    change(spec.pipeline.models[-1])
    (folder / "m.mlpackage/Data/com.apple.CoreML/model.mlmodel").write_bytes(spec.SerializeToString())
    return copy


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda last: setattr(last.nonMaximumSuppression, "iouThreshold", 1), "overlaps another"),
        (lambda last: setattr(last.nonMaximumSuppression, "confidenceThreshold", 0.7), "0.6 is missing"),
        (lambda last: setattr(last.nonMaximumSuppression, "confidenceThreshold", 0.07), "not one that the model finds"),
    ],
)
def test_verify_fails_a_wrong_last_stage(change, problem, tmp_path):
    result = mil_lower.verify(YOLO, edited(convert(YOLO, tmp_path / "a").package, tmp_path, change))
    assert not result.passed and problem in result.outputs["objects"].problem


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda last: last.description.input[1].type.multiArrayType.shape.append(1), "V2"),
        (lambda last: last.nonMaximumSuppression.stringClassLabels.vector.pop(), "V3"),
        (lambda last: setattr(last.nonMaximumSuppression, "coordinatesInputFeatureName", "other"), "V3"),
    ],
)
def test_a_pipeline_that_would_not_load_breaks_a_rule(change, rule, package, tmp_path):
    path = edited(package, tmp_path, change)
    assert [finding.rule for finding in broken_rules(read_package(path).program)] == [rule]
    with pytest.raises(mil_lower.InvalidError, match="damaged"):
        mil_lower.load(path, runtime="simulator").predict({"x": PICTURE})


def test_verify_and_the_kit_on_a_mac(package, tmp_path, monkeypatch):
    assert mil_lower.verify(YOLO, package, kit=tmp_path / "kit", report=tmp_path / "r.html").passed
    for fault, status in (("", "passed"), ("predict:skew", "failed")):
        stand_in.install(monkeypatch, fault)
        result = script.check_unit(script.parse_arguments([str(tmp_path / "kit")]), "ALL", tmp_path)
        assert result["status"] == status and result["ops"]
        assert mil_lower.verify(YOLO, package, runtime="coreml").passed == (status == "passed")


def test_faint_candidates_are_checked_at_a_lower_threshold(tmp_path, monkeypatch):
    model = giving(y=np.hstack([BOXES, SCORES / 10]).T)
    result = mil_lower.verify(model, convert(model, tmp_path).package, kit=tmp_path / "kit")
    assert result.passed and result.outputs["objects"].snr_db > 50
    stand_in.install(monkeypatch)
    found = script.check_unit(script.parse_arguments([str(tmp_path / "kit")]), "ALL", tmp_path)
    assert found["status"] == "passed" and found["cases"][0]["outputs"]["objects"]["snr_db"] > 50


@given(st.integers(0, 2**32 - 1))
def test_objects_from_rounded_candidates_are_accepted(seed):
    rng = np.random.default_rng(seed)
    boxes = np.float32(np.hstack([rng.uniform(0.4, 0.6, (200, 2)), rng.uniform(0.05, 0.3, (200, 2))]))
    scores = np.float32(rng.random((200, 2)))
    rough_boxes, rough_scores = (np.float32(np.float16(a + rng.normal(0, 5e-4, a.shape))) for a in (boxes, scores))
    text = (
        "(float[1,200,4] b, float[1,2,200] s) => (int64[n,3] k) {k = NonMaxSuppression<center_point_box=1>(b,s,m,i,c)}"
    )
    best = np.where(rough_scores.argmax(1) == np.arange(2)[:, None], rough_scores.T, 0)
    model = parse(text, m=[200], i=f32(0.45), c=f32(0.25))
    kept = onnx_runtime(model, {"b": rough_boxes[None], "s": best[None]})["k"][:, 2]
    outputs = {"confidence": rough_scores[kept], "coordinates": rough_boxes[kept]}
    thresholds = {"iouThreshold": 0.45, "confidenceThreshold": 0.25}
    assert compare_objects("", outputs, {"confidence": scores, "coordinates": boxes}, thresholds, 35).passed


def command(*arguments, status=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.stdout


def test_run_lists_the_objects_and_draws_them_on_the_whole_photo(package, tmp_path):
    Image.new("RGB", (400, 400)).save(photo := tmp_path / "photo.png")
    text = command("run", package, "--inputs", photo, "-o", tmp_path / "boxes.png")
    assert "cat  at (50, 150) to (150, 250)" in text
    drawn = np.asarray(Image.open(tmp_path / "boxes.png")).any(-1)
    assert drawn.shape == (400, 400) and drawn[150:250, 50].all() and not drawn[300:].any()
    found = json.loads(command("run", package, "--inputs", photo, "--confidence", 0.5, "--json"))["objects"]
    assert [(each["class_index"], each["box"]) for each in found] == [
        (0, [50, 150, 150, 250]),
        (2, [275, 50, 325, 150]),
    ]
    assert "It breaks no known rule" in command("inspect", package)


def test_another_tools_detector_runs_and_is_warned_of(package, tmp_path):
    @mb.program([mb.TensorSpec((1, 3, 32, 64))])
    def program(x):
        zero = mb.mul(x=mb.reduce_mean(x=x), y=0.0)
        scores = mb.add(x=np.float32(SCORES), y=zero, name="class_confidence")
        return scores, mb.add(x=BOXES / SIDES, y=zero, name="raw_coordinates")

    first = ct.convert(program, inputs=[ct.ImageType("x", (1, 3, 32, 64))], skip_model_load=True)
    last = Model_pb2.Model()
    last.CopyFrom(read_package(package).spec.pipeline.models[-1])
    ct.utils.make_pipeline(first, ct.models.MLModel(last, skip_model_load=True)).save(
        path := str(tmp_path / "t.mlpackage")
    )
    Image.new("RGB", (64, 32)).save(photo := tmp_path / "photo.png")
    assert "dog  at (8, 13) to (24, 21)" in command("run", path, "--inputs", photo)
    assert "with 3 classes, Core ML's suppression may give wrong boxes (rule V4)" in command("inspect", path)


def test_the_swift_asks_vision_for_objects(tmp_path):
    convert(YOLO, tmp_path)
    (package,) = tmp_path.glob("*.mlpackage")
    swift = CliRunner().invoke(cli, ["inspect", str(package), "--swift"]).stdout
    assert '["iouThreshold": 0.45, "confidenceThreshold": 0.25]' in swift
    assert ".scaleFill" in swift and "as? VNRecognizedObjectObservation" in swift
    assert "MLMultiArray" not in swift


@pytest.mark.torch
@pytest.mark.download
def test_detr_finds_the_objects_that_transformers_finds(tmp_path):
    import torch
    import transformers

    from mil_lower.converters.hub.backbones import replace_timm_backbone

    name, photo = "facebook/detr-resnet-50", Image.fromarray(recordings.photo(256, 384, 3))
    summary = mil_lower.convert(name, tmp_path / "m.mlpackage", dims={"height": 256, "width": 384})
    photo.save(tmp_path / "photo.png")
    flags = ["--inputs", tmp_path / "photo.png", "--confidence", 0.9, "--iou", 1, "--json"]
    found = json.loads(command("run", summary.package, *flags))["objects"]

    config = transformers.AutoConfig.from_pretrained(name)
    renamed = replace_timm_backbone(config)
    net = transformers.AutoModelForObjectDetection.from_pretrained(name, config=config, key_mapping=renamed).eval()
    processor = transformers.DetrImageProcessorPil.from_pretrained(name, do_resize=False)
    with torch.no_grad():
        outputs = net(**processor(photo, return_tensors="pt"))
    (want,) = processor.post_process_object_detection(outputs, 0.9, [(256, 384)])
    order = want["scores"].argsort(descending=True)
    assert "cup" in [each["label"] for each in found]
    assert [each["class_index"] for each in found] == want["labels"][order].tolist()
    np.testing.assert_allclose([each["box"] for each in found], want["boxes"][order], atol=2)
