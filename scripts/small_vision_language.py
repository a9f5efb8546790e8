"""Small random models that write about pictures, of transformers' types, and how closely a package follows one."""

from __future__ import annotations

import copy
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import mil_lower
from mil_lower.workflow.picture import Picture
from scripts.small_decoders import decibels, small_settings
from scripts.small_pictures import photo
from scripts.vision_language_settings import SETTINGS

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
_COUNTS = ("image_seq_len", "image_seq_length", "num_image_tokens")  # Processors' names for the tokens of a tile.


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    both = {name for name in old.keys() & new.keys() if isinstance(old[name], dict) and isinstance(new[name], dict)}
    return {**old, **new} | {name: _merged(old[name], new[name]) for name in both}


def _config(default: Any, path: str, more: Mapping[str, Any]) -> Any:
    given = default.to_dict()
    found = small_settings(default, parts=False)
    found |= {name: size for size, text in _SIZES for name in text.split() if name in given}
    found = {
        name: x
        for name, x in found.items()
        if type(x) is not int or not isinstance(given.get(default.attribute_map.get(name, name)), list | tuple)
    }
    found |= {
        name: given[name]
        for name in ("patch_size", "architecture", "model_args", "do_pooling", "add_cross_attention")
        if name in given
    }
    if given.get("layer_types"):
        found["num_hidden_layers"] = len(found["layer_types"])
    if "vision" in path.partition("/")[2] or path.endswith("/encoder"):
        found = {name: size for name, size in found.items() if name not in ("is_decoder", "window_size")}
        found |= {"num_key_value_heads": 4} if "num_key_value_heads" in given else {}
        found |= {"window_size": 4 * given["patch_size"]} if (given.get("window_size") or 0) > 32 else {}
    if (
        given.get("image_size")
        and "patch_stride" not in given
        and isinstance(patch := np.ravel(given.get("patch_size"))[0], np.integer)
    ):
        found["image_size"] = 4 * int(patch) if isinstance(given["image_size"], int) else [4 * int(patch)] * 2
    if isinstance(rope := given.get("rope_parameters"), dict) and "rope_type" in rope and "text" in path:
        found["rope_parameters"] = (
            rope | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0} if _has_mrope(default) else rope
        )
    found |= more
    for name, kind in default.sub_configs.items():
        part = getattr(default, name) or (kind() if name == "vision_config" and name in more else None)
        if part is not None and more.get(name, {}) is not None:
            found[name] = _config(part, f"{path}/{name}", more.get(name, {}))
    return type(default)(**found)


def _has_mrope(config: Any) -> bool:
    source = Path(inspect.getfile(type(config)).replace("configuration_", "modeling_"))
    return "mrope_section" in source.read_text()


def _tokenizer(kind: Any, settings: Mapping[str, Any]) -> Any:
    """One token for each byte, and those that the processor's code names."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    source = inspect.getsource(sys.modules[kind.__module__])
    roles = settings.get("roles", sorted(set(re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source))))
    named = {role: f"<{role}>" for role in roles if role[:3] not in ("pad", "bos", "eos", "unk", "add")}
    spelled = re.findall(r"[\"'](</?[\w|/.-]+>|\[IMG\w*\])[\"']", source)
    words = ["<pad>", "<s>", "<unk>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    raw = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    raw.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    raw.add_special_tokens([*words[:4], "<image>", *dict.fromkeys(spelled), *settings.get("words", ())])
    usual = dict(zip(("pad_token", "bos_token", "unk_token", "eos_token"), words, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, extra_special_tokens=named, model_input_names=["input_ids", "attention_mask"], **usual
    )


def _image_processor(model_type: str, vision: Any, settings: Mapping[str, Any]) -> Any:
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    kinds = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or {"torchvision": "Qwen2VLImageProcessor"}
    name = settings.get("pictures_class") or kinds.get("torchvision") or kinds["pil"]
    kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    default = {key: value for key, value in kind().to_dict().items() if value is not None}
    side, patch = (int(np.ravel(getattr(vision, key, None) or 0)[0]) for key in ("image_size", "patch_size"))
    side = settings.get("side", side)
    found: dict[str, Any] = {
        key: dict.fromkeys(default[key], side) for key in ("size", "crop_size") if side and key in default
    }
    if "merge_size" in default:  # Its sizes are areas.
        merge = getattr(vision, "spatial_merge_size", 1)
        found = {"patch_size": patch, "merge_size": merge if merge > 1 else default["merge_size"]}
        found |= {"temporal_patch_size": n} if (n := getattr(vision, "temporal_patch_size", None)) else {}
        found["size"] = {"shortest_edge": 16 * patch**2, "longest_edge": 144 * patch**2}
    elif "max_image_size" in default and isinstance(default["max_image_size"], dict):
        found = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    found |= {"max_patches": 4} if "max_patches" in default else {}
    return kind(**found | settings.get("pictures", {}))


def save_small(folder: Path, model_type: str, loaders: Sequence[str] = (), **more: Any) -> tuple[Any, Any]:
    """The model and its processor, once transformers has run them. `more` is like an entry of `SETTINGS`."""
    import torch
    import transformers

    settings = reduce(_merged, [own for types, own in SETTINGS if model_type in types.split()] + [more], {})
    config = _config(_default(model_type, settings), model_type, settings.get("config", {}))
    processor = _processor(model_type, config, settings)
    _name_tokens(config, processor)
    for name, token in settings.get("ids", {}).items():
        setattr(config, name, processor.tokenizer.convert_tokens_to_ids(token))
    with torch.device("meta"):
        if (size := transformers.AutoModelForImageTextToText.from_config(config).num_parameters()) > 3e7:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if weight.ndim > 1 and name.endswith("weight"):
            weight.normal_(0, 0.5 if "embed" in name and weight.ndim == 2 else weight[0].numel() ** -0.5)
        else:
            weight += 0.2 * torch.randn_like(weight)
    _logits(model, processor, [photo()], [1])
    model.generation_config.update(eos_token_id=3, pad_token_id=0, bos_token_id=1)
    model.save_pretrained(folder)
    kept = [name for name in processor.get_attributes() if name == "image_processor" or name.endswith("tokenizer")]
    with mock.patch.object(type(processor), "get_attributes", lambda *_: kept):
        processor.save_pretrained(folder)
    return model, processor


def _default(model_type: str, settings: Mapping[str, Any]) -> Any:
    import transformers

    if model_type == "vision-encoder-decoder":
        halves = map(transformers.AutoConfig.for_model, settings.get("halves", ("vit", "trocr")))
        return transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*halves)
    return transformers.AutoConfig.for_model(model_type)


def _processor(model_type: str, config: Any, settings: Mapping[str, Any]) -> Any:
    """Its image processor stands in for that of video, and it has none for sound."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    kind = getattr(transformers, settings.get("processor_class") or PROCESSOR_MAPPING_NAMES[model_type])
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    images, tokenizer = _image_processor(model_type, vision, settings), _tokenizer(kind, settings)
    vars(video := copy.copy(images)).update(num_frames=None, fps=None, font="")
    known = {"image_processor": images, "video_processor": video}
    parts = {name: tokenizer if "tokenizer" in name else known.get(name) for name in kind.get_attributes()}
    wanted = {
        "patch_size": getattr(vision, "patch_size", None),
        "img_size": getattr(vision, "image_size", None),
        "spatial_merge_size": 2,
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        "num_additional_image_tokens": int("clip" in vision.model_type),
        **dict.fromkeys(_COUNTS, settings.get("tokens", 16)),
    }
    takes = inspect.signature(kind.__init__).parameters
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        processor = kind(**parts, **{n: x for n, x in wanted.items() if n in takes} | settings.get("processor", {}))
    marker = "".join(
        str(getattr(processor, name, None) or "") for name in settings.get("marker", "image_token").split()
    )
    processor.chat_template = TEMPLATE.replace("MARKER", marker) if marker else None
    return processor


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
    """In dB, of the logits with which `pipeline` writes about the pictures, beside transformers' for its tokens.

    A model without a chat template gets only the first picture.
    """
    pipe, got, ids = mil_lower.pipeline(package, runtime="simulator"), list[Any](), list[int]()
    scores, limits = pipe.interpreter.scores, {"max_new_tokens": tokens, "min_new_tokens": tokens}

    def noting(read: Any) -> Any:
        ids[:] = read
        got.append(scores(read))
        return got[-1]

    with mock.patch.object(pipe.interpreter, "scores", noting):
        if pipe.workflow.calls:
            pipe(pictures[0], **limits)
        else:
            pipe(*([_chat(pictures)] if processor.chat_template else [pictures[0], _question(processor)]), **limits)
    written = ids if pipe.workflow.calls else ids[len(ids) - tokens + 1 :]
    return decibels(np.stack(got), _logits(model, processor, pictures, written)[-tokens:])


def widest_agreement(saved: tuple[Any, Any], package: Path, least: float = 30) -> tuple[float, str]:
    """The figure for the hardest case that reaches `least`, and what limits that case."""
    photos = [photo(), photo(90, 200, mirrored=True)]
    figure = -np.inf
    with suppress(mil_lower.InvalidError):  # Two pictures may not fit the context.
        if (figure := agreement(*saved, package, photos)) >= least:
            return figure, ""
        if (alone := min(agreement(*saved, package, [one]) for one in photos)) >= least:
            return alone, "on one picture"
    interpreter = mil_lower.pipeline(package, runtime="simulator").interpreter
    (framing,), sight = interpreter.workflow.media(Picture).values(), interpreter.workflow.sight
    if sight and sight.tiling:
        sized = sight.tiling.resized(photos[1], sight.tiling.grid(photos[1].size), framing.filter)
    else:
        sized = framing.frame(photos[1], framing.input_size(photos[1].size, interpreter.input_type("pixel_values")))
    return max((figure, ""), (agreement(*saved, package, [sized]), "at the package's size"))


def _logits(model: Any, processor: Any, pictures: list[Image.Image], written: list[int]) -> Any:
    """transformers' own, for a question about the pictures and the tokens that follow it."""
    import torch

    ids = torch.tensor([written])
    if processor.chat_template:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        given = dict(processor.apply_chat_template(_chat(pictures), **options))
    elif model.main_input_name == "pixel_values" and not hasattr(processor, "image_token"):
        given = {**processor.image_processor(pictures[0], return_tensors="pt"), "input_ids": ids[:, :0]}
    else:
        given = dict(processor(images=pictures[0], text=_question(processor), return_tensors="pt"))
    is_prefix, shape = given.pop("labels", None) is not None, given.get("input_ids", ids).shape
    if model.config.is_encoder_decoder:
        given = {name: x for name, x in given.items() if x.numel()} | {"decoder_input_ids": ids}
    for name, value in given.items():
        if torch.is_tensor(value) and value.is_floating_point():
            given[name] = value.float()
        elif getattr(value, "shape", ())[:2] == shape and not model.config.is_encoder_decoder:
            more = ids if name == "input_ids" else value[:, -1:].repeat_interleave(len(written), 1)
            given[name] = torch.cat([value, more + (is_prefix and name == "token_type_ids")], 1)
    return model(**given, use_cache=False).logits[0].numpy()


def _question(processor: Any) -> str | None:
    """For a model without a chat template. GOT-OCR2's processor writes its own."""
    return None if hasattr(processor, "system_query") else "What is this?"


def _chat(pictures: list[Image.Image]) -> list[dict[str, Any]]:
    return [message for picture in pictures for message in _turn(picture)][:-1]


def _turn(picture: Image.Image) -> list[dict[str, Any]]:
    question = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
    ]
