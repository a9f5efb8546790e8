"""config.json, as transformers reads it. What would change the maths and is not built here is unsupported.

Such a checkpoint is traced through transformers. A key that transformers never reads is ignored here too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mil_lower.converters.checkpoint.rotary import Rotary, read_rotary
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.graph.errors import UnsupportedError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# What transformers assumes of a setting that the file leaves out. A null means something else, such as no window.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

# transformers reads these for a model of any type, and they change its layers or where its weights come from.
_GENERAL = ("per_layer_config", "kv_sharing_modes", "fusion_config", "transformers_weights")


@dataclass(frozen=True)
class Config:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # For each layer, how many keys a token sees, if not all before it.
    epsilon: float
    rotary: Rotary
    biased: frozenset[str]  # The projections that have a bias.
    qk_norm: bool
    tied: bool


def read_config(values: Mapping[str, Any]) -> Config:
    model_type = _model_type(values)
    config = Settings({**_DEFAULTS[model_type], **values}, "config.json")
    config.expect("model_type", model_type)
    config.expect("architectures", [ARCHITECTURES[model_type]], [])
    config.expect("hidden_act", "silu", "swish")
    config.expect("is_causal", True)
    for name in _GENERAL:
        if config.get(name):
            raise config.unsupported(name, "only transformers' own code applies it")
    if "AutoModelForCausalLM" in str(config.get("auto_map")):
        raise config.unsupported("auto_map", "the model is defined by code of its own, which is never run")

    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_dim = config.count("num_key_value_heads", heads), config.count("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    if head_dim % 2:
        raise config.invalid("head_dim", f"even, not {head_dim}")
    return Config(
        model_type,
        config.count("vocab_size"),
        hidden_size,
        config.count("intermediate_size"),
        heads,
        kv_heads,
        head_dim,
        _windows(config, model_type),
        config.number("rms_norm_eps", 1e-6),
        read_rotary(config, head_dim, config.count("max_position_embeddings")),
        _biased(config, model_type),
        qk_norm=model_type == "qwen3",
        tied=config.flag("tie_word_embeddings"),
    )


def _model_type(values: Mapping[str, Any]) -> str:
    given, classes = values.get("model_type"), values.get("architectures")
    for model_type, name in ARCHITECTURES.items():
        if given == model_type or (given is None and classes == [name]):
            return model_type
    raise UnsupportedError(f"model_type {given!r} is none of {', '.join(ARCHITECTURES)}")


def _biased(config: Settings, model_type: str) -> frozenset[str]:
    if model_type == "qwen2":
        return frozenset(["q_proj", "k_proj", "v_proj"])  # Whatever attention_bias says.
    attention = model_type != "mistral" and config.flag("attention_bias")
    mlp = model_type == "llama" and config.flag("mlp_bias")
    return frozenset(["q_proj", "k_proj", "v_proj", "o_proj"] * attention + ["gate_proj", "up_proj", "down_proj"] * mlp)


def _windows(config: Settings, model_type: str) -> tuple[int | None, ...]:
    layers, is_qwen = config.count("num_hidden_layers"), model_type.startswith("qwen")
    window = None
    if model_type != "llama" and config.get("sliding_window") is not None:
        window = config.count("sliding_window") if not is_qwen or config.flag("use_sliding_window") else None
    first = config.count("max_window_layers", least=0) if is_qwen and window else 0
    implied = ["sliding_attention" if window and index >= first else "full_attention" for index in range(layers)]
    if not is_qwen:
        config.expect("layer_types", implied)
    kinds = config.get("layer_types", implied)
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise config.invalid("layer_types", f"a list of {layers} entries")
    if odd := [kind for kind in kinds if kind != "full_attention" and not (window and kind == "sliding_attention")]:
        advice = f"'{odd[0]}' is neither full_attention nor, with a window in use, sliding_attention"
        raise config.unsupported("layer_types", advice)
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
