"""adapter_config.json, as peft reads it. A setting that is in use and is not known here is refused."""

from __future__ import annotations

import math
import re
from typing import Any

from mil_lower.converters.checkpoint.files import ADAPTER_CONFIG
from mil_lower.converters.checkpoint.settings import Settings

MERGE_FIRST = "merge it with peft's merge_and_unload(), and convert the model that you then save"

# These are for training, or choose the layers, which the saved tensors tell too. A layer's type tells its layout.
_WITHOUT_EFFECT = (
    *("peft_version", "inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config", "merge_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("bias", "lora_bias", "fan_in_fan_out"),
)
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # Ways to initialise an adapter.
_HEADS = {  # How the names of transformers' classes for each task end.
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForConditionalGeneration",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}


class AdapterConfig:
    def __init__(self, values: dict[str, Any]) -> None:
        self._settings = settings = Settings(values, ADAPTER_CONFIG)
        if (kind := settings.get("peft_type")) is None:
            raise settings.invalid("peft_type", '"LORA"')
        if kind != "LORA":
            raise settings.unsupported("peft_type", f'only "LORA" is. If this kind can be merged, {MERGE_FIRST}')
        start = settings.get("init_lora_weights", True)
        if (start.lower() if isinstance(start, str) else start) not in _LEAVE_THE_BASE:
            raise settings.unsupported("init_lora_weights", f"it also changed the base's weights, so {MERGE_FIRST}")
        self.base = self._typed("base_model_name_or_path", str, "the base model's folder or Hugging Face id")
        self.revision = self._typed("revision", str, "a branch, a tag or a commit")
        self.head = self._head()
        self.has_magnitudes, self._is_stabilised = settings.flag("use_dora"), settings.flag("use_rslora")
        self._rank, self._alpha = settings.count("r", 8), settings.number("lora_alpha", 8)
        self._ranks = {pattern: own.count(name) for pattern, own, name in self._patterns("rank_pattern")}
        self._alphas = {pattern: own.number(name) for pattern, own, name in self._patterns("alpha_pattern")}
        self._copied = self._typed("modules_to_save", list, "a list of names")
        self._tokens = settings.get("trainable_token_indices")
        for name, value in settings.unread.items():
            if value and name not in _WITHOUT_EFFECT:
                advice = f"its effect is not implemented. If it has none, remove it. Otherwise {MERGE_FIRST}"
                raise settings.unsupported(name, advice)

    def rank(self, layer: str) -> int:
        return next((rank for pattern, rank in self._ranks.items() if pattern.match(layer)), self._rank)

    def scale(self, layer: str) -> float:
        alpha = next((alpha for pattern, alpha in self._alphas.items() if pattern.match(layer)), self._alpha)
        return alpha / (math.sqrt(self.rank(layer)) if self._is_stabilised else self.rank(layer))

    def is_copied(self, tensor: str) -> bool:
        """Whether it belongs to a module that was trained as a copy, and so is no longer tied to another."""
        return any(f".{module}." in f".{tensor}" for module in self._copied)

    def tokens(self, layer: str) -> list[int]:
        """The rows of a table that were trained by themselves."""
        found = self._tokens
        if isinstance(found, dict):
            found = next((rows for name, rows in found.items() if f".{layer}".endswith(f".{name}")), None)
        if not isinstance(found, list) or not found or not all(type(row) is int and row >= 0 for row in found):
            raise self._settings.invalid("trainable_token_indices", f"the ids of the tokens that '{layer}' trained")
        return found

    def _typed(self, name: str, kind: type, wanted: str) -> Any:
        if not isinstance(value := self._settings.get(name, kind()), kind):
            raise self._settings.invalid(name, wanted)
        return value

    def _head(self) -> str:
        """The name of the class that was tuned, or its end. It is empty if the adapter does not say."""
        task, saved_by = self._typed("task_type", str, "a name"), self._typed("auto_mapping", dict, "an object")
        if task and task not in _HEADS:
            raise self._settings.invalid("task_type", f"one of {', '.join(_HEADS)}")
        is_known = str(saved_by.get("parent_library")).startswith("transformers.")
        named = str(saved_by.get("base_model_class", "")) if is_known else ""
        return _HEADS[task] if task else named

    def _patterns(self, name: str) -> list[tuple[re.Pattern[str], Settings, str]]:
        """Each key is a regular expression for the end of a layer's name, and the first that matches counts."""
        own = Settings(self._typed(name, dict, "an object"), f"'{name}' of {ADAPTER_CONFIG}")
        try:
            return [(re.compile(rf"(.*\.)?({key})$"), own, key) for key in own.values]
        except re.error:
            raise self._settings.invalid(name, "an object whose keys are regular expressions") from None
