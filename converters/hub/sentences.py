"""The modules that a sentence-transformers checkpoint lists. Each setting is either implemented or refused."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mil_lower.converters.checkpoint.adapters.config import MERGE_FIRST
from mil_lower.converters.checkpoint.adapters.folder import TunedFiles
from mil_lower.converters.checkpoint.files import CONFIG, MODULES, WEIGHTS, Files
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.pooling import MODES, pool
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.workflow.text import Wording

_MODEL_CONFIG, _TRANSFORMER_CONFIGS = "config_sentence_transformers.json", "sentence_*_config.json"
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}


class Embed(nn.Module):
    """From a text's tokens to its embedding."""

    def __init__(self, modes: Sequence[str], steps: Sequence[nn.Module], width: int | None) -> None:
        super().__init__()
        self.modes, self.steps, self.width = modes, nn.Sequential(*steps), width

    def forward(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        embedding: Tensor = self.steps(pool(self.modes, tokens, attention_mask))
        return embedding[:, : self.width]


@dataclass
class Sentences:
    transformer: Files
    embed: Embed
    most_tokens: int | None  # Where sentence-transformers cuts a text.
    notes: list[str]
    wording: Wording = field(default_factory=Wording)


class _Listed(NamedTuple):
    kind: str
    prefix: str  # Of the names of its files: empty, or a folder and a slash.


def transformer_files(files: Files, task: tasks.Task) -> Files:
    """Where the transformer is. Refuses a checkpoint with modules around it that are not implemented."""
    if task is tasks.TEXT_CLASSES and len(after := (_listed_modules(files) or [])[1:]):  # A cross-encoder.
        raise UnsupportedError(f"{MODULES} lists {after[0].kind} after a classifier, which is not supported")
    return read_sentences(files).transformer if task is tasks.EMBEDDING else files


def read_sentences(files: Files) -> Sentences:
    if (listed := _listed_modules(files)) is None:
        note = f"The checkpoint has no {MODULES}, so sentence_embedding is the mean of the tokens, not normalised."
        return Sentences(files, Embed(["mean"], [], None), None, [note])
    kinds = [module.kind for module in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_STEPS):
        raise UnsupportedError(
            f"{MODULES} lists {', '.join(kinds) or 'nothing'}. Supported are Transformer, then Pooling, then any of "
            f"{', '.join(_STEPS)}. Pass --task feature-extraction for the transformer alone"
        )
    first, pooling, *rest = listed
    patterns = ("*.json", "*.txt", "*.model", "*.safetensors")
    wanted = [module.prefix + pattern for module in listed if module.prefix for pattern in patterns]
    files.fetch([_MODEL_CONFIG, first.prefix + _TRANSFORMER_CONFIGS, *wanted])
    if first.prefix and isinstance(files, TunedFiles):
        raise UnsupportedError(f"the transformer of the adapter's base is in a subfolder, so {MERGE_FIRST}")
    transformer = Files(files.folder / first.prefix) if first.prefix else files
    most_tokens, wording = _read_transformer(transformer)
    whole = _settings(files, _MODEL_CONFIG)
    whole.expect("model_type", "SentenceTransformer")
    modes = _read_pooling(_settings(files, pooling.prefix + CONFIG))
    width = whole.count("truncate_dim") if whole.get("truncate_dim") else None
    steps = " and ".join(modes) + " pooling" + "".join(f", then {module.kind}" for module in rest)
    cut = f", cut to {width} numbers" if width else ""
    wording = _with_prompts(wording, whole)
    embed = Embed(modes, [_read_step(files, module) for module in rest], width)
    return Sentences(
        transformer, embed, most_tokens, [f"sentence_embedding is {steps}{cut}.", *_notes(wording)], wording
    )


def _with_prompts(wording: Wording, settings: Settings) -> Wording:
    listed = settings.get("prompts") or {}
    if not isinstance(listed, dict) or not all(isinstance(prompt or "", str) for prompt in listed.values()):
        raise InvalidError(f"'prompts' in {settings.where} must map names to texts")
    prompts = {name: prompt or "" for name, prompt in listed.items()}
    return replace(wording, prompts=prompts, default_prompt=prompts.get(str(settings.get("default_prompt_name")), ""))


def _notes(wording: Wording) -> list[str]:
    used = {name: prompt for name, prompt in wording.prompts.items() if prompt}
    steps = {
        "put the text in lower case": wording.lowers,
        "apply the chat template": wording.chat,
        f"start with the prompt for its use (prompt_name=), of {json.dumps(used)}": used,
    }
    needed = ", and ".join(step for step, is_needed in steps.items() if is_needed)
    return [f"An app that tokenizes for itself must do as `pipeline` does: {needed}."] if needed else []


def _listed_modules(files: Files) -> list[_Listed] | None:
    if not (files.folder / MODULES).is_file():
        return None
    try:
        entries = [(m["type"].split("."), m["path"]) for m in json.loads((files.folder / MODULES).read_bytes())]
        folders = [PurePosixPath(path) for _, path in entries]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InvalidError(f"{MODULES} must be a JSON list of modules, each with a type and a path") from None
    if any(folder.is_absolute() or ".." in folder.parts for folder in folders):
        raise InvalidError(f"{MODULES} names a folder outside the checkpoint")
    # The library has moved its classes between versions. A class from elsewhere keeps its full name.
    kinds = [parts[-1] if parts[0] == "sentence_transformers" else ".".join(parts) for parts, _ in entries]
    return [_Listed(kind, f"{folder}/" if folder.parts else "") for kind, folder in zip(kinds, folders, strict=True)]


def _settings(files: Files, name: str) -> Settings:
    return Settings(files.read_json(name) or {}, name)


def _refuse_unread(settings: Settings) -> None:
    for name, value in settings.unread.items():
        if value:
            raise settings.unsupported(name, "its effect on the embedding is not implemented")


def _read_transformer(files: Files) -> tuple[int | None, Wording]:
    found = sorted(files.folder.glob(_TRANSFORMER_CONFIGS))
    settings = _settings(files, found[0].name) if found else Settings({}, "")
    settings.expect("transformer_task", "feature-extraction")
    settings.expect("module_output_name", "token_embeddings")
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    if not isinstance(kinds := settings.get("modality_config", {"text": text}), dict) or kinds.get("text") != text:
        raise settings.unsupported("modality_config", "the tokens must be the text model's last_hidden_state")
    chat: Any = None
    if "message" in kinds:
        chat = (
            "structured"
            if isinstance(form := kinds["message"], dict) and form.get("format") == "structured"
            else "flat"
        )
    # The versions of the library from before modality_config stripped each text, and trained the model so.
    wording = Wording(strips="modality_config" not in settings.values, lowers=settings.flag("do_lower_case"), chat=chat)
    most_tokens = settings.count("max_seq_length") if settings.get("max_seq_length") else None
    settings.get("unpad_inputs")  # It only changes the speed.
    _refuse_unread(settings)
    return most_tokens, wording


def _read_pooling(settings: Settings) -> list[str]:
    if not settings.values:
        raise InvalidError(f"it has no {settings.where}, which says how to pool")
    flagged = [mode for mode, (flag, _) in MODES.items() if settings.flag(flag)]
    given = settings.get("pooling_mode", flagged or "mean")
    modes = given if isinstance(given, list) else [given]
    if not modes or not all(mode in list(MODES) for mode in modes):
        raise settings.unsupported("pooling_mode", f"the modes are {', '.join(MODES)}")
    if not settings.flag("include_prompt", True):
        raise settings.unsupported("include_prompt", "the package cannot tell where a prompt ends")
    for name in ("embedding_dimension", "word_embedding_dimension"):  # The model's own width counts.
        settings.get(name)
    _refuse_unread(settings)
    return modes


# The attributes of these modules have the names under which sentence-transformers stores their weights.


class _Dense(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        inputs, outputs = settings.count("in_features"), settings.count("out_features")
        path = str(settings.get("activation_function", "torch.nn.Tanh"))
        if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
            raise settings.unsupported("activation_function", f"it must be torch.nn's {', '.join(_ACTIVATIONS)}")
        self.linear, self.activation = nn.Linear(inputs, outputs, settings.flag("bias", True)), _ACTIVATIONS[name]()
        self.residual: nn.Module | None = None
        if settings.flag("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Any:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _LayerNorm(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings.count("dimension"))

    def forward(self, x: Tensor) -> Any:
        return self.norm(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


_STEPS: dict[str, Callable[[Settings], nn.Module]] = {
    "Dense": _Dense,
    "LayerNorm": _LayerNorm,
    "Normalize": lambda settings: _Normalize(),
    "Dropout": lambda settings: nn.Identity(settings.get("dropout")),
}


def _read_step(files: Files, listed: _Listed) -> nn.Module:
    settings = _settings(files, listed.prefix + CONFIG) if listed.prefix else Settings({}, MODULES)
    for name in ("module_input_name", "module_output_name"):
        settings.expect(name, "sentence_embedding")
    with torch.device("meta"):
        step = _STEPS[listed.kind](settings)
    _refuse_unread(settings)
    if step.state_dict():
        name = listed.prefix + WEIGHTS
        if not (files.folder / name).is_file():
            raise UnsupportedError(f"it has no {name}, and pickles are never loaded: save the model as safetensors")
        with blaming(f"{name} does not fit {settings.where}"):
            step.load_state_dict(load_file(files.folder / name), assign=True)
    return step.float().requires_grad_(False)
