"""Checkpoints of timm, and backbones that transformers would build with it, as it does for DETR and its relatives.

timm needs a torchvision that matches the installed PyTorch, which is often not to be had. Its plain ResNets are the
same networks as transformers' own, so as backbones those are loaded in their place.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import transformers

from mil_lower.graph.errors import UnsupportedError

_BASIC, _BOTTLENECK = ("basic", [64, 128, 256, 512]), ("bottleneck", [256, 512, 1024, 2048])
_RESNETS = {
    "resnet18": (*_BASIC, [2, 2, 2, 2]),
    "resnet34": (*_BASIC, [3, 4, 6, 3]),
    "resnet50": (*_BOTTLENECK, [3, 4, 6, 3]),
    "resnet101": (*_BOTTLENECK, [3, 4, 23, 3]),
    "resnet152": (*_BOTTLENECK, [3, 8, 36, 3]),
}
_STAGES = range(1, 5)


def require_timm(reason: str) -> None:
    try:
        importlib.import_module("timm")
    except (ImportError, RuntimeError) as error:  # The latter from a torchvision for another PyTorch.
        raise UnsupportedError(
            f"{reason}, which needs timm and the torchvision that matches PyTorch ({error}): pip install timm"
        ) from None


def mend_timm_config(config: Any, values: Mapping[str, Any]) -> None:
    """Where transformers reads timm's config.json otherwise than timm does."""
    config.model_args = {key: value for key, value in (config.model_args or {}).items() if key != "num_classes"}
    if names := values.get("label_names"):
        names, descriptions = (
            names if isinstance(names, dict) else dict(enumerate(names)),
            values.get("label_descriptions") or {},
        )
        named = {int(index): descriptions.get(name, name) for index, name in names.items()}
        config.id2label = {
            index: named.get(index, str(index)) for index in range(values.get("num_classes") or len(named))
        }


def replace_timm_backbone(config: Any) -> dict[str, str] | None:
    """Changes the config, and returns the new name for each pattern in the names of the checkpoint's tensors."""
    backbone = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone":
        return None
    assert backbone is not None
    name, stages = str(backbone.backbone), [index % 5 for index in backbone.out_indices or [-1]]
    is_dilated = getattr(backbone, "output_stride", None) not in (None, 32)
    if (resnet := _RESNETS.get(name.partition(".")[0])) is None or is_dilated or 0 in stages:
        require_timm(f"its backbone is timm's {'dilated ' * is_dilated}{name}")
        return None
    kind, widths, depths = resnet
    config.backbone_config = transformers.ResNetConfig(
        num_channels=backbone.num_channels, layer_type=kind, hidden_sizes=widths, depths=depths, out_indices=stages
    )
    parts = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    names = {}
    for old, new in (("conv", "convolution"), ("bn", "normalization")):
        names[rf"model\.{old}1\."] = f"model.embedder.embedder.{new}."
        parts |= {f"{old}{number + 1}": f"layer.{number}.{new}" for number in range(3)}
    return names | {
        rf"model\.layer{stage}\.(\d+)\.{old}\.": rf"model.encoder.stages.{stage - 1}.layers.\1.{new}."
        for stage in _STAGES
        for old, new in parts.items()
    }
