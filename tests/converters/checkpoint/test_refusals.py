import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mil_lower
from mil_lower.converters import torch_extra
from mil_lower.converters.checkpoint.config import read_config
from mil_lower.converters.checkpoint.files import is_hub_id
from mil_lower.converters.checkpoint.model import read_checkpoint
from mil_lower.converters.source import Request
from tests.converters.checkpoint import tiny


@pytest.fixture(autouse=True)
def without_pytorch(monkeypatch):
    """With it, what this route does not build takes the general one."""

    def import_module(name):
        raise ImportError(f"No module named '{name}'")

    monkeypatch.setattr(torch_extra, "importlib", SimpleNamespace(import_module=import_module))


def refused(folder, **options):
    with pytest.raises(mil_lower.Error) as caught:
        mil_lower.convert(folder, folder / "m.mlpackage", **options)
    assert not (folder / "m.mlpackage").exists()
    return str(caught.value).removeprefix(str(folder))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma2"}, "'gemma2' is none of llama, mistral, qwen2, qwen3. Such a checkpoint needs torch"),
        ({"architectures": ["LlamaForMultipleChoice"]}, "LlamaForMultipleChoice"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        (
            {"quantization_config": {"quant_method": "awq"}},
            "'quantization_config' (awq), so the checkpoint is",
        ),
        ({"quantization": {"bits": 4}}, "is quantized: convert the one that it was made from"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "linear"}}, "'factor'"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"head_dim": 7}, "head_dim"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"attention_bias": True}, "'model.layers.0.self_attn.q_proj.bias' is missing"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"vocab_size": 71}, "has shape [70, 32], but config.json implies [71, 32]"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, settings, named):
    assert named in refused(tiny.write(tmp_path, **settings))


def test_another_head_is_only_noted(tmp_path):
    tiny.write(tmp_path, tiny.weights() | {"model.mtp.weight": np.ones(4, np.float32)}, num_nextn_predict_layers=1)
    assert "'model.mtp.weight' has no place" in read_checkpoint(tmp_path, Request(context=8)).presets.notes[0]


def test_keys_that_transformers_never_reads_keep_the_route():
    assert read_config(tiny.CONFIG | tiny.UNREAD).windows == (None, None)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"context": 257}, "256"), ({"context": 0}, "context"), ({"context": 1.5}, "1.5"), ({"dims": {"t": 1}}, "--dim")],
)
def test_bad_options(tmp_path, options, named):
    assert named in refused(tiny.write(tmp_path), **options)


def test_bad_files(tmp_path):
    assert "no config.json" in refused(tmp_path)
    (tmp_path / "net.onnx").touch()
    assert "net.onnx" in refused(tmp_path)
    tiny.write(tmp_path, tiny.weights() | {"model.norm.weight": np.ones(32, np.int8)})
    assert "'model.norm.weight' is I8" in refused(tmp_path)

    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "model.safetensors is damaged" in refused(tmp_path)
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refused(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    assert "pytorch_model.bin is a pickle" in refused(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    assert "../a.safetensors" in refused(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not valid JSON" in refused(tmp_path)


def test_other_weights_are_not_passed_over(tmp_path):
    (tiny.write(tmp_path) / "tuned.safetensors").touch()
    with pytest.raises(mil_lower.InvalidError, match="give the folder"):
        mil_lower.convert(tmp_path / "tuned.safetensors", tmp_path / "m.mlpackage")


def test_only_what_cannot_be_a_path_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here/model").mkdir(parents=True)
    assert is_hub_id("Qwen/Qwen2.5-0.5B")
    assert not any(map(is_hub_id, ["here/model", "models/typo.onnx", "./typo", "../typo", "/a/b", "a/b/c", "typo"]))


@pytest.mark.parametrize("reason", ["401 Cannot access gated repo", "404 Repository Not Found"])
def test_a_repository_that_cannot_be_fetched(reason, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(reason.replace(" ", "\n\n", 1))

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(mil_lower.InvalidError, match=f"'owner/model' could not be fetched.*hf auth login.*{reason}"):
        mil_lower.convert("owner/model", tmp_path / "m.mlpackage")
