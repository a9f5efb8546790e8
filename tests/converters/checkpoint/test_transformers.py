"""Checkpoints that transformers saved, against its own results."""

import itertools
import json

import numpy as np
import pytest

import mil_lower
from mil_lower.runtime.model import interpreter_for
from tests.converters.checkpoint import tiny
from tests.support import snr_db

pytestmark = pytest.mark.torch

SIZES = {name: tiny.CONFIG[name] for name in tiny.CONFIG if name.endswith(("_size", "_heads", "_layers"))}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 300.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
MODELS = {
    "llama": ("llama", {"num_key_value_heads": 4}),
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}}),
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 32}),
    "mistral-window": ("mistral", {"sliding_window": 5, "head_dim": 12, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2-unused-window": ("qwen2", {"sliding_window": 3, "max_window_layers": 0}),
    "qwen2-window-yarn": ("qwen2", WINDOW | {"max_window_layers": 1, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True, "rope_parameters": YARN | {"attention_factor": 0.8}}),
    "qwen3-layer-types": ("qwen3", WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-yarn-options": (
        "qwen3",
        {
            "head_dim": 16,
            "rope_parameters": YARN | {"truncate": False, "beta_fast": 4, "mscale": 2, "mscale_all_dim": 1},
        },
    ),
}


def respell(path):
    """The config as transformers 4 wrote it."""
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
    path.write_text(json.dumps(config))


@pytest.mark.parametrize("old_spelling", [False, True], ids=["fp32", "auto-old-spelling"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_through_prefill_and_decode(name, old_spelling, tmp_path):
    import torch
    import transformers

    model_type, settings = MODELS[name]
    settings = json.loads(json.dumps(SIZES | settings))
    config = transformers.AutoConfig.for_model(model_type, max_position_embeddings=256, **settings)
    net = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    ids = tiny.IDS[:80]
    with torch.no_grad():
        for key, parameter in net.named_parameters():  # Biases and norms start as 0 and 1, which would hide mistakes.
            parameter.normal_(float("norm" in key), 0.25)
        want = net(torch.tensor([ids])).logits[0].numpy()
    net.save_pretrained(tmp_path, max_shard_size="30kB")
    if old_spelling:
        respell(tmp_path / "config.json")

    summary = mil_lower.convert(
        tmp_path, tmp_path / "m.mlpackage", context=80, precision="auto" if old_spelling else "fp32", min_snr=52
    )
    got = tiny.package_logits(mil_lower.load(summary.package, runtime="simulator"), ids, [64, 6])
    assert min(map(snr_db, got, want)) > (40 if old_spelling else 48)  # The cache is fp16 in both.


def test_large_key_biases_survive_the_fp16_cache(tmp_path):
    import torch
    import transformers

    config = transformers.Qwen2Config(**SIZES, head_dim=64, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    net = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    ids = tiny.IDS[:40]
    with torch.no_grad():
        for key, parameter in net.named_parameters():
            parameter.normal_(float("norm" in key), 0.15)
            if key.endswith(("q_proj.bias", "k_proj.bias")):  # On the two slowest pairs of each head.
                parameter.view(-1, 32)[:, -2:].normal_(0, 150 if "k_proj" in key else 30)
        want = net(torch.tensor([ids])).logits[0].numpy()
    net.save_pretrained(tmp_path)
    summary = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage")
    assert snr_db(tiny.package_logits(mil_lower.load(summary.package, runtime="simulator"), ids, [32]), want) > 42


def test_transformers_ignores_the_keys_that_we_ignore(tmp_path):
    import torch
    import transformers

    net, ids = transformers.AutoModelForCausalLM.from_pretrained(tiny.write(tmp_path, **tiny.UNREAD)), tiny.IDS[:20]
    summary = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=64)
    assert "Traced" not in str(summary)
    got = tiny.package_logits(mil_lower.load(summary.package, runtime="simulator"), ids, [16])
    assert snr_db(got, net(torch.tensor([ids]), use_cache=False).logits[0].detach().numpy()) > 40


def test_an_onnx_export_decodes_from_one_masked_position(tmp_path):
    import torch
    import transformers

    net = transformers.AutoModelForCausalLM.from_pretrained(tiny.write(tmp_path)).eval()

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, ids, mask, positions, *past):
            cache = transformers.DynamicCache()
            for layer in range(2):
                cache.update(*past[2 * layer : 2 * layer + 2], layer)
            logits = self.net(ids, attention_mask=mask, position_ids=positions, cache=cache).logits
            return logits, *[tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    axes = {"ids": {1: "new"}, "mask": {1: "total"}, "positions": {1: "new"}} | {
        f"past{i}": {2: "old"} for i in range(4)
    }
    example = [torch.ones(1, size, dtype=torch.int64) for size in (3, 8, 3)] + [
        torch.ones(1, 2, 5, 8) for _ in range(4)
    ]
    names = {"input_names": list(axes), "output_names": ["logits", *(f"present{i}" for i in range(4))]}
    torch.onnx.export(Step().eval(), tuple(example), tmp_path / "m.onnx", dynamo=False, dynamic_axes=axes, **names)
    dims = {"new": "1..8", "old": "1..64", "total": "2..72"}
    mil_lower.convert(tmp_path / "m.onnx", tmp_path / "m.mlpackage", precision="fp32", dims=dims)

    model = mil_lower.load(tmp_path / "m.mlpackage", runtime="simulator")
    past, rows = {f"past{i}": np.zeros((1, 2, 1, 8)) for i in range(4)}, []
    for start, end in itertools.pairwise([0, 5, 6, 7, 12]):
        found = model.predict(
            past | {"ids": [tiny.IDS[start:end]], "mask": [[0] + [1] * end], "positions": [range(start, end)]}
        )
        past = {name: found[name.replace("past", "present")] for name in past}
        rows.extend(found["logits"][0])
    assert snr_db(np.array(rows), tiny.reference(tiny.weights(), tiny.IDS[:12])) > 100


@pytest.mark.download
def test_smollm2_gives_transformers_tokens(tmp_path):
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    summary = mil_lower.convert(name, tmp_path / "smol.mlpackage", context=2048)
    assert summary.size < 290e6
    model = mil_lower.load(summary.package, runtime="simulator")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    net = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    story = (
        "The keeper of the lighthouse had not spoken to anyone for eleven weeks. Each evening he climbed the hundred "
        "and twelve steps, trimmed the wick, polished the lens and wrote the weather in a green book. On the first "
        "night of November, just as the fog was coming in from the west, he saw a small boat with no sail and no oars "
        "moving steadily toward the rocks, against the tide. He put down his pen and"
    )
    prompts = [tokenizer(text).input_ids for text in ("The capital of France is", "def fibonacci(n):\n", story)]
    assert len(prompts[-1]) > 64
    for ids in prompts:
        new = list(itertools.islice(interpreter_for(model).tokens(ids), 32))
        logits = net(torch.tensor([ids + new])).logits[0, len(ids) - 1 : -1].detach().numpy()
        # The story's first two candidates are 0.01 apart, and fp16 has steps of 0.016 there.
        assert (logits.max(-1) - logits[range(32), new]).max() < 2**-6


@pytest.mark.download
def test_the_first_tokens_row_does_not_send_a_decoder_to_fp32(tmp_path):
    """In fp16 this model's logits reach 32 dB after the first token, and about 53 dB after the others."""
    summary = mil_lower.convert("HuggingFaceTB/SmolLM2-360M-Instruct", tmp_path / "smol.mlpackage", context=128)
    assert (summary.precision, summary.measurement.passed) == ("fp16", True)
    assert summary.verification.reference == "transformers"
