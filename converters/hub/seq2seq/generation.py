"""The tokens that an encoder-decoder starts from, and Whisper's settings."""

from __future__ import annotations

from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from mil_lower.converters.checkpoint.files import CONFIG, GENERATION_CONFIG, TOKENIZER, Files
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.checkpoint.tokenizer_files import parse_tokenizer
from mil_lower.converters.encoder_decoder import Speech
from mil_lower.graph.errors import InvalidError

_NO_TIMESTAMPS, _ADDED_TOKENS = "<|notimestamps|>", "added_tokens.json"
_MULTILINGUAL_TOKENS = 51865  # Whisper's vocabulary for English alone is smaller.


def special_tokens(settings: Settings, config: Any) -> tuple[int, list[int], int]:
    """The token that starts the decoder, those that end it, and the one that pads the source."""

    def token(name: str) -> Any:
        return settings.get(name, getattr(config, name, None))

    start, ends = token("decoder_start_token_id"), token("eos_token_id")
    if (start := token("bos_token_id") if start is None else start) is None:
        raise InvalidError(f"neither {GENERATION_CONFIG} nor {CONFIG} has a decoder_start_token_id")
    return start, [] if ends is None else ends if isinstance(ends, list) else [ends], token("pad_token_id") or 0


def speech_settings_not_applied(settings: Settings, context: int) -> list[str]:
    """Each window is decoded once, by itself, to its end."""
    short = [name for name in ("max_length", "max_new_tokens") if settings.count(name, context, least=0) < context]
    thresholds = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")
    others = ("stop_strings", "return_timestamps", "condition_on_prev_tokens", *thresholds)
    return short + [name for name in others if settings.get(name)]


def read_speech(files: Files, settings: Settings, config: Any, extractor: Any) -> Speech:
    """Many tuned checkpoints leave the prompt's tokens out of their settings, so the tokenizer's fill in."""
    vocabulary = _added_tokens(files)
    if (no_timestamps := settings.get("no_timestamps_token_id", vocabulary.get(_NO_TIMESTAMPS))) is None:
        raise InvalidError(f"neither {settings.where} nor a tokenizer says which token is {_NO_TIMESTAMPS}")
    latest = "max_initial_timestamp_index"
    facts = (
        int(extractor.sampling_rate),
        extractor.n_samples // config.max_source_positions,
        no_timestamps,
        None if settings.get(latest) is None else settings.count(latest, least=0),
    )
    if not settings.flag("is_multilingual", config.vocab_size >= _MULTILINGUAL_TOKENS):
        return Speech(*facts)
    known = {code: vocabulary[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in vocabulary}
    languages = {name.strip("<|>"): token for name, token in _table(settings, "lang_to_id").items()} or known
    tasks = _table(settings, "task_to_id") or {
        name: vocabulary.get(f"<|{name}|>") for name in ("transcribe", "translate")
    }
    if not languages:
        raise InvalidError(f"neither {settings.where} nor a tokenizer says which tokens are the languages")
    if (asked := settings.get("task")) not in (None, *tasks):
        raise settings.invalid("task", " or ".join(tasks))
    if (language := settings.get("language")) is not None:
        spelled = str(language).lower().strip("<|>")
        if (language := TO_LANGUAGE_CODE.get(spelled, spelled)) not in languages:
            raise settings.invalid("language", "one of the model's languages")
    # An older way to say the same, as pairs of a position and a token.
    pairs = settings.get("forced_decoder_ids", []) if asked is None and language is None else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise settings.invalid("forced_decoder_ids", "a list of pairs")
    forced = [token for _, token in pairs if token is not None]
    language = next((code for code, token in languages.items() if token in forced), language)
    task = next((token for token in tasks.values() if token in forced), tasks.get(asked or "transcribe"))
    return Speech(*facts, languages, language, task)


def _added_tokens(files: Files) -> dict[str, int]:
    files.fetch([TOKENIZER, _ADDED_TOKENS])
    if not (path := files.folder / TOKENIZER).is_file():
        return files.read_json(_ADDED_TOKENS) or {}
    added = parse_tokenizer(path.read_bytes()).get_added_tokens_decoder()
    return {token.content: number for number, token in added.items()}


def _table(settings: Settings, name: str) -> dict[str, Any]:
    if not isinstance(table := settings.get(name, {}), dict):
        raise settings.invalid(name, "a table of token ids")
    return table
