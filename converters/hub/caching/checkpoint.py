"""The transformers model behind a checkpoint that generates text, and how many positions it can take."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import transformers

from mil_lower.converters.checkpoint.files import CONFIG, Files
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.hub.loading import load_config
from mil_lower.converters.hub.senses import refuse_other_senses, sees
from mil_lower.converters.hub.streaming import stream_model
from mil_lower.converters.hub.tasks import GENERATION
from mil_lower.converters.source import Request
from mil_lower.graph.dims import UNBOUNDED
from mil_lower.graph.errors import UnsupportedError

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class Checkpoint:
    """Making one reads only the settings, so that a model can be refused before its weights are downloaded."""

    def __init__(self, files: Files, request: Request) -> None:
        self.files, self.notes = files, list[str]()
        settings = Settings(files.read_json(CONFIG) or {}, CONFIG)
        kind, code = settings.get("model_type"), settings.get("auto_map")
        advice = "it is defined by code of its own, which is never run"
        own_code = settings.unsupported("auto_map", advice) if "AutoModel" in str(code) else None
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise own_code or UnsupportedError(
                f"transformers {transformers.__version__} has no model_type {kind!r}: check {CONFIG}, "
                "or run pip install --upgrade transformers"
            )
        self.config = load_config(files, ignores_own_code=True)
        self.sees = sees(self.config, request)
        if self.sees:
            self.model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)]
        else:
            self.model_class = _model_class(self.config)
            refuse_other_senses(self.config, request, GENERATION)
        if self.model_class.config_class is type(self.config.get_text_config()):
            self.config = self.config.get_text_config()
        self.config._attn_implementation = "eager"  # Every model has it, and the graph's passes recognise it.
        if own_code:
            # Many checkpoints still name the code that they had before transformers took it in.
            if f".{self.model_class.__name__}'" not in str(code):
                raise own_code
            self.notes.append(f"transformers' {self.model_class.__name__} stands in for the checkpoint's own code.")

    @property
    def positions(self) -> int:
        """How many the model was made for. Past some length, a few kinds of RoPE change for all earlier tokens too."""
        text = self.config.get_text_config()
        most = next((n for name in _LIMITS if type(n := getattr(text, name, None)) is int and n > 0), UNBOUNDED)
        limits = []
        for rope in _ropes(getattr(text, "rope_parameters", None)):
            kind, trained = rope.get("rope_type"), rope.get("original_max_position_embeddings") or most
            stretched = int(trained * (rope.get("factor") or 1)) if kind in ("linear", "yarn") else most
            limits.append(min(trained, most) if kind == "longrope" else max(most, stretched))
        return min(limits, default=most)

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in inspect.signature(self.model_class.forward).parameters

    def load(self) -> Any:
        model, spare = stream_model(self.files, self.config, self.model_class, GENERATION)
        if spare:
            more = f" and {len(spare) - 1} more" * (len(spare) > 1)
            self.notes.append(f"{type(model).__name__} does not use the tensor '{spare[0]}'{more}.")
        return model


def _model_class(config: Any) -> Any:
    """A multimodal model that is given only tokens runs only its text model."""
    for name in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM"):
        classes = getattr(transformers, f"MODEL_FOR_{name}_MAPPING")
        if type(config) in classes and not config.is_encoder_decoder:
            return classes[type(config)]
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    if getattr(named, "config_class", None) is type(config) and named.__name__.endswith("ForCausalLM"):  # type: ignore[union-attr]
        return named  # Such a text model, saved by itself.
    raise UnsupportedError(
        f"transformers has no causal language model of the type '{config.model_type}': pass another --task, "
        "or load the model yourself and give the module to mil_lower.convert"
    )


def _ropes(parameters: Any) -> Iterator[dict[str, Any]]:
    """A config has one set of RoPE settings, or one for each type of layer."""
    if isinstance(parameters, dict):
        yield from [parameters] if "rope_type" in parameters else filter(None, parameters.values())
