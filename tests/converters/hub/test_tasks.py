"""Reading a checkpoint's task, which needs no PyTorch."""

import sys
from types import SimpleNamespace

import pytest

import mil_lower
from mil_lower import convert
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.tasks import read_task
from mil_lower.converters.source import Request
from tests.converters.checkpoint import tiny as llama
from tests.converters.hub import tiny


@pytest.mark.parametrize(
    ("architecture", "asked", "task"),
    [
        ("BertModel", None, "feature-extraction"),
        ("BertForMaskedLM", None, "fill-mask"),
        ("BertForMaskedLM", "feature-extraction", "feature-extraction"),
        ("BertForPreTraining", "ner", "token-classification"),
        ("LlamaForSequenceClassification", None, "text-classification"),
        ("XLNetForQuestionAnsweringSimple", None, "question-answering"),
        ("DeiTForImageClassificationWithTeacher", None, "image-classification"),
        ("DPTForDepthEstimation", None, "depth-estimation"),
        ("Mask2FormerForUniversalSegmentation", None, "image-segmentation"),
        ("Swin2SRForImageSuperResolution", None, "image-to-image"),
        ("VitPoseForPoseEstimation", None, "keypoint-detection"),
        ("HubertForCTC", None, "automatic-speech-recognition"),
        ("LlamaForCausalLM", None, None),
        ("GPT2LMHeadModel", None, None),
        ("WhisperForConditionalGeneration", "automatic-speech-recognition", None),
    ],
)
def test_the_task_follows_from_the_class(tmp_path, architecture, asked, task):
    tiny.write(tmp_path / "config.json", {"architectures": [architecture]})
    found = read_task(Files(tmp_path), Request(task=asked))
    assert (found and found.name) == task


@pytest.mark.parametrize(
    ("architecture", "modules", "context", "task"),
    [
        ("BertModel", ["Pooling"], None, "sentence-similarity"),
        ("BertForSequenceClassification", [], None, "text-classification"),
        ("BertForSequenceClassification", ["Pooling"], None, "sentence-similarity"),
        ("Qwen3ForCausalLM", ["Pooling"], None, "sentence-similarity"),
        ("Qwen3ForCausalLM", ["Pooling"], 64, None),
        ("Qwen3ForCausalLM", ["LogitScore"], None, None),
    ],
)
def test_the_task_of_a_sentence_transformers_checkpoint(tmp_path, architecture, modules, context, task):
    tiny.write(tmp_path / "config.json", {"architectures": [architecture]})
    found = read_task(Files(tiny.add_modules(tmp_path, **dict.fromkeys(modules))), Request(context=context))
    assert (found and found.name) == task


@pytest.mark.parametrize(
    ("config", "task", "message"),
    [
        ({"architectures": ["BertModel"]}, None, r"pip install 'mil-lower\[torch\]'"),
        ({"architectures": ["BertModel"]}, "translate", "'translate' is not one of sentence-similarity"),
        ({"architectures": ["BertForMultipleChoice"]}, None, "BertForMultipleChoice is for none of the tasks"),
    ],
)
def test_refusals_without_pytorch(tmp_path, monkeypatch, config, task, message):
    def find_spec(name, *_):
        if name in ("torch", "transformers"):
            raise ModuleNotFoundError(name)

    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    for name in ("torch", "transformers"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    tiny.write(tmp_path / "config.json", config)
    with pytest.raises(mil_lower.Error, match=message):
        convert(tmp_path, tmp_path / "m.mlpackage", task=task)


@pytest.mark.parametrize(("classes", "task"), [(1000, "image-classification"), (0, "image-feature-extraction")])
def test_the_task_of_a_timm_checkpoint(tmp_path, classes, task):
    tiny.write(tmp_path / "config.json", {"architecture": "resnet18", "num_classes": classes, "pretrained_cfg": {}})
    assert read_task(Files(tmp_path), Request()).name == task


def test_a_decoder_converts_without_pytorch(tmp_path, monkeypatch):
    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    summary = convert(llama.write(tmp_path), tmp_path / "m.mlpackage", context=8, precision="fp16")
    assert "decode" in {feature.function for feature in summary.inputs}


def test_a_task_is_only_for_checkpoints(tmp_path):
    with pytest.raises(mil_lower.InvalidError, match="--task is for a checkpoint"):
        convert(tmp_path / "m.onnx", tmp_path / "m.mlpackage", task="fill-mask")
