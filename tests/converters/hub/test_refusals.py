"""Checkpoints that a package could not do right, and files that must not be run."""

import sys

import pytest

from mil_lower import Error, convert
from tests.converters.hub import tiny

pytestmark = pytest.mark.torch

MEAN = {"pooling_mode_mean_tokens": True}
DENSE = {"in_features": 8, "out_features": 2}


def refused(folder, message, **options):
    with pytest.raises(Error, match=message):
        convert(folder, folder / "m.mlpackage", **options)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"auto_map": {"AutoModel": "mine.Model"}}, {}, "never run"),
        ({"architectures": ["MineModel"]}, {}, "has no class MineModel"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantization_config"),
        ({"transformers_weights": "adapter_model.bin"}, {}, "transformers_weights"),
        ({"model_type": "unheard-of"}, {}, "cannot read config.json"),
        ({"intermediate_size": 12}, {}, r"has shape \[16\], but config.json implies \[12\]"),
        ({}, {"task": "text-classification"}, "lacks the tensor 'classifier.bias' and 1 more"),
        ({}, {"task": "image-classification"}, "no image-classification model of the type 'bert'"),
        ({}, {"dims": {"sequence": "1..17"}}, "at most 16"),
        ({}, {"dims": {"tokens": 8}}, "its dims are 'batch', 'sequence'"),
        ({}, {"context": 8}, "--context is for"),
    ],
)
def test_settings_and_options(tmp_path, config, options, message):
    tiny.edit(tiny.bert(tmp_path) / "config.json", **config)
    refused(tmp_path, message, **options)


def test_roberta_has_fewer_positions_than_rows(tmp_path):
    tiny.save(tmp_path, "RobertaModel", vocab_size=9, max_position_embeddings=18)
    refused(tmp_path, "at most 16", dims={"sequence": 17})


def test_pickled_weights(tmp_path):
    (tiny.bert(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    refused(tmp_path, "pytorch_model.bin is a pickle file")


def test_a_kernel_that_the_config_names_is_not_loaded(tmp_path):
    from mil_lower.converters.checkpoint.files import Files
    from mil_lower.converters.hub.loading import load_model
    from mil_lower.converters.hub.tasks import FEATURES

    tiny.edit(tiny.bert(tmp_path) / "config.json", attn_implementation="flash_attention_2")
    assert load_model(Files(tmp_path), FEATURES).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"Pooling": MEAN, "LSTM": {}}, "lists Transformer, Pooling, LSTM"),
        ({"Pooling": None}, "no 1_Pooling/config.json"),
        ({"Pooling": {"pooling_mode": "median"}}, "median"),
        ({"Pooling": MEAN | {"pooling_mode_median_tokens": True}}, "pooling_mode_median_tokens"),
        ({"Pooling": MEAN | {"include_prompt": False}}, "include_prompt"),
        ({"Pooling": MEAN, "Dense": DENSE}, "no 2_Dense/model.safetensors"),
        ({"Pooling": MEAN, "Dense": DENSE | {"activation_function": "mine.Tanh"}}, "mine.Tanh"),
        ({"Pooling": MEAN, "Normalize": {"module_input_name": "token_embeddings"}}, "module_input_name"),
    ],
)
def test_sentence_modules(tmp_path, modules, message):
    refused(tiny.add_modules(tmp_path, **modules), message)


def test_a_processor_that_gives_several_pictures(tmp_path):
    processor = tiny.library().EomtImageProcessorPil(size={"shortest_edge": 16}, do_split_image=True)
    tiny.save(tmp_path, "ViTModel", processor, image_size=16, patch_size=8)
    refused(tmp_path, "EomtImageProcessor does: it gives pixel_values, patch_offsets, and not just one picture")


def test_a_timm_checkpoint_without_timm(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    tiny.write(tmp_path / "config.json", {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {}})
    refused(tmp_path, "it is a timm checkpoint, which needs timm .*: pip install timm")
