"""Adapters over a Llama, written by hand in peft's format, against a NumPy model with the merged weights."""

import itertools
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mil_lower
from mil_lower.compression.calibration import calibrate
from mil_lower.compression.running.sessions import Arguments
from mil_lower.compression.selection import find_layers, named_weights
from mil_lower.conversion.members import read_members
from mil_lower.conversion.options import Options
from mil_lower.converters.checkpoint.tensors import Entry
from mil_lower.converters.reading import read_source
from mil_lower.converters.source import Request
from mil_lower.memories.centring import centre_keys
from mil_lower.package.reading import read_package
from mil_lower.placement.plan import plan_program
from tests.converters.checkpoint import tiny
from tests.converters.checkpoint.tiny import adapter
from tests.mil_lower.generation.vocabularies import write_tokenizer
from tests.support import snr_db

pytestmark = pytest.mark.usefixtures("without_transformers")

IDS = tiny.IDS[:8]
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


def assert_computes(model, weights):
    graph = read_source(model, Request(context=8)).functions["prefill"]
    got = graph.evaluate({"input_ids": [IDS], "position": [0]})["logits"][0]
    assert snr_db(got, tiny.reference(weights, IDS)) > 80


def weight_bytes(package):
    return (read_package(package).weights_dir / "weight.bin").stat().st_size


@pytest.fixture
def base(tmp_path):
    return tiny.write(tmp_path / "base")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Repositories are folders under the one that this returns, each with a folder for each revision."""

    def snapshot_download(hub_id, revision, allow_patterns, tqdm_class):
        cached = tmp_path / "cache" / hub_id / (revision or "main")
        cached.mkdir(parents=True, exist_ok=True)
        for path in (tmp_path / "hub" / hub_id / cached.name).iterdir():
            if any(map(path.match, allow_patterns)) and not (cached / path.name).exists():
                shutil.copy(path, cached)
        return cached

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names, revision: None)
    return tmp_path / "hub"


def test_one_adapter_is_merged_and_so_costs_nothing(tmp_path, base):
    merged = adapter(tmp_path / "tuned", base, dtype=ml_dtypes.bfloat16)
    tuned, plain = (
        mil_lower.convert(tmp_path / name, tmp_path / f"{name}.mlpackage", context=8, precision="fp32")
        for name in ("tuned", "base")
    )
    assert tuned.op_types == plain.op_types and weight_bytes(tuned.package) == weight_bytes(plain.package)
    got = tiny.package_logits(mil_lower.load(tuned.package, runtime="simulator"), IDS, [5], 8)
    assert snr_db(got, tiny.reference(merged, IDS)) > 50 > snr_db(got, tiny.reference(tiny.weights(), IDS))
    assert str(tmp_path).encode() not in read_package(tuned.package).spec.SerializeToString()


def test_reading_an_adapter_loads_no_large_tensor(tmp_path, base, monkeypatch):
    adapter(tmp_path / "tuned", base, rank=80, extra={"model.embed_tokens.weight": np.ones((72, 32), np.float32)})
    loaded, load = [], Entry.load
    monkeypatch.setattr(Entry, "load", lambda entry: loaded.append(entry.shape) or load(entry))
    read_source(tmp_path / "tuned", Request(context=8, shares_base=True))
    assert loaded and max(map(np.prod, loaded)) <= 1024


@pytest.mark.parametrize("weights", [None, "int8"])
def test_adapters_share_their_base_and_their_branches_stay_on_the_neural_engine(tmp_path, weights):
    rng, wide = np.random.default_rng(2), tiny.weights()
    for name in (name for name in wide if "mlp" in name):
        wide[name] = rng.normal(0, 0.05, (32, 1024) if "down" in name else (1024, 32)).astype(np.float32)
    base = tiny.write(tmp_path / "base", wide, intermediate_size=1024)
    merged = {name: adapter(tmp_path / name, base, wide, seed) for seed, name in enumerate(["one", "two"])}
    options = {"context": 8, "precision": "fp16", "weights": weights}
    package = mil_lower.convert(
        {name: tmp_path / name for name in ("base", *merged)}, tmp_path / "m.mlpackage", **options
    ).package
    assert weight_bytes(package) < 1.05 * weight_bytes(
        mil_lower.convert(base, tmp_path / "b.mlpackage", **options).package
    )
    for name, own in (merged | {"base": wide}).items():
        got = tiny.package_logits(mil_lower.load(package, runtime="simulator", function=name), IDS, [5], 8)
        assert snr_db(got, tiny.reference(own, IDS)) > (20 if weights else 38)
    plans = {plan.function: plan for plan in plan_program(read_package(package).program)}
    for function in ("prefill", "decode"):
        tuned, plain = plans[f"two_{function}"], plans[f"base_{function}"]
        branches = [placed for placed in tuned.ops if "lora" in placed.op.source]
        assert len(branches) >= 12 and not any(placed.obstacle for placed in branches)
        assert len(tuned.breaks) == len(plain.breaks)


def test_parts_hold_a_shared_weight_once_wherever_each_model_read_it(tmp_path, base):
    head = {"extra": {"lm_head.weight": -tiny.weights()["model.embed_tokens.weight"]}, "modules_to_save": ["lm_head"]}
    merged = adapter(tmp_path / "tuned", tiny.write(tmp_path / "copy"), **head)
    options = {"context": 8, "precision": "fp16", "part_size": "20kB"}
    both = mil_lower.convert(
        {"base": base, "tuned": tmp_path / "tuned"}, tmp_path / "both.mlpackage", **options
    ).package
    alone = mil_lower.convert(base, tmp_path / "alone.mlpackage", **options).package
    ours, plain = ([file.stat().st_size for file in Path(path).rglob("weight.bin")] for path in (both, alone))
    own = 2 * (70 * 32 + 2 * 4 * (3 * 32 + 64))  # The head and the factors, in fp16.
    assert len(ours) == len(plain) == 4 and sum(ours) < sum(plain) + 1.3 * own
    got = tiny.package_logits(mil_lower.load(both, runtime="simulator", function="tuned"), IDS, [5], 8)
    assert snr_db(got, -tiny.reference(merged, IDS)) > 38


def test_a_base_is_found_from_the_working_directory_or_beside_the_adapter(tmp_path, monkeypatch):
    tiny.write(tmp_path / "base", {name.removeprefix("model."): array for name, array in tiny.weights().items()})
    beside, apart = adapter(tmp_path / "tuned", "./base"), adapter(tmp_path / "runs/7/tuned", "./base", seed=1)
    assert_computes(tmp_path / "tuned/adapter_config.json", beside)
    with pytest.raises(mil_lower.InvalidError, match="not a folder on this machine: set 'base_model_name_or_path'"):
        read_source(tmp_path / "runs/7/tuned", Request())
    monkeypatch.chdir(tmp_path)
    assert_computes("runs/7/tuned", apart)


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        ({"base_model_name_or_path": "maker/base", "revision": "v2"}, "maker/base/v2"),
        ({"base_model_name_or_path": "base"}, "base/main"),
        ({"base_model_name_or_path": f"/gone/models--maker--base/snapshots/{'a' * 40}"}, f"maker/base/{'a' * 40}"),
    ],
)
def test_an_adapter_and_its_base_come_from_the_hub(hub, settings, place):
    (hub / place).mkdir(parents=True)
    write_tokenizer(tiny.write(hub / place))
    assert_computes("someone/tuned", adapter(hub / "someone/tuned/main", "", **settings))
    assert "tokenizer.json" in read_source("someone/tuned", Request(context=8)).tokenizer_files


def test_the_adapters_own_tokenizer_template_and_settings_win(tmp_path, base):
    (write_tokenizer(base, bos_token="<user>") / "chat_template.jinja").write_text("the base's")
    (base / "generation_config.json").write_text('{"eos_token_id": 1}')
    adapter(tuned := tmp_path / "tuned", base)
    assert read_source(tuned, Request(context=8)).tokenizer_files["chat_template.jinja"] == b"the base's"
    (write_tokenizer(tuned, chat_template="its own") / "generation_config.json").write_text('{"eos_token_id": 2}')
    source = read_source(tuned, Request(context=8))
    assert source.tokenizer_files["chat_template.jinja"] == b"its own" and source.workflow.generate.end_tokens == [2]
    assert "bos_token" not in json.loads(source.tokenizer_files["tokenizer_config.json"])


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3.*merge_and_unload"),
        *(({"init_lora_weights": way}, f"{way}.*base's weights") for way in ("pissa_niter_4", "olora", "loftq")),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts"]}, "target_parameters"),
        ({"of_a_later_peft": True}, "of_a_later_peft"),
        ({"task_type": "SUMMARY"}, "one of CAUSAL_LM"),
        ({"r": 2}, "gives it the rank 2"),
        ({"lora_alpha": "8"}, "'lora_alpha' in adapter_config.json"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"extra": {f"{LAYER}.lora_magnitude_vector": zeros(32)}}, "does not call for"),
        ({"extra": {f"{LAYER}.lora_B.weight": None}}, "lacks .*q_proj.lora_B"),
        ({"extra": {f"{LAYER}.lora_B.weight": zeros(0)}}, r"\[4, 32\] and \[0\]"),
        ({"extra": {f"{LAYER}.lora_B.weight": zeros(64, 4)}}, r"\[64, 32\], but its base has \[32, 32\]"),
        ({"extra": {f"{LAYER}.lora_B.weight": np.zeros((32, 4), np.int8)}}, "is I8"),
        ({"extra": {f"{LAYER}.lora_E": zeros(4)}}, "lora_E' has no place"),
        ({"extra": {"h.9.lora_A.weight": zeros(4, 2), "h.9.lora_B.weight": zeros(2, 4)}}, "'h.9' has no place"),
        ({"extra": {"lm_head.weight": zeros(72, 32)}, "modules_to_save": ["lm_head"]}, "lacks their rows"),
    ],
)
def test_what_would_change_the_results_is_refused_by_name(tmp_path, base, settings, cause):
    adapter(tmp_path / "tuned", base, **settings)
    with pytest.raises(mil_lower.Error, match=cause):
        read_source(tmp_path / "tuned", Request(context=8))


def test_folders_that_cannot_be_used_say_what_to_do(tmp_path, base):
    def refused(cause):
        with pytest.raises(mil_lower.Error, match=cause):
            read_source(tuned, Request(context=8))

    adapter(tuned := tmp_path / "tuned", base)
    tiny.write(base, quantization_config={"quant_method": "bitsandbytes"})
    refused("its base .*bitsandbytes.*set 'base_model_name_or_path'.*the model that it was made from")
    tiny.write(base)
    tiny.write(tuned)
    refused("may be merged into it already")
    (tuned / "adapter_model.safetensors").rename(tuned / "adapter_model.bin")
    refused("never loaded.*safe_serialization=True")


@pytest.mark.parametrize("is_dora", [False, True])
def test_keys_with_a_large_bias_are_centred_beside_a_branch_too(tmp_path, is_dora):
    rng, sizes = np.random.default_rng(3), {"q": 32, "k": 16, "v": 16}
    biases, magnitudes = {}, {}
    for layer, (name, size) in itertools.product(range(2), sizes.items()):
        stem = f"model.layers.{layer}.self_attn.{name}_proj"
        biases[f"{stem}.bias"] = np.resize(np.float32([0, 0, 0, 300 * (name == "k")]), size)
        magnitudes[f"{stem}.lora_magnitude_vector"] = rng.uniform(1, 2, size).astype(np.float32)
    qwen = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e8}
    base = tiny.write(tmp_path / "base", tiny.weights() | biases, **qwen)
    adapter(tmp_path / "tuned", base, extra=magnitudes if is_dora else {}, use_dora=is_dora)
    source = read_source(tmp_path / "tuned", Request(context=8, shares_base=True))
    state = {}
    centre_keys(source.functions, source.workflow)["prefill"].evaluate({"input_ids": [IDS], "position": [0]}, state)
    assert max(np.abs(held).max() for held in state.values()) < 20


def test_shared_layers_are_calibrated_in_one_model_if_their_moments_would_fill_the_memory(tmp_path, base, monkeypatch):
    adapter(tmp_path / "tuned", base, rank=64)
    monkeypatch.setattr("mil_lower.compression.calibration._MOST_MOMENTS", 32**2)
    monkeypatch.setattr("mil_lower.compression.selection.LEAST_SIZE", 1025)
    members = read_members({"base": base, "tuned": tmp_path / "tuned"}, Options.of(context=8), None, None)
    graphs = {name: graph for member in members for name, graph in member.graphs.items() if "prefill" in name}
    spared = named_weights(members[1].source.functions.values(), members[1].source.presets.uncompressed)
    layers = [layer for layer in find_layers(graphs.values(), spared) if layer.name.endswith("up_proj")]
    calls = {name: [Arguments(g.arguments({"input_ids": [IDS], "position": [0]}, {}))] for name, g in graphs.items()}
    coded = []
    calibrate(graphs, calls | {"tuned_prefill": [Arguments({})]}, layers, lambda layer, moments: coded.append(moments))
    assert len(coded) == 2 and all(coded) and len(spared) == 8
