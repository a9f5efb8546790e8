"""Small random picture models of transformers' types, and how closely a package's answer follows transformers'."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import mil_lower
from mil_lower.samples import recordings
from scripts.small_decoders import decibels

LABELS = {0: "sky", 1: "cat", 2: "cup", 3: "road", 4: "tree"}
BOXES = [[20.0, 10.0, 70.0, 100.0], [90.5, 40.0, 80.0, 60.0]]
THRESHOLDS = {"threshold": 0.3, "overlap_mask_area_threshold": 0.2, "mask_threshold": 0.2}  # A random model is unsure.
_SIZES: list[tuple[Any, str]] = [
    (64, "image_size intermediate_size"),
    (32, "hidden_size d_model hidden_dim feature_size mask_feature_size fpn_feature_size reassemble_hidden_size"),
    (32, "encoder_ffn_dim decoder_ffn_dim encoder_feedforward_dim dim_feedforward"),
    (16, "fusion_hidden_size head_hidden_size decoder_hidden_size auxiliary_channels aspp_out_channels embed_dim"),
    (16, "embedding_size number_output_channels num_depth_bins bin_embedding_dim num_relative_features"),
    (16, "bottleneck_features"),
    (8, "num_queries"),
    (4, "num_hidden_layers window_size"),
    (2, "num_attention_heads decoder_attention_heads encoder_attention_heads decoder_layers num_blocks"),
    (2, "decoder_self_attention_heads decoder_cross_attention_heads"),
    (1, "encoder_layers group_detr c2f_num_blocks"),
    ([16, 16, 32, 32], "neck_hidden_sizes post_process_channels hidden_sizes"),
    ([1, 2, 3, 4], "out_indices"),
    ([1, 1, 1, 1], "depths"),
    ([2, 2, 2, 2], "num_heads"),
]
_HEAD = {"upsample_out_channels": [16, 16], "upsample_kernel_sizes": [4, 4], "conv_out_channels": [16]}
_MORE: dict[str, dict[str, Any]] = {  # Where the sizes above do not fit together.
    "beit": {"add_fpn": True},
    "depth_pro": {"patch_size": 32, "intermediate_hook_ids": [1], "intermediate_feature_dims": [16]}
    | {"scaled_images_feature_dims": [16] * 3, "use_fov_model": True, "num_fov_head_layers": 1},
    "depth_pro/dinov2": {"image_size": 32, "patch_size": 8},
    "detr": {"d_model": 128, "decoder_attention_heads": 8, "encoder_attention_heads": 8},
    "dpt": {"backbone_out_indices": [0, 1, 2, 3]},
    "glpn": {"num_attention_heads": [2] * 4},
    "maskformer/detr": {"d_model": 32},
    "mobilenet_v2": {"depth_multiplier": 0.25, "output_stride": 8},
    "mobilevit": {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [16] * 7, "output_stride": 16},
    "mobilevitv2": {"width_multiplier": 0.125, "n_attn_blocks": [1] * 3, "output_stride": 16},
    "rf_detr_dinov2": {"patch_size": 8, "num_windows": 2},
    "sapiens2": {"num_key_value_heads_per_layer": [2, 1, 1, 2]},
    "sapiens2_head": _HEAD | {"conv_kernel_sizes": [1]},
    "segformer": {"num_attention_heads": [2] * 4},
    "swin": {"depths": [2, 1, 1, 1], "window_size": 2, "hidden_size": 128},
    "swin2sr": {"depths": [2], "num_heads": [2]},
    "upernet": {"auxiliary_in_channels": 32},
    "vitpose": {"edges": [[0, 1], [1, 2]]},
    "vitpose_backbone": {"image_size": [64, 48], "out_indices": [4], "num_experts": 2, "part_features": 8},
    "zoedepth/beit": {"add_fpn": False},
}
_SQUARE = {"size": {"height": 64, "width": 64}}
_KEEPING = {"size": {"height": 56, "width": 56}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
_CROPPING = {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}
_PADDING = {"size": {"shortest_edge": 64, "longest_edge": 64}, "do_pad": True}
_PROCESSORS: dict[str, dict[str, Any]] = {  # As the published checkpoints have them, but smaller.
    **dict.fromkeys(("depth_anything", "prompt_depth_anything"), _KEEPING),
    **dict.fromkeys(("mobilenet_v2", "mobilevit", "mobilevitv2"), _CROPPING),
    **dict.fromkeys(("eomt", "eomt_dinov3"), _PADDING),
    **{name: {} for name in ("chmv2", "glpn", "swin2sr")},
    "depth_pro": {"size": {"height": 128, "width": 128}},
    "tipsv2_dpt": {"size": {"height": 56, "width": 56}},
    "vitpose": {"size": {"height": 64, "width": 48}},
    "zoedepth": _SQUARE | {"ensure_multiple_of": 32},
}


def photo(width: int = 160, height: int = 120, mirrored: bool = False) -> Image.Image:
    return Image.fromarray(recordings.photo(height, width, 3)[:, :: -1 if mirrored else 1])


def small_config(default: Any, owner: str = "", **settings: Any) -> Any:
    import transformers

    default = transformers.ResNetConfig() if default.model_type == "timm_backbone" else default
    names = default.to_dict()
    found = {name: size for size, text in _SIZES for name in text.split() if name in names}
    for name in default.sub_configs:
        if (part := getattr(default, name)) is not None:
            found[name] = small_config(part, default.model_type)
    if owner:  # What the owner's default asks of its part.
        found |= {name: on for name, on in names.items() if isinstance(on, bool) and name != "return_dict"}
    more = _MORE.get(default.model_type, {}) | _MORE.get(f"{owner}/{default.model_type}", {})
    return type(default)(**found | more | settings)


def save_small(folder: Path, model_type: str, loaders: Sequence[str], processor: Any = None, **settings: Any) -> Path:
    """With the type's processor, which takes the settings in `processor`."""
    import torch
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    config = small_config(transformers.AutoConfig.for_model(model_type), id2label=LABELS, **settings)
    loader = next(one for name in loaders if type(config) in (one := getattr(transformers, name))._model_mapping)
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    kinds = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or {"pil": "ViTImageProcessorPil"}
    kind = getattr(transformers, kinds.get("pil") or kinds["torchvision"])
    (made := kind(**processor or _PROCESSORS.get(model_type, _SQUARE))).save_pretrained(folder)
    with suppress(ValueError, TypeError):  # It needs more than a picture.
        liven(model, made(photo(), return_tensors="pt", **{"boxes": [BOXES[:1]]} if "Pose" in loader.__name__ else {}))
    model.save_pretrained(folder)
    return folder


def liven(model: Any, inputs: Any) -> None:
    """transformers' own weights leave the outputs almost constant, and a wrong package would then agree."""
    import torch

    def spread(layer: Any, given: Any, result: Any) -> Any:
        """Each class of a head then wins somewhere, and a depth is above 0."""
        rows = result.movedim(-1 if isinstance(layer, torch.nn.Linear) else 1, 0).flatten(1)
        if rows.shape[1] == 1:  # A field of view, in degrees.
            layer.bias += 50
            return result + 50
        gain, mean = 1.5 / (rows - rows.mean(1, keepdim=True)).std().clamp(min=0.05), rows.mean(1)
        layer.weight *= gain
        if layer.bias is not None:
            layer.bias.copy_((layer.bias - mean) * gain + 6 * ("Depth" in type(model).__name__))
        return layer.forward(*given)

    for name, weight in model.named_parameters():
        if weight.ndim > 1 and name.endswith("weight"):
            weight.normal_(0, 4 if "quer" in name and "embed" in name else 1.2 * weight[0].numel() ** -0.5)
        else:
            weight += 0.1 * torch.randn_like(weight)
    layers = [one for one in model.modules() if isinstance(one, torch.nn.Linear | torch.nn.Conv2d)]
    hooks = [
        one.register_forward_hook(spread) for one in layers if len(one.weight) in (1, len(LABELS), len(LABELS) + 1)
    ]
    model(inputs["pixel_values"], **_first_expert(model, 1))
    for hook in hooks:
        hook.remove()


def _first_expert(model: Any, rows: int) -> dict[str, Any]:
    import torch

    has_experts = getattr(getattr(model.config, "backbone_config", None), "num_experts", 1) > 1
    return {"dataset_index": torch.zeros(rows, dtype=torch.long)} if has_experts else {}


def their_answer(task: str, folder: Path, image: Image.Image, **options: Any) -> Any:
    """That of transformers' pipeline, or of its processor where it has none."""
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")  # If it has that.
    if task in ("depth-estimation", "image-segmentation"):
        return transformers.pipeline(task, str(folder), image_processor=processor)(image, **options)
    if task == "image-to-image":
        model = transformers.AutoModelForImageToImage.from_pretrained(folder).requires_grad_(False)
        pixels = model(**processor(image, return_tensors="pt")).reconstruction[0].clamp(0, 1).permute(1, 2, 0)
        whole = Image.fromarray((pixels * 255).round().byte().numpy())
        return whole.crop((0, 0, *(side * model.config.upscale for side in image.size)))
    model = transformers.AutoModelForPoseEstimation.from_pretrained(folder).requires_grad_(False)
    given = processor(image, boxes=[options["boxes"]], return_tensors="pt")
    found = model(**given, **_first_expert(model, len(options["boxes"])))
    return processor.post_process_pose_estimation(found, **options | {"boxes": [options["boxes"]]})[0]


def both_answers(task: str, folder: Path, package: Path, image: Image.Image, **options: Any) -> tuple[Any, Any]:
    ours = mil_lower.pipeline(package, runtime="simulator")(image, **options)
    return ours, their_answer(task, folder, image, **options)


def depth_snr(folder: Path, package: Path) -> float:
    """Of what varies, since a constant would be easy to get right."""
    answers = both_answers("depth-estimation", folder, package, photo(640, 480))
    got, want = (np.asarray(answer["predicted_depth"]) for answer in answers)
    return decibels(got - want.mean(), want - want.mean())


def picture_snr(folder: Path, package: Path) -> float:
    got, want = (np.asarray(one, float) for one in both_answers("image-to-image", folder, package, photo()))
    return decibels(got - want.mean(), want - want.mean())


def same_pixels(folder: Path, package: Path) -> float | None:
    """In percent, those that have the same label. With fewer than two labels, there is nothing to compare."""

    def labelled(segments: Any) -> Any:
        return sum((np.asarray(one["mask"]) > 0) * (1 + [*LABELS.values()].index(one["label"])) for one in segments)

    got, want = map(labelled, both_answers("image-segmentation", folder, package, photo(), **THRESHOLDS))
    return 100 * float(np.mean(got == want)) if len(np.unique(want)) > 1 else None


def same_points(folder: Path, package: Path) -> float:
    """In percent, those that lie within a pixel of transformers'. It places none whose heatmap is all below 0."""
    ours, theirs = both_answers("keypoint-detection", folder, package, photo(), boxes=BOXES, threshold=0)
    got, want = (np.concatenate([np.asarray(pose["keypoints"]) for pose in poses]) for poses in (ours, theirs))
    return 100 * float(np.mean(np.hypot(*(got - want).T) <= 1))
