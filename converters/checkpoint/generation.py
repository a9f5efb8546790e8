"""How a checkpoint says that text is generated with it, read as transformers reads it."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from mil_lower.converters.checkpoint.files import CONFIG, GENERATION_CONFIG, Files
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.rules import TokenRules

_SAMPLING = ("temperature", "top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Settings that change the text and that one sequence of scores is not enough for, with the value that turns each off.
_NOT_APPLIED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "watermarking_config", "max_time")),
}


def generation_settings(files: Files) -> Settings:
    """Older checkpoints have these in their config, which counts only if there is no generation_config.json."""
    where, values = GENERATION_CONFIG, files.read_json(GENERATION_CONFIG)
    if values is None:
        where, config = CONFIG, files.read_json(CONFIG) or {}
        inner = [config[name] for name in ("decoder", "generator", "text_config") if isinstance(config.get(name), dict)]
        values = {name: value for part in (*inner[:1], config) for name, value in part.items() if value is not None}
    if values.get("force_bos_token_to_be_generated") and (where == CONFIG or values.get("_from_model_config")):
        values["forced_bos_token_id"] = values.get("bos_token_id")
    return Settings(values, where)


def settings_to_keep(settings: Settings) -> dict[str, bytes]:
    """A generation_config.json for the package, unless it would be empty. Any other key may be private."""
    names = ("do_sample", *_SAMPLING, *(field.name for field in fields(TokenRules)), *_TOKEN_IDS)
    kept = {name: settings.get(name) for name in names if settings.get(name) is not None}
    return {GENERATION_CONFIG: json.dumps(kept, indent=2).encode()} if kept else {}


def generation_notes(settings: Settings, also_not_applied: Sequence[str] = ()) -> list[str]:
    """Where the text of `generate` may differ from that of transformers."""
    names = [name for name, off in _NOT_APPLIED.items() if settings.get(name, off) != off] + list(also_not_applied)
    shown = [f"{name}={value}" if isinstance(value := settings.get(name), int | float) else name for name in names]
    notes = []
    if shown:
        beams = " It follows one sequence, and has no beams." if "num_beams" in names else ""
        notes.append(f"`generate` cannot apply the checkpoint's {', '.join(shown)}, so its text may differ.{beams}")
    if settings.get("do_sample") is True:
        notes.append("The checkpoint recommends sampling. `generate` does so with --seed, and Swift with .recommended.")
    return notes


def read_rules(settings: Settings, end_tokens: Sequence[int], vocab_size: int) -> TokenRules:
    def count(name: str, least: int = 0) -> int | None:
        return None if settings.get(name) is None else settings.count(name, least=least)

    def suppressed(name: str) -> list[int]:
        if not _are_ids(ids := settings.get(name, [])):
            raise settings.invalid(name, "a list of ids")
        return [token for token in ids if 0 <= token < vocab_size]

    def forced(name: str) -> Any:
        given = settings.get(name)
        return min(given, default=None) if _are_ids(given) else given  # Several are given equal scores.

    if not isinstance(words := settings.get("bad_words_ids", []), list) or not all(map(_are_ids, words)):
        raise settings.invalid("bad_words_ids", "a list of lists of ids")
    words = [word for word in words if word and not (len(word) == 1 and word[0] in end_tokens)]
    biases, least_new = _biases(settings), count("min_new_tokens")
    rules = TokenRules(
        suppress_tokens=suppressed("suppress_tokens"),
        begin_suppress_tokens=suppressed("begin_suppress_tokens"),
        bad_words_ids=words + [list(ids) for ids, bias in biases.items() if bias == -math.inf],  # JSON has no -inf.
        sequence_bias=[(list(ids), bias) for ids, bias in biases.items() if bias > -math.inf],
        forced_bos_token_id=forced("forced_bos_token_id"),
        forced_eos_token_id=forced("forced_eos_token_id"),
        min_length=settings.count("min_length", 0, least=0) if least_new is None else 0,
        min_new_tokens=least_new or 0,
        max_length=count("max_length"),
        max_new_tokens=count("max_new_tokens", least=1),
        no_repeat_ngram_size=count("no_repeat_ngram_size") or 0,
        encoder_no_repeat_ngram_size=count("encoder_no_repeat_ngram_size") or 0,
        repetition_penalty=settings.number("repetition_penalty", 1),
        encoder_repetition_penalty=settings.number("encoder_repetition_penalty", 1),
        exponential_decay_length_penalty=_decay(settings),
        stop_strings=_stop_strings(settings),
    )
    if stray := rules.stray_tokens(vocab_size):
        raise InvalidError(f"{settings.where} names the token {stray[0]!r}, but ids are 0 to {vocab_size - 1}")
    return rules


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _biases(settings: Settings) -> dict[tuple[int, ...], float]:
    def is_pair(pair: Any) -> bool:
        match pair:
            case [[_, *_] as ids, int() | float() as bias]:
                return _are_ids(ids) and bias < math.inf
        return False

    if not isinstance(pairs := settings.get("sequence_bias", []), list) or not all(map(is_pair, pairs)):
        raise settings.invalid("sequence_bias", "a list of pairs such as [[12, 34], -2.0]")
    return {tuple(ids): float(bias) for ids, bias in pairs}


def _decay(settings: Settings) -> tuple[int, float] | None:
    match settings.get(name := "exponential_decay_length_penalty"):
        case None:
            return None
        case [int() as start, int() | float() as factor] if 0 < factor < math.inf:
            return int(start), float(factor)
    raise settings.invalid(name, "a start and a factor, such as [15, 1.1]")


def _stop_strings(settings: Settings) -> list[str]:
    given = settings.get("stop_strings", [])
    texts = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) and text for text in texts):
        raise settings.invalid("stop_strings", "a text or a list of them, and none may be empty")
    return texts
