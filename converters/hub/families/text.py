"""Models that read tokens."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch

from mil_lower.converters.checkpoint.files import TOKENIZER, Files
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.heads import TaskModule, labels_of
from mil_lower.converters.hub.lengths import lengths, own_limit, positions
from mil_lower.converters.hub.loading import blaming, load_processor
from mil_lower.converters.hub.padding import Repadding, feels_padding, hide_padding
from mil_lower.converters.hub.pooling import pool
from mil_lower.converters.hub.recipe import Recipe, Size
from mil_lower.converters.hub.senses import refuse_other_senses
from mil_lower.converters.hub.sentences import read_sentences
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.workflow.data import Meaning, Workflow
from mil_lower.workflow.meanings import Embedding
from mil_lower.workflow.text import AnswerStarts, MaskedWords, Text, TokenClasses, TokenFeatures, Wording

_TYPES = "token_type_ids"
_USUAL_TOKENS, _ANSWER_WINDOW = 128, 384  # The second is SQuAD's usual window.
_TAKES_PAIRS = (tasks.TEXT_CLASSES, tasks.ANSWERS)


class TextModule(TaskModule):
    def __init__(self, model: Any, task: Task, embed: torch.nn.Module | None, separator: int | None) -> None:
        super().__init__(model, task)
        self.embed, self.separator = embed, separator
        self.repad: Repadding | None = None

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        if self.separator is not None:
            token_type_ids = _second_text(input_ids, attention_mask, self.separator)
        types = {} if token_type_ids is None else {_TYPES: token_type_ids}
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **types}
        outputs = self.outputs(**(self.repad(inputs) if self.repad else inputs))
        if self.embed is None:
            return outputs
        return {"sentence_embedding": self.embed(outputs["last_hidden_state"], attention_mask)}

    def run_model(self, **inputs: torch.Tensor) -> Any:
        if self.task is not tasks.TEXT_CLASSES or self.model.config.model_type not in ("bart", "mbart"):
            return self.model(**inputs)
        # BART classifies the last end token. Its own way to pick that makes a shape depend on the data.
        tokens = self.model.model(**inputs).last_hidden_state
        is_end = (inputs["input_ids"] == self.model.config.eos_token_id) & (inputs["attention_mask"] != 0)
        last_end = pool(["lasttoken"], tokens, is_end)
        return {"logits": self.model.classification_head(last_end)}


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    refuse_other_senses(model.config, request, task.name)
    sentences, bindings = read_sentences(files) if task is tasks.EMBEDDING else None, request.bindings
    files = sentences.transformer if sentences else files
    tokenizer = load_tokenizer(files)
    takes_types, separator, notes = _token_types(model, task, tokenizer, _TYPES in {*bindings.shapes, *bindings.fix})
    module = TextModule(model, task, sentences.embed if sentences else None, separator)
    most, cut_at = positions(model), sentences.most_tokens if sentences else None
    vocab_size = getattr(config := model.config.get_text_config(), "vocab_size", None)
    pad = pad_token(vocab_size, config, tokenizer)  # The mask hides any, but RoBERTa's positions skip only its own.
    if task is tasks.TEXT_CLASSES:
        module.repad = hide_padding(model, module.run_model, most)
    usual = min(filter(None, (_ANSWER_WINDOW if task is tasks.ANSWERS else _USUAL_TOKENS, most, cut_at)))
    limit = own_limit(model, tokenizer, cut_at)
    is_felt = feels_padding(module, model.config, pad, most)
    if is_felt:  # The results are those of transformers only with the padding that its tokenizer adds.
        pad = pad_token(vocab_size, tokenizer, config)
    text = Text(
        None if module.repad else vocab_size,  # Repadding takes any id as padding, even one that the model lacks.
        pad,
        "attention_mask",
        types=_TYPES if takes_types and _TYPES not in bindings.fix else None,
        limit=limit,
        keeps_end=getattr(tokenizer, "truncation_side", None) == "left",
        feels_padding=is_felt,
        wording=sentences.wording if sentences else Wording(),
    )
    names = ["input_ids", "attention_mask", *([_TYPES] if takes_types else [])]
    found = Recipe(
        module,
        dict.fromkeys(names, (np.dtype(np.int64), ("batch", "sequence"))),
        {"batch": Size(1), "sequence": lengths(model, usual, limit, exact=is_felt)},
        Workflow(inputs={"input_ids": text}, outputs=_meanings(task, model.config, tokenizer, limit)),
        tokenizer=files,
        loaded_tokenizer=tokenizer,
    )
    if module.repad and module.repad.pad >= 0:
        found.unrepaired = TextModule(model, task, module.embed, separator)
    found.presets.notes += notes + (sentences.notes if sentences else [])
    return found


def _meanings(task: Task, config: Any, tokenizer: Any, limit: int | None) -> dict[str, Meaning]:
    """Those of a classifier come with its labels."""
    unknown, mask, start = (getattr(tokenizer, f"{name}_token_id", None) for name in ("unk", "mask", "cls"))
    algorithm = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if task is tasks.TOKEN_CLASSES:
        marks_subwords = bool(getattr(algorithm, "continuing_subword_prefix", None))
        return {"logits": TokenClasses(labels_of(config), unknown, marks_subwords)}
    if task is tasks.MASKED_WORDS:
        tidies = getattr(tokenizer, "clean_up_tokenization_spaces", False) and type(algorithm).__name__ != "BPE"
        return {"logits": MaskedWords(mask, bool(tidies))}
    if task is tasks.ANSWERS:
        window, pads_left = (
            min(_ANSWER_WINDOW, limit or _ANSWER_WINDOW),
            getattr(tokenizer, "padding_side", "") == "left",
        )
        return {"start_logits": AnswerStarts("end_logits", window, start, context_first=pads_left)}
    if task is tasks.EMBEDDING:
        return {"sentence_embedding": Embedding()}
    return {"last_hidden_state": TokenFeatures()} if task is tasks.FEATURES else {}


def pad_token(vocab_size: int | None, *owners: Any) -> int:
    """That of the first config or tokenizer that names one within the vocabulary."""
    pads = (getattr(owner, "pad_token_id", None) for owner in owners)
    return next((pad for pad in pads if type(pad) is int and 0 <= pad < (vocab_size or pad + 1)), 0)


def _second_text(input_ids: torch.Tensor, attention_mask: torch.Tensor, separator: int) -> torch.Tensor:
    """BERT's token types: 1 for the real tokens after the first separator, and 0 for the rest."""
    is_separator = (input_ids == separator).float()
    return ((is_separator.cumsum(1) > is_separator) & (attention_mask != 0)).long()


def _token_types(model: Any, task: Task, tokenizer: Any, asked: bool) -> tuple[bool, int | None, list[str]]:
    """Whether token types are an input, or else the separator from which the package computes them, and notes."""
    if _TYPES not in inspect.signature(model.forward).parameters:
        return False, None, []
    if asked or getattr(model.config, "type_vocab_size", 2) < 2:
        return asked, None, []
    how_to_ask = f"To pass them yourself, add --shape {_TYPES}=batch,sequence."
    if tokenizer is None:
        return False, None, [f"The checkpoint has no tokenizer, so {_TYPES} are taken to be 0. {how_to_ask}"]
    with blaming("its tokenizer fails"):
        encodings = [tokenizer("a b"), *([tokenizer("a b", "c d e")] if task in _TAKES_PAIRS else [])]
    if not any(any(encoding.get(_TYPES, ())) for encoding in encodings):
        return False, None, []

    def follows_separator(encoding: Any) -> bool:
        ids = torch.tensor([encoding["input_ids"]])
        return bool(_second_text(ids, torch.ones_like(ids), tokenizer.sep_token_id)[0].tolist() == encoding[_TYPES])

    if tokenizer.sep_token_id is not None and all(map(follows_separator, encodings)):
        note = f"The package computes {_TYPES}: a second text starts after the first {tokenizer.sep_token}."
        return False, tokenizer.sep_token_id, [f"{note} {how_to_ask}"]
    return True, None, [f"{_TYPES} is an input, because the tokenizer's do not follow from its separators."]


def load_tokenizer(files: Files) -> Any:
    """None if the checkpoint has none, or one of its own code. Given no files, transformers makes an empty one."""
    has_vocabulary = any(any(files.folder.glob(pattern)) for pattern in (TOKENIZER, "vocab.*", "*.model"))
    if not has_vocabulary or (files.read_json("tokenizer_config.json") or {}).get("auto_map"):
        return None
    return load_processor("AutoTokenizer", files.folder, "tokenizer")
