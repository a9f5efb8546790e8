"""Small random models of a picture with a text or with taps, and how closely their packages follow transformers."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import mil_lower
from mil_lower.samples import recordings
from scripts.small_decoders import decibels
from scripts.small_pictures import photo

LABELS = ["a cup", "a red saucer", "the sea", "2 spoons", "Nothing at all!", "wood"]
PROMPTS: list[dict[str, Any]] = [
    {"points": [(75, 50)]},
    {"box": (40, 6, 112, 94)},
    {"points": [(100, 85), (20, 20.5)], "labels": [1, 0], "box": (60, 10, 150, 110)},
]
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT = _LAYERS | {"image_size": 64, "patch_size": 16}
_B0 = {"image_size": 64, "width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
_MATCHERS: dict[str, dict[str, Any]] = {
    "align": {"vision_config": _B0, "projection_dim": 32},
    "blip-2": {"qformer_config": _LAYERS | {"use_qformer_text_input": True}, "num_query_tokens": 4},
    "siglip2": {"vision_config": _LAYERS},
}
_DECODER = {"hidden_size": 32, "mlp_dim": 64, "num_attention_heads": 2, "iou_head_hidden_dim": 32}
_SAM = {"hidden_size": 32, "output_channels": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 128}
_SAM |= {"window_size": 3, "num_pos_feats": 16, "mlp_dim": 64}
_PYRAMID = {"fpn_hidden_size": 32, "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]}
_HIERA = {"hidden_size": 8, "image_size": [128, 128], "blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3]}
_HIERA |= {"embed_dim_per_stage": [8, 16, 32, 64], "window_size_per_stage": [8, 4, 6, 3]}
_HIERA |= {"model_type": "sam2_hiera_det_model"}
_SAM2 = _PYRAMID | {"backbone_config": _HIERA, "backbone_channel_list": [64, 32, 16, 8]}
_SAM3 = _LAYERS | {"image_size": 128, "patch_size": 16, "pretrain_image_size": 64, "window_size": 3}
_SAM3 |= {"model_type": "sam3_vit_model", "global_attn_indexes": [1]}
_REPVIT = {"model_type": "timm_wrapper", "architecture": "repvit_m1", "num_classes": 2}
_REPVIT |= {"model_args": {"in_chans": 3, "features_only": True, "out_indices": [0, 1, 2, 3]}}
_VISIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("sam", "sam_hq"), _SAM | {"global_attn_indexes": [1]}),
    "sam2": _SAM2 | {"model_type": "sam2_vision_model"},
    "edgetam": _PYRAMID | {"model_type": "edgetam_vision_model", "backbone_config": _REPVIT},
    "sam3_tracker": _PYRAMID | {"model_type": "sam3_vision_model", "backbone_config": _SAM3},
}
_OWNERS = {"sam2_video": "sam2", "edgetam_video": "edgetam"}


def clip_tokenizer(**settings: Any) -> Any:
    import transformers
    from tokenizers import pre_tokenizers, trainers

    backend, marks = transformers.CLIPTokenizer().backend_tokenizer, ["<|startoftext|>", "<|endoftext|>"]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=500, end_of_word_suffix="</w>", show_progress=False)
    backend.train_from_iterator([recordings.passages()], trainer)
    merges = [tuple(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
    tokens = dict.fromkeys([*letters, *(f"{one}</w>" for one in letters), *sorted(map("".join, merges)), *marks])
    return transformers.CLIPTokenizer({token: n for n, token in enumerate(tokens)}, merges, **settings)


def save_matcher(folder: Path, model_type: str, loaders: Sequence[str] = ()) -> Path:
    import transformers

    is_padded = model_type.startswith("siglip")  # It reads 64 tokens, with no mask.
    tokenizer = clip_tokenizer(**{"model_input_names": ["input_ids"]} if is_padded else {})
    text = _LAYERS | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 64,
        "eos_token_id": tokenizer.eos_token_id,
    }
    more = {"text_config": text | {"pad_token_id": 0}, "vision_config": _VIT} | _MATCHERS.get(model_type, {})
    config = transformers.AutoConfig.for_model(model_type, **more)
    _lively(transformers.AutoModelForZeroShotImageClassification, config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=64)
    (transformers.Siglip2ImageProcessorPil() if model_type == "siglip2" else processor).save_pretrained(folder)
    return folder


def save_prompted(folder: Path, model_type: str, loaders: Sequence[str] = ()) -> Path:
    """The checkpoints for videos have the same parts, and more for their memory."""
    import torch
    import transformers

    own = _OWNERS.get(model_type, model_type)
    parts = {
        "vision_config": _VISIONS[own],
        "mask_decoder_config": _DECODER | {"vit_dim": 32} if "hq" in own else _DECODER,
    }
    parts["prompt_encoder_config"] = {"hidden_size": 32, "image_size": 128, "patch_size": 16}
    config = transformers.AutoConfig.for_model(model_type, **parts)
    model = _lively(transformers.AutoModel, config)
    if norms := [one for one in model.modules() if isinstance(one, torch.nn.BatchNorm2d)]:
        for norm in norms:  # Without statistics of its own, a deep net's values grow to millions.
            norm.train().momentum = None
        pixels = torch.tensor(np.asarray(photo(128, 128)) / 58 - 2).float().permute(2, 0, 1)
        model.vision_encoder(torch.stack([pixels.rot90(turns, (1, 2)) for turns in range(4)]))
    model.save_pretrained(folder)
    size = {"height": 128, "width": 128}
    if own in ("sam", "sam_hq"):
        transformers.SamImageProcessorPil(size={"longest_edge": 128}, pad_size=size).save_pretrained(folder)
        return folder
    # Without torchvision, this processor cannot be made to save itself.
    settings = {"image_processor_type": "Sam2ImageProcessorFast", "size": size, "resample": 2, "do_pad": None}
    settings |= {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _lively(loader: Any, config: Any) -> Any:
    """transformers' own weights leave the outputs almost constant, and a wrong package would then agree."""
    import torch

    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for module in model.modules():
        is_norm = "Norm" in type(module).__name__
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and name == "weight":
                weight.normal_(0, weight[0].numel() ** -0.5)
            elif weight.numel() > 1:
                weight.normal_(is_norm and name == "weight", 0.1 if is_norm or name == "bias" else 0.3)
            elif name.startswith("logit"):
                weight.fill_(-1 if "bias" in name else 2)
    return model


def their_classes(folder: Path, **options: Any) -> Any:
    import transformers

    return transformers.pipeline("zero-shot-image-classification", str(folder))(photo(), LABELS, **options)


def class_snr(folder: Path, package: Path) -> float:
    answers = mil_lower.pipeline(package, runtime="simulator")(photo(), LABELS), their_classes(folder)
    got, want = (np.log([one["score"] for one in sorted(found, key=lambda one: one["label"])]) for found in answers)
    return decibels(got - want.mean(), want - want.mean())


def their_masks(folder: Path, points: Any = None, labels: Any = None, box: Any = None) -> tuple[Any, Any]:
    """The masks and their scores."""
    import transformers

    model = transformers.AutoModelForMaskGeneration.from_pretrained(folder).requires_grad_(False)
    pictures = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    is_first = type(pictures).__name__.startswith("SamImage")
    processor = (transformers.SamProcessor if is_first else transformers.Sam2Processor)(pictures)
    prompt = {"input_points": points and [[list(map(list, points))]], "input_labels": labels and [[labels]]}
    given = processor(photo(), **prompt, input_boxes=box and [[list(box)]], return_tensors="pt")
    sizes = [given.pop(name) for name in ("original_sizes", "reshaped_input_sizes") if name in given]
    found = model(**given)
    return processor.post_process_masks(found.pred_masks, *sizes)[0][0].numpy(), found.iou_scores.ravel().numpy()


def same_masks(folder: Path, package: Path) -> float:
    """In percent, the least overlap of a prompt's masks with transformers'."""
    ours = mil_lower.pipeline(package, runtime="simulator")
    pairs = [(np.array(ours(photo(), **prompt)["masks"]), their_masks(folder, **prompt)[0]) for prompt in PROMPTS]
    if not all(0.05 < want.mean() < 0.95 for _, want in pairs):
        raise ValueError("transformers' masks are nearly empty or full")
    return min(100 * float((got & want).sum() / (got | want).sum()) for got, want in pairs)
