"""Decoders that are traced from transformers' own forward pass, against its results without a cache."""

import copy
import json

import numpy as np
import pytest

import mil_lower
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.source import Request
from mil_lower.device import validate_on_device as script
from mil_lower.package.reading import read_package
from mil_lower.placement.plan import plan_program
from scripts.small_decoders import agreement, small_model
from tests.converters.hub.tiny import edit, library
from tests.mil_lower.device import stand_in
from tests.support import snr_db

pytestmark = pytest.mark.torch

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
SLOW = {"rope_type": "default", "rope_theta": 1e6}
KINDS = {
    "learned positions": ("gpt2", {}),
    "a range of positions": ("roformer", {}),
    "windows and soft caps": ("gemma2", {}),
    "the newest keys last": ("gpt_neo", {}),
    "experts": ("qwen3_moe", {}),
    "linear attention": ("qwen3_5_moe_text", {"num_experts_per_tok": 4}),  # All: two of them nearly tie.
    "a state space": ("mamba2", {}),
    "a multimodal checkpoint": ("gemma3", {}),
    "a Llama that is not built": ("llama", {"hidden_act": "gelu"}),
}


def converted(folder, model_type, settings=(), **options):
    model = small_model(model_type, **dict(settings))
    model.save_pretrained(folder)
    return model, mil_lower.convert(folder, folder / "m.mlpackage", **{"context": 128} | options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_prompt_is_decoded_as_transformers_does(kind, tmp_path):
    model, summary = converted(tmp_path, *KINDS[kind], task="text-generation")
    assert "Traced from transformers'" in str(summary)
    assert agreement(model, summary.package) > 35


@pytest.mark.parametrize(
    ("model_type", "settings", "bias", "places", "cache"),
    [
        ("qwen2", {"hidden_act": "gelu", "rope_parameters": SLOW}, "k_proj.bias", [6, 7, 15, 22, 31], "state"),
        ("qwen2", {"hidden_act": "gelu", "rope_parameters": SLOW}, "k_proj.bias", [6, 7, 15, 22, 31], "io"),
        ("glm", {"rope_parameters": SLOW}, "k_proj.bias", [6, 7, 12, 23, 30], "state"),  # Pairs are neighbours.
        ("gpt_neox", {"rope_parameters": SLOW}, "query_key_value.bias", [17, 19, 25, 70], "state"),  # A quarter turns.
        ("gpt2", {}, "c_attn.bias", [64, 70, 100, 127], "state"),  # No RoPE.
    ],
)
def test_large_key_biases_cost_no_precision(model_type, settings, bias, places, cache, tmp_path):
    """The biases are on slow pairs, as in Qwen2.5. Each of these models is at 50 to 60 dB without them."""
    model = small_model(model_type, **copy.deepcopy(settings))  # A config writes its defaults into them.
    for name, weight in model.named_parameters():
        if name.endswith(bias):
            weight[places] += 300
    model.save_pretrained(tmp_path)
    summary = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=128, cache=cache, precision="fp16")
    assert "Traced from transformers'" in str(summary)
    assert agreement(model, summary.package) > 45
    assert mil_lower.verify(tmp_path, summary.package).passed


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "bamba"])
def test_a_hybrid_stays_in_one_segment(model_type, tmp_path):
    plans = plan_program(read_package(converted(tmp_path, model_type)[1].package).program)
    assert {(plan.fewest_segments, plan.eligible_share) for plan in plans} == {(1, 1)}


@pytest.mark.parametrize(
    ("model_type", "options", "passed"),
    [
        ("lfm2", {}, ["recurrent_state"]),
        ("lfm2", {"cache": "io"}, ["key_cache", "recurrent_state", "value_cache"]),
        ("qwen3_5_text", {"part_size": "150kB", "precision": "fp16"}, ["recurrent_state_2"]),
        ("mamba2", {"precision": "fp32"}, ["recurrent_state"]),
    ],
)
def test_recurrent_state_is_passed_in_and_out(model_type, options, passed, tmp_path):
    model, summary = converted(tmp_path, model_type, **options)
    inputs = sorted(feature.name for feature in summary.inputs if feature.function == "decode")
    assert set(inputs) >= {"input_ids", "position", *passed}
    assert all(state.name.startswith("key_value_cache") for state in summary.states)
    assert agreement(model, summary.package) > 35
    assert mil_lower.verify(tmp_path, summary.package, kit=tmp_path / "kit").passed
    with pytest.MonkeyPatch.context() as patch:
        stand_in.install(patch)
        arguments = script.parse_arguments([str(tmp_path / "kit"), "--runs", "1"])
        assert script.check_unit(arguments, "CPU_AND_GPU", tmp_path)["status"] == "passed"


def test_a_delta_rule_with_small_values_survives_the_neural_engine(tmp_path):
    """Its output's median is 3e-5, as in the model of rule N30. Unscaled, it reaches 36 dB."""
    model = small_model("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=32)
    model.model.layers[0].linear_attn.conv1d.weight *= 0.03
    model.model.layers[0].linear_attn.A_log -= 5
    model.save_pretrained(tmp_path)
    package = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=128).package
    assert agreement(model, package, units="CPU_AND_NE") > 43


def test_keys_keep_their_bias_where_the_softmax_has_a_sink(tmp_path):
    model = small_model("gpt_oss", num_experts_per_tok=4)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[7] += 12
    model.save_pretrained(tmp_path)
    assert agreement(model, mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=128).package) > 40


@pytest.mark.parametrize(
    ("model_type", "loader"),
    [
        ("qwen2_audio", "AutoModelForSeq2SeqLM"),
        ("t5gemma2", "AutoModelForSeq2SeqLM"),
        ("gemma3", "AutoModelForSequenceClassification"),
    ],
)
def test_a_model_with_other_senses_is_refused(model_type, loader, tmp_path):
    small_model(model_type, loader).save_pretrained(tmp_path)
    with pytest.raises(mil_lower.UnsupportedError, match=r"multimodal model.*Pass --task text-"):
        mil_lower.convert(tmp_path, tmp_path / "m.mlpackage")


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5", "mpt"])
def test_a_text_model_saved_by_itself_is_not(model_type, tmp_path):
    small_model(model_type).save_pretrained(tmp_path)
    library("mil_lower.converters.hub.caching.checkpoint").Checkpoint(Files(tmp_path), Request())


def test_mistral_with_mixed_layer_types(tmp_path):
    small_model("ministral", **MIXED).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    summary = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=128)
    assert (
        agreement(library().AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False), summary.package) > 35
    )


def test_short_functions_and_a_passed_cache(tmp_path):
    settings = {"max_position_embeddings": 512}
    model, summary = converted(tmp_path, "gpt_neox", settings, context=300, cache="io")
    assert agreement(model, summary.package, prompt=253) > 35  # It decodes across the end of decode_256.
    plans = plan_program(read_package(summary.package).program)
    assert {plan.function for plan in plans} == {"prefill", "decode", "fill", "fill_256", "decode_256"}
    assert mil_lower.verify(tmp_path, summary.package).passed


def test_padding_stays_out_of_a_convolutions_state_and_position_0_clears_it(tmp_path):
    model, summary = converted(tmp_path, "lfm2")
    ids, loaded = [5, 9, 120, 33, 7, 64], mil_lower.load(summary.package, runtime="simulator")
    want = model(library("torch").tensor([ids])).logits[0].numpy()
    for _ in range(2):
        first = loaded.predict({"input_ids": [ids[:2] + [-1] * 62], "position": [0]}, function="prefill")["logits"]
        second = loaded.predict({"input_ids": [ids[2:5] + [-1] * 61], "position": [2]}, function="prefill")["logits"]
        last = loaded.predict({"input_ids": [ids[5:]], "position": [5]}, function="decode")["logits"]
        assert snr_db(np.concatenate([first[0, :2], second[0, :3], last[0]]), want) > 35


@pytest.mark.parametrize(
    ("model_type", "settings", "options", "named"),
    [
        ("openai-gpt", {}, {}, "cannot be converted with a cache"),
        ("gpt2", {}, {"context": 257}, "--context 256 or less"),
        ("gpt2", {"quantization_config": {"quant_method": "gptq"}}, {}, r"\(gptq\), so the checkpoint is quantized"),
        ("gpt2", {"model_type": "gpt9"}, {}, "has no model_type 'gpt9'"),
        ("gpt2", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, {}, "code of its own"),
        ("gpt2", {"n_layer": 3}, {}, "lacks the tensor 'transformer.h.2"),
    ],
)
def test_a_refusal_names_its_cause(model_type, settings, options, named, tmp_path):
    small_model(model_type).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(mil_lower.Error, match=named):
        mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", **options)
    assert not (tmp_path / "m.mlpackage").exists()


def test_a_wrong_package_from_the_other_route_gets_a_verdict(tmp_path):
    _, summary = converted(tmp_path, "llama", {"hidden_act": "gelu"}, context=16, precision="fp16")
    edit(tmp_path / "config.json", hidden_act="silu")
    assert not mil_lower.verify(tmp_path, summary.package).passed
