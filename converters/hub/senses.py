"""Checkpoints that read pictures or sound beside text. Some convert with their pictures, and all as a text model."""

from __future__ import annotations

import inspect
import re
from typing import Any

import transformers

from mil_lower.converters.source import Request
from mil_lower.graph.errors import UnsupportedError

_MEDIA = re.compile("pixel_values|input_features|input_values")  # transformers' names for such inputs.
TEXT_ALONE = "Pass --task {} to convert its text model alone"


def sees(config: Any, request: Request) -> bool:
    """Whether it is to be converted with its pictures. Its package tells that, if one exists."""
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    return "pixel_values" in request.input_types if request.verifying else _wants_all(request) and _has_senses(config)


def refuse_other_senses(config: Any, request: Request, task: str) -> None:
    """Refuse such a checkpoint, unless the user named a task, or it is read to verify a package that exists."""
    if _wants_all(request) and not request.verifying and _has_senses(config):
        raise UnsupportedError(
            f"'{config.model_type}' is a multimodal model, and a package of it could read only text: no pictures, "
            f"video or sound. {TEXT_ALONE.format(task)}"
        )


def _wants_all(request: Request) -> bool:
    return request.task in (None, "automatic-speech-recognition", "image-text-to-text", "image-to-text")


def _has_senses(config: Any) -> bool:
    """A class's `input_modalities` does not tell, since text models inherit it from their family."""
    saved_by = getattr(transformers, str((config.architectures or [""])[0]), None)
    if saved_by is not None and saved_by.config_class is not type(config) and not saved_by.config_class.sub_configs:
        return False  # The text model was saved by itself.
    others = [getattr(config, name, None) for name in config.sub_configs if name != "text_config"]
    if not config.sub_configs or (others and all(part is None for part in others)):
        return False
    classes = (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    inputs = inspect.signature(saved_by.forward).parameters if saved_by else ()
    return any(type(config) in mapping for mapping in classes) or any(map(_MEDIA.search, inputs))
