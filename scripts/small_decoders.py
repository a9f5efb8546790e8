"""Small random language models of any of transformers' types, and how closely a package follows one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import mil_lower
from mil_lower.runtime.model import interpreter_for

VOCABULARY = 200
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len original_max_position_embeddings max_target_positions",
    128: "mamba_d_ssm attention_hidden_size",
    64: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width input_embedding_size "
    "output_embedding_size ple_embed_dim ngram_vocab_size_base",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff d_inner "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size global_head_dim mamba_d_head mamba_headdim "
    "mamba_head_dim mamba_chunk_size chunk_size",
    16: "head_dim v_head_dim swa_head_dim kv_channels kv_lora_rank q_lora_rank linear_key_head_dim qk_head_dim "
    "linear_value_head_dim linear_head_dim dim_head d_head router_hidden_size",
    12: "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size local_attention",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_d_state state_size "
    "ssm_state_size time_step_rank mamba_dt_rank laurel_rank adapter_rank hc_lowrank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "swa_num_attention_heads linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_key_value_heads swa_num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok moe_topk "
    "moe_k attn_layer_period num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth",
    1: "n_group topk_group n_groups first_k_dense_replace attn_layer_offset bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.15: "initializer_range init_std",  # So that attention is far from uniform.
}
_PATTERNS = ("layer_types", "mlp_layer_types", "layers_block_type")
_MORE: dict[str, dict[str, Any]] = {  # Where the sizes above do not fit together.
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 32},
}


def small_settings(default: Any, parts: bool = True) -> dict[str, Any]:
    """Arguments for a config like this one, but small. It has a layer of each kind."""
    given = default.to_dict()
    names = given.keys() | default.attribute_map.keys()
    found = {name: size for size, text in _SIZES.items() for name in text.split() if name in names}
    if "kv_lora_rank" in found:  # Latent attention has no groups, and derives its head sizes.
        found = {name: size for name, size in found.items() if name not in ("head_dim", "qk_head_dim")}
        found["num_key_value_heads"] = found["num_attention_heads"]
    patterns = {name: list(dict.fromkeys(given[name])) for name in _PATTERNS if given.get(name)}
    layers = max([2, *map(len, patterns.values())])
    found |= {name: layers for name in ("num_hidden_layers",) if name in found}
    found |= {name: list(itertools.islice(itertools.cycle(kinds), layers)) for name, kinds in patterns.items()}
    for name in default.sub_configs if parts else ():
        if (part := getattr(default, name)) is not None:
            found[name] = type(part)(**small_settings(part))
    found |= {name: value for name, value in {"eos_token_id": None, "is_decoder": True}.items() if name in names}
    return found | _MORE.get(default.model_type, {})


def small_model(model_type: str, loader: str = "AutoModelForCausalLM", **settings: Any) -> Any:
    import torch
    import transformers

    default = transformers.AutoConfig.for_model(model_type)
    config, make = type(default)(**small_settings(default) | settings), getattr(transformers, loader).from_config
    with torch.device("meta"):
        if (size := make(config).num_parameters()) > 2e7:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = make(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1 or not weight.any():  # Ones and zeros would hide a mistake.
            weight += 0.2 * torch.randn_like(weight)
    return model


def agreement(model: Any, package: Path, prompt: int = 75, decoded: int = 6, units: str | None = None) -> float:
    """In dB, of the logits that are decoded after a prompt, beside transformers' for the whole sequence at once."""
    import torch

    interpreter = interpreter_for(mil_lower.load(package, runtime="simulator", compute_units=units))
    ids = np.random.default_rng(1).integers(3, VOCABULARY, prompt + decoded).tolist()
    got = np.stack([interpreter.scores(ids[: at + 1]) for at in range(prompt, len(ids))])
    want = model(torch.tensor([ids]), use_cache=False).logits[0, prompt:].numpy()
    return decibels(got, want)


def decibels(got: Any, want: Any) -> float:
    return float(20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want)))


def save_small(folder: Path, model_type: str, loaders: Sequence[str]) -> Any:
    import torch

    model = small_model(model_type, loaders[0])
    model(torch.tensor([[3, 4, 5]]), use_cache=False)
    model.save_pretrained(folder)
    return model
