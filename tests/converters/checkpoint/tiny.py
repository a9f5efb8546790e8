"""Small random checkpoints, and a Llama in float64 NumPy with no cache to compare them with."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 70,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
}
UNREAD = {  # Keys of other models and of training code, which transformers' Llama and Qwen2 ignore.
    "unheard_of": 2,
    "rope_interleaved": True,
    "final_logit_softcapping": 0.5,
    "sliding_window": 8,
    "transformers.js_config": {"a": 1},
    "rope_scaling": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 3], "attn_factor": 0.5},
}
_LAYER = {
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (48, 32),
    "mlp.up_proj": (48, 32),
    "mlp.down_proj": (32, 48),
}
IDS = np.random.default_rng(1).integers(70, size=256).tolist()


def weights():
    rng = np.random.default_rng(0)
    shapes = {"embed_tokens": (70, 32), "norm": (32,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in _LAYER.items()}
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write(folder, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    save_file(weights() if tensors is None else tensors, folder / "model.safetensors")
    return folder


def adapter(folder, base, tensors_of_base=None, seed=0, rank=4, dtype=np.float32, extra=(), **settings):
    """Saves a LoRA adapter in peft's format, for the attention's projections, and returns the merged weights."""
    rng, merged, tensors = np.random.default_rng(seed), dict(tensors_of_base or weights()), {}
    for name, weight in merged.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            a, b = (rng.normal(0, 0.1, shape).astype(dtype) for shape in ((rank, weight.shape[1]), (len(weight), rank)))
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            merged[name] = weight + 8 / rank * b.astype(float) @ a.astype(float)
    folder.mkdir(parents=True)
    tensors = {name: array for name, array in (tensors | dict(extra)).items() if array is not None}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 8, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return merged


def reference(tensors, ids, window=None):
    """The logits after each of `ids`."""
    w = {name.removeprefix("model.").removesuffix(".weight"): t.astype(np.float64) for name, t in tensors.items()}
    turns = np.exp(1j * np.arange(len(ids))[:, None, None] / 500 ** (np.arange(4) / 4))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    x = w["embed_tokens"][ids]
    for layer in ("layers.0", "layers.1"):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((y @ w[f"{layer}.self_attn.{p}_proj"].T).reshape(len(ids), -1, 8) for p in "qkv")
        q, k = ((z[..., :4] + 1j * z[..., 4:]) * turns for z in (q, k))
        scores = np.einsum("qhd,khd->hqk", q, k.repeat(2, 1).conj()).real / np.sqrt(8)
        odds = np.triu(np.tril(np.exp(scores)), 1 - (window or len(ids)))
        y = np.einsum("hqk,khd->qhd", odds / odds.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + y.reshape(len(ids), -1) @ w[f"{layer}.self_attn.o_proj"].T
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (y @ w[f"{layer}.mlp.{p}_proj"].T for p in ("gate", "up"))
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "norm") @ w["embed_tokens"].T


def package_logits(model, ids, runs, chunk=64):
    """Feed `ids` in runs of these lengths, by prefill, and the rest by decode."""
    state, rows = model.make_state(), []
    for count in [*runs, *[None] * (len(ids) - sum(runs))]:
        part = ids[len(rows) : len(rows) + (count or 1)]
        inputs = {"input_ids": [part + [0] * (chunk - count if count else 0)], "position": [len(rows)]}
        rows.extend(model.predict(inputs, state, function="prefill" if count else "decode")["logits"][0, : len(part)])
    return np.array(rows)
