"""Small random models that write about pictures, of transformers' types, and how closely a package follows one."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import mil_lower
from mil_lower.samples import recordings
from scripts.small_decoders import small_settings

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for c in m.content %}{% if c.type == 'image' %}MARKER"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_VOCABULARY, _WIDTH = 400, 64
_SIZES: list[tuple[Any, str]] = [
    (_VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (4096, "max_position_embeddings"),
    (_WIDTH, "out_hidden_size text_hidden_size projection_dim embed_dim projector_hidden_size encoder_hidden_size"),
    (_WIDTH, "alignment_intermediate_size projection_intermediate_size projection_hidden_size projection_hidden_dim"),
    (_WIDTH, "adapter_in_dim adapter_out_dim mlp_dim vision_hidden_size decoder_hidden_size"),
    (48, "sliding_window"),
    ([1], "fullatt_block_indexes global_attn_indexes"),
    ([0, 1], "deepstack_visual_indexes"),
    (2, "num_hidden_layers"),
]
_PROCESSORS = {  # Where transformers names none.
    **dict.fromkeys(("glm_ocr", "glmga"), "Glm46VProcessor"),
    "cosmos3_omni": "Qwen3VLProcessor",
    "fast_vlm": "LlavaProcessor",
    "vision-encoder-decoder": "TrOCRProcessor",
    "qwen2_5_omni_thinker": "Qwen2_5OmniProcessor",
    "qwen3_omni_moe_thinker": "Qwen3OmniMoeProcessor",
}
_PICTURES = {  # Likewise, or where the published checkpoints have another.
    **dict.fromkeys(("llava", "fast_vlm"), "CLIPImageProcessor"),
    "glm4v_moe": "Glm4vImageProcessor",
    "glm_ocr": "Glm46VImageProcessor",
    "vision-encoder-decoder": "ViTImageProcessor",
}
_MORE: dict[str, dict[str, Any]] = {  # Where the sizes above do not fit together. A slash names a part of the config.
    "gemma3": {"mm_tokens_per_image": 4},
    "vipllava": {"vision_feature_layer": [-2, -1]},
}


def photo(width: int = 160, height: int = 120, mirrored: bool = False) -> Image.Image:
    return Image.fromarray(recordings.photo(height, width, 3)[:, :: -1 if mirrored else 1])


def _config(default: Any, path: str, more: Mapping[str, Mapping[str, Any]]) -> Any:
    given = default.to_dict()
    found = small_settings(default, parts=False)
    found |= {name: size for size, text in _SIZES for name in text.split() if name in given}
    if given.get("layer_types"):
        found["num_hidden_layers"] = len(found["layer_types"])
    if "vision" in path.partition("/")[2] or path.endswith("/encoder"):
        found = {name: size for name, size in found.items() if name not in ("is_decoder", "window_size")}
        found |= {"num_key_value_heads": 4} if "num_key_value_heads" in given else {}
        found |= {"window_size": 4 * given["patch_size"]} if given.get("window_size", 0) > 32 else {}
    if given.get("image_size") and isinstance(patch := np.ravel(given.get("patch_size"))[0], np.integer):
        found["image_size"] = 4 * int(patch) if isinstance(given["image_size"], int) else [4 * int(patch)] * 2
    if isinstance(rope := given.get("rope_parameters"), dict) and "rope_type" in rope and "text" in path:
        found["rope_parameters"] = (
            rope | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0} if _has_mrope(default) else rope
        )
    for name in default.sub_configs:
        if (part := getattr(default, name)) is not None:
            found[name] = _config(part, f"{path}/{name}", more)
    return type(default)(**found | _MORE.get(path, {}) | dict(more.get(path, {})))


def _has_mrope(config: Any) -> bool:
    source = Path(inspect.getfile(type(config)).replace("configuration_", "modeling_"))
    return "mrope_section" in source.read_text()


def _tokenizer(kind: Any) -> Any:
    """One token for each byte, and those that the processor's code names."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    source = inspect.getsource(sys.modules[kind.__module__])
    roles = sorted(set(re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source)))
    named = {role: f"<{role}>" for role in roles if role[:3] not in ("pad", "bos", "eos", "unk", "con", "add")}
    spelled = re.findall(r"[\"'](</?[\w|/.-]+>|\[IMG\w*\])[\"']", source)
    words = ["<pad>", "<s>", "<unk>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    raw = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    raw.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    raw.add_special_tokens([*words[:4], "<image>", *dict.fromkeys(spelled)])
    usual = dict(zip(("pad_token", "bos_token", "unk_token", "eos_token"), words, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, extra_special_tokens=named, model_input_names=["input_ids", "attention_mask"], **usual
    )


def _image_processor(model_type: str, vision: Any, settings: Mapping[str, Any]) -> Any:
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    kinds = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or {"torchvision": "Qwen2VLImageProcessor"}
    name = _PICTURES.get(model_type) or kinds.get("torchvision") or kinds["pil"]
    kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    default = {key: value for key, value in kind().to_dict().items() if value is not None}
    side, patch = (int(np.ravel(getattr(vision, key, None) or 0)[0]) for key in ("image_size", "patch_size"))
    found = {key: dict.fromkeys(default[key], side) for key in ("size", "crop_size") if side and key in default}
    if "merge_size" in default:  # Its sizes are areas.
        found = {"patch_size": patch, "merge_size": getattr(vision, "spatial_merge_size", default["merge_size"])}
        found |= {"temporal_patch_size": n} if (n := getattr(vision, "temporal_patch_size", None)) else {}
        found["size"] = {"shortest_edge": 16 * patch**2, "longest_edge": 144 * patch**2}
    elif "max_image_size" in default and isinstance(default["max_image_size"], dict):
        found = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    found |= {"max_patches": 4} if "max_patches" in default else {}
    return kind(**found | dict(settings))


def save_small(
    folder: Path,
    model_type: str,
    config: Mapping[str, Mapping[str, Any]] | None = None,
    pictures: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """The model and its processor. `config` has settings by part, and `pictures` those of the image processor."""
    import torch
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    kind = getattr(transformers, _PROCESSORS.get(model_type) or PROCESSOR_MAPPING_NAMES[model_type])
    made = _config(_default(model_type), model_type, config or {})
    tokenizer, vision = _tokenizer(kind), getattr(made, "vision_config", None) or getattr(made, "encoder", made)
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer}
    parts["image_processor"] = images = _image_processor(model_type, vision, pictures or {})
    wanted = {"patch_size": getattr(vision, "patch_size", None), "spatial_merge_size": 2, "num_query_tokens": 32}
    wanted |= {"vision_feature_select_strategy": getattr(made, "vision_feature_select_strategy", None)}
    wanted |= {
        "num_additional_image_tokens": int("clip" in vision.model_type),
        "img_size": getattr(vision, "image_size", 0),
    }
    takes = inspect.signature(kind.__init__).parameters
    with mock.patch.object(kind, "check_argument_for_proper_class"):  # It has no processors of video or sound.
        processor = kind(**parts, **{name: value for name, value in wanted.items() if name in takes})
    marker = str(getattr(processor, "image_token", None) or "")
    marker = str(getattr(processor, "boi_token", marker)) if "gemma3" in model_type else marker
    processor.chat_template = TEMPLATE.replace("MARKER", marker) if marker else None
    _name_tokens(made, processor)
    with torch.device("meta"):
        if (size := transformers.AutoModelForImageTextToText.from_config(made).num_parameters()) > 3e7:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(made, dtype=torch.float32).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and name.endswith("weight"):
            weight.normal_(0, 0.5 if "embed" in name and weight.ndim == 2 else weight[0].numel() ** -0.5)
        else:
            weight += 0.2 * torch.randn_like(weight)
    for name in ("image_seq_len", "image_seq_length", "num_image_tokens"):
        with suppress(Exception):  # The processor then has a count of its own.
            if name in takes and "aya" not in model_type:
                pixels = images([[photo()]], return_tensors="pt")["pixel_values"]
                found = model.get_image_features(pixels[:, :1] if pixels.ndim == 5 else pixels[:1]).pooler_output
                with mock.patch.object(kind, "check_argument_for_proper_class"):
                    keep = {key: getattr(processor, key) for key in wanted if key in takes}
                    count = found[0].numel() // found[0].shape[-1]
                    processor = kind(**parts, **keep, **{name: count}, chat_template=processor.chat_template)
    model.generation_config.update(eos_token_id=3, pad_token_id=0, bos_token_id=1)
    model.save_pretrained(folder)
    with mock.patch.object(kind, "get_attributes", lambda *_: [name for name in parts if parts[name] is not None]):
        processor.save_pretrained(folder)
    return model, processor


def _default(model_type: str) -> Any:
    import transformers

    if model_type == "vision-encoder-decoder":
        halves = transformers.ViTConfig(), transformers.TrOCRConfig(cross_attention_hidden_size=_WIDTH)
        return transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*halves)
    return transformers.AutoConfig.for_model(model_type)


def _name_tokens(config: Any, processor: Any) -> None:
    """The config gets the processor's ids, and unused ones for the tokens that only it has."""
    tokenizer, unused = processor.tokenizer, iter(range(_VOCABULARY - 1, 0, -1))
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        for name, value in (part.to_dict() if part else {}).items():
            if re.search("_(token_id|token_index|id)$", name) and (value is None or type(value) is int):
                role = re.sub("_(id|index)$", "", name)
                ids = [getattr(owner, f"{role}_id", None) for owner in (tokenizer, processor)]
                ids += (
                    [tokenizer.convert_tokens_to_ids(str(token))] if (token := getattr(processor, role, None)) else []
                )
                setattr(part, name, next((one for one in ids if type(one) is int), value and next(unused)))
    config.decoder_start_token_id = 1 if config.is_encoder_decoder else None


def agreement(model: Any, processor: Any, package: Path, pictures: list[Image.Image], tokens: int = 5) -> float:
    """In dB, of the logits with which `pipeline` writes about the pictures, beside transformers' for its tokens."""
    import torch

    pipe, got, ids = mil_lower.pipeline(package, runtime="simulator"), list[Any](), list[int]()
    scores = pipe.interpreter.scores

    def noting(read: Any) -> Any:
        ids[:] = read
        got.append(scores(read))
        return got[-1]

    with mock.patch.object(pipe.interpreter, "scores", noting):
        if pipe.workflow.calls:
            pipe(pictures[0], max_new_tokens=tokens, min_new_tokens=tokens)
            name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
            given = {**processor.image_processor(pictures[0], return_tensors="pt"), name: torch.tensor([ids])}
        else:
            chat = [message for picture in pictures for message in _turn(picture)][:-1]
            pipe(chat, max_new_tokens=tokens, min_new_tokens=tokens)
            given = dict(
                processor.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
                )
            )
            shape, written = given["input_ids"].shape, torch.tensor([ids[len(ids) - tokens + 1 :]])
            for name, value in given.items():
                if getattr(value, "shape", ())[:2] == shape:
                    given[name] = torch.cat([value, written if name == "input_ids" else value[:, 1 - tokens :]], 1)
    want = model(**given, use_cache=False).logits[0, -tokens:].numpy()
    return float(20 * np.log10(np.linalg.norm(want) / np.linalg.norm(np.stack(got) - want)))


def _turn(picture: Image.Image) -> list[dict[str, Any]]:
    question = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
    ]
